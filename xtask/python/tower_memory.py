"""Measures what a tower of Qwen2.5-VL-3B's shapes adds to a server's peak memory, for images of several sizes.

tower_memory.py BINARY THREADS WIDTHxHEIGHT...

It prints a JSON list of bytes. The weights are zeros, and the language model has one layer.
"""

import base64
import io
import json
import math
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from PIL import Image

DONOR = Path(__file__).parents[2] / "tests/checkpoints/qwen2_5-vl-awq"
WIDTH = 1280
INNER = 3420
DEPTH = 32
HIDDEN = 2048
TOWER = {"hidden_size": WIDTH, "intermediate_size": INNER, "depth": DEPTH, "num_heads": 16, "out_hidden_size": HIDDEN}


def shapes() -> dict[str, list[int]]:
    tensors = {"model.embed_tokens.weight": [512, HIDDEN], "visual.patch_embed.proj.weight": [WIDTH, 3, 2, 14, 14]}
    norms = {"visual.merger.ln_q": WIDTH, "model.norm": HIDDEN}
    biased = {"visual.merger.mlp.0": [4 * WIDTH] * 2, "visual.merger.mlp.2": [HIDDEN, 4 * WIDTH]}
    for block in (f"visual.blocks.{index}" for index in range(DEPTH)):
        norms |= {f"{block}.norm1": WIDTH, f"{block}.norm2": WIDTH}
        biased |= {f"{block}.attn.qkv": [3 * WIDTH, WIDTH], f"{block}.attn.proj": [WIDTH, WIDTH]}
        biased |= {f"{block}.mlp.{name}_proj": [INNER, WIDTH] for name in ["gate", "up"]}
        biased[f"{block}.mlp.down_proj"] = [WIDTH, INNER]
    layer = "model.layers.0"
    norms |= {f"{layer}.{name}_layernorm": HIDDEN for name in ["input", "post_attention"]}
    biased |= {f"{layer}.self_attn.{name}_proj": [128, HIDDEN] for name in "qkv"}
    tensors |= {f"{layer}.mlp.{name}_proj.weight": [128, HIDDEN] for name in ["gate", "up"]}
    tensors |= {f"{layer}.{name}_proj.weight": [HIDDEN, 128] for name in ["mlp.down", "self_attn.o"]}
    tensors |= {f"{name}.weight": [width] for name, width in norms.items()}
    for name, shape in biased.items():
        tensors |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return tensors


def write_model(folder: Path) -> None:
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.json"]:
        shutil.copy(DONOR / name, folder)
    config = json.loads((DONOR / "config.json").read_bytes())
    del config["quantization_config"]
    config |= {"hidden_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 128}
    config |= {"vision_config": TOWER, "max_position_embeddings": 128_000}
    (folder / "config.json").write_text(json.dumps(config))

    header, end = {}, 0
    for name, shape in shapes().items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def status_bytes(process: Path, field: str) -> int:
    return 1024 * int((process / "status").read_text().partition(f"{field}:")[2].split()[0])


def growth(command: list[str], size: tuple[int, int]) -> int:
    Image.new("RGB", size).save(png := io.BytesIO(), "PNG")
    part = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(png.getvalue()).decode()}"}}
    body = json.dumps({"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}).encode()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr or [] if line.startswith("serving")).split()[-1]
            process = Path(f"/proc/{server.pid}")
            # This resets the peak, so that loading does not count.
            (process / "clear_refs").write_text("5")
            before = status_bytes(process, "VmRSS")
            with urllib.request.urlopen(f"{url}/v1/chat/completions", body) as reply:
                assert json.load(reply)["usage"]["prompt_tokens"] > size[0] * size[1] / 28**2
            return status_bytes(process, "VmHWM") - before
        finally:
            server.kill()


def main(binary: str, threads: str, *sizes: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        command = [binary, "serve", folder, "--backend=cpu", f"--threads={threads}", "--port=0"]
        sides = (size.partition("x") for size in sizes)
        print(json.dumps([growth(command, (int(width), int(height))) for width, _, height in sides]))


if __name__ == "__main__":
    main(*sys.argv[1:])
