import json

import pytest
from running import CHECKPOINTS, Server


@pytest.fixture(scope="session")
def tiny():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def thinker():
    with Server(model="qwen3-awq") as server:
        yield server


@pytest.fixture(scope="session")
def rethinker(tmp_path_factory):
    """The same, with a template that shows earlier thinking, which its own drops."""
    own = json.loads((CHECKPOINTS / "qwen3-awq/tokenizer_config.json").read_bytes())["chat_template"]
    template = tmp_path_factory.mktemp("rethinker") / "template.jinja"
    template.write_text("{% for message in messages %}{{ message.reasoning_content or '' }}{% endfor %}" + own)
    with Server(f"--chat-template={template}", model="qwen3-awq") as server:
        yield server
