"""Every family converts. Those whose tiny checkpoints are published only in 4 bits are unpacked first."""

import json
import shutil

import numpy as np
import pytest
from converting import INT8, SMALL, TEXT, command, contents, quantize, succeed, tensors, weights
from running import BINARY, CHECKPOINTS, expected
from safetensors.numpy import save_file
from unpack_checkpoint import unpack

WITH_TOWERS = ["internvl2-awq", "qwen-vl-gptq", "qwen2_5-vl-awq", "qwen3-vl-w4a16", "qwen3_5-awq", "smolvlm"]
WITH_EXPERTS = ["granite-moe", "qwen3-moe-awq", "qwen3_5-moe-w4a16"]
NEWER = ["gemma3-w4a16", "phi3-awq", "qwen3_5-awq", *WITH_EXPERTS]
PASSAGE = CHECKPOINTS.parents[1] / "quantize/src/text/passage.txt"
TOWERS = ("vision_model", "mlp1", "visual", "connector")


@pytest.fixture
def text(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    return text


def calibrated_on(text, samples=32, length=96):
    return ["--calib-dataset", text, f"--calib-samples={samples}", f"--calib-seqlen={length}"]


def off_the_grid(name, folder):
    """Unpacked weights would round back with no loss at all, so they are moved a little."""
    dense = unpack(CHECKPOINTS / name, folder)
    random = np.random.default_rng(0)
    for key, array in dense.items():
        if array.ndim > 1 and ".layers." in key:
            dense[key] = (array + random.normal(0, 0.1 * array.astype(np.float32).std(), array.shape)).astype(
                array.dtype
            )
    save_file(dense, folder / "model.safetensors")
    return folder


def kl(folder, dense, text):
    return succeed(
        [BINARY, "eval", folder, "--text", text, "--window=96", "--windows=4", "--against", dense, "--json"]
    )["kl"]


def answer(folder, chat):
    content = chat["messages"][-1]["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    question = "".join(part.get("text", "") for part in parts)
    return succeed([BINARY, "run", folder, question, "--json", "--max-tokens=60", "--temperature=0"])


@pytest.mark.parametrize("flags", [SMALL, [INT8]])
@pytest.mark.parametrize("name", ["internlm2-awq", "mistral-window", *NEWER])
def test_answers_survive(tmp_path, name, flags):
    unpack(CHECKPOINTS / name, tmp_path / "dense")
    quantize(output := tmp_path / "out", *flags, model=tmp_path / "dense")
    found = answer(output, chat := expected(name)["chats"][0])
    assert [found["prompt_ids"], found["output_ids"]] == [chat["prompt_ids"], chat["output_ids"]]
    assert any("linear int" in kernel for kernel in found["kernels"])
    assert any("experts int" in kernel for kernel in found["kernels"]) == (name in WITH_EXPERTS)


@pytest.mark.parametrize("flags", [SMALL, [INT8]])
@pytest.mark.parametrize("name", WITH_TOWERS)
def test_vision_towers_stay_dense_and_still_see(tmp_path, name, flags):
    dense = unpack(CHECKPOINTS / name, tmp_path / "dense")
    quantize(output := tmp_path / "out", *flags, model=tmp_path / "dense")
    ours = tensors(output)
    tower = [key for key in dense if any(part in key.split(".") for part in TOWERS)]
    assert tower and all((ours[key] == dense[key]).all() for key in tower)
    question = [
        "What is this?",
        "--image",
        CHECKPOINTS / "images/wide.png",
        "--json",
        "--max-tokens=40",
        "--no-thinking",
    ]
    assert "red ellipse" in succeed([BINARY, "run", output, *question])["text"]


@pytest.mark.parametrize("name", NEWER)
def test_calibration_beats_plain_rounding_and_the_report_sees_the_same_model(tmp_path, name, text):
    dense = off_the_grid(name, tmp_path / "dense")
    report = quantize(tmp_path / "plain", "--calib-samples=0", model=dense)
    quantize(tmp_path / "calibrated", *calibrated_on(text), model=dense)
    assert kl(tmp_path / "plain", dense, text) > 1.5 * kl(tmp_path / "calibrated", dense, text)

    bos = "<bos>" if name.startswith("gemma") else ""
    (passage := tmp_path / "passage.txt").write_text(bos + PASSAGE.read_text())
    window = f"--window={report['tokens'] + 1}"
    scores = succeed([BINARY, "eval", dense, "--text", passage, "--windows=1", window, "--json"])
    assert np.log(report["perplexity_before"]) == pytest.approx(np.log(scores["perplexity"]), rel=1e-3)


def test_experts_that_calibration_never_reaches_are_rounded_well(tmp_path, text):
    """Two tokens reach at most 6 of each layer's 8 experts."""
    model = CHECKPOINTS / "granite-moe"
    quantize(tmp_path / "plain", "--calib-samples=0", model=model)
    quantize(tmp_path / "calibrated", *calibrated_on(text, 1, 2), model=model)
    assert all(np.isfinite(array).all() for array in tensors(tmp_path / "calibrated").values())
    assert kl(tmp_path / "calibrated", model, text) < 1.2 * kl(tmp_path / "plain", model, text)


def test_experts_are_saved_apart_as_compressed_tensors_with_dense_routers(tmp_path):
    quantize(tmp_path, *SMALL, model=CHECKPOINTS / "granite-moe")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["config_groups"]["group_0"]["weights"]["symmetric"]
    block = "model.layers.1.block_sparse_moe"
    assert f"{block}.router.layer" in settings["ignore"]
    assert {f"{block}.router.layer.weight", f"{block}.experts.7.up_proj.weight_packed"} <= tensors(tmp_path).keys()


@pytest.mark.parametrize("name", ["gemma3-w4a16", "qwen3_5-moe-w4a16"])
def test_a_lost_last_layer_comes_back_byte_for_byte(tmp_path, name):
    """Earlier layers are then run whole from their files, which must give the very stream that rounding them did."""
    dense = off_the_grid(name, tmp_path / "dense")
    flags = [*SMALL, "--max-shard-size=1"]
    quantize(whole := tmp_path / "whole", *flags, model=dense)
    damaged = shutil.copytree(whole, tmp_path / "damaged")
    (damaged / sorted(weights(damaged))[-2]).unlink()
    quantize(damaged, *flags, model=dense)
    assert contents(damaged) == contents(whole)


@pytest.mark.parametrize("backend", ["cuda", "wgpu"])
def test_a_gpu_calibrates_experts_and_deltanet(tmp_path, backend, text, gpu_environment):
    dense = off_the_grid("qwen3_5-moe-w4a16", tmp_path / "dense")
    flags = calibrated_on(text, 1, 64)
    on_gpu = succeed(command(tmp_path / "gpu", *flags, "--backend", backend, model=dense), **gpu_environment)
    on_cpu = quantize(tmp_path / "cpu", *flags, "--backend=cpu", model=dense)
    assert on_gpu["layer_errors"] == pytest.approx(on_cpu["layer_errors"], rel=0.1)
