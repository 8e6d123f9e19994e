"""Adapters are chosen by a request's `model`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from running import BINARY, CHAT, CHECKPOINTS, FRANCE, PARIS, Server, expected
from test_batch import Job, request, text

ADAPTER = f"--adapters=tuned={CHECKPOINTS / 'qwen2-lora'}"
TUNED = expected("qwen2-lora")["chats"][0]["text"]


@pytest.fixture(scope="module")
def adapted():
    with Server(ADAPTER) as server:
        yield server


def test_requests_in_one_batch_get_the_model_that_each_names(adapted):
    def ask(name):
        answer = adapted.client.chat.completions.create(model=name, messages=FRANCE)
        return answer.model, answer.choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, ["tuned", "tiny"] * 4)) == [("tuned", TUNED), ("tiny", PARIS)] * 4
    assert json.loads(adapted.call(CHAT, {"messages": FRANCE}).text)["choices"][0]["message"]["content"] == PARIS


def test_every_api_takes_an_adapters_name(adapted):
    chunks = list(adapted.client.chat.completions.create(model="tuned", messages=FRANCE, stream=True))
    assert {chunk.model for chunk in chunks} == {"tuned"}
    response = adapted.client.responses.create(model="tuned", input=FRANCE)
    assert (response.model, response.output_text) == ("tuned", TUNED)
    message = json.loads(adapted.call("/v1/messages", {"model": "tuned", "messages": FRANCE, "max_tokens": 50}).text)
    assert (message["model"], message["content"][0]["text"]) == ("tuned", TUNED)


def test_adapters_are_listed_under_their_parent(adapted):
    assert [(card.id, card.parent) for card in adapted.client.models.list()] == [("tiny", None), ("tuned", "tiny")]
    unknown = adapted.call(CHAT, {"model": "other", "messages": FRANCE})
    assert unknown.status == 404 and "tuned" in unknown.text


def test_an_adapter_may_not_have_the_models_name():
    command = [BINARY, "serve", CHECKPOINTS / "qwen2-awq", "--port=0", "--backend=cpu", "--model-name=tuned", ADAPTER]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert outcome.returncode == 1 and "both called `tuned`" in outcome.stderr


def test_a_batchs_requests_choose_and_its_prompts_get_the_first_adapter(tmp_path):
    lines = [request(name, model=name, messages=FRANCE) for name in ["tuned", "gpt-4o"]]
    assert [text(record) for record in Job(tmp_path, lines, ADAPTER).run()] == [TUNED, PARIS]
    (tmp_path / "out.jsonl").unlink()
    assert [text(record) for record in Job(tmp_path, [FRANCE[0]["content"]], ADAPTER, name="in.txt").run()] == [TUNED]
