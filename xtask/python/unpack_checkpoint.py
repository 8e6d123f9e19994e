"""Makes a dense f16 folder of a 4-bit one, for families whose tiny checkpoints are only quantized.

unpack_checkpoint.py SOURCE FOLDER
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize
from safetensors.numpy import save_file

Array = NDArray[Any]

SHIFTS = 4 * np.arange(8)
AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7])
DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I32": "<i4", "I64": "<i8"}


def read_tensors(folder: Path) -> dict[str, Array]:
    """numpy has no bf16, so that becomes f32."""
    tensors: dict[str, Array] = {}
    for file in folder.glob("*.safetensors"):
        for name, stored in deserialize(file.read_bytes()):  # type: ignore[no-untyped-call]
            array = np.frombuffer(stored["data"], DTYPES[stored["dtype"]]).reshape(stored["shape"])
            tensors[name] = (array.astype("<u4") << 16).view("<f4") if stored["dtype"] == "BF16" else array
    return tensors


def along_rows(words: Array, shifts: Array) -> Array:
    levels: Array = (words[:, :, None] >> shifts & 15).reshape(len(words), -1)
    return levels


def take_levels(tensors: dict[str, Array], module: str) -> tuple[Array, Array, Array]:
    """Removes a module's tensors. Returns its levels, zero points and scales, with a column for each output."""
    if f"{module}.weight_packed" in tensors:
        del tensors[f"{module}.weight_shape"]
        scales = tensors.pop(f"{module}.weight_scale").T
        packed_zeros = tensors.pop(f"{module}.weight_zero_point", None)
        zeros = np.full(scales.shape, 8) if packed_zeros is None else along_rows(packed_zeros.T, SHIFTS)
        return along_rows(tensors.pop(f"{module}.weight_packed"), SHIFTS).T, zeros, scales
    words, zeros, scales = (tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    if tensors.pop(f"{module}.g_idx", None) is None:
        return along_rows(words, AWQ_SHIFTS), along_rows(zeros, AWQ_SHIFTS), scales
    return along_rows(words.T, SHIFTS).T, along_rows(zeros, SHIFTS) + 1, scales


def unpack(source: Path, folder: Path) -> dict[str, Array]:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = read_tensors(source)
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith((".qweight", ".weight_packed"))]:
        levels, zeros, scales = take_levels(tensors, module)
        group = np.arange(len(levels)) // (len(levels) // len(scales))
        tensors[f"{module}.weight"] = ((levels - zeros[group]) * scales[group]).T
    tensors = {name: array.astype(np.float16, order="C") for name, array in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    for fields in (config, config.get("llm_config", {})):
        fields.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


if __name__ == "__main__":
    unpack(Path(sys.argv[1]), Path(sys.argv[2]))
