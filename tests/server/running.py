"""Starts the real binary, and talks to it."""

import http.client
import json
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

import openai

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints"
BINARY = os.environ.get("HALFBYTE_BINARY", CHECKPOINTS.parent.parent / "target/debug/halfbyte")
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
PARIS = "The capital of France is Paris."
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
# On a context this long, an endless answer takes many minutes.
ROOMY = "--session-len=200000"
ENDLESS = {"messages": FRANCE, "ignore_eos": True}


def expected(name="qwen2-awq"):
    return json.loads((CHECKPOINTS / f"expected/{name}.json").read_text(encoding="utf-8"))


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def chain(length, wrap=lambda link: link, last=None):
    """A schema whose every definition wraps a reference to the next."""
    links = {f"d{at}": wrap({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": last or {"type": "null"}}}


def damaged(value, chance):
    """`value`, with one of its parts at any depth replaced."""
    if isinstance(value, (dict, list)) and value and chance.random() < 0.85:
        copy = value.copy()
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = damaged(value[key], chance)
        return copy
    return chance.choice(
        [None, True, 0, -1, 2**64, "", "a", "\0", "a_b_1", "text", [], [1], [{}], {}, {"type": "text"}]
    )


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, timeout=120)

    def chat(self, messages=FRANCE, **fields):
        return self.client.chat.completions.create(model="tiny", messages=messages, **fields)

    def answer(self, messages=FRANCE, **fields):
        return self.chat(messages, **fields).choices[0].message.content

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)

    def tokens(self, text):
        return json.loads(self.call("/tokenize", {"prompt": text, "add_special_tokens": False}).text)["tokens"]

    def prompt(self, **chat):
        """The text that the model would read."""
        answer = json.loads(self.call("/tokenize", chat).text)
        assert "tokens" in answer, answer
        return json.loads(self.call("/detokenize", {"tokens": answer["tokens"]}).text)["prompt"]

    def send(self, path, body=None, method=None, **headers):
        """A connection whose request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *request, **headers):
        response = self.send(*request, **headers).getresponse()
        response.text = response.read().decode()
        return response


class Server(Client):
    def __init__(self, *flags, model="qwen2-awq", backend="cpu", name="tiny", plain=False, ulimit=None, **env):
        """A `plain` one gets none of the flags that tests share, but for the port."""
        shared = [] if plain else ["--backend", backend, "--threads=1", *(["--model-name", name] if name else [])]
        command = [BINARY, "serve", "api_server", CHECKPOINTS / model, "--server-port", "0", *shared, *flags]
        if ulimit:
            command = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh", *command]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | env)
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if line.startswith("serving"):
                break
        assert self.log[-1].startswith("serving"), self.log
        self.reader = threading.Thread(target=lambda: [self.log.append(line) for line in self.process.stderr])
        self.reader.start()
        super().__init__(int(line.rsplit(":", 1)[1]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.reader.join()
        assert not [line for line in self.log if "panicked" in line]

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10

    def cpu_ticks(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def metric(self, name):
        lines = self.call("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"halfbyte_{name} "))

    def await_metric(self, name, value):
        eventually(lambda: self.metric(name) == value)
