"""Saves the real SmolLM2 as an f16 GGUF file with its tokenizer, for peers that need text.

convert_smollm2.py FOLDER FILE
"""

import json
import sys
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, SpecialVocab, TokenType, get_tensor_name_map
from numpy.typing import NDArray
from safetensors import deserialize

HEAD_SIZE = 64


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


def convert(folder: Path, file: Path) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    writer = GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, folder)

    names = get_tensor_name_map(MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in deserialize((folder / "model.safetensors").read_bytes()):  # type: ignore[no-untyped-call]
        bf16 = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        weights = (bf16.astype(np.uint32) << 16).view(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = pair_up(weights)
        stored = weights if weights.ndim == 1 else weights.astype(np.float16)
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", stored)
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
