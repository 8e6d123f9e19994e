"""Two servers behind the real vllm-router, with the flags that the Kubernetes manifest gives it."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import openai
import pytest
import yaml
from running import CHAT, CHECKPOINTS, FRANCE, PARIS, ROOMY, TEXT, Client, Server, eventually, expected

PROGRAM = Path(sys.executable).with_name("vllm-router")
MANIFEST = (CHECKPOINTS.parent.parent / "deploy/kubernetes.yaml").read_text()
REPLICA, ROUTER = [
    one["spec"]["template"]["spec"] for one in yaml.safe_load_all(MANIFEST) if one["kind"] == "Deployment"
]


def reserved_port(stack):
    """Bound, so that nothing else is given it, and not listening, so that the router can have it."""
    held = stack.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held.getsockname()[1]


@contextmanager
def cluster():
    with ExitStack() as stack:
        replicas = [stack.enter_context(Server(ROOMY, HALFBYTE_API_KEYS="key")) for _ in range(2)]
        router, flags = Client(reserved_port(stack)), ROUTER["containers"][0]["args"]
        command = [PROGRAM, "--host=127.0.0.1", f"--port={router.port}", "--log-level=error"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={reserved_port(stack)}"]
        command += [*flags[flags.index("--policy=cache_aware") :], "--worker-urls", *[one.url for one in replicas]]
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | {"no_proxy": "*"}))
        stack.callback(process.kill)

        def is_ready():
            assert process.poll() is None
            with suppress(ConnectionError):
                return router.call("/readiness").status == 200

        eventually(is_ready)
        yield router, replicas


@pytest.fixture(scope="module")
def shared():
    with cluster() as running:
        yield running


def test_render_gives_the_prompts_tokens_and_runs_nothing():
    with Server() as server:
        for chat in expected()["chats"]:
            body = {name: chat.get(name) for name in ["messages", "tools", "chat_template_kwargs"]}
            assert json.loads(server.call(f"{CHAT}/render", body).text) == {"token_ids": chat["prompt_ids"]}
        ids = json.loads(server.call("/v1/encode", {"input": "Hello"}).text)["input_ids"]
        rendered = server.call(f"{TEXT}/render", {"prompt": ["Hello", [1, 2]]})
        assert json.loads(rendered.text) == [{"token_ids": ids}, {"token_ids": [1, 2]}]
        assert [server.call(f"{path}/render", {}).status for path in [CHAT, TEXT]] == [400, 400]
        assert server.metric("prompt_tokens_total") == 0


def test_render_loads_no_image():
    with Server(model="internvl2-awq") as server:
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:nothing"}}]}]
        assert [server.call(path, {"messages": messages}).status for path in [f"{CHAT}/render", CHAT]] == [200, 400]


def test_the_api_works_through_the_router(shared):
    router, [replica, _] = shared
    assert [model.id for model in router.client.models.list()] == ["tiny"]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in router.chat(stream=True)) == PARIS
    assert router.complete("The", seed=1).choices[0].text == replica.complete("The", seed=1).choices[0].text
    chat = expected()["chats"][5]
    reply = router.chat(chat["messages"], tools=chat["tools"])
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("tool_calls", len(chat["prompt_ids"]))
    with pytest.raises(openai.BadRequestError, match="`separate_reasoning` is supported only as true"):
        router.chat(extra_body={"separate_reasoning": False})
    for server, path in [(router, CHAT), (replica, f"{CHAT}/render")]:
        assert server.call(path, {"messages": FRANCE}, Content_Type="application/json").status == 401


@pytest.mark.parametrize("kind", ["chat", "tools", "text"])
def test_requests_with_a_shared_prefix_go_to_one_replica(shared, kind):
    router, replicas = shared

    def ask(topic, question, **fields):
        prefix = f"{topic} {kind} " * 60
        if kind == "text":
            return router.complete(prefix + question, **fields)
        messages = [{"role": "system", "content": prefix}, {"role": "user", "content": question}]
        return router.chat(messages, tools=expected()["chats"][5]["tools"] if kind == "tools" else None, **fields)

    def home(topic, question):
        before = replicas[0].metric("prompt_tokens_total")
        cached = ask(topic, question, max_tokens=1).usage.prompt_tokens_details.cached_tokens
        return replicas[0].metric("prompt_tokens_total") > before, cached > 100

    def stays(busy, idle):
        # A new prefix goes to the replica with the fewest requests, so these two get different ones.
        with ask(busy, "Go on.", stream=True, max_tokens=100_000, extra_body={"ignore_eos": True}) as stream:
            next(stream)
            place, _ = home(idle, "Hello.")
        homes = [home(topic, question) for question in ["Who?", "What?", "Why?"] for topic in [busy, idle]]
        return homes == [(not place, True), (place, True)] * 3

    # The router routes by load alone if rendering takes over a second, as it can on a crowded machine.
    assert any(stays(*topics) for topics in ["ab", "cd", "ef"])


def favourite(router, replicas):
    """The replica that a new router prefers, which is the worst one to lose."""
    assert router.answer() == PARIS
    return max(replicas, key=lambda replica: replica.metric("prompt_tokens_total"))


def test_a_lone_request_has_attempts_enough_to_get_past_a_dead_replica():
    with cluster() as (router, replicas):
        victim = favourite(router, replicas)
        victim.process.kill()
        victim.process.wait()
        assert router.answer() == PARIS


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_every_request_succeeds_after_a_replica_is_stopped_under_load(stop):
    with cluster() as (router, replicas), ThreadPoolExecutor(6) as pool:
        stopped, over, outcomes = threading.Event(), threading.Event(), []

        def load(client):
            for turn in itertools.takewhile(lambda _: not over.is_set(), itertools.count()):
                # Half share a prefix, and so have a home. The others are new, and are spread by load.
                messages = [{"role": "system", "content": f"{client}{turn} " * 30}, *FRANCE] if client % 2 else FRANCE
                fields, is_late = {"max_tokens": 20, "extra_body": {"ignore_eos": True}}, stopped.is_set()
                try:
                    last = list(router.chat(messages, stream=True, **fields))[-1] if turn % 2 else None
                    outcomes.append((is_late, (last or router.chat(messages, **fields)).choices[0].finish_reason))
                except Exception as error:
                    outcomes.append((is_late, repr(error)))

        try:
            victim = favourite(router, replicas)
            pool.map(load, range(6))
            eventually(lambda: all(replica.metric("output_tokens_total") > 100 for replica in replicas))
            victim.process.send_signal(stop)
            assert victim.process.wait(30) == (0 if stop == signal.SIGTERM else -stop)
            stopped.set()
            eventually(lambda: sum(is_late for is_late, _ in outcomes) >= 40)
        finally:
            over.set()
    # Only a kill may cut off what was in flight.
    assert {end for is_late, end in outcomes if is_late or stop == signal.SIGTERM} == {"length"}


def test_the_manifests_grace_period_covers_the_drain():
    [container] = REPLICA["containers"]
    [drain] = [int(flag.split("=")[1]) for flag in container["args"] if flag.startswith("--drain-timeout=")]
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert int(pause) + drain < REPLICA["terminationGracePeriodSeconds"] <= ROUTER["terminationGracePeriodSeconds"]
