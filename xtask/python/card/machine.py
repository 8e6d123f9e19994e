"""Runs the binary and the peer, within the plan's time."""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from card.plan import Model, Plan, Work
from card.report import Failure, NotRun

FOLDER = Path(__file__).resolve().parent.parent
# One command that hangs must not take all the time.
SHARE_OF_TIME_FOR_A_COMMAND = 1 / 3
# A workload with more prompt tokens than this is long enough to be timed once.
MOST_TOKENS_TO_REPEAT = 4096

Variables = tuple[tuple[str, str], ...]


def unpack_payload() -> None:
    """Puts the binary and the checkpoints beside the script."""
    subprocess.run(["tar", "--extract", "--no-same-owner", "--file", "payload.tar.xz"], cwd=FOLDER, check=True)


@dataclass(frozen=True)
class Bench:
    model: Model
    work: Work
    backend: str = "cuda"
    variables: Variables = ()
    int8_kv: bool = False


class Machine:
    def __init__(self, plan: Plan, scratch: Path) -> None:
        self.plan = plan
        self.scratch = scratch
        self.deadline = time.monotonic() + plan.seconds
        # What `doctor` says of each backend's GPU. Until it has answered, both are tried.
        self.devices: dict[str, dict[str, Any]] = {"cuda": {}, "wgpu": {}}
        self.results: dict[Bench, Any] = {}

    def run(self, command: Sequence[object], variables: Variables = ()) -> Any:
        """The JSON that a command prints."""
        seconds_left = self.deadline - time.monotonic()
        seconds = min(seconds_left, SHARE_OF_TIME_FOR_A_COMMAND * self.plan.seconds)
        if seconds <= 0:
            raise NotRun("no time is left")
        words = list(map(str, command))
        environment = {**os.environ, **dict(variables)}
        try:
            result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            if seconds == seconds_left:
                raise NotRun("time ran out") from None
            raise Failure(f"`{' '.join(words)}` did not end in {seconds:.0f} s") from None
        if not result.stdout:
            raise Failure(f"exit code {result.returncode}: {result.stderr.strip()}")
        return json.loads(result.stdout)

    def halfbyte(self, *arguments: object, variables: Variables = ()) -> Any:
        return self.run([FOLDER / "halfbyte", *arguments, "--json"], variables)

    def backend_flag(self, backend: str) -> str:
        if backend not in self.devices:
            raise NotRun(f"{backend} has no GPU here")
        return f"--backend={backend}"

    def bench(self, bench: Bench) -> Any:
        """What `halfbyte bench` says. Each is run once, however many rows show it."""
        if bench not in self.results:
            (self.scratch / "config.json").write_text(json.dumps(bench.model.config()))
            work = bench.work
            repeats = not self.plan.simulated and work.batch * work.prompt_tokens <= MOST_TOKENS_TO_REPEAT
            flags = [
                self.backend_flag(bench.backend),
                "--random-weights",
                f"--batch={work.batch}",
                f"--prompt-tokens={work.prompt_tokens}",
                f"--new-tokens={work.new_tokens}",
                f"--runs={3 if repeats else 1}",
                *(["--kv-cache=int8"] if bench.int8_kv else []),
                *([] if bench.variables else ["--profile"]),
            ]
            self.results[bench] = self.halfbyte("bench", self.scratch, *flags, variables=bench.variables)
        return self.results[bench]
