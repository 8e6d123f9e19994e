"""Bad requests get a quick error in OpenAI's shape, and the server goes on."""

import json
import random
import subprocess

import openai
import pytest
from running import (
    BINARY,
    CHAT,
    CHECKPOINTS,
    ENDLESS,
    FRANCE,
    PARIS,
    ROOMY,
    TEXT,
    Server,
    chain,
    eventually,
    expected,
    schema,
)

TOOLS = expected()["chats"][5]["tools"]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


BAD_CHATS = [
    ("messages", {"messages": []}),
    ("messages", {"messages": "word " * 5000}),
    ("messages", {"messages": "x" * 7_000_000}),
    ("messages[0]", {"messages": [3]}),
    ("messages[0].role", {"messages": [{"role": "robot", "content": ""}]}),
    ("messages[0].content", {"messages": [{"role": "user"}]}),
    ("messages[0].content[0].type", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    ("messages[0].tool_calls[0].function", {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}),
    ("messages[0].content[0].type", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}),
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "hot"}),
    ("top_p", {"top_p": 1e300}),
    ("max_tokens", {"max_tokens": -2}),
    ("stop_token_ids", {"stop_token_ids": [10**6]}),
    ("stop_token_ids", {"stop_token_ids": [1] * 1025}),
    ("reasoning_effort", {"reasoning_effort": "some"}),
    ("continue_final_message", {"continue_final_message": True, "add_generation_prompt": True}),
    ("messages", {"continue_final_message": True, **schema({})}),
    ("tools[0].function.name", {"tools": [{"function": {"name": ""}}]}),
    ("tools[0].function.parameters", {"tools": [{"function": {"name": "f", "parameters": nested(60)}}]}),
    ("n", {"n": 0}),
    ("n", {"n": 10**9}),
    ("seed", {"seed": 0.5}),
    ("stop", {"stop": ["x"] * 65}),
    ("stop", {"stop": "x" * 257}),
    ("logit_bias", {"logit_bias": {"485": 1}}),
    ("logit_bias", {"logit_bias": {"1": 101}}),
    ("top_logprobs", {"top_logprobs": 3}),
    ("top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    ("tools[0].type", {"tools": [{"type": "custom"}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}),
    ("response_format.type", {"response_format": {"type": "xml"}}),
    ("response_format", schema({"type": "string", "pattern": r"(a)\1"})),
    ("response_format", schema({"type": "integer", "minimum": 2, "maximum": 1})),
    ("response_format", schema({"$ref": "file:///schema.json"})),
    ("response_format.json_schema.schema", schema(nested(60))),
    ("response_format.json_schema.schema", schema(chain(6000))),
    ("response_format.json_schema.schema", schema({"properties": dict.fromkeys(map(str, range(257)), True)})),
    ("ignore_eos", {"ignore_eos": True, **schema({})}),
    *[
        (name, {name: ["audio"]})
        for name in ["audio", "modalities", "functions", "web_search_options", "guided_choice"]
    ],
]
BAD_COMPLETIONS = [
    ("prompt", {"prompt": None}),
    ("prompt", {"prompt": ""}),
    ("prompt", {"prompt": []}),
    ("prompt", {"prompt": [10**6]}),
    ("prompt", {"prompt": ["a"] * 100, "n": 2}),
    ("suffix", {"suffix": "end"}),
    ("best_of", {"best_of": 2, "stream": True}),
]


