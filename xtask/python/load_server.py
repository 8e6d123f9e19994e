"""Puts load on a server that speaks OpenAI's API, and prints what it found as JSON.

load_server.py race PORT ROUND   16 clients, each with 2 chats of its own and 64 new tokens
load_server.py soak PORT PID     100,000 requests from 64 clients, a fifth of them dropped
"""

import asyncio
import json
import random
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

RACE_CLIENTS, RACE_CHATS, RACE_TOKENS, RACE_WORDS = 16, 2, 64, 64
SOAK_CLIENTS = 64
SOAK_REQUESTS = 100_000
SOAK_KINDS = 200
REQUESTS_PER_READING = 1_000
HANG_SECONDS = 120
WORDS = ["time", "river", "house", "green", "music", "story", "light", "water", "stone", "night", "north", "bread"]


@dataclass
class Answer:
    text: str = ""
    tokens: int = 0
    first_token_seconds: float = 0.0


async def chat(
    port: int, prompt: str, max_tokens: int, chunks_before_leaving: int = sys.maxsize, temperature: float | None = 0
) -> Answer:
    """A `temperature` of `None` leaves sampling to the model."""
    fields = {"temperature": temperature, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, **fields})
    answer, start = Answer(), time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    try:
        async with asyncio.timeout(HANG_SECONDS):
            if b" 200 " not in (status := await reader.readuntil(b"\r\n\r\n")):
                raise RuntimeError(status)
            pending = b""
            while chunks_before_leaving > 0 and (size := int(await reader.readline(), 16)):
                *events, pending = (pending + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
                for chunk in (json.loads(event[6:]) for event in events if event.startswith(b"data: {")):
                    answer.text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                    answer.tokens = (chunk.get("usage") or {}).get("completion_tokens", 0)
                    if answer.text and not answer.first_token_seconds:
                        answer.first_token_seconds = time.perf_counter() - start
                chunks_before_leaving -= 1
    finally:
        writer.transport.abort()
    return answer


async def in_parallel(clients: int, requests: int, work: Callable[[int], Awaitable[None]]) -> None:
    numbers = iter(range(requests))

    async def client() -> None:
        for number in numbers:
            await work(number)

    await asyncio.gather(*(client() for _ in range(clients)))


def prose(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words))


def story_prompts(seed: int, count: int) -> list[str]:
    chance = random.Random(seed)
    return [f"{prose(chance, RACE_WORDS)}\nWrite a long story with these words." for _ in range(count)]


async def race(port: int, prompts: list[str], temperature: float | None = 0) -> dict[str, float]:
    answers = list[Answer]()

    async def work(number: int) -> None:
        answers.append(await chat(port, prompts[number], RACE_TOKENS, temperature=temperature))

    start = time.perf_counter()
    await in_parallel(RACE_CLIENTS, len(prompts), work)
    seconds = time.perf_counter() - start
    if any(answer.tokens != RACE_TOKENS or not answer.text for answer in answers):
        raise RuntimeError(f"an answer is not {RACE_TOKENS} tokens of text")
    waits = sorted(answer.first_token_seconds for answer in answers)
    return {"tokens_per_s": len(answers) * RACE_TOKENS / seconds, "p95_s": waits[round(0.95 * (len(waits) - 1))]}


def metric(port: int, name: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        return next(float(line.split()[1]) for line in page if line.startswith(f"halfbyte_{name} ".encode()))


def resident_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmRSS:"))


async def soak(port: int, process: int) -> dict[str, object]:
    chance = random.Random(0)
    kinds = [(prose(chance, chance.randint(1, 12)), chance.randint(12, 48)) for _ in range(SOAK_KINDS)]
    alone = [(await chat(port, *kind)).text for kind in kinds]
    found = {"finished": 0.0, "dropped": 0.0, "different": 0.0}
    readings = dict[int, int]()

    async def work(number: int) -> None:
        kind = chance.randrange(SOAK_KINDS)
        if number > 0 and number % REQUESTS_PER_READING == 0:
            readings[number] = resident_bytes(process)
        if number % 5 == 0:
            await chat(port, kinds[kind][0], 400, chunks_before_leaving=chance.randint(1, 9))
            found["dropped"] += 1
        else:
            answer = await chat(port, *kinds[kind])
            found["different"] += (answer.text, answer.tokens) != (alone[kind], kinds[kind][1])
            found["finished"] += 1

    await in_parallel(SOAK_CLIENTS, SOAK_REQUESTS, work)
    readings[SOAK_REQUESTS] = resident_bytes(process)
    await asyncio.sleep(0.1)
    held = metric(port, "kv_cache_used_tokens")
    return {**found, "held": held, "preemptions": metric(port, "preemptions_total"), "resident_bytes": readings}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["race", port, seed]:
            print(json.dumps(asyncio.run(race(int(port), story_prompts(int(seed), RACE_CLIENTS * RACE_CHATS)))))
        case ["soak", port, process]:
            print(json.dumps(asyncio.run(soak(int(port), int(process)))))
        case _:
            sys.exit(__doc__)
