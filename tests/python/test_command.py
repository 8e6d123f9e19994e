"""The `halfbyte` command that the wheel installs, and the examples in the docs."""

import json
import re
import signal
import subprocess
import urllib.request

import pytest
from support import COMMAND, FRANCE, ROOMY, ROOT, TINY, python


def test_exit_codes_are_the_binarys():
    for arguments, code, words in [
        (["--version"], 0, "halfbyte "),
        (["run", "/absent", "a"], 1, "error: /absent"),
        (["run"], 2, "Usage: halfbyte run"),
    ]:
        done = subprocess.run([COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert (done.returncode, words in done.stdout) == (code, True), done.stdout


def test_ctrl_c_ends_a_command():
    command = [COMMAND, "run", TINY, FRANCE, "--ignore-eos", f"--session-len={ROOMY}"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=restore) as running:
        running.stdout.read(1)
        running.send_signal(signal.SIGINT)
        assert running.wait(timeout=10) == -signal.SIGINT


def test_the_server_tries_schemas_in_a_child_whatever_its_folder_holds(tmp_path):
    (tmp_path / "halfbyte.py").write_text("raise SystemExit(9)")
    server = subprocess.Popen(
        [COMMAND, "serve", TINY, "--port=0", "--model-name=tiny"], stderr=subprocess.PIPE, text=True, cwd=tmp_path
    )
    try:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
        schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1]}}}
        body = {"model": "tiny", "messages": [{"role": "user", "content": FRANCE}], "response_format": schema}
        request = urllib.request.Request(
            f"{url}/v1/chat/completions", json.dumps(body).encode(), {"content-type": "application/json"}
        )
        reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60))
        assert json.loads(reply["choices"][0]["message"]["content"]) == [1]
        server.terminate()
        assert server.wait(timeout=60) == 0
    finally:
        server.kill()


def first_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)[1]


@pytest.mark.real_model
def test_the_manuals_example_gets_a_city_with_no_invented_fields():
    assert python(first_example("docs/python.md") + "print(); print(city)").stdout.endswith(
        "name='Paris' country='France'\n"
    )


@pytest.mark.real_model
def test_the_readmes_example_runs_on_the_real_smollm2():
    first, rest = python(first_example("README.md")).stdout.split("\n", 1)
    assert "Paris" in first and len(rest.split()) > 5
