"""More requests at once than the server works on: they wait, and cost little while they do."""

import asyncio
import json
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
from running import CHAT, ENDLESS, FRANCE, PARIS, ROOMY, Server, eventually

PLACES = 512
# One endless request then keeps all others waiting, however fast the machine is.
ONE_AT_A_TIME = [ROOMY, "--max-batch-size=1"]


@pytest.fixture(autouse=True)
def many_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))


def occupy(server, count):
    """Sends endless requests, which last until the result is closed."""
    connections = ExitStack()
    for _ in range(count):
        connections.enter_context(closing(server.send(CHAT, ENDLESS)))
    server.await_metric("sequences_running", 1)
    server.await_metric("sequences_waiting", count - 1)
    return connections


def test_1000_requests_at_once_from_openais_client_are_all_answered():
    async def ask_all(server):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key") as client:
            asked = (client.chat.completions.create(model="tiny", messages=FRANCE) for _ in range(1000))
            return [answer.choices[0].message.content for answer in await asyncio.gather(*asked)]

    # macOS allows 256 open files unless a process asks for more, and Linux 1,024.
    with ThreadPoolExecutor() as pool, Server(*ONE_AT_A_TIME, ulimit="-Sn 256") as server:
        with occupy(server, 1):
            answers = pool.submit(asyncio.run, ask_all(server))
            server.await_metric("sequences_waiting", 1000)
        assert answers.result() == [PARIS] * 1000
        assert not [line for line in server.log if " 429 " in line]


def test_1000_clients_can_connect_before_any_is_accepted():
    with Server() as server, ExitStack() as connections:
        server.process.send_signal(signal.SIGSTOP)
        sent = [connections.enter_context(closing(server.send("/health"))) for _ in range(1000)]
        server.process.send_signal(signal.SIGCONT)
        assert [connection.getresponse().status for connection in sent] == [200] * 1000


def test_a_hard_limit_on_open_files_is_named_and_only_delays_clients():
    with Server(ulimit="-n 64") as server:
        assert any("only 64 files may be open" in line for line in server.log)
        with ThreadPoolExecutor(200) as pool:
            asked = pool.map(lambda _: server.call(CHAT, {"messages": FRANCE}, Connection="close"), range(200))
            assert [response.status for response in asked] == [200] * 200


def test_requests_in_line_count_against_the_limit_and_leave_with_their_clients():
    limit = PLACES + 10
    with Server(*ONE_AT_A_TIME, f"--max-concurrent-requests={limit}") as server, occupy(server, PLACES):
        in_line = [server.send(CHAT, ENDLESS) for _ in range(10)]
        server.await_metric("sequences_waiting", limit - 1)
        refused = server.call(CHAT, {"messages": FRANCE})
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        for connection in in_line:
            connection.close()
        eventually(lambda: sum(" 499 " in line for line in server.log) == 10)
        assert server.metric("sequences_waiting") == PLACES - 1


def test_a_request_in_line_holds_no_body_and_does_not_time_out():
    large = json.dumps({"messages": FRANCE}).encode() + b" " * 7_000_000
    with ThreadPoolExecutor(20) as pool, Server(*ONE_AT_A_TIME, "--client-timeout=5") as server:
        with occupy(server, PLACES):
            before = server.peak_megabytes()
            responses = [pool.submit(server.call, CHAT, large) for _ in range(20)]
            server.await_metric("sequences_waiting", PLACES - 1 + 20)
            time.sleep(5.5)
            assert server.peak_megabytes() - before < 70
        assert [response.result().status for response in responses] == [200] * 20
