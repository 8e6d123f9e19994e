"""Times whole models with `halfbyte bench`."""

from __future__ import annotations

from functools import partial
from itertools import product

from card.machine import Bench, Machine
from card.plan import DECODE, PROMPT
from card.report import NotRun, Report

RATE_COLUMNS = ("Prompt tokens/s", "Decode tokens/s", "Share of rated bandwidth")


def share_of_bandwidth(machine: Machine, bench: Bench) -> str:
    """The weights, keys and values that decoding reads in a second, over the card's rated figure."""
    rated = machine.devices.get("cuda", {}).get("rated_bytes_per_s")
    if not rated:
        raise NotRun("no CUDA driver gave a rated bandwidth")
    result = machine.bench(bench)
    mean_context = bench.work.prompt_tokens + bench.work.new_tokens / 2
    kv_bytes = mean_context * bench.model.kv_numbers_per_token * (1 if bench.int8_kv else 2)
    return f"{(result['bytes_per_token'] + kv_bytes) * result[DECODE] / rated:.1%}"


def plain_rates(machine: Machine, bench: Bench) -> list[str]:
    result = machine.bench(bench)
    return [f"{result[PROMPT]:.0f}", f"{result[DECODE]:.0f}"]


def rates(machine: Machine, bench: Bench) -> list[str]:
    # A batch may read the full head, and wgpu may have chosen another card, so their shares are unknown.
    has_share = bench.work.batch == 1 and machine.devices[bench.backend].get("rated_bytes_per_s")
    return [*plain_rates(machine, bench), share_of_bandwidth(machine, bench) if has_share else ""]


def goals(machine: Machine, report: Report) -> None:
    plan = machine.plan
    report.paragraph(f"## Goals for decoding, at {plan.single}")
    report.table("Figure", "Goal", "Here")
    report.row(
        [f"{plan.large.name}, share of the rated bandwidth", "75% on an H100, 85% on an RTX 4090"],
        lambda: [share_of_bandwidth(machine, Bench(plan.large, plan.single))],
    )
    report.row(
        [f"{plan.small.name}, tokens/s", "2,500 on an H100"],
        lambda: [f"{machine.bench(Bench(plan.small, plan.single))[DECODE]:.0f}"],
    )


def int8_kv(machine: Machine, report: Report) -> None:
    plan = machine.plan
    report.paragraph(f"## The KV cache: {plan.shallow.name}, {plan.long_context}")
    report.table("Cache", *RATE_COLUMNS[:2])
    for name in ("f16", "int8"):
        bench = Bench(plan.shallow, plan.long_context, int8_kv=name == "int8")
        report.row([name], partial(plain_rates, machine, bench))


def models(machine: Machine, report: Report) -> None:
    plan = machine.plan
    report.paragraph("## Models")
    report.table("Workload", "Backend", "Model", *RATE_COLUMNS)
    # Should time run out, it is the later workloads that are lost, and not a whole backend.
    works = (plan.single, *plan.others)
    for work, backend, model in product(works, ("cuda", "wgpu"), (plan.large, plan.small, plan.medium)):
        report.row([work, backend, model.name], partial(rates, machine, Bench(model, work, backend)))


def families(machine: Machine, report: Report) -> None:
    plan = machine.plan
    report.paragraph("## Experts and DeltaNet")
    report.table("Workload", "Backend", "Model", *RATE_COLUMNS[:2])
    for work, backend in ((plan.single, "cuda"), (plan.others[0], "cuda"), (plan.single, "wgpu")):
        for model in plan.families:
            report.row([work, backend, model.name], partial(plain_rates, machine, Bench(model, work, backend)))


def profiles(machine: Machine, report: Report) -> None:
    report.paragraph("## Each kernel")
    for bench, result in machine.results.items():
        if result["profile"]:
            cache = ", int8 KV" if bench.int8_kv else ""
            report.paragraph(f"### {bench.model.name} on {bench.backend}, {bench.work}{cache}")
            report.table("Kernel", "Launches", "Median µs")
            for row in result["profile"]:
                report.cells(row["kernel"], row["launches"], f"{row['median_us']:.1f}")
