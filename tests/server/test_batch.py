"""`halfbyte batch`: its records, the files that it takes, and how it resumes."""

import json
import os
import random
import signal
import subprocess
import time

import pytest
from openai.types.chat import ChatCompletion
from running import BINARY, CHAT, CHECKPOINTS, FRANCE, PARIS, ROOMY, TEXT, eventually, schema

QUESTION = FRANCE[0]["content"]


class Job:
    def __init__(self, folder, lines, *flags, name="in.jsonl", model="qwen2-awq"):
        self.input = folder / name
        self.output = folder / "out.jsonl"
        self.flags = flags
        self.model = CHECKPOINTS / model
        self.write(lines)

    def write(self, lines):
        if not isinstance(lines, bytes):
            lines = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines).encode()
        self.input.write_bytes(lines)

    def command(self, *flags):
        return [BINARY, "batch", self.model, "-i", self.input, "-o", self.output, "--threads=1", *self.flags, *flags]

    def attempt(self, *flags, **env):
        flags = flags if env else ("--backend=cpu", *flags)
        outcome = subprocess.run(
            self.command(*flags), capture_output=True, text=True, timeout=600, env=os.environ | env
        )
        assert "panicked" not in outcome.stderr and not outcome.stdout
        self.log = outcome.stderr
        return outcome.returncode

    def start(self):
        return subprocess.Popen(self.command("--backend=cpu"), stderr=subprocess.DEVNULL)

    def run(self, *flags):
        assert self.attempt(*flags) == 0, self.log
        return self.records()

    def records(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0


def request(custom_id="a", url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"messages": FRANCE}}


def text(record):
    assert record["error"] is None, record
    choice = record["response"]["body"]["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def test_openais_file_gets_openais_records_from_every_route(tmp_path):
    lines = [
        request("chat", model="gpt-4o-mini", messages=FRANCE),
        request("azure", "/chat/completions", model="gpt-4o-mini", messages=FRANCE),
        request("responses", "/v1/responses", input=QUESTION),
        request("messages", "/v1/messages", messages=FRANCE, max_tokens=50),
        request("schema", messages=FRANCE, **schema({"enum": ["yes"]})),
        request("text", TEXT, prompt="The", max_tokens=3, ignore_eos=True),
    ]
    job = Job(tmp_path, lines)
    records = job.run()
    assert [record["custom_id"] for record in records] == [line["custom_id"] for line in lines]
    assert {(record["response"]["status_code"], record["format_version"]) for record in records} == {(200, 1)}
    chat, azure, responses, messages, _, completion = (record["response"]["body"] for record in records)
    assert [ChatCompletion.model_validate(body).choices[0].message.content for body in (chat, azure)] == [PARIS] * 2
    assert responses["output"][0]["content"][0]["text"] == messages["content"][0]["text"] == PARIS
    assert (text(records[4]), completion["usage"]["completion_tokens"]) == ('"yes"', 3)
    assert job.log.count('names the model "gpt-4o-mini"') == 1 and "tokens/s" in job.log


def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_go_on(tmp_path):
    bad = [
        (b'{"custom_id": "cut", "body": {', "is not JSON"),
        (b'{"body": ' + b"[" * 200, "nested"),
        (b'{"prompt": "Hi"}', "missing field `url`"),
        (b'{"custom_id": "\xff"}', "not UTF-8"),
        (b" " * (64 << 20) + b"{}" * 9, "over the limit"),
        (request(url="/v1/images"), "`url` must be one of"),
        (request() | {"method": "GET"}, "`method`"),
        (request(messages=FRANCE, stream=True), "`stream`"),
        (request(messages=FRANCE, temperature=-1), "`temperature` is -1"),
        (request(messages="word " * 5000), "prompt is too long"),
        (request(url="/v1/messages", messages=7), "`messages`"),
    ]
    encoded = [line if isinstance(line, bytes) else json.dumps(line).encode() for line, _ in bad]
    job = Job(tmp_path, b"\n\n".join([*encoded, json.dumps(request()).encode()]))
    *failed, last = job.run()
    for index, (record, (_, words)) in enumerate(zip(failed, bad, strict=True)):
        error = record["error"]
        assert record["line"] == error["line"] == 2 * index + 1
        assert error["message"].startswith(f"line {error['line']}: ") and words in error["message"]
    assert [record["response"] and record["response"]["status_code"] for record in failed] == [None] * 8 + [400] * 3
    assert text(last) == PARIS and "11 of 12 lines failed; the first is line 1: " in job.log


@pytest.mark.parametrize("line", [json.dumps(request(messages="Où est Paris ?")), "Où est Paris ?"])
def test_files_as_people_save_them_work_like_clean_ones(tmp_path, line):
    files = [
        f"{line}\n{line}\n".encode(),
        f"\ufeff{line}\r\n\ufeff{line}".encode(),
        f"\ufeff{line}\r\n{line}\r\n\r\n".encode("utf-16-le"),
    ]
    found = []
    for index, content in enumerate(files):
        (tmp_path / str(index)).mkdir()
        job = Job(tmp_path / str(index), content, "--max-tokens=8", name="IN.TXT")
        found.append([(record["id"], record["custom_id"], text(record)) for record in job.run()])
    assert found == [found[0]] * 3 and len(found[0]) == 2


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("qwen2-awq", ["--system=Be brief."]),
        ("qwen2-awq", ["--raw"]),
        ("qwen2-agent", ["--no-thinking"]),
        ("qwen2-awq", ['--json-schema={"type": "array", "items": {"type": "integer"}}']),
    ],
)
def test_each_prompt_gets_the_answer_that_run_gives_with_its_seed(tmp_path, model, flags):
    flags = [*flags, "--temperature=2", "--max-tokens=20", "--backend=cpu"]
    prompts = [QUESTION, QUESTION, '{"looks": "like JSON"}']
    job = Job(tmp_path, prompts, *flags[:-1], "--seed=5", name="prompts.txt", model=model)
    records = job.run()
    for number, (prompt, record) in enumerate(zip(prompts, records, strict=True)):
        command = [BINARY, "run", job.model, prompt, *flags, f"--seed={5 + number}", "--json"]
        alone = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL)
        assert (record["custom_id"], text(record)) == (f"line-{number + 1}", json.loads(alone.stdout)["text"])


