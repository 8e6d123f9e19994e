"""One model under threads, asyncio, Ctrl-C, `close` and forks."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import halfbyte
import pytest
from local_hub import Hub
from support import CHECKPOINTS, FRANCE, PARIS, ROOMY, SHARED, TINY, python

# Sampled nonsense, which any mixing of sequences would change.
ASKS = [
    {"prompt": f"{seed} a" * seed, "seed": seed, "temperature": 3, "max_tokens": 80, "ignore_eos": True}
    for seed in range(1, 25)
]


@pytest.fixture(scope="module")
def solo(model):
    answers = [model.chat(**ask).token_ids for ask in ASKS]
    assert len(set(map(tuple, answers))) == len(ASKS)
    return answers


def is_idle():
    """Whether this process soon uses no processor."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.2)
        if time.process_time() - before < 0.02:
            return True
    return False


def test_four_threads_each_get_their_solo_answers(model, solo):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda ask: model.chat(**ask).token_ids, ASKS)) == solo


def test_tasks_each_get_their_solo_answers_while_another_never_ends(model, solo):
    async def streamed(ask):
        stream = model.stream_chat(**ask)
        async for _ in stream:
            pass
        return stream.answer

    async def main():
        endless = asyncio.create_task(model.achat(FRANCE, ignore_eos=True))
        answers = await asyncio.gather(*(model.achat(**ask) for ask in ASKS), *map(streamed, ASKS))
        assert not endless.done()
        endless.cancel()
        assert await asyncio.to_thread(is_idle)
        return [answer.token_ids for answer in answers]

    assert asyncio.run(main()) == solo * 2


def test_leaving_a_stream_stops_its_work(model):
    stream = model.stream_chat(FRANCE, temperature=0, ignore_eos=True)
    for _ in stream:
        break
    assert is_idle()
    assert (stream.answer.text, stream.answer.finish_reason) == ("The", None)
    model.stream_chat(FRANCE, ignore_eos=True)
    assert is_idle()


def interrupt(work, is_due=None):
    """Sends Ctrl-C from another thread, which runs only because `work` has released the GIL."""
    sent = []

    def send():
        is_due() if is_due else time.sleep(0.3)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=send).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        work()
    assert time.monotonic() - sent[0] < 1
    signal.signal(signal.SIGINT, usual)
    # A REPL keeps the traceback, and with it every frame's locals.
    return caught


@pytest.mark.parametrize(
    "work",
    [
        lambda model: model.chat(FRANCE, ignore_eos=True),
        lambda model: model.generate("a " * 90_000),
        lambda model: model.chat([FRANCE] * 500, ignore_eos=True),
        lambda model: list(model.stream_chat(FRANCE, ignore_eos=True)),
        lambda model: asyncio.run(model.achat(FRANCE, ignore_eos=True)),
    ],
)
def test_ctrl_c_stops_a_generation_and_the_model_goes_on(model, work):
    _traceback = interrupt(lambda: work(model))
    assert is_idle()
    assert model.chat(FRANCE, temperature=0).text == PARIS


def test_ctrl_c_kills_the_trial_of_a_schema_that_would_take_hours(model):
    slow = {"type": "object", "patternProperties": {f"^k{at}$": True for at in range(3000)}}
    _traceback = interrupt(lambda: model.chat(FRANCE, schema=slow))
    assert is_idle()
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
    assert model.chat(FRANCE, schema={"const": 7}).parsed == 7


def test_ctrl_c_stops_embedding():
    with halfbyte.load(CHECKPOINTS / "qwen3-embedding", session_len=ROOMY) as model:
        _traceback = interrupt(lambda: model.embed(["a " * 90_000] * 2))
        assert is_idle()
        assert len(model.embed(["a", "b"])) == 2


def test_ctrl_c_stops_a_download_that_has_stalled_and_the_next_load_finishes_it(tmp_path, monkeypatch):
    stalled, released = threading.Event(), threading.Event()

    def stall(method, path):
        if method == "GET" and path.endswith(".safetensors"):
            stalled.set()
            released.wait()

    hub = Hub()
    hub.push("tiny/qwen", {file.name: file.read_bytes() for file in TINY.iterdir()})
    hub.on_request = stall
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "*")
    interrupt(lambda: halfbyte.load("tiny/qwen", download_dir=tmp_path), stalled.wait)
    released.set()
    assert is_idle()
    assert not list(tmp_path.glob("*/snapshots/*/model.safetensors"))
    assert halfbyte.load("tiny/qwen", download_dir=tmp_path).chat(FRANCE, temperature=0).text == PARIS


