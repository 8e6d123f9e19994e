"""Writes benchmark models with real shapes and random weights.

write_model.py gguf SHAPES FILE                with the types that llama.cpp's quantizer picks for Q4_0
write_model.py awq SHAPES FOLDER VOCABULARY    as AutoAWQ saves Qwen2.5, with the tokens of a GGUF vocabulary
write_model.py dense SHAPES FOLDER VOCABULARY  the same in f16
write_model.py lora SHAPES FOLDER              an adapter of rank 16 for every projection, as PEFT saves it
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFWriter, TokenType
from numpy.typing import NDArray
from safetensors.numpy import save_file

GROUP = 128
CONTEXT = 32768
RANK = 16
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant, and you answer each question as well as you can.<|im_end|>\n"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)

Tensors = dict[str, NDArray[np.generic]]

random = np.random.default_rng(0)


@dataclass(frozen=True)
class Projection:
    module: str
    gguf_name: str
    outputs: int
    inputs: int
    biased: bool = False


@dataclass(frozen=True)
class Shapes:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool

    def projections(self) -> list[Projection]:
        kv_width, biased = self.kv_heads * self.hidden // self.heads, self.family == "qwen2"
        return [
            Projection("self_attn.q_proj", "attn_q", self.hidden, self.hidden, biased),
            Projection("self_attn.k_proj", "attn_k", kv_width, self.hidden, biased),
            Projection("self_attn.v_proj", "attn_v", kv_width, self.hidden, biased),
            Projection("self_attn.o_proj", "attn_output", self.hidden, self.hidden),
            Projection("mlp.gate_proj", "ffn_gate", self.intermediate, self.hidden),
            Projection("mlp.up_proj", "ffn_up", self.intermediate, self.hidden),
            Projection("mlp.down_proj", "ffn_down", self.hidden, self.intermediate),
        ]

    def config(self) -> dict[str, object]:
        return {
            "model_type": self.family,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": CONTEXT,
            "tie_word_embeddings": self.tied,
        }


SHAPES = {
    "Qwen2.5-0.5B": Shapes(
        "qwen2", 24, hidden=896, intermediate=4864, heads=14, kv_heads=2, vocabulary=151936, tied=True
    ),
    "Qwen2.5-7B": Shapes(
        "qwen2", 28, hidden=3584, intermediate=18944, heads=28, kv_heads=4, vocabulary=152064, tied=False
    ),
}


def gaussian(*shape: int) -> NDArray[np.float16]:
    return (random.standard_normal(shape, np.float32) * 0.02).astype(np.float16)


def add_matrix(writer: GGUFWriter, name: str, outputs: int, inputs: int, kind: GGMLQuantizationType) -> None:
    """Random levels. A block's one f16 scale comes first, or in Q6_K last."""
    length, size = GGML_QUANT_SIZES[kind]
    blocks = np.frombuffer(bytearray(random.bytes(outputs * inputs // length * size)), np.uint8).reshape(-1, size)
    place, scale = {"Q4_0": (0, 4e-3), "Q8_0": (0, 3e-4), "Q6_K": (size - 2, 2e-5)}[kind.name]
    blocks[:, place : place + 2] = np.array([scale], np.float16).view(np.uint8)
    # Q4_0's levels lean to one side, which scales of either sign make up for.
    blocks[::2, place + 1] |= 0x80
    writer.add_tensor(f"{name}.weight", blocks.reshape(outputs, -1), raw_dtype=kind)


def start_gguf(shapes: Shapes, file: Path) -> GGUFWriter:
    """A file that has all but its layers."""
    writer = GGUFWriter(file, shapes.family)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shapes.vocabulary)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(shapes.layers)
    writer.add_embedding_length(shapes.hidden)
    writer.add_feed_forward_length(shapes.intermediate)
    writer.add_head_count(shapes.heads)
    writer.add_head_count_kv(shapes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)

    q4_0, head = GGMLQuantizationType.Q4_0, GGMLQuantizationType["Q8_0" if shapes.hidden % 256 else "Q6_K"]
    for name, kind in ({"token_embd": head} if shapes.tied else {"token_embd": q4_0, "output": head}).items():
        add_matrix(writer, name, shapes.vocabulary, shapes.hidden, kind)
    writer.add_tensor("output_norm.weight", np.ones(shapes.hidden, np.float32))
    return writer


def finish_gguf(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(shapes: Shapes, file: Path) -> None:
    writer = start_gguf(shapes, file)
    gains = np.ones(shapes.hidden, np.float32)
    for layer in range(shapes.layers):
        writer.add_tensor(f"blk.{layer}.attn_norm.weight", gains)
        writer.add_tensor(f"blk.{layer}.ffn_norm.weight", gains)
        for part in shapes.projections():
            add_matrix(writer, f"blk.{layer}.{part.gguf_name}", part.outputs, part.inputs, GGMLQuantizationType.Q4_0)
            if part.biased:
                writer.add_tensor(f"blk.{layer}.{part.gguf_name}.bias", gaussian(part.outputs).astype(np.float32))
    finish_gguf(writer)


def awq_matrix(module: str, outputs: int, inputs: int) -> Tensors:
    groups = inputs // GROUP
    words = outputs // 8
    return {
        f"{module}.qweight": random.integers(-(2**31), 2**31, (inputs, words), np.int32),
        # Zero points of 7 and 8 keep the weights centred.
        f"{module}.qzeros": np.full((groups, words), 0x78787878, np.int32),
        f"{module}.scales": random.uniform(0.002, 0.006, (groups, outputs)).astype(np.float16),
    }


def dense_matrix(module: str, outputs: int, inputs: int) -> Tensors:
    return {f"{module}.weight": gaussian(outputs, inputs)}


def model_tensors(shapes: Shapes, matrix: Callable[[str, int, int], Tensors]) -> Tensors:
    gains = np.ones(shapes.hidden, np.float16)
    tensors: Tensors = {
        "model.embed_tokens.weight": gaussian(shapes.vocabulary, shapes.hidden),
        "model.norm.weight": gains,
    }
    if not shapes.tied:
        tensors["lm_head.weight"] = gaussian(shapes.vocabulary, shapes.hidden)
    for layer in range(shapes.layers):
        tensors[f"model.layers.{layer}.input_layernorm.weight"] = gains
        tensors[f"model.layers.{layer}.post_attention_layernorm.weight"] = gains
        for part in shapes.projections():
            module = f"model.layers.{layer}.{part.module}"
            tensors |= matrix(module, part.outputs, part.inputs)
            if part.biased:
                tensors[f"{module}.bias"] = gaussian(part.outputs)
    return tensors


def qwen_tokenizer(vocabulary: Path) -> dict[str, object]:
    fields = GGUFReader(vocabulary).fields
    texts, kinds, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type", "merges"))
    tokens = list(enumerate(zip(texts, kinds, strict=True)))
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    into_words = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": text, "special": True, **options}
            for index, (text, kind) in tokens
            if kind == TokenType.CONTROL
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [into_words, as_bytes]},
        "post_processor": as_bytes,
        "decoder": as_bytes,
        "model": {
            "type": "BPE",
            "vocab": {text: index for index, (text, kind) in tokens if kind == TokenType.NORMAL},
            "merges": merges,
        },
    }


def write_folder(folder: Path, tensors: Tensors, config: dict[str, object], vocabulary: Path) -> None:
    save_file(tensors, folder / "model.safetensors")
    documents: dict[str, object] = {
        "config.json": config,
        "generation_config.json": {
            "do_sample": True,
            "temperature": 0.7,
            "top_k": 20,
            "top_p": 0.8,
            "repetition_penalty": 1.1,
        },
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "chat_template": CHAT_TEMPLATE},
        "tokenizer.json": qwen_tokenizer(vocabulary),
    }
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content, ensure_ascii=False, indent=2), encoding="utf-8")


