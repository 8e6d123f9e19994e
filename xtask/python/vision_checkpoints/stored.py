"""Reads a stored checkpoint into transformers, dense and in f32, whatever its quantization."""

import json
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from safetensors.torch import load_file

from .chats import Json
from .folder import Tensors

AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
VISION_PREFIXES = ("vision_model.", "mlp1.", "transformer.visual.")
# Parts of names, and what Llama calls them.
INTERNLM2_NAMES = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wqkv": "self_attn.qkv_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "language_model.": "",
}
QWEN1_NAMES = {
    "transformer.": "model.",
    ".h.": ".layers.",
    "wte": "embed_tokens",
    "ln_f": "norm",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "self_attn.qkv_proj",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}


def nibbles(words: Any, order: tuple[int, ...] = tuple(range(8))) -> Any:
    """Each row's 4-bit numbers."""
    return (words[..., None] >> 4 * torch.tensor(order) & 15).flatten(1)


def dense_weights(path: Path) -> Tensors:
    tensors = {name: tensor for file in path.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for layer in [name.rpartition(".")[0] for name in tensors if name.endswith((".qweight", ".weight_packed"))]:
        parts = [name for name in tensors if name.startswith(f"{layer}.") and not name.endswith(".bias")]
        tensors[f"{layer}.weight"] = dequantized({name.rpartition(".")[2]: tensors.pop(name) for name in parts})
    return {name: tensor.float() for name, tensor in tensors.items()}


def dequantized(layer: Tensors) -> Any:
    """A matrix of compressed-tensors, of GPTQ without act-order, or of AWQ."""
    if "weight_packed" in layer:
        levels, scales = nibbles(layer["weight_packed"]), layer["weight_scale"]
        zeros = nibbles(layer["weight_zero_point"].T).T if "weight_zero_point" in layer else torch.full_like(scales, 8)
    elif "g_idx" in layer:
        levels, scales, zeros = nibbles(layer["qweight"].T), layer["scales"].T, nibbles(layer["qzeros"]).T + 1
    else:
        levels, scales = nibbles(layer["qweight"], AWQ_ORDER).T, layer["scales"].T
        zeros = nibbles(layer["qzeros"], AWQ_ORDER).T
    groups = levels.unflatten(1, (scales.shape[1], -1))
    return ((groups - zeros[..., None].float()) * scales[..., None].float()).flatten(1)


def build(model_class: Any, config: Any, weights: Tensors) -> Any:
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def load(path: Path) -> Any:
    """A model that transformers has a class for."""
    config = transformers.AutoConfig.from_pretrained(path)
    vars(config).pop("quantization_config", None)
    return build(getattr(transformers, config.architectures[0]), config, dense_weights(path))


def load_as_llama(path: Path) -> Any:
    """The language model of InternVL2 or Qwen-VL. Within its trained length, neither scales its rope."""
    config: Json = json.loads((path / "config.json").read_bytes())
    weights = {name: tensor for name, tensor in dense_weights(path).items() if not name.startswith(VISION_PREFIXES)}
    if "llm_config" in config:
        config = config["llm_config"]
        settings = {name: config[name] for name in ["intermediate_size", "num_key_value_heads", "rms_norm_eps"]}
        settings["rope_theta"] = config["rope_theta"]
        # InternLM2 has a block of queries, key and value for each KV head. Qwen has one block in all.
        names, blocks = INTERNLM2_NAMES, config["num_key_value_heads"]
    else:
        settings = {"intermediate_size": config["intermediate_size"] // 2, "rms_norm_eps": config["layer_norm_epsilon"]}
        settings |= {"rope_theta": config["rotary_emb_base"], "attention_bias": True, "mlp_bias": True}
        names, blocks = QWEN1_NAMES, 1
    sizes = {name: config[name] for name in ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"]}
    llama = transformers.LlamaConfig(**sizes, **settings)
    heads = [llama.num_attention_heads, llama.num_key_value_heads, llama.num_key_value_heads]

    renamed: Tensors = {}
    for name, tensor in weights.items():
        for old, new in names.items():
            name = name.replace(old, new)
        if "qkv_proj" in name:
            parts = tensor.unflatten(0, (blocks, -1)).split([count // blocks * llama.head_dim for count in heads], 1)
            renamed |= {name.replace("qkv", kind): part.flatten(0, 1) for kind, part in zip("qkv", parts, strict=True)}
        else:
            renamed[name] = tensor
    return build(transformers.LlamaForCausalLM, llama, renamed)
