"""lmdeploy's own `APIClient`. Its defaults sample, at a temperature that the model's certainty outweighs."""

import importlib
import importlib.util
import sys

import pytest
from errands import ANSWER, MODEL, QUESTION, assert_streamed


@pytest.fixture
def client(url, monkeypatch):
    # The package's `__init__` imports its engines, and with them torch. The client needs neither, so that is not run.
    monkeypatch.setitem(sys.modules, "lmdeploy", importlib.util.module_from_spec(importlib.util.find_spec("lmdeploy")))
    return importlib.import_module("lmdeploy.serve.openai.api_client").APIClient(url, "key")


def test_a_chat_is_answered_whole_and_streamed(client):
    assert client.available_models == [MODEL]
    [whole] = client.chat_completions_v1(MODEL, [{"role": "user", "content": QUESTION}])
    assert whole["choices"][0]["message"]["content"] == ANSWER
    chunks = client.chat_completions_v1(MODEL, QUESTION, stream=True)
    assert_streamed(chunk["choices"][0]["delta"].get("content") for chunk in chunks)


def test_a_prompt_that_the_server_encoded_is_completed(client):
    prompt, _ = client.encode(QUESTION, do_preprocess=True)
    [whole] = client.completions_v1(MODEL, prompt)
    assert whole["choices"][0]["text"] == ANSWER