def test_a_pipe_is_read_and_quiet_is_silent(tmp_path):
    command = [
        BINARY,
        "batch",
        CHECKPOINTS / "qwen2-awq",
        "--backend=cpu",
        "--quiet",
        "-i",
        "-",
        "-o",
        tmp_path / "out",
    ]
    outcome = subprocess.run(command, input=QUESTION, capture_output=True, text=True, check=True)
    assert (outcome.stderr, text(json.loads((tmp_path / "out").read_text()))) == ("", PARIS)


def test_a_long_answer_holds_back_the_writing_but_not_the_engine(tmp_path):
    long = request("long", messages=FRANCE, max_tokens=4000, ignore_eos=True)
    job = Job(tmp_path, [long, *(request(str(line), messages=FRANCE, max_tokens=1) for line in range(300))], ROOMY)
    with subprocess.Popen(job.command("--backend=cpu", "--max-batch-size=4"), stderr=subprocess.DEVNULL):
        eventually(job.written)
        first_written = time.time()
    records = job.records()
    assert [record["custom_id"] for record in records] == ["long", *map(str, range(300))]
    assert records[-1]["response"]["body"]["created"] < first_written


def test_three_kills_leave_each_answer_exactly_once(tmp_path):
    lines = [request(f"r{line}", messages=f"Count from {line}.", max_tokens=1 + line % 7) for line in range(2000)]
    flags = ["--temperature=1", "--seed=1"]
    (tmp_path / "whole").mkdir()
    wanted = [(record["custom_id"], text(record)) for record in Job(tmp_path / "whole", lines, *flags).run()]

    job = Job(tmp_path, lines, *flags)
    chance = random.Random(0)
    kept = b""
    for goal in [chance.randrange(start, start + 300) for start in (1, 600, 1200)]:
        process = job.start()
        eventually(lambda goal=goal: job.written() >= goal)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        found = job.output.read_bytes()
        assert found.startswith(kept)
        # A kill inside a write leaves part of a record.
        torn = found[: -chance.randrange(1, 400)]
        job.output.write_bytes(torn)
        kept = torn[: torn.rfind(b"\n") + 1]
    assert [(record["custom_id"], text(record)) for record in job.run()] == wanted
    assert job.output.read_bytes().startswith(kept) and [name for name, _ in wanted] == [f"r{n}" for n in range(2000)]


