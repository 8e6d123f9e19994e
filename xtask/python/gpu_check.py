"""Checks and times halfbyte on a real GPU, within eight minutes, and writes one report.

It needs only the folder that `cargo xtask gpu-check` made. Where PyTorch is installed, its kernels are timed too.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from card import correctness, kernels, settings, speed
from card.machine import Machine, unpack_payload
from card.plan import ON_A_CARD, ON_THE_SIMULATOR
from card.report import Report

# The most important come first, because those that time leaves no room for are not run.
SECTIONS: tuple[Callable[[Machine, Report], None], ...] = (
    correctness.doctor,
    partial(correctness.checkpoints, "cuda"),
    speed.goals,
    kernels.beside_pytorch,
    settings.switches,
    settings.choices,
    speed.int8_kv,
    partial(correctness.checkpoints, "wgpu"),
    speed.families,
    speed.models,
    speed.profiles,
)
SIMULATED = (
    "**No GPU ran this.** CUDA ran on the simulator, wgpu on a software adapter and PyTorch on the CPU, at toy shapes. "
    'Every time, rate, ratio and "best" below is theirs, and says nothing about a card.'
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=Path("report.md"), help="by default report.md")
    parser.add_argument("--simulated", action="store_true", help="toy shapes, for `cargo xtask gpu-check --simulate`")
    arguments = parser.parse_args()
    unpack_payload()
    with tempfile.TemporaryDirectory() as scratch, arguments.report.open("w", encoding="utf-8") as file:
        machine = Machine(ON_THE_SIMULATOR if arguments.simulated else ON_A_CARD, Path(scratch))
        report = Report(file)
        report.line("# GPU check")
        if arguments.simulated:
            report.paragraph(SIMULATED)
        for section in SECTIONS:
            section(machine, report)
        report.paragraph(f"{report.failures} rows failed, and {report.not_run} were not run.")
    # A rehearsal proves the script only if all of it ran.
    return 1 if report.failures or not machine.devices or (arguments.simulated and report.not_run) else 0


if __name__ == "__main__":
    sys.exit(main())
