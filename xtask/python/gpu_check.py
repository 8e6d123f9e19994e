"""Checks and times halfbyte on a real GPU, within eight minutes, and writes one report.

python3 gpu_check.py [REPORT]   by default report.md, in the current folder

It needs only the folder that `cargo xtask gpu-check` made. Where PyTorch is installed, its matmuls are timed too.
"""

from __future__ import annotations

import importlib
import json
import math
import struct
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
DEADLINE = time.monotonic() + 450
TOLERANCE = 0.004
BACKENDS = ("cuda", "wgpu")
FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
MODELS = {
    "Qwen2.5-7B": (28, 3584, 18944, 28, 4, 152064, False),
    "Qwen2.5-1.5B": (28, 1536, 8960, 12, 2, 151936, True),
    "Qwen2.5-0.5B": (24, 896, 4864, 14, 2, 151936, True),
}
# Batch, prompt tokens, new tokens.
WORKS = ((1, 512, 128), (16, 512, 64), (64, 512, 64), (1, 4096, 64))


class Failure(Exception):
    """A check that did not hold."""


class Absent(Exception):
    """A check of something that this machine does not have."""


def halfbyte(*arguments: object) -> Any:
    command = [str(HERE / "halfbyte"), *map(str, arguments), "--json"]
    seconds = min(150, DEADLINE - time.monotonic())
    if seconds <= 0:
        raise Failure("no time is left")
    result = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
    if not result.stdout:
        raise Failure(result.stderr.strip())
    return json.loads(result.stdout)


def read_logits(file: Path) -> list[array[float]]:
    content = file.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    entry = json.loads(content[8 : 8 + length])["logits"]
    start, end = (8 + length + offset for offset in entry["data_offsets"])
    row_bytes = 4 * entry["shape"][1]
    return [array("f", content[at : at + row_bytes]) for at in range(start, end, row_bytes)]


class Checks:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.bandwidth = math.nan
        self.backends = set(BACKENDS)

    def doctor(self) -> str:
        report = halfbyte("doctor", "--thorough")
        cards = [device for device in report["devices"] if device["backend"] in BACKENDS and not device.get("software")]
        self.bandwidth = cards[0].get("copy_bytes_per_s", math.nan) if cards else math.nan
        self.backends = {device["backend"] for device in cards}
        text = f"```json\n{json.dumps(report, indent=1, ensure_ascii=False)}\n```"
        if not (cards and report["ok"]):
            raise Failure(text)
        return text

    def flag(self, backend: str) -> str:
        if backend not in self.backends:
            raise Absent(f"Not run: {backend} has no real GPU here.")
        return f"--backend={backend}"

    def checkpoint(self, backend: str, expected_file: Path) -> str:
        expected, folder = json.loads(expected_file.read_text("utf-8")), HERE / "checkpoints" / expected_file.stem
        saved, ids = self.scratch / "logits", ",".join(map(str, expected["ids"]))
        halfbyte("eval", folder, self.flag(backend), "--ids", ids, "--save-logits", saved)
        ours, theirs = read_logits(saved), read_logits(expected_file.with_suffix(".safetensors"))
        errors = [math.dist(ours[row], theirs[at]) / math.hypot(*theirs[at]) for at, row in enumerate(expected["rows"])]
        chat = expected["chats"][0]
        answer = halfbyte("run", folder, chat["messages"][0]["content"], self.flag(backend), "--max-tokens=100")
        text = f"worst row {max(errors):.4f}, answer {answer['text']!r}"
        if not all(error <= TOLERANCE for error in errors) or answer["output_ids"] != chat["output_ids"]:
            raise Failure(text)
        return text

    def speed(self, backend: str, model: str, batch: int, prompt_tokens: int, new_tokens: int) -> str:
        config: dict[str, object] = {name: MODELS[model][at] for at, name in enumerate(FIELDS)}
        config.update(model_type="qwen2", quantization_config={"quant_method": "awq", "group_size": 128})
        (self.scratch / "config.json").write_text(json.dumps(config))
        sizes = (f"--batch={batch}", f"--prompt-tokens={prompt_tokens}", f"--new-tokens={new_tokens}")
        result = halfbyte("bench", self.scratch, self.flag(backend), "--random-weights", "--profile", *sizes)
        share = result["bytes_per_token"] * result["decode_tokens_per_s"] / batch / self.bandwidth
        of_bandwidth = "" if math.isnan(share) else f", reading weights at {share:.0%} of the copy bandwidth"
        rows = (f"| {row['kernel']} | {row['launches']} | {row['median_us']:.1f} |" for row in result["profile"])
        return (
            f"Prompt {result['prompt_tokens_per_s']:.0f} tokens/s. "
            f"Decode {result['decode_tokens_per_s']:.0f} tokens/s{of_bandwidth}.\n\n"
            "| Kernel | Launches | Median µs |\n| --- | --- | --- |\n" + "\n".join(rows)
        )


def pytorch() -> str:
    """Each matmul is timed alone between two events, as `bench --profile` times ours, from a cold L2 cache."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return "PyTorch is not installed."
    evict = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")

    def microseconds(matmul: Callable[[], object]) -> float:
        samples: list[float] = []
        for _ in range(11):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            evict.zero_()
            start.record()
            matmul()
            end.record()
            end.synchronize()
            samples.append(1e3 * start.elapsed_time(end))
        return sorted(samples)[5]

    lines = ["| Rows × inputs → outputs | f16 µs | int4 µs |", "| --- | --- | --- |"]
    for inputs, outputs in ((3584, 4608), (3584, 3584), (3584, 37888), (18944, 3584)):
        dense = torch.randn(outputs, inputs, dtype=torch.float16, device="cuda")
        levels = torch.randint(0, 256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        packed = torch._convert_weight_to_int4pack(levels, 8)
        groups = torch.rand(inputs // 128, outputs, 2, dtype=torch.bfloat16, device="cuda")
        for rows in (1, 16, 64, 512):
            x = torch.randn(rows, inputs, dtype=torch.float16, device="cuda")
            f16 = microseconds(partial(torch.nn.functional.linear, x, dense))
            int4 = microseconds(partial(torch._weight_int4pack_mm, x.bfloat16(), packed, 128, groups))
            lines.append(f"| {rows} × {inputs} → {outputs} | {f16:.1f} | {int4:.1f} |")
    return "\n".join(lines)


def main(report: Path, checks: Checks) -> int:
    sections: list[tuple[str, Callable[[], str]]] = [("doctor", checks.doctor)]
    expected_files = sorted(HERE.glob("checkpoints/expected/*.json"))
    sections += [
        (f"{file.stem} on {backend}", partial(checks.checkpoint, backend, file))
        for backend in BACKENDS
        for file in expected_files
    ]
    sections.append(("PyTorch at Qwen2.5-7B's shapes", pytorch))
    # Should time run out, it is the large batches that are lost.
    sections += [
        (f"{model} on {backend}, batch {work[0]}, {work[1]}-token prompt", partial(checks.speed, backend, model, *work))
        for work in WORKS
        for model in MODELS
        for backend in BACKENDS
    ]
    failures = 0
    with report.open("w", encoding="utf-8") as out:
        for title, check in sections:
            try:
                text = check()
            except Absent as reason:
                text = str(reason)
            # Time on the card is scarce: whatever goes wrong, the other checks still run.
            except Exception as error:
                failures += 1
                text = f"FAILED: {error}"
            print(f"## {title}\n\n{text}\n", file=out, flush=True)
            print(f"{title}: {text.splitlines()[0]}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "report.md"), Checks(Path(folder))))