def test_a_record_cut_anywhere_is_made_again(tmp_path):
    job = Job(tmp_path, [request("a"), request("b")])
    job.run()
    first, second = job.output.read_bytes().splitlines(keepends=True)
    for cut in [1, 5, 16, 17, 18, len(second) - 1]:
        job.output.write_bytes(first + second[:cut])
        assert [text(record) for record in job.run()] == [PARIS] * 2 and job.output.read_bytes().startswith(first)


def test_a_finished_batch_loads_nothing_and_added_lines_are_answered(tmp_path):
    job = Job(tmp_path, [request("a")])
    job.run()
    resaved = b"\xef\xbb\xbf" + job.output.read_bytes().replace(b"\n", b"\r\n")
    job.output.write_bytes(resaved)
    assert job.attempt() == 0 and "backend:" not in job.log and job.output.read_bytes() == resaved
    job.write([request("a"), request("b")])
    assert [record["custom_id"] for record in job.run("--max-batch-size=2")] == ["a", "b"]


def test_an_output_that_is_not_this_jobs_is_left_alone(tmp_path):
    job = Job(tmp_path, [request("a"), request("b")])
    job.run()
    own = job.output.read_bytes()

    def refuses(content, words, *flags):
        job.output.write_bytes(content)
        assert job.attempt(*flags) == 1 and f"{job.output}: " in job.log and words in job.log, job.log
        assert job.output.read_bytes() == content

    refuses(own, "line 1 answers another", "--temperature=1")
    refuses(own * 2, "line 3 answers another")
    refuses(own.replace(b'"format_version":1', b'"format_version":2'), "needs a newer halfbyte")
    refuses(b"my notes", "is not the output of a batch")
    refuses(job.input.read_bytes(), "is not the output of a batch")
    job.write([request("a"), request("changed")])
    refuses(own, "line 2 answers another")


def test_two_batches_cannot_write_one_file(tmp_path):
    job = Job(tmp_path, [request(), request(messages=FRANCE, ignore_eos=True)], ROOMY)
    first = job.start()
    try:
        eventually(job.written)
        assert job.attempt() == 1 and "another batch is writing it" in job.log
    finally:
        first.kill()
        first.wait()


@pytest.mark.parametrize(
    ("content", "flags", "code", "words"),
    [
        (b"\r\n", [], 1, "in.jsonl: is empty"),
        (b"\x1f\x8b\x08\0\0", [], 1, "in.jsonl: is not text"),
        (b'{"text": "a"}\n{"text": "b"}\n', [], 1, "2 of 2 lines failed"),
        (json.dumps([request()], indent=2).encode(), [], 1, "line 1: is not a request: it begins a JSON list"),
        ([request()], ["--system=Hi"], 2, "has requests"),
    ],
)
def test_a_file_that_cannot_be_a_batch_is_an_error(tmp_path, content, flags, code, words):
    job = Job(tmp_path, content)
    assert job.attempt(*flags) == code and words in job.log.splitlines()[-1]


def test_what_a_failed_device_says_is_not_kept_as_an_answer(tmp_path):
    job = Job(tmp_path, [request(str(line)) for line in range(3)])
    driver = {"LD_LIBRARY_PATH": os.environ["HALFBYTE_STAND_IN_DRIVER"], "HALFBYTE_SIM_FAIL_LAUNCH": "5"}
    assert job.attempt("--backend=cuda", "--cache-max-entry-count=16", **driver) == 1
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in job.log and "first step" not in job.log
    assert [text(record) for record in job.run()] == [PARIS] * 3
