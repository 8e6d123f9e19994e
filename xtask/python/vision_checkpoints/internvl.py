"""InternVL3 and 3.5 in their makers' layout, which transformers does not read, and InternVL3 in transformers' own."""

import json
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from safetensors.torch import load_file

from .chats import INTERNVL_SYSTEM, TINY_SYSTEM, Chat, Json, flatten, say
from .folder import Folder, Tensors, open_images
from .vocabulary import END_OF_TEXT, END_OF_TURN, QWEN_TOKENS, TAGS, chat_template, numbered, tokenizer_files

CONTEXT = "<IMG_CONTEXT>"
IMAGE_TOKENS = ["<img>", "</img>", CONTEXT]
IDS = numbered([*QWEN_TOKENS, *TAGS[:2], *IMAGE_TOKENS])
IDS_3_5 = numbered([*QWEN_TOKENS, *TAGS, *IMAGE_TOKENS])
TILE = 56
MAX_TILES = 6
MEAN = [0.485, 0.456, 0.406]
DEVIATION = [0.229, 0.224, 0.225]

LANGUAGE = {
    "attention_dropout": 0.0,
    "bos_token_id": IDS[END_OF_TEXT],
    "hidden_act": "silu",
    "intermediate_size": 128,
    "max_position_embeddings": 4096,
    "max_window_layers": 70,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "sliding_window": None,
    "torch_dtype": "bfloat16",
    "use_cache": False,
    "use_sliding_window": False,
}
QWEN2 = LANGUAGE | {
    "architectures": ["Qwen2ForCausalLM"],
    # As published. It is not the token that ends a turn.
    "eos_token_id": IDS[END_OF_TEXT],
    "hidden_size": 128,
    "model_type": "qwen2",
    "moe_config": None,
    "num_attention_heads": 2,
    "rope_scaling": {"factor": 2.0, "rope_type": "dynamic", "type": "dynamic"},
    "vocab_size": IDS[CONTEXT] + 1,
}
QWEN3 = LANGUAGE | {
    "architectures": ["Qwen3ForCausalLM"],
    "attention_bias": False,
    "eos_token_id": IDS[END_OF_TURN],
    "head_dim": 64,
    "hidden_size": 64,
    "model_type": "qwen3",
    "num_attention_heads": 4,
    "rope_scaling": None,
    "vocab_size": 480,
}

TOWER = {
    "architectures": ["InternVisionModel"],
    "drop_path_rate": 0.1,
    "hidden_act": "gelu",
    "image_size": TILE,
    "layer_norm_eps": 1e-6,
    "model_type": "intern_vit_6b",
    "num_channels": 3,
    "num_hidden_layers": 2,
    "patch_size": 14,
    "torch_dtype": "bfloat16",
    "use_flash_attn": True,
}
VIT_300M = TOWER | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "norm_type": "layer_norm",
    "num_attention_heads": 1,
    "qk_normalization": False,
    "qkv_bias": True,
    # Published, and read by nothing.
    "moe_intermediate_size": 768,
    "num_experts": 8,
    "use_moe": False,
}
VIT_6B = TOWER | {
    "hidden_size": 128,
    "intermediate_size": 64,
    "norm_type": "rms_norm",
    # With one head, a norm over each head would be the norm over the whole width.
    "num_attention_heads": 2,
    "qk_normalization": True,
    "qkv_bias": False,
}

# Parts of transformers' names, and what the makers call them.
PREFIXES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_tower.": "vision_model.",
    "model.multi_modal_projector.layer_norm.": "mlp1.0.",
    "model.multi_modal_projector.linear_1.": "mlp1.1.",
    "model.multi_modal_projector.linear_2.": "mlp1.3.",
}
TOWER_NAMES = {
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    ".layer.": ".layers.",
    "attention.projection_layer": "attn.proj",
    "attention.": "attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
}
STACKED = [".attn.q_proj.", ".attn.k_proj.", ".attn.v_proj."]


