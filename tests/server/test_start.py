"""The step that the server runs before it calls itself healthy."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from running import BINARY, CHECKPOINTS, Server
from safetensors.numpy import load_file, save_file


def failure(model, *flags, **env):
    """The last words of a server that must not start."""
    command = [BINARY, "serve", model, "--port=0", *flags]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | env)
    assert outcome.returncode == 1 and "serving" not in outcome.stderr, outcome.stderr
    assert "failed its first step" in outcome.stderr
    return outcome.stderr.splitlines()[-1]


def test_a_model_that_overflows_in_every_step_is_not_served(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "qwen2-yarn-f32", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    # A weight that is not finite would be refused as it loads.
    tensors["model.norm.weight"] = np.full_like(tensors["model.norm.weight"], 3e38)
    save_file(tensors, folder / "model.safetensors")
    assert "NaN" in failure(folder, "--backend=cpu")


@pytest.mark.parametrize(("fault", "words"), [("FAIL", "CUDA_ERROR_ILLEGAL_ADDRESS"), ("HANG", "raise --step-timeout")])
def test_a_device_that_fails_its_first_launch_is_not_served(fault, words):
    driver = {"LD_LIBRARY_PATH": os.environ["HALFBYTE_STAND_IN_DRIVER"], f"HALFBYTE_SIM_{fault}_LAUNCH": "1"}
    flags = ["--backend=cuda", "--cache-max-entry-count=16", "--step-timeout=3"]
    assert words in failure(CHECKPOINTS / "qwen2-awq", *flags, **driver)


def test_the_first_step_leaves_no_trace():
    with Server("--cache-max-entry-count=1") as server:
        lines = [line for line in server.call("/metrics").text.splitlines() if not line.startswith("#")]
        assert [line for line in lines if float(line.split()[-1])] == ["halfbyte_kv_cache_capacity_tokens 64"]
        # A prompt that starts as that step did finds nothing, and has the whole cache.
        usage = server.complete("Hello" + " a" * 40, max_tokens=64, extra_body={"ignore_eos": True}).usage
        assert (usage.prompt_tokens_details.cached_tokens, usage.total_tokens) == (0, 64)