def error_of(response):
    error = json.loads(response.text)["error"]
    assert sorted(error) == ["code", "message", "param", "type"] and len(error["message"]) < 1000
    return response.status, error["param"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_a_400_that_names_it(tiny, stream):
    for path, base, cases in [(CHAT, {"messages": FRANCE}, BAD_CHATS), (TEXT, {"prompt": "a"}, BAD_COMPLETIONS)]:
        for param, fields in cases:
            response = tiny.call(path, {**base, "stream": stream, **fields})
            assert response.status == 400 and error_of(response) == (400, param), (param, response.text[:500])
    assert tiny.answer() == PARIS


def test_a_bad_body_route_or_model_has_its_status(tiny):
    for body in [b"", b"{", b"[]", b'{"messages": "\xff"}', b'{"a":' + b"[" * 100_000]:
        assert error_of(tiny.call(CHAT, body)) == (400, None)
    assert error_of(tiny.call(CHAT, b"", Content_Length="9000000"))[0] == 413
    assert error_of(tiny.call("/v1/audio/speech", {}))[0] == 404
    assert error_of(tiny.call(CHAT))[0] == 405
    assert error_of(tiny.call("/v1/models/%ff")) == (404, "model")
    with pytest.raises(openai.NotFoundError, match="only the model `tiny`"):
        tiny.client.chat.completions.create(model="gpt-4", messages=FRANCE)
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny.chat("word " * 5000)
    assert refusal.value.code == "context_length_exceeded" and "prompt is too long" in refusal.value.message


def test_a_byte_order_mark_names_the_encoding_and_damaged_text_is_refused(tiny):
    body = json.dumps({"prompt": "Zürich 🙂", "echo": True, "max_tokens": 0}, ensure_ascii=False)
    for encoding in ["utf-8", "utf-16-le", "utf-16-be"]:
        assert json.loads(tiny.call(TEXT, f"\ufeff{body}".encode(encoding)).text)["choices"][0]["text"] == "Zürich 🙂"
    for damaged, words in [(body.encode("cp1252", "replace"), "UTF-8;"), (body.encode("utf-16") + b" ", "UTF-16LE;")]:
        response = tiny.call(TEXT, damaged)
        assert error_of(response) == (400, None) and f"not valid {words}" in response.text


def test_every_refusal_reaches_a_client_that_sends_before_it_reads():
    # No socket's buffers hold this much, so the client is still sending when it is refused.
    large, key = bytes(32 << 20), {"Authorization": "Bearer key"}
    with Server(ROOMY, "--max-concurrent-requests=1", "--api-keys=key") as server:
        for status, request, headers in [
            (401, (CHAT, large), {}),
            (403, (CHAT, large), {**key, "Origin": "https://app.example"}),
            (404, ("/v1/audio/speech", large), key),
            (405, (CHAT, large, "PUT"), key),
            (413, (CHAT, large), key),
            (413, (CHAT, iter([large])), key),
        ]:
            response = server.call(*request, **headers)
            assert (error_of(response)[0], response.headers["connection"]) == (status, "close")
        assert server.call(CHAT, large, Cookie="a" * 200_000).status == 431
        running = server.send(CHAT, ENDLESS, **key)
        server.await_metric("sequences_running", 1)
        assert error_of(server.call(CHAT, large, **key))[0] == 429
        running.close()


def test_a_refused_client_cannot_send_for_ever():
    with Server("--client-timeout=0.5") as server, server.socket() as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {10**15}\r\n\r\n".encode())
        assert client.recv(99).startswith(b"HTTP/1.1 413")
        with pytest.raises(ConnectionError):
            eventually(lambda: client.sendall(bytes(1000)))


def test_no_mix_of_fields_and_values_is_a_server_error(tiny):
    names = sorted({name for _, fields in BAD_CHATS + BAD_COMPLETIONS for name in fields} | {"echo", "top_k", "min_p"})
    values = [None, True, 0, 1, 2, -1, 1e-40, 2**64, "", "a", "\0", [], [1], [[]], ["a"], {}, {"1": 100}, TOOLS]
    chance = random.Random(0)
    for _ in range(1500):
        path, base = chance.choice([(CHAT, {"messages": FRANCE}), (TEXT, {"prompt": "a"})])
        fields = {name: chance.choice(values) for name in chance.sample(names, 2)}
        assert tiny.call(path, {**base, **fields, "max_completion_tokens": 2}).status in [200, 400], fields


def test_bad_flags_are_refused_by_name(tiny):
    cases = [
        (["--quant-policy", "4"], 2, "--quant-policy 4 is not supported"),
        (["--adapters", "a=b", "c"], 2, "--adapters c"),
        (["--dp=2"], 2, "--dp 2"),
        (["--api-keys", ""], 2, "is empty"),
        (["--allow-origins", "example.com"], 2, "like https://"),
        (["--cache-max-entry-count=1.5"], 2, "between 0 and 1"),
        (["--port=0", "--cache-max-entry-count=2", "--session-len=999"], 1, "there is room for 128"),
        (["--port=0", "--chat-template=nowhere.jinja"], 1, "nowhere.jinja"),
        (["--port=0", "--model-format=hf"], 1, "the tensors are `awq`"),
        ([f"--port={tiny.port}"], 1, "cannot listen on 127.0.0.1"),
    ]
    for flags, code, words in cases:
        command = [BINARY, "serve", CHECKPOINTS / "qwen2-awq", "--backend=cpu", *flags]
        outcome = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert outcome.returncode == code and words in outcome.stderr, outcome.stderr
