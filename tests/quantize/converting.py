"""Runs `halfbyte quantize`, and looks at what it leaves."""

import json
import os
import subprocess
from pathlib import Path

from running import BINARY, CHECKPOINTS

DENSE = CHECKPOINTS / "qwen2-f16"
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
SMALL = ["--calib-samples=4", "--calib-seqlen=128"]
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
