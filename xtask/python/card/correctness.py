"""Checks every kernel against the reference, and every tiny checkpoint against upstream's results."""

from __future__ import annotations

import json
import math
import struct
from array import array
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from card.machine import FOLDER, Machine
from card.report import Failure, Report

TOLERANCE = 0.004
# For int8 activations, as on the CPU.
INT8_TOLERANCE = 0.06


def tolerance(machine: Machine, backend: str) -> float:
    return INT8_TOLERANCE if "dot4" in machine.devices.get(backend, {}).get("kernels", "") else TOLERANCE


def doctor(machine: Machine, report: Report) -> None:
    findings: dict[str, Any] = {"devices": [], "unavailable": {}}

    def run_on(backend: str) -> Any:
        # The simulator takes minutes over the real shapes.
        return machine.halfbyte("doctor", f"--backend={backend}", *([] if machine.plan.simulated else ["--thorough"]))

    def examine() -> list[str]:
        # Each spends most of its time in the reference, on one core.
        with ThreadPoolExecutor() as pool:
            for found in pool.map(run_on, ("cuda", "wgpu")):
                findings["devices"] += found["devices"]
                findings["unavailable"] |= found["unavailable"]
        usable = [device for device in findings["devices"] if machine.plan.simulated or not device.get("software")]
        machine.devices = {device["backend"]: device for device in reversed(usable)}
        if not machine.devices:
            raise Failure("there is no GPU")
        return [" and ".join(sorted(machine.devices))]

    report.paragraph("## Kernels against the reference")
    report.table("Device", "Result")
    report.row(["GPU backends"], examine)
    for device in findings["devices"]:
        report.row([f"{device['backend']}, {device['description']}"], partial(verdict, device))
    for name, reason in findings["unavailable"].items():
        report.cells(name, f"Unavailable: {reason}")


def verdict(device: dict[str, Any]) -> list[str]:
    if not device["ok"]:
        raise Failure("; ".join(device["failures"]))
    rates = {"rated": device.get("rated_bytes_per_s"), "a copy moves": device.get("copy_bytes_per_s")}
    known = (f"{name} {rate / 1e9:.0f} GB/s" for name, rate in rates.items() if rate)
    return ["; ".join([f"{device['checks']} checks agree", *known])]


def checkpoints(backend: str, machine: Machine, report: Report) -> None:
    report.paragraph(f"## Tiny checkpoints on {backend}")
    report.table("Checkpoint", f"Worst row of logits, up to {tolerance(machine, backend)}", "Answer")
    for expected_file in sorted(FOLDER.glob("checkpoints/expected/*.json")):
        report.row([expected_file.stem], partial(checkpoint, machine, backend, expected_file))


def checkpoint(machine: Machine, backend: str, expected_file: Path) -> list[str]:
    expected = json.loads(expected_file.read_text("utf-8"))
    model = [FOLDER / "checkpoints" / expected_file.stem, machine.backend_flag(backend)]
    saved = machine.scratch / "logits"
    ids = ",".join(map(str, expected["ids"]))
    machine.halfbyte("eval", *model, *expected.get("flags", []), "--ids", ids, "--save-logits", saved)
    ours = read_logits(saved)
    theirs = read_logits(expected_file.with_suffix(".safetensors"))
    errors = [math.dist(ours[row], theirs[at]) / math.hypot(*theirs[at]) for at, row in enumerate(expected["rows"])]
    chat = expected["chats"][0]
    answer = machine.halfbyte("run", *model, chat["messages"][0]["content"], "--max-tokens=100")
    cells = [f"{max(errors):.4f}", repr(answer["text"])]
    if not all(error <= tolerance(machine, backend) for error in errors) or answer["output_ids"] != chat["output_ids"]:
        raise Failure(", ".join(cells))
    return cells


def read_logits(file: Path) -> list[array[float]]:
    content = file.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    entry = json.loads(content[8 : 8 + length])["logits"]
    start, end = (8 + length + offset for offset in entry["data_offsets"])
    row_bytes = 4 * entry["shape"][1]
    return [array("f", content[at : at + row_bytes]) for at in range(start, end, row_bytes)]
