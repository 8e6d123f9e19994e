"""What a conversion gives."""

import json
import shutil

import numpy as np
import pytest
from converting import DENSE, SMALL, TEXT, attempt, command, contents, quantize, succeed, tensors, weights
from running import BINARY, CHECKPOINTS, PARIS, Server, expected
from safetensors.numpy import load_file, save_file

MODELS = ["qwen2-f16", "llama3-bf16", "qwen2-yarn-f32", "qwen1-bf16", "qwen2-bin"]


def assert_answers(folder, name):
    chat = expected(name)["chats"][0]
    answer = succeed([BINARY, "run", folder, chat["messages"][-1]["content"], "--json", "--max-tokens=40"])
    assert [answer["prompt_ids"], answer["output_ids"]] == [chat["prompt_ids"], chat["output_ids"]]


def test_lmdeploys_command_gives_a_model_that_serves(tmp_path):
    flags = "--calib-samples 128 --calib-seqlen 2048 --w-bits 4 --w-group-size 128 --search-scale --work-dir".split()
    result = attempt([BINARY, "lite", "auto_awq", DENSE, *flags, tmp_path])
    assert result.returncode == 0 and "--search-scale changes nothing" in result.stderr, result.stderr
    assert "128 × 2048 tokens" in result.stdout and "worst layers" in result.stdout
    with Server("--model-format=awq", model=tmp_path) as server:
        assert server.answer() == PARIS


def test_tensorrts_command_gives_what_compressed_tensors_does(tmp_path):
    flags = ["--dtype", "float16", "--use_weight_only", "--weight_only_precision", "int8", "--json"]
    succeed([BINARY, "quantize", "--model_dir", DENSE, "--output_dir", tmp_path, *flags])
    ours, theirs = tensors(tmp_path), tensors(CHECKPOINTS / "qwen2-w8a16")
    assert {name: (x.dtype, x.shape) for name, x in ours.items()} == {n: (x.dtype, x.shape) for n, x in theirs.items()}
    for name, dense in load_file(DENSE / "model.safetensors").items():
        if f"{name}_packed" in ours:
            scales = ours[f"{name}_scale"].astype(np.float32)
            restored = (ours[f"{name}_packed"].view(np.uint8) - np.float32(128)) * scales
            assert (abs(restored - dense) <= 0.501 * scales).all()


@pytest.mark.parametrize("name", MODELS)
def test_every_family_keeps_its_answers_and_calibration_beats_plain_rounding(tmp_path, name):
    (text := tmp_path / "text.txt").write_text(TEXT)
    distances = []
    for flags in (
        ["--calib-samples=0"],
        ["--calib-dataset", text, "--calib-samples=32", "--calib-seqlen=96"],
        ["--w-bits=8"],
    ):
        quantize(output := tmp_path / str(len(distances)), *flags, model=CHECKPOINTS / name)
        assert_answers(output, name)
        scoring = ["--text", text, "--window=96", "--windows=4", "--against", CHECKPOINTS / name, "--json"]
        distances.append(succeed([BINARY, "eval", output, *scoring])["kl"])
    assert distances[0] > 1.5 * distances[1] > 4 * distances[2], distances


@pytest.mark.parametrize("backend", ["cuda", "wgpu"])
def test_a_gpu_calibrates_as_well_and_runs_int8(tmp_path, backend, gpu_environment):
    (text := tmp_path / "text.txt").write_text(TEXT)
    flags = ["--calib-dataset", text, "--calib-samples=1", "--calib-seqlen=400"]
    on_gpu = succeed(command(tmp_path / "gpu", *flags, "--backend", backend), **gpu_environment)
    on_cpu = quantize(tmp_path / "cpu", *flags, "--backend=cpu")
    assert on_gpu["perplexity_before"] == pytest.approx(on_cpu["perplexity_before"], rel=0.005)
    assert on_gpu["kl"] == pytest.approx(on_cpu["kl"], rel=0.25)
    quantize(tmp_path / "int8", "--w-bits=8")
    question = [BINARY, "run", tmp_path / "int8", "What is the capital of France?", "--json", "--backend", backend]
    assert succeed(question, **gpu_environment)["text"] == PARIS


def test_the_report_agrees_with_eval_and_is_saved(tmp_path):
    report = quantize(output := tmp_path / "out", "--calib-samples=0")
    passage = CHECKPOINTS.parents[1] / "quantize/src/text/passage.txt"
    scores = succeed([BINARY, "eval", output, "--text", passage, "--windows=1", "--against", DENSE, "--json"])
    ours = [report["perplexity_after"], report["kl"], report["top1"]]
    assert ours == pytest.approx([scores["perplexity"], scores["kl"], scores["top1"]], rel=1e-4)
    assert json.loads((output / "quantization_report.json").read_text()) == report


def test_a_seed_fixes_every_byte_on_any_number_of_threads(tmp_path):
    for name, flags in {"a": ["--threads=1"], "b": ["--threads=3"], "c": ["--seed=1"]}.items():
        quantize(tmp_path / name, *SMALL, *flags)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert weights(tmp_path / "a") != weights(tmp_path / "c")


@pytest.mark.parametrize("flags", [[*SMALL, "--w-sym"], ["--w-sym", "--calib-samples=0"], SMALL, ["--w-bits=8"]])
def test_dead_channels_and_flat_groups_give_finite_scales(tmp_path, flags):
    model = shutil.copytree(DENSE, tmp_path / "model")
    dense = load_file(model / "model.safetensors")
    dense["model.layers.0.input_layernorm.weight"][:70] = 0
    dense["model.layers.0.mlp.up_proj.weight"][:128] = 0
    dense["model.layers.1.self_attn.o_proj.weight"][:] = 0.01
    save_file(dense, model / "model.safetensors")
    assert quantize(tmp_path / "out", *flags, model=model)["kl"] < 1
    for name, array in tensors(tmp_path / "out").items():
        assert np.isfinite(array).all()
        assert not ("--w-sym" in flags and name.endswith("qzeros")) or (array.view(np.uint8) == 0x88).all()
