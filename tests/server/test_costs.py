"""What requests may cost in memory, address space and work for a client that has left."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from running import CHAT, FRANCE, PARIS, ROOMY, TEXT, Server, eventually, schema

MANY = {"n": 128, "ignore_eos": True}
# Each lists about 160,000 log-probabilities, with the count of its scored tokens.
SCORED = {
    "chat": (CHAT, {**MANY, "messages": FRANCE, "max_tokens": 60, "logprobs": True, "top_logprobs": 20}, 128 * 60),
    "echo": (TEXT, {**MANY, "prompt": [5] * 60, "max_tokens": 1, "logprobs": 20, "echo": True}, 128 * 61),
}


def scored_tokens(answer):
    lists = (choice["logprobs"] or {} for choice in answer["choices"])
    return sum(len(logprobs.get("content") or logprobs.get("tokens") or []) for logprobs in lists)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", SCORED)
def test_log_probabilities_take_little_memory_however_late_they_are_read(kind, stream):
    path, body, tokens = SCORED[kind]
    with Server() as server:
        # This brings in the code and the cache that the request will use.
        server.call(path, {**body, "logprobs": None, "top_logprobs": None})
        before, generated = server.peak_megabytes(), server.metric("output_tokens_total")
        connection = server.send(path, {**body, "stream": stream})
        server.await_metric("output_tokens_total", 2 * generated)
        text = connection.getresponse().read().decode()
        assert server.peak_megabytes() - before < 12
    answers = text.removesuffix("\n\ndata: [DONE]\n\n").split("\n\n") if stream else [text]
    assert sum(scored_tokens(json.loads(answer.removeprefix("data: "))) for answer in answers) == tokens


def ticks_once_idle(server):
    while True:
        before = server.cpu_ticks()
        time.sleep(0.3)
        if server.cpu_ticks() == before:
            return before


PROMPTS = ["12.5,3041,7\n" * 150] * 128
# The last prompt is refused, so that all the work of the request is tokenizing.
LISTS = {TEXT: {"prompt": [*PROMPTS[1:], ""]}, f"{TEXT}/render": {"prompt": PROMPTS}, "/v1/encode": {"input": PROMPTS}}


@pytest.mark.parametrize("path", LISTS)
def test_a_list_is_not_tokenized_for_a_client_that_left(path):
    with Server(ROOMY) as server:
        start = server.cpu_ticks()
        server.call(path, LISTS[path])
        whole = server.cpu_ticks() - start
        connection = server.send(path, LISTS[path])
        eventually(lambda: server.cpu_ticks() > start + 1.2 * whole)
        connection.close()
        assert ticks_once_idle(server) < start + 1.7 * whole


def test_64_requests_at_once_fit_in_4_gb_of_address_space_20_times_running():
    # These are the threads, and glibc's default number of arenas, on a machine with 64 cores.
    with Server("--backend=cpu", "--threads=64", plain=True, ulimit="-v 4000000", MALLOC_ARENA_MAX="512") as server:

        def ask(at):
            fields = [{}, schema({"const": PARIS[:3]}), {"user": "a" * 100_000}, {"stream": True}][at % 4]
            return server.call(CHAT, {"messages": FRANCE, "max_tokens": 1, **fields}).status

        with ThreadPoolExecutor(64) as pool:
            for _ in range(20):
                assert list(pool.map(ask, range(64))) == [200] * 64


def test_the_room_for_images_cannot_be_filled_with_values():
    with Server(model="internvl2-awq") as server:
        start = b'{"messages": "Hello", "max_tokens": 1, "metadata": '
        # Commas and escaped quotes in a text are no values.
        assert server.call(CHAT, start + b'"\\"' + b"," * 12_000_000 + b'"}').status == 200
        refusal = server.call(CHAT, start + b"[" + b"0," * 12_000_000 + b"0]}")
        assert refusal.status == 413 and "JSON values" in refusal.text
        assert server.peak_megabytes() < 300
