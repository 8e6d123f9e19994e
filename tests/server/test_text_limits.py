"""What a long text or a runaway chat template can cost the server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from running import BINARY, CHAT, CHECKPOINTS, FRANCE, TEXT, Server

TEXT_BYTES = 1_000_000
# For the body, its JSON, the normalized text, the ids and the reply. The `tokenizers` crate takes 100 to 400.
MAX_BYTES_PER_TEXT_BYTE = 40
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads the server's peak memory from /proc")


def peak_bytes(server):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10


def post(server, route, **fields):
    response = server.call(route, json.dumps(fields, ensure_ascii=False).encode())
    return response.status, json.loads(response.text)


def repeated(part):
    return part * (TEXT_BYTES // len(part.encode()))


# A byte-level tokenizer, a tokenizer.json with no words, and a tokenizer.model.
@needs_proc
@pytest.mark.parametrize(
    ("model", "special"), [("qwen2-awq", "<|im_end|>"), ("mistral-window", "</s>"), ("internlm2-awq", "</s>")]
)
def test_tokenizing_takes_a_small_multiple_of_the_text(model, special):
    # With one arena, what a request frees serves the next, whichever thread that gets.
    with Server(model=model, MALLOC_ARENA_MAX="1") as server:
        before = peak_bytes(server)
        for part in ["12.5,3041,7\n", "a", " ", "🌍", "你好", special]:
            status, reply = post(server, "/v1/encode", input=repeated(part))
            assert status == 200 and reply["length"] == len(reply["input_ids"]) > TEXT_BYTES / 20
            assert peak_bytes(server) - before < MAX_BYTES_PER_TEXT_BYTE * TEXT_BYTES, part


@needs_proc
def test_a_prompt_far_past_the_context_is_refused_early_and_still_rendered():
    digits = repeated("7")
    with Server("--session-len=131072", MALLOC_ARENA_MAX="1") as server:
        before = peak_bytes(server)
        for route, field in [(CHAT, "messages"), (TEXT, "prompt")]:
            status, reply = post(server, route, **{field: digits})
            assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "context_length_exceeded", field)
            assert "over 131072 tokens" in reply["error"]["message"]
        status, [reply] = post(server, f"{TEXT}/render", prompt=digits)
        assert status == 200 and len(reply["token_ids"]) == len(digits)
        assert peak_bytes(server) - before < MAX_BYTES_PER_TEXT_BYTE * TEXT_BYTES


def forever(body):
    return "{% set n = namespace(x='x') %}{% for _ in range(99999) %}" + body + "{% endfor %}"


RUNAWAYS = {
    "macro": ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    "loop": ("{% for x in [1] recursive %}{{ loop([x]) }}{% endfor %}", "recursion"),
    "nesting": (forever("{% set n.x = [n.x] %}") + "{{ n.x ~ '' }}", "nested"),
    "doubling": (forever("{% set n.x = n.x ~ n.x %}"), "MiB"),
    "sharing": (forever("{% set n.x = [n.x, n.x] %}") + "{{ n.x ~ '' }}", "MiB"),
    "output": (forever("{{ 'x' * 100000 }}"), "MiB"),
    "width": ("{{ '{:1000000000000}'.format(1) }}", "MiB"),
}


@needs_proc
def test_a_runaway_template_fails_its_request_and_the_server_lives(tmp_path):
    branches = (f"{{% if case == '{name}' %}}{body}{{% endif %}}" for name, (body, _) in RUNAWAYS.items())
    template = tmp_path / "runaway.jinja"
    template.write_text("".join(branches) + "{{ messages[0].content }}")
    with Server("--chat-template", template, MALLOC_ARENA_MAX="1") as server:
        for name, (_, cause) in RUNAWAYS.items():
            status, reply = post(server, CHAT, messages=FRANCE, chat_template_kwargs={"case": name})
            assert status == 400 and cause in reply["error"]["message"], name
            assert post(server, CHAT, messages=FRANCE, max_tokens=1)[0] == 200
        assert peak_bytes(server) < 500 << 20


def test_a_stack_deep_template_is_refused_at_the_start(tmp_path):
    template = tmp_path / "deep.jinja"
    template.write_text("{{ 'a'" + " ~ messages" * 200_000 + " }}")
    command = [BINARY, "serve", CHECKPOINTS / "qwen2-awq", "--backend=cpu", "--port=0", "--chat-template", template]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "deep.jinja" in done.stderr and "more than 500 operations" in done.stderr


def test_a_folders_stack_deep_template_fails_only_chats(tmp_path):
    for file in (CHECKPOINTS / "qwen2-awq").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "chat_template.jinja").write_text("{{ messages" + ".a" * 200_000 + " }}")
    with Server(model=tmp_path) as server:
        status, reply = post(server, CHAT, messages=FRANCE)
        assert status >= 400 and "more than 500 operations" in reply["error"]["message"]
        assert post(server, TEXT, prompt="Hello", max_tokens=1)[0] == 200
