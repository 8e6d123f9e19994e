"""What running the server as a service needs: its log, ids, probes, metrics and unit."""

import json
import os
import random
import re
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest
from running import BINARY, CHAT, CHECKPOINTS, ENDLESS, FRANCE, PARIS, ROOMY, TEXT, Client, Server, eventually, schema

UNIT = Path(__file__).parents[2] / "deploy/halfbyte.service"
SECRET = "swordfish"


def logged(server, response):
    mark = f" id={response.headers['x-request-id']} "
    eventually(lambda: any(mark in line for line in server.log))
    return next(line for line in server.log if mark in line).rstrip("\n")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def health(client):
    try:
        return client.call("/health").status
    except ConnectionError:
        return None


@contextmanager
def started(command, **options):
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("request_", "ending"),
    [
        (["/v1/chat?key=secret"], ' - 404 id=* ms=* method=GET path="/v1/chat" cause="there is no such route; *"'),
        ([CHAT], f' {CHAT} 405 * method=GET path="{CHAT}" cause="this route takes another method"'),
        ([TEXT, {}], ' 400 * method=POST * cause="`prompt` is required"'),
        ([CHAT, {"messages": FRANCE, "top_p": 2}], ' cause="`top_p` is 2; it must be from 0 to 1"'),
        ([CHAT, {"messages": FRANCE, "model": "other"}], ' cause="`model` cannot be used: model_not_found"'),
        ([CHAT, {"messages": "word " * 5000}], ' cause="the prompt has * the prompt is too long; *"'),
        (["/v1/messages", b"{"], ' path="/v1/messages" cause="the body is not JSON*"'),
        (['/a%0Ab"\\'], ' path="/a%0Ab\\"\\\\" cause=*'),
        (["/" + "x" * 5000], f' path="/{"x" * 127}..." cause=*'),
    ],
)
def test_a_failed_requests_line_has_its_method_path_and_cause(tiny, request_, ending):
    line = logged(tiny, tiny.call(*request_))
    assert re.search(re.escape(ending).replace(r"\*", ".*") + "$", line), line


def spoiled(value, chance):
    """`value` with the secret in place of one part, or of one key."""
    if not isinstance(value, (dict, list)) or not value or chance.random() < 0.15:
        return chance.choice([SECRET, [SECRET], {"type": SECRET}, f"http://{SECRET}.invalid/"])
    copy = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(value[key], chance)
    return copy


