"""Checks every kernel against the reference, and every tiny checkpoint against upstream's results."""

from __future__ import annotations

import json
import math
import struct
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from card.machine import FOLDER, Machine
from card.report import Failure, NotRun, Report

CHECKPOINTS = FOLDER / "checkpoints"
TOLERANCE = 0.004
# For int8 activations, as on the CPU.
INT8_TOLERANCE = 0.06


def doctor(machine: Machine, report: Report) -> None:
    # The simulator takes minutes over the real shapes.
    flags = [] if machine.plan.simulated else ["--thorough"]
    report.paragraph("## Kernels against the reference")
    report.table("Device", "Result")
    # Both run at once, since they spend most of their time compiling kernels and in the reference.
    with ThreadPoolExecutor() as pool:
        runs = {name: pool.submit(machine.halfbyte, "doctor", f"--backend={name}", *flags) for name in machine.devices}
    for backend, run in runs.items():
        report.row([backend], partial(choose_device, machine, backend, run))
        for device in [] if run.exception() else run.result()["devices"]:
            report.row([f"{backend}, {device['description']}"], partial(verdict, device))


def choose_device(machine: Machine, backend: str, run: Future[Any]) -> list[str]:
    findings = run.result()
    usable = [device for device in findings["devices"] if machine.plan.simulated or not device.get("software")]
    if not usable:
        del machine.devices[backend]
        raise NotRun("; ".join(["there is no GPU", *findings["unavailable"].values()]))
    machine.devices[backend] = usable[0]
    return [usable[0]["description"]]


def verdict(device: dict[str, Any]) -> list[str]:
    if not device["ok"]:
        raise Failure("; ".join(device["failures"]))
    rates = {"rated": device.get("rated_bytes_per_s"), "a copy moves": device.get("copy_bytes_per_s")}
    known = (f"{name} {rate / 1e9:.0f} GB/s" for name, rate in rates.items() if rate)
    return ["; ".join([f"{device['checks']} checks agree", *known])]


def checkpoints(backend: str, machine: Machine, report: Report) -> None:
    report.paragraph(f"## Tiny checkpoints on {backend}")
    report.table("Checkpoint", "Worst row of logits", "Limit", "Answers")
    folders = sorted(folder for folder in CHECKPOINTS.iterdir() if expected_of(folder, "json").exists())
    # An embedding model gives no answer.
    folders = [folder for folder in folders if read_json(expected_of(folder, "json"))["chats"]]
    with ThreadPoolExecutor(machine.plan.checks_at_once) as pool:
        runs = [(folder.name, pool.submit(checkpoint, machine, backend, folder)) for folder in folders]
        for name, run in runs:
            report.row([name], run.result)


def checkpoint(machine: Machine, backend: str, folder: Path) -> list[str]:
    expected = read_json(expected_of(folder, "json"))
    model = [folder, machine.backend_flag(backend)]
    if (folder / "adapter_config.json").exists():
        base = read_json(folder / "adapter_config.json")["base_model_name_or_path"]
        model = [folder.with_name(base), machine.backend_flag(backend), f"--adapters=tuned={folder}"]
    saved = machine.scratch / f"{folder.name}.logits"
    ids = ",".join(map(str, expected["ids"]))
    machine.halfbyte("eval", *model, *expected["flags"], "--ids", ids, "--save-logits", saved)
    ours = read_logits(saved)
    theirs = read_logits(expected_of(folder, "safetensors"))
    errors = [math.dist(ours[row], theirs[at]) / math.hypot(*theirs[at]) for at, row in enumerate(expected["rows"])]

    about_images = [chat for chat in expected["chats"] if isinstance(chat["messages"][0]["content"], list)]
    chats = [expected["chats"][0], *about_images[:1]]
    answers = [machine.halfbyte("run", *model, *question(chat), "--max-tokens=100") for chat in chats]
    rounds_to_int8 = any("dot4 linear int" in kernel for kernel in answers[0]["kernels"])
    limit = INT8_TOLERANCE if rounds_to_int8 else TOLERANCE
    cells = [f"{max(errors):.4f}", str(limit), ", ".join(repr(answer["text"]) for answer in answers)]
    answers_agree = [answer["output_ids"] for answer in answers] == [chat["output_ids"] for chat in chats]
    if not answers_agree or not all(error <= limit for error in errors):
        raise Failure(", ".join(cells))
    return cells


def question(chat: dict[str, Any]) -> list[str]:
    """The arguments with which `halfbyte run` asks a chat of one message."""
    content = chat["messages"][0]["content"]
    parts = [{"text": content}] if isinstance(content, str) else content
    arguments = [part["text"] if "text" in part else f"--image={CHECKPOINTS / part['image']}" for part in parts]
    thinks = chat.get("chat_template_kwargs", {}).get("enable_thinking", True)
    return arguments if thinks else [*arguments, "--no-thinking"]


def expected_of(folder: Path, extension: str) -> Path:
    return CHECKPOINTS / "expected" / f"{folder.name}.{extension}"


def read_json(file: Path) -> Any:
    return json.loads(file.read_text("utf-8"))


def read_logits(file: Path) -> list[array[float]]:
    content = file.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    entry = json.loads(content[8 : 8 + length])["logits"]
    start, end = (8 + length + offset for offset in entry["data_offsets"])
    row_bytes = 4 * entry["shape"][1]
    return [array("f", content[at : at + row_bytes]) for at in range(start, end, row_bytes)]
