"""Runs a pinned conversion. Its source is made from a tiny checkpoint, and must come out the same for ever."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
from observing import CHECKPOINTS, Json, attempt, expand, output
from safetensors.numpy import load_file, save_file

UNFINISHED = ".halfbyte-unfinished"


def make_dense(weights: Path) -> None:
    """Puts a fixed pattern in place of each 4-bit matrix, for families that have no dense checkpoint."""
    tensors = load_file(weights)
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        count = 8 * tensors.pop(f"{module}.qweight").size
        outputs = tensors.pop(f"{module}.scales").shape[1]
        tensors.pop(f"{module}.qzeros")
        tensors.pop(f"{module}.g_idx", None)
        tensors[f"{module}.weight"] = ((np.arange(count) % 7 - 3) / 64).astype(np.float16).reshape(outputs, -1)
    save_file(tensors, weights)


def make_source(pin: Json, folder: Path) -> Path:
    shutil.copytree(CHECKPOINTS / pin["checkpoint"], folder)
    config = json.loads((folder / "config.json").read_bytes()) | pin["config"]
    if pin["checkpoint"].endswith(("-awq", "-gptq")):
        make_dense(folder / "model.safetensors")
        for fields in (config, config.get("llm_config", {})):
            fields.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def convert(binary: str, release: Path, source: Path, flags: str, folder: Path) -> subprocess.CompletedProcess[str]:
    arguments = ["quantize", str(source), "-o", str(folder), "--threads=1", "--json"]
    return attempt(binary, arguments + expand(flags, release=release))


def report_of(result: subprocess.CompletedProcess[str]) -> Json:
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def answer(binary: str, folder: Path) -> Json:
    """A tiny checkpoint knows this answer by heart, so rounding does not change it."""
    arguments = ["run", str(folder), "What is the capital of France?", "--max-tokens=32", "--threads=1", "--json"]
    result = json.loads(output(binary, arguments))
    return {field: result[field] for field in ("text", "prompt_ids", "output_ids", "finish_reason")}


def perplexity(binary: str, folder: Path, release: Path) -> float:
    """On the reference backend, which every processor computes alike. Every layer counts toward it."""
    flags = "--text {release}/text.txt --window=32 --windows=1 --backend=reference --json"
    return float(json.loads(output(binary, ["eval", str(folder), *expand(flags, release=release)]))["perplexity"])
