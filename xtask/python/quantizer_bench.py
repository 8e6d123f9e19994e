"""What the quantizer's benchmarks share. Each prints one JSON row for each figure."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


def report(measure: str, ours: str, beside: str, result: str, met: bool = True) -> None:
    print(json.dumps({"cells": [measure, ours, beside, result], "met": met}), flush=True)
    print(measure, ours, beside, result, sep=" | ", file=sys.stderr)


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Bench:
    binary: str
    shared: Path
    scratch: Path

    @property
    def output(self) -> Path:
        return self.scratch / "out"

    def quantize(self, model: str | Path, flags: str, cap: int | None = None) -> Run:
        """The system enforces `cap` too."""
        shutil.rmtree(self.output, ignore_errors=True)
        limits = (cap, cap) if cap else resource.getrlimit(resource.RLIMIT_DATA)
        flags += f" --backend cpu --max-memory {cap}" if cap else " --backend cpu"
        start = time.monotonic()
        process = subprocess.Popen(
            [self.binary, "quantize", str(model), "-o", str(self.output), *flags.split()],
            stdout=sys.stderr,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, limits),
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"quantizing {model} with {flags} failed")
        return Run(time.monotonic() - start, usage.ru_maxrss * 1024)

    def on_wikitext(self, samples: int, length: int) -> str:
        return (
            f"--calib-dataset {self.shared}/text/wikitext-2-valid.txt --calib-samples {samples} --calib-seqlen {length}"
        )
