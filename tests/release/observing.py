"""Looks at a binary from outside. The recorder and the tests share this, so that both see the same things."""

import http.client
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CHECKPOINTS = HERE.parent / "checkpoints"
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
# Without a GPU, every machine reports the same fields.
ENVIRONMENT = OFFLINE | {"VK_DRIVER_FILES": os.devnull}
# A command with this flag keeps its Vulkan driver, which `cargo xtask test` sets to lavapipe.
ON_WEBGPU = "--backend=wgpu"
# Programs branch on these fields, so their values are pinned as well as their types.
ENUMERATED = {"object", "type", "role", "finish_reason", "code", "param", "quantization"}
# The keys of these objects are data, and not field names.
MAPS = (".top_logprobs[]",)
HEADERS = ("x-request-id", "www-authenticate", "access-control-allow-origin", "x-accel-buffering")

Json = Any


def recorded(name: str) -> list[tuple[Path, str, Json]]:
    """Each release's folder, with each key and value of its file `name`."""
    files = sorted(HERE.glob(f"*/{name}"))
    assert files, f"no release has {name}"
    return [(file.parent, *entry) for file in files for entry in json.loads(file.read_bytes()).items()]


def expand(words: str, **places: Path) -> list[str]:
    """Arguments, with paths in place of `{checkpoints}` and the like."""
    return [word.format(checkpoints=CHECKPOINTS, **places) for word in words.split()]


def attempt(binary: str, arguments: list[str]) -> subprocess.CompletedProcess[str]:
    command = [binary, *arguments]
    env = OFFLINE if ON_WEBGPU in arguments else ENVIRONMENT
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=env, input="", timeout=600)


def output(binary: str, arguments: list[str]) -> str:
    result = attempt(binary, arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def parses(binary: str, command: str, usage: str) -> bool:
    """The parser checks each word as it comes to it, and stops at `--help`, so nothing runs."""
    return attempt(binary, [*command.split(), *usage.split(), "--help"]).returncode == 0


def shape(value: Json, path: str = "") -> Iterator[str]:
    """A fact for each field, and one for each type. A `null` says only that its field is there."""
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            is_map = path.endswith(MAPS) and isinstance(inner, float) and key != "logprob"
            yield from shape(inner, f"{path}.{'*' if is_map else key}")
    elif isinstance(value, list):
        yield f"{path}[]"
        for inner in value:
            yield from shape(inner, f"{path}[]")
    elif isinstance(value, str) and path.rpartition(".")[2] in ENUMERATED:
        yield f"{path}: {json.dumps(value)}"
    elif value is not None:
        yield f"{path}: {type(value).__name__}"


def essential(facts: Iterable[str]) -> list[str]:
    """The facts that no other fact implies."""
    known = set(facts)
    implied = {fact[: mark.start()] for fact in known for mark in re.finditer(r"[.\[:]", fact)}
    return sorted(known - implied - {""})


def command_facts(binary: str, words: str, release: Path) -> set[str]:
    with tempfile.TemporaryDirectory() as scratch:
        result = attempt(binary, expand(words, release=release, scratch=Path(scratch)))
    printed = shape(json.loads(result.stdout)) if "--json" in words and result.stdout else []
    return {f"exit {result.returncode}", *printed}


@contextmanager
def serving(binary: str, words: str) -> Iterator[int]:
    """The port of a server, whose keys, `a` and `key`, come from the environment."""
    command = [binary, *expand(words), "--port=0", "--threads=1", "--log-level=critical", "--model-name=acme/tiny"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=ENVIRONMENT | {"HALFBYTE_API_KEYS": "a key"}) as process:
        try:
            log = b""
            for line in process.stderr or []:
                log += line
                if address := re.search(rb"http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                raise AssertionError(log.decode())
            yield int(address[1])
        finally:
            process.kill()


def response_facts(port: int, request: Json) -> set[str]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    body = json.dumps(request["body"]) if "body" in request else None
    method, path = request["route"].split()
    connection.request(method, path, body, {"Authorization": "Bearer key"} | request.get("headers", {}))
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    kind = response.headers.get("content-type", "none").partition(";")[0]
    facts = {f"status {response.status}", f"content-type {kind}"}
    facts |= {f"header {name}" for name in HEADERS if name in response.headers}
    if kind == "application/json":
        facts.update(shape(json.loads(text)))
    elif kind == "text/event-stream":
        for data in re.findall(r"^data: (.*)$", text, re.MULTILINE):
            facts.update([data] if data == "[DONE]" else shape(json.loads(data)))
    elif path == "/metrics":
        facts.update(metric_facts(text))
    return facts


def metric_facts(text: str) -> Iterator[str]:
    """Each metric's type, and each series with each of its labels. Dashboards select by the labels' values too."""
    for line in text.splitlines():
        if line.startswith("# TYPE"):
            yield line
        elif not line.startswith("#"):
            name = re.split(r"[{ ]", line)[0]
            yield name
            # Whether a client counts as having left early is a race.
            labels = set(re.findall(r'\w+="[^"]*"', line)) - {'status="499"'}
            yield from (f"{name} {label}" for label in labels)


def refused_fields(port: int, request: Json) -> list[str]:
    """Those of a request's optional `fields` that the server refuses, each added to its body alone."""
    extras = [{name: value} for name, values in request.get("fields", {}).items() for value in values]
    tries = [(extra, request | {"body": request["body"] | extra}) for extra in extras]
    return [json.dumps(extra) for extra, whole in tries if "status 200" not in response_facts(port, whole)]
