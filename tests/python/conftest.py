import halfbyte
import pytest
from support import CHECKPOINTS, ROOMY, TINY


@pytest.fixture(scope="module")
def model():
    with halfbyte.load(TINY, backend="cpu", session_len=ROOMY) as model:
        yield model


@pytest.fixture(scope="module")
def pipe():
    with halfbyte.pipeline(TINY, backend="cpu") as pipe:
        yield pipe


@pytest.fixture
def seer():
    with halfbyte.pipeline(CHECKPOINTS / "internvl2-awq", backend="cpu") as pipe:
        yield pipe
