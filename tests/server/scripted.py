"""Writes a real checkpoint that answers every prompt with one script, to put a model's odd replies to the server."""

import json
import shutil

import numpy as np
from running import CHECKPOINTS
from safetensors.numpy import save_file

SOURCE = CHECKPOINTS / "qwen3-awq"
WIDTH, VOCABULARY = 64, 576


def edit(path, change):
    settings = json.loads(path.read_text(encoding="utf-8"))
    change(settings)
    path.write_text(json.dumps(settings), encoding="utf-8")


def scripted(folder, pieces, special=(), template=None):
    """Each piece is one token, and may come only once. The layers add nothing, so the head maps a token to the next."""
    shutil.copytree(SOURCE, folder, dirs_exist_ok=True)
    ids = {}

    def add_tokens(tokenizer):
        added = tokenizer["added_tokens"]
        ids.update(tokenizer["model"]["vocab"], **{token["content"]: token["id"] for token in added})
        for piece in [*special, *pieces]:
            if piece not in ids:
                ids[piece] = len(ids)
                added.append({**added[-1], "id": ids[piece], "content": piece, "special": piece in special})

    edit(folder / "tokenizer.json", add_tokens)
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")

    script = [ids[piece] for piece in [*pieces, "<|im_end|>"]]
    position = np.zeros(VOCABULARY, int)
    position[script] = range(1, len(script) + 1)
    head = np.zeros((VOCABULARY, WIDTH))
    head[script, range(len(script))] = 5
    layer = "model.layers.0."
    matrices = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ["gate", "up", "down"]]
    norms = ["model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"]
    tensors = {
        "model.embed_tokens": np.eye(WIDTH)[position],
        "lm_head": head,
        **{f"{layer}{name}_proj": np.zeros((WIDTH, WIDTH)) for name in matrices},
        **{name: np.ones(WIDTH) for name in norms},
    }
    save_file({f"{name}.weight": value.astype("f2") for name, value in tensors.items()}, folder / "model.safetensors")

    def reshape(config):
        del config["quantization_config"]
        config.update(architectures=["LlamaForCausalLM"], model_type="llama", tie_word_embeddings=False)
        config.update(dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], WIDTH), vocab_size=VOCABULARY)
        config.update(dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 1))

    edit(folder / "config.json", reshape)
    return folder
