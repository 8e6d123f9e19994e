"""The time and memory of `halfbyte quantize`, on random weights in real models' shapes.

quantizer_costs.py speed BINARY SHARED RELEASE   a whole model, beside the release's binary
quantizer_costs.py memory BINARY SHARED          large layers, under caps
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from quantizer_bench import Bench, Run, report
from safetensors.numpy import save_file

GIB = 1 << 30
# What the allocator may differ by between two runs.
MAX_GROWTH = 1.05
MAX_SHARE_OF_TIME = 1 / 3


class Costs(Bench):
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

    def speed(self, release: str) -> None:
        model = self.write_apart("qwen1.5-0.5b", 24)
        ours, theirs = (it.quantize(model, self.on_wikitext(64, 2048)) for it in (self, replace(self, binary=release)))
        measure = "Qwen1.5-0.5B's shapes, AWQ, 64 × 2,048"
        share = ours.seconds / theirs.seconds
        beside = f"the release {theirs.seconds:.0f} s"
        report(f"{measure}, time", f"{ours.seconds:.0f} s", beside, f"{share:.1%} of it", share <= MAX_SHARE_OF_TIME)
        share = ours.peak_bytes / theirs.peak_bytes
        beside = f"the release {theirs.peak_bytes / 1e6:.0f} MB"
        report(f"{measure}, peak memory", f"{ours.peak_bytes / 1e6:.0f} MB", beside, f"{share:.0%} of it", share <= 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["speed", binary, shared, release]:
                Costs(binary, Path(shared), Path(scratch)).speed(release)
            case ["memory", binary, shared]:
                Costs(binary, Path(shared), Path(scratch)).memory()
            case ["model", shapes, layers, shared, folder]:
                Costs("", Path(shared), Path(folder)).made_up(shapes, int(layers))
            case _:
                sys.exit(__doc__)