def write_lora(shapes: Shapes, folder: Path) -> None:
    tensors: Tensors = {}
    for layer in range(shapes.layers):
        for part in shapes.projections():
            module = f"base_model.model.model.layers.{layer}.{part.module}"
            tensors[f"{module}.lora_A.weight"] = gaussian(RANK, part.inputs).astype(np.float32)
            tensors[f"{module}.lora_B.weight"] = gaussian(part.outputs, RANK).astype(np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [part.module.split(".")[-1] for part in shapes.projections()]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "bias": "none", "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["gguf", shapes, file]:
            write_gguf(SHAPES[shapes], Path(file))
        case ["awq", shapes, folder, vocabulary]:
            config = SHAPES[shapes].config() | {"quantization_config": AWQ}
            write_folder(Path(folder), model_tensors(SHAPES[shapes], awq_matrix), config, Path(vocabulary))
        case ["dense", shapes, folder, vocabulary]:
            config = SHAPES[shapes].config() | {"architectures": ["Qwen2ForCausalLM"], "eos_token_id": 0}
            write_folder(Path(folder), model_tensors(SHAPES[shapes], dense_matrix), config, Path(vocabulary))
        case ["lora", shapes, folder]:
            write_lora(SHAPES[shapes], Path(folder))
        case _:
            sys.exit(__doc__)
