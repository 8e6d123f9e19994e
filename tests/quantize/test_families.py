"""Families whose tiny checkpoints are published only in 4 bits, and so are unpacked first."""

import json
import shutil

import numpy as np
import pytest
from converting import SMALL, quantize, succeed
from running import BINARY, CHECKPOINTS, expected
from safetensors.numpy import load_file, save_file

SHIFTS = 4 * np.arange(8)
AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7])


def along_rows(words, shifts):
    return (words[:, :, None] >> shifts & 15).reshape(len(words), -1)


def unpacked(name, folder):
    shutil.copytree(CHECKPOINTS / name, folder)
    tensors = load_file(folder / "model.safetensors")
    for module in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        words, zeros, scales = (tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        if tensors.pop(f"{module}.g_idx", None) is None:
            levels, zeros = along_rows(words, AWQ_SHIFTS), along_rows(zeros, AWQ_SHIFTS)
        else:
            levels, zeros = along_rows(words.T, SHIFTS).T, along_rows(zeros, SHIFTS) + 1
        group = np.arange(len(levels)) // (len(levels) // len(scales))
        tensors[f"{module}.weight"] = ((levels - zeros[group]) * scales[group]).T.astype(np.float16, order="C")
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    for fields in (config, config.get("llm_config", {})):
        fields.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


@pytest.mark.parametrize("flags", [SMALL, ["--w-bits=8"]])
@pytest.mark.parametrize("name", ["internlm2-awq", "internvl2-awq", "qwen-vl-gptq"])
def test_answers_survive_and_vision_towers_stay_dense(tmp_path, name, flags):
    dense = unpacked(name, tmp_path / "dense")
    quantize(output := tmp_path / "out", *flags, model=tmp_path / "dense")
    ours = {key: array for file in output.glob("*.safetensors") for key, array in load_file(file).items()}
    tower = [key for key in dense if key.startswith(("vision_model", "mlp1", "transformer.visual"))]
    assert bool(tower) == ("vl" in name) and all((ours[key] == dense[key]).all() for key in tower)

    question = (
        ["What is this?", "--image", CHECKPOINTS / "images/wide.png"] if tower else ["What is the capital of France?"]
    )
    answer = succeed([BINARY, "run", output, *question, "--json", "--max-tokens=40"])
    assert answer["text"] == ("A red ellipse." if tower else expected(name)["chats"][0]["text"])
    assert any("linear int" in kernel for kernel in answer["kernels"])
