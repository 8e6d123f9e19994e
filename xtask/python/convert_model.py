"""Saves a real SmolLM2 or Granite MoE as an f16 GGUF file. SmolLM2 gets its tokenizer, for peers that need text.

convert_model.py FOLDER FILE
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, SpecialVocab, TokenType, get_tensor_name_map
from numpy.typing import NDArray
from safetensors import deserialize

HEAD_SIZE = 64
ARCHITECTURES = {"llama": MODEL_ARCH.LLAMA, "granitemoe": MODEL_ARCH.GRANITE_MOE}


def pair_up(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """llama.cpp's rope turns adjacent numbers, where transformers' turns the two halves of a head."""
    return weights.reshape(-1, 2, HEAD_SIZE // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def add_tokenizer(writer: GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens, special = sorted(ids, key=ids.__getitem__), {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens])
    SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def gguf_tensors(folder: Path, architecture: MODEL_ARCH, layers: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Each weight, by llama.cpp's name for its module and in its layout."""
    names = get_tensor_name_map(architecture, layers)
    for name, tensor in deserialize((folder / "model.safetensors").read_bytes()):  # type: ignore[no-untyped-call]
        module = name.removesuffix(".weight")
        bf16 = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        weights = (bf16.astype(np.uint32) << 16).view(np.float32)
        if module.endswith("input_linear"):
            layer = module.split(".")[2]
            for half, part in zip(("gate", "up"), np.split(weights, 2, axis=1), strict=True):
                yield f"blk.{layer}.ffn_{half}_exps", part
        else:
            yield names[module], pair_up(weights) if module.endswith(("q_proj", "k_proj")) else weights


def convert(folder: Path, file: Path) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    architecture = ARCHITECTURES[config["model_type"]]
    writer = GGUFWriter(file, MODEL_ARCH_NAMES[architecture])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if architecture == MODEL_ARCH.GRANITE_MOE:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config["vocab_size"])
    else:
        add_tokenizer(writer, folder)

    for module, weights in gguf_tensors(folder, architecture, config["num_hidden_layers"]):
        stays_f32 = weights.ndim == 1 or module.endswith("ffn_gate_inp")
        writer.add_tensor(f"{module}.weight", weights if stays_f32 else weights.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, file]:
            convert(Path(folder), Path(file))
        case _:
            sys.exit(__doc__)
