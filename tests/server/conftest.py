import pytest
from running import Server


@pytest.fixture(scope="session")
def tiny():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def thinker():
    with Server(model="qwen3-awq") as server:
        yield server
