"""Points every client at the real binary, by the variables that it reads anyway, and at nothing else."""

import asyncio
import os
import sys

import pytest
from running import Server

os.environ.update(
    OPENAI_API_KEY="key",
    ANTHROPIC_API_KEY="key",
    NO_PROXY="127.0.0.1",
    HF_HUB_OFFLINE="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="true",
    LITELLM_LOCAL_MODEL_COST_MAP="true",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)
other_hosts = []


def refuse_other_hosts(event, arguments):
    match event, arguments:
        case ("socket.getaddrinfo", (host, *_)) | ("socket.connect", (_, (host, *_))):
            if host not in ("127.0.0.1", b"127.0.0.1"):
                other_hosts.append(host)
                raise PermissionError(f"a client may talk only to the server under test, not to {host}")


sys.addaudithook(refuse_other_hosts)


@pytest.fixture(autouse=True)
def no_other_host_is_asked():
    """Clients swallow the errors of their telemetry."""
    yield
    assert not other_hosts


@pytest.fixture(scope="session")
def agent_server():
    with Server("--api-keys=key", model="qwen2-agent") as server:
        yield server


@pytest.fixture(autouse=True)
def url(agent_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agent_server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", agent_server.url)
    return agent_server.url


@pytest.fixture(scope="session")
def run():
    """Runs a coroutine. All share one event loop, because clients keep their connections in globals."""
    with asyncio.Runner() as runner:
        yield runner.run
