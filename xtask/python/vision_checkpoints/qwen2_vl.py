"""Qwen2-VL, laid out as Qwen/Qwen2-VL-2B-Instruct."""

from typing import Any

from .chats import TINY_SYSTEM, Json
from .folder import Folder, Tensors
from .vocabulary import END_OF_TEXT, END_OF_TURN, QWEN_TOKENS, chat_template, numbered, tokenizer_files

IDS = numbered(QWEN_TOKENS)
HIDDEN = 128
# The real one's is 14. The patch embedding and the expected pixels grow with its square.
PATCH = 8
PIXELS_PER_TOKEN = (2 * PATCH) ** 2

CONFIG = {
    "architectures": ["Qwen2VLForConditionalGeneration"],
    "attention_dropout": 0.0,
    "bos_token_id": IDS[END_OF_TEXT],
    "eos_token_id": IDS[END_OF_TURN],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
    "vision_token_id": IDS["<|vision_pad|>"],
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "max_position_embeddings": 4096,
    "max_window_layers": 28,
    "model_type": "qwen2_vl",
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    # So low that the slowest pairs, which follow the column, turn within a small image.
    "rope_theta": 50.0,
    "sliding_window": 32768,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.41.2",
    "use_cache": True,
    "use_sliding_window": False,
    "vision_config": {
        "depth": 2,
        "embed_dim": 64,
        "mlp_ratio": 2,
        "num_heads": 1,
        "in_chans": 3,
        "hidden_size": HIDDEN,
        "patch_size": PATCH,
        "spatial_merge_size": 2,
        "spatial_patch_size": PATCH,
        "temporal_patch_size": 2,
    },
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vocab_size": 480,
}
PREPROCESSOR = {
    "min_pixels": 4 * PIXELS_PER_TOKEN,
    "max_pixels": 22 * PIXELS_PER_TOKEN,
    "patch_size": PATCH,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen2VLProcessor",
}


class Qwen2Vl(Folder):
    name = "qwen2-vl"

    def settings(self) -> dict[str, str | Json]:
        template = chat_template("<|vision_start|><|image_pad|><|vision_end|>", TINY_SYSTEM)
        return {
            "config.json": CONFIG,
            "generation_config.json": {"eos_token_id": [IDS[END_OF_TURN], IDS[END_OF_TEXT]]},
            "preprocessor_config.json": PREPROCESSOR,
            "chat_template.json": {"chat_template": template},
            **tokenizer_files(IDS, chat_template=template),
        }

    def stored(self, weights: Tensors) -> Tensors:
        return {
            name.replace("model.visual.", "visual.").replace("model.language_model.", "model."): tensor
            for name, tensor in weights.items()
        }

    def positions(self, model: Any, inputs: Tensors) -> Any:
        positions, _ = model.model.get_rope_index(**inputs)
        return positions[:, 0]