def test_no_refusal_brings_the_requests_text_into_the_log(tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("{% if messages[0].role != 'user' %}{{ raise_exception(messages[0].content) }}{% endif %}Hi")
    parts = [{"type": "text", "text": SECRET}, {"type": "image_url", "image_url": {"url": f"data:,{SECRET}"}}]
    said = [{"role": "user", "content": parts[:1]}]
    shape = {"type": "object", "properties": {SECRET: {"type": "string", "pattern": "a"}}, "required": [SECRET]}
    tool = {"name": "f", "parameters": shape}
    bodies = [
        (CHAT, {"messages": [{"role": "system", "content": SECRET}]}),
        (CHAT, {"messages": [{"role": "user", "content": parts}]}),
        (CHAT, {"messages": said, "model": "tiny", "stop": ["a"], "seed": 1, **schema(shape)}),
        (CHAT, {"messages": said, "tools": [{"type": "function", "function": tool}], "tool_choice": "required"}),
        (TEXT, {"prompt": [[1, 2]], "logit_bias": {"1": 1}}),
        ("/v1/messages", {"messages": said, "system": "a", "thinking": {"type": "disabled"}}),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": SECRET}], "previous_response_id": None}),
    ]
    chance = random.Random(0)
    with Server("--chat-template", template, "--max-tokens=1", model="internvl2-awq") as server:
        answers = [server.call(path, body) for path, body in bodies]
        for path, body in chance.choices(bodies, k=500):
            key = chance.choice(list(body))
            answers.append(server.call(path, body | {key: spoiled(body[key], chance)}))
        eventually(lambda: sum(" id=" in line for line in server.log) == len(answers))
    assert sum(SECRET in answer.text and answer.status >= 400 for answer in answers) > 50
    assert not [line for line in server.log if SECRET in line]


def test_a_well_formed_request_id_is_kept_but_names_nothing_stored(tiny):
    for own in ["7f3c1d2e-0b1a-4c5d-8e9f-001122334455", "Root=1-67891233-abcdef", "x" * 128]:
        response = tiny.call("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, x_request_id=own)
        assert response.headers["x-request-id"] == own and " 200 " in logged(tiny, response)
        assert own not in response.text
    refused = tiny.call("/v1/messages", {}, x_request_id="mine")
    assert json.loads(refused.text)["request_id"] == refused.headers["request-id"] == "mine"
    for malformed in ["", "two words", 'a"b', "x" * 129, "caf\xe9"]:
        assert re.fullmatch("[0-9a-f]{16}", tiny.call("/v1/models", x_request_id=malformed).headers["x-request-id"])


def test_in_json_every_line_is_an_object():
    client = Client(free_port())
    flags = ["--backend=cpu", f"--port={client.port}", "--model-name=tiny", "--log-format=json", "--dtype=auto"]
    with started([BINARY, "serve", CHECKPOINTS / "qwen2-awq", *flags]) as process:
        eventually(lambda: health(client) == 200)
        usage = client.chat(extra_headers={"x-request-id": "good"}, extra_body={"odd": 1}).usage
        client.call("/nowhere", x_request_id="bad")
        process.terminate()
        lines = [json.loads(line) for line in process.stderr]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    warnings = [line["message"].split()[0] for line in lines if line["level"] == "warning"]
    assert warnings == ["--dtype", "ignoring", "request"]
    by_id = {line.get("id"): line for line in lines}
    good = {"level": "info", "route": CHAT, "status": 200, "prompt": usage.prompt_tokens}
    bad = {"method": "GET", "path": "/nowhere", "status": 404}
    assert good.items() <= by_id["good"].items() and bad.items() <= by_id["bad"].items()
    assert "no such route" in by_id["bad"]["cause"]

    failed = subprocess.run([BINARY, "serve", "/no/such", "--port=0", "--log-format=json"], capture_output=True)
    assert json.loads(failed.stderr)["level"] == "error"


def test_while_loading_health_is_503_and_requests_wait(tmp_path):
    # The load waits until this pipe is written.
    template = tmp_path / "template.jinja"
    os.mkfifo(template)
    client = Client(free_port())
    flags = ["--backend=cpu", f"--port={client.port}", "--model-name=tiny", "--chat-template", template]
    with started([BINARY, "serve", CHECKPOINTS / "qwen2-awq", *flags]):
        eventually(lambda: health(client))
        early = client.send(CHAT, {"messages": FRANCE})
        probe = client.call("/health")
        assert (probe.status, probe.headers["retry-after"]) == (503, "1") and "loading" in probe.text
        template.write_text("{{ messages[0].content }}")
        assert (early.getresponse().status, health(client)) == (200, 200)


def test_version_is_the_programs_and_needs_no_key():
    with Server("--api-keys=key") as server:
        version = json.loads(server.call("/version").text)["version"]
    assert subprocess.check_output([BINARY, "--version"], text=True) == f"halfbyte {version}\n"


def test_metrics_tell_the_wait_in_the_queue_from_the_latency_and_count_finish_reasons():
    with Server(ROOMY, "--max-batch-size=1") as server, ThreadPoolExecutor() as pool:
        server.answer()
        server.chat(max_tokens=2, n=2)
        server.call("/v1/models")
        server.await_metric("request_latency_seconds_count", 2)
        assert 0 < server.metric("request_queue_time_seconds_sum") < server.metric("time_to_first_token_seconds_sum")
        assert server.metric("time_to_first_token_seconds_sum") < server.metric("request_latency_seconds_sum")

        endless = server.send(CHAT, ENDLESS)
        server.await_metric("request_queue_time_seconds_count", 3)
        queued = pool.submit(server.answer)
        server.await_metric("sequences_waiting", 1)
        before = server.metric("request_queue_time_seconds_sum"), server.metric("time_per_output_token_seconds_sum")
        eventually(lambda: server.metric("time_per_output_token_seconds_sum") > before[1] + 1)
        endless.close()
        assert queued.result() == PARIS and server.metric("request_queue_time_seconds_sum") > before[0] + 0.5
        for reason, count in {"stop": 2, "length": 2, "abort": 1}.items():
            server.await_metric(f'sequences_finished_total{{reason="{reason}"}}', count)


def test_systemd_accepts_the_unit_and_its_command_serves(tmp_path):
    # `verify` wants the program to exist.
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/usr/local/bin/halfbyte", str(Path(BINARY).resolve())))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0 and UNIT.name not in verdict.stderr, verdict.stderr

    client = Client(free_port())
    command = re.search("^ExecStart=(.*)", unit.read_text(), re.MULTILINE)[1]
    command = command.replace("${MODEL}", shlex.quote(str(CHECKPOINTS / "qwen2-awq")))
    with started(shlex.split(command.replace("$FLAGS", f"--backend cpu --port {client.port}"))) as process:
        eventually(lambda: health(client) == 200)
        process.terminate()
        assert process.wait() == 0
