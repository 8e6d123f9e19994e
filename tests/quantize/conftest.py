import os

import pytest


@pytest.fixture
def gpu_environment():
    """The simulated card beside lavapipe, both of which `cargo xtask test` sets up."""
    libraries = f"{os.environ['HALFBYTE_STAND_IN_DRIVER']}:{os.environ['LD_LIBRARY_PATH']}"
    return {"LD_LIBRARY_PATH": libraries, "CUDA_VISIBLE_DEVICES": "0"}