def test_an_interrupted_conversion_resumes_to_the_same_bytes(tmp_path, caplog):
    def convert(name):
        return halfbyte.quantize(CHECKPOINTS / "qwen2-f16", tmp_path / name, calib_samples=32, calib_seqlen=256)

    def has_a_layer():
        while not list(tmp_path.glob("cut/*/layers.json")):
            time.sleep(0.002)

    interrupt(lambda: convert("cut"), has_a_layer)
    assert convert("cut")["sha256"] == convert("whole")["sha256"]
    assert any("resuming after layer 1" in message for message in caplog.messages)


def test_closing_ends_other_threads_answers_and_keeps_those_that_were_whole():
    pipe = halfbyte.pipeline(TINY, session_len=ROOMY)
    configs = [halfbyte.GenerationConfig(), halfbyte.GenerationConfig(ignore_eos=True, max_new_tokens=None)]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(pipe, [FRANCE, FRANCE], configs)
        pipe(FRANCE, halfbyte.GenerationConfig(ignore_eos=True, max_new_tokens=3000))
        pipe.close()
        error = running.exception(timeout=60)
    assert isinstance(error, halfbyte.ClosedError)
    assert [answer and answer.text for answer in error.answers] == [PARIS, None]
    pipe.close()
    with pytest.raises(halfbyte.ClosedError, match="is closed"):
        pipe(FRANCE)


def test_a_forked_child_gets_a_clear_error_and_can_load_its_own_model():
    script = """
        import halfbyte, os, pytest, sys
        model = halfbyte.load(sys.argv[1], backend="cpu")
        idle = halfbyte.load(sys.argv[1], backend="cpu")
        stream = model.stream_chat(sys.argv[2], temperature=0)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            print(*stream, sep="")
        else:
            for use in [lambda: model.chat("a"), lambda: model.embed("a"), lambda: list(stream)]:
                pytest.raises(halfbyte.ClosedError, use).match("forked")
            model.close()
            del idle
            print(halfbyte.load(sys.argv[1], backend="cpu").chat(sys.argv[2], temperature=0))
    """
    assert python(script, TINY, FRANCE).stdout.splitlines() == [PARIS] * 2


def test_a_program_exits_cleanly_in_the_middle_of_its_answers():
    script = """
        import asyncio, halfbyte, sys, threading
        model = halfbyte.load(sys.argv[1], backend="cpu", quiet=True)
        unread = model.stream_chat("a", ignore_eos=True)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(anext(aiter(model.stream_chat("a", ignore_eos=True))))
        loop.run_until_complete(loop.shutdown_asyncgens())
        threading.Thread(target=lambda: halfbyte.load(sys.argv[1], backend="cpu", quiet=True), daemon=True).start()
    """
    assert python(script, TINY).stderr == ""


@pytest.mark.parametrize("ending", ["model.close()", "del model"])
@pytest.mark.parametrize(
    "folder",
    [CHECKPOINTS / "internvl2-awq", pytest.param(SHARED / "models/smollm2-135m-awq", marks=pytest.mark.real_model)],
)
def test_twenty_loads_leave_memory_threads_and_files_flat(folder, ending):
    script = f"""
        import halfbyte, os, sys, time
        kept = []
        for _ in range(20):
            model = halfbyte.load(sys.argv[1])
            model.chat(["a", "b"], max_tokens=4)
            {"kept.append(model)" if "close" in ending else ""}
            {ending}
            time.sleep(0.1)
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            print(resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")))
    """
    resident, threads, files = zip(
        *(map(int, line.split()) for line in python(script, folder).stdout.splitlines()), strict=True
    )
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    # The allocator's own reserve wavers by some megabytes. A leak would raise all of the last five above the first.
    assert min(resident[15:]) - max(resident[:5]) < min(weights, 10e6), resident
    assert (threads[-1], files[-1]) == (threads[0], files[0])
