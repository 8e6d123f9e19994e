"""Running the server: flags, guards, load, clients that misbehave, and its end."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from running import CHAT, CHECKPOINTS, ENDLESS, FRANCE, PARIS, ROOMY, Server, eventually


def test_lmdeploys_flags_work_and_the_summary_says_how_it_runs():
    flags = "--server_name 127.0.0.1 --tp 1 --model-format awq --dtype float16 --trust_remote_code --quant-policy 0"
    with Server(
        *flags.split(), "--enable-prefix-caching", backend="turbomind", name=None, CUDA_VISIBLE_DEVICES=""
    ) as server:
        [model] = server.client.models.list()
        assert model.id == server.client.models.retrieve(model.id).id == str(CHECKPOINTS / "qwen2-awq")
        log = "".join(server.log)
    for words in ["--dtype changes nothing", "--trust-remote-code changes", "backend: ", "kernels: ", "at most 80% of"]:
        assert words in log


def test_a_chat_template_from_windows_replaces_the_models(tmp_path):
    (tmp_path / "t.jinja").write_bytes("\ufeff{# mine #}\r\n{{ messages[0].content }}".encode())
    with Server("--chat-template", tmp_path / "t.jinja") as server:
        ids = [server.call("/v1/encode", {"input": "Hi", "do_preprocess": chat}).text for chat in [True, False]]
        assert ids[0] == ids[1]


def test_keys_guard_the_api_and_not_the_probes():
    with Server(HALFBYTE_API_KEYS="other key") as server:
        assert server.answer() == PARIS
        for header in ["", "Bearer", "Bearer ke", "Bearer other key", "Basic key"]:
            assert server.call("/v1/models", Authorization=header).status == 401
        assert server.call("/v1/models", Authorization="bearer other").status == 200
        assert [server.call(path).status for path in ["/health", "/metrics", "/"]] == [200] * 3


def test_only_listed_origins_may_call(tiny):
    page, allow = "https://app.example", "access-control-allow-origin"
    refused = tiny.call(CHAT, {"messages": FRANCE}, Origin=page)
    assert (refused.status, refused.headers[allow]) == (403, None)
    with Server("--allow-origins", f"{page}/") as server:
        asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
        assert server.call(CHAT, None, "OPTIONS", Origin=page, **asking).headers[allow] == page
        assert server.call(CHAT, {"messages": FRANCE}, Origin=page).headers[allow] == page
        assert server.call(CHAT, {"messages": FRANCE}, Origin=f"{page}.org").status == 403


def test_metrics_and_the_log_count_requests_and_hold_no_text():
    with Server() as server:
        secret = [{"role": "user", "content": "swordfish " * 20}]
        usages = [server.chat(secret, max_tokens=5, extra_body={"ignore_eos": True}).usage for _ in range(2)]
        server.call("/nowhere?swordfish", {"swordfish": 1})
        eventually(lambda: sum(" id=" in line for line in server.log) == 3)
        cached = usages[1].prompt_tokens_details.cached_tokens
        assert cached == (usages[0].prompt_tokens - 1) // 32 * 32 > 0
        wanted = {
            f'requests_total{{route="{CHAT}",status="200"}}': 2,
            "prompt_tokens_total": 2 * usages[0].prompt_tokens,
            "prefix_cache_hit_tokens_total": cached,
            "output_tokens_total": 10,
            "time_to_first_token_seconds_count": 2,
            "time_per_output_token_seconds_count": 8,
        }
        assert {name: server.metric(name) for name in wanted} == wanted
        assert "swordfish" not in "".join(server.log) + server.call("/metrics").text


def test_preempted_requests_resume_with_the_same_answers():
    with Server("--cache-max-entry-count=5") as server:

        def ask(seed):
            long_list = {"type": "array", "items": {"type": "boolean"}, "minItems": 30, "maxItems": 30}
            guided = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": long_list}}}
            return server.answer(
                temperature=5, seed=seed, max_tokens=200, extra_body=guided if seed % 2 else {"ignore_eos": True}
            )

        with ThreadPoolExecutor(12) as pool:
            assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))
        assert server.metric("preemptions_total") > 0
        server.await_metric("kv_cache_used_tokens", 0)
        with pytest.raises(openai.BadRequestError, match="context holds 320"):
            server.chat("word " * 200)


def test_a_full_queue_answers_429_and_closed_connections_free_it():
    with Server(ROOMY, "--max-concurrent-requests=4", "--max-batch-size=2") as server:
        connections = [server.send(CHAT, {**ENDLESS, "stream": stream}) for stream in [True, False] * 2]
        server.await_metric("sequences_waiting", 2)
        refused = server.call(CHAT, {"messages": FRANCE})
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        for connection in connections:
            connection.close()
        eventually(lambda: sum(" 499 " in line for line in server.log) == 4)
        server.await_metric("kv_cache_used_tokens", 0)
        assert server.answer() == PARIS


def test_a_long_prompt_holds_up_no_short_request():
    with Server(ROOMY) as server:
        connection = server.send("/v1/completions", {"prompt": [5] * 190_000, "echo": True, "logprobs": 0})
        server.await_metric("sequences_running", 1)
        assert server.answer() == PARIS
        server.await_metric("sequences_running", 1)
        connection.close()


@pytest.mark.parametrize("scarce", ["--max-batch-size=4", "--cache-max-entry-count=8"])
def test_many_sequences_of_one_request_keep_no_other_out_and_keep_their_answers(scarce):
    with Server(scarce) as server:
        many = {"max_tokens": 200, "temperature": 2, "seed": 1, "extra_body": {"ignore_eos": True}}
        alone = server.answer(**many)
        stream = server.chat(n=128, stream=True, **many)
        chunks = [next(stream).choices[0]]
        eventually(lambda: server.metric("sequences_waiting") > 100)
        assert server.answer() == PARIS
        assert server.metric("sequences_waiting") > 64 and server.metric("preemptions_total") > 0
        while not (chunks[-1].index == 0 and chunks[-1].finish_reason):
            chunks.append(next(stream).choices[0])
        assert "".join(chunk.delta.content or "" for chunk in chunks if chunk.index == 0) == alone


def test_slow_clients_are_cut_off():
    with Server(ROOMY, "--client-timeout=0.5") as server:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: "
        body = json.dumps({**ENDLESS, "stream": True, "logprobs": True, "top_logprobs": 20, "n": 4})
        silent, slow, deaf = server.socket(), server.socket(), server.socket()
        silent.sendall(head.encode())
        slow.sendall(f"{head}99\r\n\r\n{{".encode())
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.sendall(f"{head}{len(body)}\r\n\r\n{body}".encode())
        assert server.answer() == PARIS
        assert silent.recv(99) == b"" and slow.recv(99).startswith(b"HTTP/1.1 408")
        eventually(lambda: any(" 499 " in line for line in server.log))
        server.await_metric("kv_cache_used_tokens", 0)


def test_sigterm_finishes_what_is_in_flight_and_takes_no_more():
    with Server("--drain-timeout=100") as server:
        stream = server.chat(max_tokens=2000, stream=True, extra_body={"ignore_eos": True})
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "in flight" in "".join(server.log))
        with pytest.raises(ConnectionRefusedError):
            server.socket()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(("drain_timeout", "signals"), [(0.2, 1), (1000, 2)])
def test_requests_that_outlast_the_drain_end_with_an_error(drain_timeout, signals):
    with Server(ROOMY, f"--drain-timeout={drain_timeout}") as server:
        sending = server.send(CHAT, b"{", Content_Length="99")
        whole = server.send(CHAT, ENDLESS)
        stream = server.chat(stream=True, extra_body={"ignore_eos": True})
        server.await_metric("sequences_running", 2)
        for _ in range(signals):
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: "in flight" in "".join(server.log))
        with pytest.raises(openai.APIError, match="shut down before the answer was whole"):
            list(stream)
        for response in [whole.getresponse(), sending.getresponse()]:
            assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(("fault", "words"), [("FAIL", "CUDA_ERROR_ILLEGAL_ADDRESS"), ("HANG", "raise --step-timeout")])
def test_a_dead_or_hung_device_is_a_503_and_then_an_exit(fault, words):
    driver = {"LD_LIBRARY_PATH": os.environ["HALFBYTE_STAND_IN_DRIVER"], f"HALFBYTE_SIM_{fault}_LAUNCH": "3"}
    with Server("--cache-max-entry-count=16", "--step-timeout=3", backend="cuda", **driver) as server:
        assert server.call("/health").status == 200
        connection = server.send(CHAT, ENDLESS)
        eventually(lambda: server.call("/health").status == 503)
        assert words in connection.getresponse().read().decode()
        assert server.process.wait(30) == 1
    assert words in server.log[-1]
