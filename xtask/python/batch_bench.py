"""Measures `halfbyte batch`, and prints what it found as JSON.

batch_bench.py race PORT ROUND COMMAND...   the same chats through a server with 16 clients, and through a batch
batch_bench.py memory LINES COMMAND...      the peak memory of a batch of distinct prompts
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from load_server import RACE_TOKENS, prose, race, story_prompts

RACE_LINES = 192


def run_batch(command: list[str], prompts: Iterable[str], max_tokens: int) -> tuple[float, int]:
    """The seconds from start to exit, loading included, and the peak of resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        requests = Path(folder, "requests.jsonl")
        results = Path(folder, "results.jsonl")
        fields = {"ignore_eos": True, "max_tokens": max_tokens}
        bodies = [{"messages": [{"role": "user", "content": prompt}], **fields} for prompt in prompts]
        requests.write_text(
            "".join(json.dumps({"url": "/v1/chat/completions", "body": body}) + "\n" for body in bodies)
        )

        start = time.perf_counter()
        process = subprocess.Popen([*command, "--quiet", "-i", str(requests), "-o", str(results)])
        peak = 0
        # The peak that `wait4` gives would include this program's, from before the exec.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM:"))])
            time.sleep(0.02)
        seconds = time.perf_counter() - start

        usages = [json.loads(line)["response"]["body"]["usage"] for line in results.read_text().splitlines()]
        if [usage["completion_tokens"] for usage in usages] != [max_tokens] * len(bodies):
            raise RuntimeError(f"not every line got {max_tokens} tokens")
        return seconds, peak


def race_batch(port: int, seed: int, command: list[str]) -> dict[str, float]:
    prompts = story_prompts(seed, RACE_LINES)
    served = asyncio.run(race(port, prompts, temperature=None))
    seconds, _ = run_batch(command, prompts, RACE_TOKENS)
    return {"server_tokens_per_s": served["tokens_per_s"], "batch_tokens_per_s": RACE_LINES * RACE_TOKENS / seconds}


def memory(lines: int, command: list[str]) -> dict[str, float]:
    chance = random.Random(0)
    _, peak = run_batch(command, (f"{line} {prose(chance, 24)}" for line in range(lines)), 8)
    return {"peak_bytes": peak}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["race", port, seed, *command]:
            print(json.dumps(race_batch(int(port), int(seed), command)))
        case ["memory", lines, *command]:
            print(json.dumps(memory(int(lines), command)))
        case _:
            sys.exit(__doc__)