def makers_place(name: str) -> tuple[str, int | None]:
    """The makers' tensor that holds one of transformers', and which third of it if it is a stacked one."""
    for old, new in (PREFIXES | TOWER_NAMES if "vision_tower" in name else PREFIXES).items():
        name = name.replace(old, new)
    for third, projection in enumerate(STACKED):
        if projection in name:
            return name.replace(projection, ".attn.qkv."), third
    return name, None


def makers_config(language: Json, tower: Json) -> Json:
    return {
        "architectures": ["InternVLChatModel"],
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": TILE,
        "llm_config": dict(sorted(language.items())),
        "max_dynamic_patch": MAX_TILES,
        "min_dynamic_patch": 1,
        "model_type": "internvl_chat",
        "pad2square": False,
        "ps_version": "v2",
        "select_layer": -1,
        "system_message": None,
        "template": "internvl2_5",
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "transformers_version": None,
        "use_backbone_lora": 0,
        "use_llm_lora": 0,
        "use_thumbnail": True,
        "vision_config": dict(sorted(tower.items())),
    }


def native_config(makers: Json, image_token_id: int) -> Json:
    tower = makers["vision_config"]
    shared = ["hidden_act", "hidden_size", "intermediate_size", "layer_norm_eps", "norm_type"]
    shared += ["num_attention_heads", "num_channels", "num_hidden_layers"]
    return {
        "architectures": ["InternVLForConditionalGeneration"],
        "downsample_ratio": makers["downsample_ratio"],
        "image_seq_length": int(tower["image_size"] // tower["patch_size"] * makers["downsample_ratio"]) ** 2,
        "image_token_id": image_token_id,
        "model_type": "internvl",
        "projector_hidden_act": "gelu",
        "text_config": makers["llm_config"],
        "torch_dtype": makers["torch_dtype"],
        "vision_config": {
            **{key: tower[key] for key in shared},
            "attention_bias": tower["qkv_bias"],
            "image_size": [tower["image_size"]] * 2,
            "model_type": "internvl_vision",
            "patch_size": [tower["patch_size"]] * 2,
            "use_absolute_position_embeddings": True,
            "use_mask_token": False,
            "use_mean_pooling": True,
            "use_qk_norm": tower["qk_normalization"],
        },
        "vision_feature_layer": makers["select_layer"],
        "vision_feature_select_strategy": "default",
    }


class InternVl3(Folder):
    """As OpenGVLab/InternVL3-1B. The makers' code ignores the folder's chat template."""

    name = "internvl3"

    def settings(self) -> dict[str, str | Json]:
        return {
            "config.json": makers_config(QWEN2, VIT_300M),
            "generation_config.json": {"_from_model_config": True},
            "added_tokens.json": IDS,
            **tokenizer_files(IDS, chat_template=chat_template("", TINY_SYSTEM)),
        }

    def stored(self, weights: Tensors) -> Tensors:
        parts: dict[str, dict[int, Any]] = {}
        for name, tensor in weights.items():
            stored, third = makers_place(name)
            parts.setdefault(stored, {})[third or 0] = tensor
        return {name: torch.cat([thirds[third] for third in sorted(thirds)]) for name, thirds in parts.items()}

    def written_config(self) -> Any:
        return json.loads((self.path / "config.json").read_bytes())

    def config(self) -> Any:
        makers = self.written_config()
        native = native_config(makers, self.tokenizer().convert_tokens_to_ids(CONTEXT))
        return transformers.InternVLConfig(**native, tie_word_embeddings=makers["tie_word_embeddings"])

    def load(self) -> Any:
        model = transformers.InternVLForConditionalGeneration(self.config()).float().eval()
        tensors = load_file(self.path / "model.safetensors")
        places = {name: makers_place(name) for name in model.state_dict()}
        assert {stored for stored, _ in places.values()} == set(tensors)
        model.load_state_dict(
            {
                name: tensors[stored] if third is None else tensors[stored].chunk(3)[third]
                for name, (stored, third) in places.items()
            }
        )
        return model

    def inputs(self, chat: Chat) -> Tensors:
        makers = self.written_config()
        tiler = transformers.GotOcr2ImageProcessorPil(
            size=dict.fromkeys(["height", "width"], makers["force_image_size"]),
            crop_to_patches=makers["dynamic_image_size"],
            min_patches=makers["min_dynamic_patch"],
            max_patches=makers["max_dynamic_patch"],
            image_mean=MEAN,
            image_std=DEVIATION,
        )
        images = [tiler(image, return_tensors="pt").pixel_values for image in open_images(chat)]
        opening = [] if chat.messages[0]["role"] == "system" else [say("system", INTERNVL_SYSTEM)]
        turns = ((message["role"], flatten(message, "<image>\n")) for message in opening + chat.messages)
        prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
        for tiles in images:
            rows = len(tiles) * self.config().image_seq_length
            prompt = prompt.replace("<image>", f"<img>{CONTEXT * rows}</img>", 1)
        pixels = {"pixel_values": torch.cat(images)} if images else {}
        return {**self.tokenizer()(prompt, return_tensors="pt"), **pixels}


class InternVl35(InternVl3):
    """As OpenGVLab/InternVL3_5-38B: Qwen3, and the large tower."""

    name = "internvl3_5"

    def settings(self) -> dict[str, str | Json]:
        return {
            "config.json": makers_config(QWEN3, VIT_6B),
            "generation_config.json": {"_from_model_config": True},
            "added_tokens.json": IDS_3_5,
            "chat_template.jinja": chat_template("<image>\n", None),
            **tokenizer_files(IDS_3_5),
        }


class InternVl3Native(Folder):
    """As OpenGVLab/InternVL3-1B-hf. Its chat template holds, and has no default system message."""

    name = "internvl3-hf"

    def settings(self) -> dict[str, str | Json]:
        language = QWEN2 | {"eos_token_id": IDS[END_OF_TURN], "use_cache": True}
        config = native_config(makers_config(language, VIT_300M), IDS[CONTEXT])
        roles = {
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "context_image_token": CONTEXT,
            "video_token": "<video>",
        }
        # The processor needs a token for videos, which has no row in the embedding.
        ids = numbered([*IDS, "<video>"])
        return {
            "config.json": config,
            "generation_config.json": {"bos_token_id": IDS[END_OF_TEXT], "eos_token_id": IDS[END_OF_TURN]},
            "preprocessor_config.json": {
                "crop_size": None,
                # As published. InternVLProcessor overrules it.
                "crop_to_patches": False,
                "do_center_crop": None,
                "do_convert_rgb": True,
                "do_normalize": True,
                "do_rescale": True,
                "do_resize": True,
                "image_mean": MEAN,
                "image_processor_type": "GotOcr2ImageProcessorFast",
                "image_std": DEVIATION,
                "max_patches": MAX_TILES,
                "min_patches": 1,
                "processor_class": "InternVLProcessor",
                "resample": 3,
                "rescale_factor": 1 / 255,
                "size": {"height": TILE, "width": TILE},
            },
            "processor_config.json": {
                "image_seq_length": config["image_seq_length"],
                "processor_class": "InternVLProcessor",
            },
            "chat_template.jinja": chat_template(f"{CONTEXT}\n", None),
            "added_tokens.json": ids,
            **tokenizer_files(ids, extra_special_tokens=roles, **roles),
        }

    def stored(self, weights: Tensors) -> Tensors:
        def rename(name: str) -> str:
            in_language_model = name.startswith(("model.language_model.", "lm_head."))
            return makers_place(name)[0] if in_language_model else name.removeprefix("model.")

        return {rename(name): tensor for name, tensor in weights.items()}
