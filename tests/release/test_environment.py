"""The environment variables of release 900f554. `observing.serving` covers `HALFBYTE_API_KEYS`."""

import http.server
import os
import queue
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from running import BINARY, CHECKPOINTS, eventually

COMMIT = "c0ffee".ljust(40, "0")
TINY = CHECKPOINTS / "qwen2-w4a16"
FROM_HUB = [BINARY, "run", "acme/tiny", "Hi", "--max-tokens=1", "--backend=cpu", "--threads=1"]


@contextmanager
def listening():
    """A server that has nothing, and queues the headers of each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.heard.put(self.headers)
            self.send_error(404)

        do_HEAD = do_CONNECT = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard = queue.Queue()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def hub():
    with listening() as server:
        yield server


@pytest.fixture
def proxy():
    with listening() as server:
        yield server


@pytest.fixture
def env(tmp_path, hub):
    return {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "CUDA_VISIBLE_DEVICES": ""}


def run(command, env):
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)


def first_request(server, env):
    with subprocess.Popen(FROM_HUB, env=env, stderr=subprocess.DEVNULL) as process:
        try:
            return server.heard.get(timeout=30)
        finally:
            process.kill()


@pytest.mark.parametrize(
    "place, cache, offline",
    [
        ("HF_HUB_CACHE", ".", "HF_HUB_OFFLINE"),
        ("HUGGINGFACE_HUB_CACHE", ".", "TRANSFORMERS_OFFLINE"),
        ("HF_HOME", "hub", "HF_HUB_OFFLINE"),
        ("XDG_CACHE_HOME", "huggingface/hub", "HF_HUB_OFFLINE"),
        ("HOME", ".cache/huggingface/hub", "HF_HUB_OFFLINE"),
    ],
)
def test_the_hub_cache_is_found_offline(tmp_path, hub, env, place, cache, offline):
    repository = tmp_path / "place" / cache / "models--acme--tiny"
    shutil.copytree(TINY, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    result = run(FROM_HUB, env | {place: str(tmp_path / "place"), offline: "1"})
    assert result.returncode == 0 and hub.heard.empty(), result.stderr


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"])
def test_the_token_goes_to_the_endpoint(tmp_path, hub, env, variable):
    (tmp_path / "file").write_text("made-up")
    value = str(tmp_path / "file") if variable.endswith("PATH") else "made-up"
    assert first_request(hub, env | {variable: value})["Authorization"] == "Bearer made-up"


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize("scheme, variable", [("http", "http"), ("https", "https"), ("http", "all"), ("https", "all")])
def test_a_proxy_is_used(hub, proxy, env, scheme, variable, case):
    first_request(proxy, env | {"HF_ENDPOINT": hub.url.replace("http", scheme), case(f"{variable}_proxy"): proxy.url})
    assert hub.heard.empty()


@pytest.mark.parametrize("variable", ["no_proxy", "NO_PROXY"])
def test_a_host_is_exempt_from_the_proxy(hub, proxy, env, variable):
    first_request(hub, env | {"http_proxy": proxy.url, variable: "127.0.0.1"})
    assert proxy.heard.empty()


@pytest.mark.parametrize(
    "variable, arguments",
    [
        ("HF_HUB_DOWNLOAD_TIMEOUT", ["acme/tiny"]),
        ("SSL_CERT_FILE", ["acme/tiny"]),
        ("HALFBYTE_CUDA_TIMEOUT", [TINY, "--backend=cuda"]),
        ("HALFBYTE_TP_TIMEOUT", [TINY, "--backend=cpu", "--tp=2"]),
    ],
)
def test_a_bad_value_is_refused_by_its_name(hub, env, variable, arguments):
    changes = {variable: "nonsense", "HF_ENDPOINT": hub.url.replace("http", "https")}
    result = run([BINARY, "run", *arguments, "Hi", "--max-tokens=1"], env | changes)
    assert result.returncode == 1 and variable in result.stderr, result.stderr


def test_typed_lines_join_the_history_in_the_state_folder(tmp_path, env):
    history = tmp_path / "state/halfbyte/history"
    history.parent.mkdir(parents=True)
    history.write_text("#V2\nearlier\n")
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"later\n")
    command = [BINARY, "chat", TINY, "--max-tokens=1", "--backend=cpu", "--threads=1"]
    changes = {"XDG_STATE_HOME": str(tmp_path / "state"), "TERM": "dumb"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=env | changes) as process:
        try:
            eventually(lambda: history.read_text().split()[-2:] == ["earlier", "later"])
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


# The effect of each needs an NVIDIA card or a whole hub.
@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "HF_HUB_DISABLE_SYMLINKS"])
def test_the_binary_still_holds_the_name(name):
    is_named = name.encode() in Path(BINARY).read_bytes()
    assert is_named
