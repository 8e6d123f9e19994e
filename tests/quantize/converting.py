"""Runs `halfbyte quantize`, and looks at what it leaves."""

import contextlib
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

from running import BINARY, CHECKPOINTS
from safetensors.numpy import load_file, save_file

DENSE = CHECKPOINTS / "qwen2-f16"
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
SMALL = ["--calib-samples=4", "--calib-seqlen=128"]
INT8 = "--w-bits=8"
UNFINISHED = ".halfbyte-unfinished"
REPORT = "quantization_report.json"
INDEX = "model.safetensors.index.json"
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "", "NO_PROXY": "127.0.0.1"}


def command(output, *flags, model=DENSE):
    return [BINARY, "quantize", model, "-o", output, "--json", *flags]


def attempt(arguments, **env):
    result = subprocess.run(arguments, capture_output=True, text=True, env=ENVIRONMENT | env, check=False)
    assert "panicked" not in result.stderr
    return result


def succeed(arguments, **env):
    result = attempt(arguments, **env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def quantize(output, *flags, model=DENSE):
    return succeed(command(output, *flags, model=model))


def refused(arguments, *words, code=1, **env):
    result = attempt(arguments, **env)
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert all(word in result.stderr.split("error: ")[1] for word in words), result.stderr


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def weights(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith(".safetensors")}


def tensors(folder):
    return {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}


def loads(folder):
    return attempt([BINARY, "run", folder, "hi", "--max-tokens=1"]).returncode == 0


def deepened(folder, layers):
    """A copy of the dense model that repeats its second layer."""
    shutil.copytree(DENSE, folder)
    stored = tensors(folder)
    for layer in range(2, layers):
        stored |= {name.replace(".1.", f".{layer}."): x for name, x in stored.items() if ".1." in name}
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    return folder


@contextlib.contextmanager
def serving(handler):
    """Gives the server's address."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
