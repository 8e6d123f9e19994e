"""Computes what the MTP head of tests/checkpoints/qwen3_5-awq predicts, in numpy and f64, as vLLM's source defines it.

mtp_logits.py

transformers ignores the head, so it has no logits to give. But the model's hidden states are transformers': the head
is tied and has more rows than columns, so they are solved for from the logits in `expected/`.

The head reads the first PROMPT of `ids` and the token after them, and then twice more that same token, each time with
its own last output as the hidden state. `expected/qwen3_5-awq-mtp.safetensors` gets those three rows of logits.
"""

import json
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Matrix = NDArray[np.float64]

CHECKPOINTS = Path(__file__).parents[2] / "tests/checkpoints"
NAME = "qwen3_5-awq"
# Upstream's logits are stored for every position up to here.
PROMPT = 7
DRAFT = 3


def read_bf16(folder: Path) -> dict[str, Matrix]:
    tensors = {}
    for file in folder.glob("*.safetensors"):
        for name, tensor in safetensors.deserialize(file.read_bytes()):  # type: ignore[no-untyped-call]
            if tensor["dtype"] == "BF16":
                bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
                tensors[name] = bits.view(np.float32).reshape(tensor["shape"]).astype(np.float64)
    return tensors


def sigmoid(x: Matrix) -> Matrix:
    decayed: Matrix = np.exp(-x)
    return 1 / (1 + decayed)


class Head:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_bytes())["text_config"]
        self.tensors = read_bf16(folder)
        self.table = self.tensors["model.language_model.embed_tokens.weight"]

    def linear(self, module: str, x: Matrix) -> Matrix:
        return x @ self.tensors[f"mtp.{module}.weight"].T

    def norm(self, module: str, x: Matrix) -> Matrix:
        root: Matrix = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / root * (1 + self.tensors[f"mtp.{module}.weight"])

    def rope(self, x: Matrix) -> Matrix:
        """For `x` as [position][head][number]."""
        settings = self.config["rope_parameters"]
        pairs = int(x.shape[-1] * settings["partial_rotary_factor"]) // 2
        angles = np.outer(np.arange(len(x)), settings["rope_theta"] ** (-np.arange(pairs) / pairs))[:, None, :]
        first, second, rest = np.split(x, [pairs, 2 * pairs], axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)

    def attention(self, x: Matrix) -> Matrix:
        length, size = len(x), self.config["head_dim"]
        module = "layers.0.self_attn"
        queries, gates = np.split(self.linear(f"{module}.q_proj", x).reshape(length, -1, 2 * size), 2, axis=-1)
        keys, values = (self.linear(f"{module}.{name}_proj", x).reshape(length, -1, size) for name in "kv")
        queries = self.rope(self.norm(f"{module}.q_norm", queries))
        keys = self.rope(self.norm(f"{module}.k_norm", keys))
        keys, values = (np.repeat(each, queries.shape[1] // each.shape[1], axis=1) for each in (keys, values))
        weights = np.exp(np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(size)) * np.tri(length)
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), values)
        return self.linear(f"{module}.o_proj", (mixed * sigmoid(gates)).reshape(length, -1))

    def mlp(self, x: Matrix) -> Matrix:
        gate = self.linear("layers.0.mlp.gate_proj", x)
        return self.linear("layers.0.mlp.down_proj", gate * sigmoid(gate) * self.linear("layers.0.mlp.up_proj", x))

    def forward(self, hidden: Matrix, next_tokens: list[int]) -> Matrix:
        halves = [self.norm("pre_fc_norm_embedding", self.table[next_tokens]), self.norm("pre_fc_norm_hidden", hidden)]
        x = self.linear("fc", np.concatenate(halves, axis=-1))
        x = x + self.attention(self.norm("layers.0.input_layernorm", x))
        x = x + self.mlp(self.norm("layers.0.post_attention_layernorm", x))
        return self.norm("norm", x)


def main() -> None:
    head = Head(CHECKPOINTS / NAME)
    expected = CHECKPOINTS / "expected"
    upstream = json.loads((expected / f"{NAME}.json").read_bytes())
    assert upstream["rows"][:PROMPT] == list(range(PROMPT))
    logits = load_file(expected / f"{NAME}.safetensors")["logits"][:PROMPT].astype(np.float64)
    hidden = np.linalg.lstsq(head.table, logits.T)[0].T.astype(np.float64)
    assert np.abs(hidden @ head.table.T - logits).max() < 1e-3

    tokens = upstream["ids"][1 : PROMPT + 1]
    for _ in range(DRAFT):
        hidden = np.concatenate([hidden, head.forward(hidden, tokens)[-1:]])
        tokens.append(tokens[-1])
    drafted = hidden[PROMPT:] @ head.table.T
    save_file({"logits": drafted.astype(np.float32)}, expected / f"{NAME}-mtp.safetensors")


if __name__ == "__main__":
    main()
