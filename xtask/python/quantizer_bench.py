"""Measures `halfbyte quantize`, and prints one JSON row for each figure.

quantizer_bench.py quality BINARY SHARED UPSTREAM_PYTHON   SmolLM2, beside AutoAWQ and through transformers
quantizer_bench.py memory BINARY SHARED                    random weights in large models' shapes
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 1 << 30
# By transformers, over 40 windows.
DENSE, AUTOAWQ = 20.552, 23.344
# What the allocator may differ by between two runs.
MAX_GROWTH = 1.05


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

    def perplexity(self) -> float:
        text = self.shared / "text/wikitext-2-test.txt"
        command = [
            self.binary,
            "eval",
            str(self.output),
            "--text",
            str(text),
            "--windows=40",
            "--backend=cpu",
            "--json",
        ]
        return float(json.loads(subprocess.check_output(command))["perplexity"])

    def compare_with_upstream(self, name: str, ours: float, python: str, script: Path) -> None:
        text = self.shared / "text/wikitext-2-test.txt"
        theirs = float(subprocess.check_output([python, str(script), str(self.output), str(text), "40"]).split()[-1])
        gap = abs(ours / theirs - 1)
        report(
            f"SmolLM2, {name}, read upstream",
            f"{ours:.3f}",
            f"transformers {theirs:.3f}",
            f"{gap:.2%} apart",
            gap <= 0.005,
        )

    def quality(self, python: str) -> None:
        def loss(measure: str, most_share: float) -> float:
            ours = self.perplexity()
            share = (ours - DENSE) / (AUTOAWQ - DENSE)
            report(
                measure,
                f"{ours:.3f}",
                f"AutoAWQ {AUTOAWQ}, dense {DENSE}",
                f"{share:.0%} of its loss",
                share <= most_share,
            )
            return ours

        run = self.quantize(SMOLLM2, f"--w-group-size 64 {self.on_wikitext(16, 512)}")
        report(
            "SmolLM2, AWQ, time",
            f"{run.seconds:.0f} s",
            "limit 300 s",
            f"{run.seconds / 300:.0%} of it",
            run.seconds < 300,
        )
        ours = loss("SmolLM2, AWQ on WikiText-2, perplexity", 0.75)
        self.compare_with_upstream("AWQ", ours, python, self.shared / "tools/upstream_perplexity.py")
        self.quantize(SMOLLM2, "--w-bits 8")
        ours = self.perplexity()
        report(
            "SmolLM2, int8, perplexity",
            f"{ours:.3f}",
            f"dense {DENSE}",
            f"{ours / DENSE - 1:+.2%}",
            ours < 1.005 * DENSE,
        )
        self.compare_with_upstream("int8", ours, python, Path(__file__).with_name("transformers_perplexity.py"))
        self.quantize(SMOLLM2, "--w-group-size 64 --calib-samples 16")
        loss("SmolLM2, AWQ on its own text, perplexity", float("inf"))

    def made_up(self, shapes: str, layers: int) -> Path:
        """A dense Qwen2 with random weights and SmolLM2's tokenizer. Layers that are already there are kept."""
        folder = self.scratch / shapes
        config: dict[str, Any] = json.loads((self.shared / "configs" / shapes / "config.json").read_text())
        config.pop("quantization_config", None)
        hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
        kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        matrices = {"self_attn.q": (hidden, hidden), "self_attn.k": (kv, hidden), "self_attn.v": (kv, hidden)}
        biases = {f"{module}_proj.bias": shape[:1] for module, shape in matrices.items()}
        matrices |= {
            "self_attn.o": (hidden, hidden),
            "mlp.gate": (inner, hidden),
            "mlp.up": (inner, hidden),
            "mlp.down": (hidden, inner),
        }
        layer: dict[str, tuple[int, ...]] = {f"{module}_proj.weight": shape for module, shape in matrices.items()}
        layer |= biases | {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
        shards: list[dict[str, tuple[int, ...]]] = [
            {
                "model.embed_tokens.weight": (vocabulary, hidden),
                "lm_head.weight": (vocabulary, hidden),
                "model.norm.weight": (hidden,),
            },
            *({f"model.layers.{index}.{name}": shape for name, shape in layer.items()} for index in range(layers)),
        ]
        # A prime count, so that no two rows are alike.
        noise = (np.random.default_rng(0).standard_normal(9_999_991, np.float32) * 0.01).astype(np.float16)
        folder.mkdir(exist_ok=True)
        for index, shard in enumerate(shards):
            if not (file := folder / f"{index}.safetensors").exists():
                tensors = {
                    name: np.resize(noise, shape) + np.float16(1) if "norm" in name else np.resize(noise, shape)
                    for name, shape in shard.items()
                }
                save_file(tensors, file)
        weight_map = {name: f"{index}.safetensors" for index, shard in enumerate(shards) for name in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        shutil.copy(self.shared / "models/smollm2-135m-awq/tokenizer.json", folder)
        return folder

    def write_apart(self, shapes: str, layers: int) -> Path:
        """A child's peak starts from its parent's, so the weights are made in another process."""
        subprocess.check_call(
            [sys.executable, __file__, "model", shapes, str(layers), str(self.shared), str(self.scratch)]
        )
        return self.scratch / shapes

    def flat(self, measure: str, small: Run, large: Run, cap: int) -> None:
        ours = f"{small.peak_bytes / 1e6:.0f} MB, {large.peak_bytes / 1e6:.0f} MB"
        met = large.peak_bytes <= min(cap, MAX_GROWTH * small.peak_bytes)
        report(measure, ours, f"cap {cap // GIB} GiB", f"{small.seconds:.0f} s, {large.seconds:.0f} s", met)

    def memory(self) -> None:
        layer_bytes, rest_bytes = 950e6, 8e9
        fitting = int((shutil.disk_usage(self.scratch).free - rest_bytes) / layer_bytes)
        layers = max(8, min(fitting, int(os.environ.get("HALFBYTE_BENCH_LAYERS", 40))))
        few, many = (self.quantize(self.write_apart("qwen1.5-14b", count), "--w-bits 8", GIB) for count in (2, layers))
        self.flat(f"Qwen1.5-14B's shapes, int8, 2 and {layers} layers", few, many, GIB)
        shutil.rmtree(self.scratch / "qwen1.5-14b")

        model = self.write_apart("qwen2.5-7b-awq", 1)
        few, many = (self.quantize(model, self.on_wikitext(samples, 256), 4 * GIB) for samples in (1, 8))
        self.flat("Qwen2.5-7B's shapes, AWQ, one layer, 1 and 8 samples", few, many, 4 * GIB)

        seconds = self.quantize(self.write_apart("qwen1.5-0.5b", 2), self.on_wikitext(64, 2048)).seconds
        report(
            "Qwen1.5-0.5B's shapes, AWQ, 64 × 2,048",
            f"{seconds:.0f} s for 2 layers",
            "",
            f"{12 * seconds / 60:.0f} min, scaled to 24",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["quality", binary, shared, python]:
                Bench(binary, Path(shared), Path(scratch)).quality(python)
            case ["memory", binary, shared]:
                Bench(binary, Path(shared), Path(scratch)).memory()
            case ["model", shapes, layers, shared, folder]:
                Bench("", Path(shared), Path(folder)).made_up(shapes, int(layers))
            case _:
                sys.exit(__doc__)
