"""Writes a benchmark model with Qwen3.5-0.8B's shapes and random weights, without its vision tower and MTP head.

write_qwen3_5.py FOLDER VOCABULARY  an AWQ folder with the tokens of a GGUF vocabulary, and in it q4_0.gguf, with the
                                    tensors that llama.cpp's converter makes, in its quantizer's types for Q4_0
"""

import sys
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from write_model import (
    AWQ,
    Shapes,
    Tensors,
    add_matrix,
    awq_matrix,
    finish_gguf,
    gaussian,
    random,
    start_gguf,
    write_folder,
)

SHAPES = Shapes("qwen35", 24, hidden=1024, intermediate=3584, heads=8, kv_heads=2, vocabulary=248320, tied=True)
HIDDEN = SHAPES.hidden
HEAD_SIZE = 256
ROTATED = 64
ROPE_BASE = 1e7
ROPE_SECTIONS = [11, 11, 10]
ATTENTION_INTERVAL = 4
# DeltaNet has as many key heads as value heads, of one size.
DELTA_HEADS = 16
DELTA_HEAD_SIZE = 128
DELTA_WIDTH = DELTA_HEADS * DELTA_HEAD_SIZE
TAPS = 4

# Each matrix's module, its name in GGUF, its outputs and its inputs. A query head is followed by its gate.
ATTENTION = [
    ("self_attn.q_proj", "attn_q", 2 * SHAPES.heads * HEAD_SIZE, HIDDEN),
    ("self_attn.k_proj", "attn_k", SHAPES.kv_heads * HEAD_SIZE, HIDDEN),
    ("self_attn.v_proj", "attn_v", SHAPES.kv_heads * HEAD_SIZE, HIDDEN),
    ("self_attn.o_proj", "attn_output", HIDDEN, SHAPES.heads * HEAD_SIZE),
]
MLP = [
    (part.module, part.gguf_name, part.outputs, part.inputs) for part in SHAPES.projections() if "mlp" in part.module
]

# Heads range from one that remembers hundreds of tokens to one that remembers a few.
DECAY_RATES = random.uniform(1, 16, DELTA_HEADS).astype(np.float32)
STEP_BIASES = np.log(np.expm1(np.geomspace(1e-3, 1e-1, DELTA_HEADS))).astype(np.float32)
CONVOLUTION = random.uniform(-0.5, 0.5, (3 * DELTA_WIDTH, TAPS)).astype(np.float32)


def attends(layer: int) -> bool:
    return (layer + 1) % ATTENTION_INTERVAL == 0


def write_gguf(file: Path) -> None:
    writer = start_gguf(SHAPES, file)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_dimension_count(ROTATED)
    writer.add_rope_dimension_sections([*ROPE_SECTIONS, 0])
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_inner_size(DELTA_WIDTH)
    writer.add_ssm_state_size(DELTA_HEAD_SIZE)
    writer.add_ssm_time_step_rank(DELTA_HEADS)
    writer.add_ssm_group_count(DELTA_HEADS)
    for layer in range(SHAPES.layers):
        block = f"blk.{layer}"
        norms = {"attn_norm": HIDDEN, "post_attention_norm": HIDDEN}
        if attends(layer):
            norms |= {"attn_q_norm": HEAD_SIZE, "attn_k_norm": HEAD_SIZE}
            mixer = [matrix[1:] for matrix in ATTENTION]
        else:
            norms |= {"ssm_norm": DELTA_HEAD_SIZE}
            mixer = [
                ("attn_qkv_gate", 4 * DELTA_WIDTH, HIDDEN),
                ("ssm_beta_alpha", 2 * DELTA_HEADS, HIDDEN),
                ("ssm_out", HIDDEN, DELTA_WIDTH),
            ]
            writer.add_tensor(f"{block}.ssm_a", -DECAY_RATES)
            writer.add_tensor(f"{block}.ssm_dt.bias", STEP_BIASES)
            writer.add_tensor(f"{block}.ssm_conv1d.weight", CONVOLUTION)
        for name, width in norms.items():
            writer.add_tensor(f"{block}.{name}.weight", np.ones(width, np.float32))
        for name, outputs, inputs in mixer + [matrix[1:] for matrix in MLP]:
            add_matrix(writer, f"{block}.{name}", outputs, inputs, GGMLQuantizationType.Q4_0)
    finish_gguf(writer)


def delta_net_tensors() -> Tensors:
    return {
        **awq_matrix("linear_attn.in_proj_qkv", 3 * DELTA_WIDTH, HIDDEN),
        **awq_matrix("linear_attn.in_proj_z", DELTA_WIDTH, HIDDEN),
        **awq_matrix("linear_attn.out_proj", HIDDEN, DELTA_WIDTH),
        "linear_attn.in_proj_a.weight": gaussian(DELTA_HEADS, HIDDEN),
        "linear_attn.in_proj_b.weight": gaussian(DELTA_HEADS, HIDDEN),
        "linear_attn.A_log": np.log(DECAY_RATES),
        "linear_attn.dt_bias": STEP_BIASES,
        "linear_attn.conv1d.weight": CONVOLUTION.reshape(-1, 1, TAPS),
        "linear_attn.norm.weight": np.ones(DELTA_HEAD_SIZE, np.float32),
    }


def awq_tensors() -> Tensors:
    # Every norm but DeltaNet's multiplies by 1 + its weight.
    gains = np.zeros(HIDDEN, np.float16)
    tensors: Tensors = {"embed_tokens.weight": gaussian(SHAPES.vocabulary, HIDDEN), "norm.weight": gains}
    for layer in range(SHAPES.layers):
        own: Tensors = {"input_layernorm.weight": gains, "post_attention_layernorm.weight": gains}
        if attends(layer):
            own |= {"self_attn.q_norm.weight": gains[:HEAD_SIZE], "self_attn.k_norm.weight": gains[:HEAD_SIZE]}
        else:
            own |= delta_net_tensors()
        for module, _, outputs, inputs in ATTENTION + MLP if attends(layer) else MLP:
            own |= awq_matrix(module, outputs, inputs)
        tensors |= {f"layers.{layer}.{name}": tensor for name, tensor in own.items()}
    return {f"model.language_model.{name}": tensor for name, tensor in tensors.items()}


def config() -> dict[str, object]:
    text = SHAPES.config() | {
        "model_type": "qwen3_5_text",
        "head_dim": HEAD_SIZE,
        "layer_types": ["full_attention" if attends(layer) else "linear_attention" for layer in range(SHAPES.layers)],
        "linear_conv_kernel_dim": TAPS,
        "linear_key_head_dim": DELTA_HEAD_SIZE,
        "linear_value_head_dim": DELTA_HEAD_SIZE,
        "linear_num_key_heads": DELTA_HEADS,
        "linear_num_value_heads": DELTA_HEADS,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": ROPE_BASE,
            "partial_rotary_factor": ROTATED / HEAD_SIZE,
            "mrope_interleaved": True,
            "mrope_section": ROPE_SECTIONS,
        },
    }
    return {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": SHAPES.tied}


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, vocabulary]:
            write_folder(Path(folder), awq_tensors(), config() | {"quantization_config": AWQ}, Path(vocabulary))
            write_gguf(Path(folder) / "q4_0.gguf")
        case _:
            sys.exit(__doc__)
