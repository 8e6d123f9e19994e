"""A small tokenizer in Qwen's files. It is trained on the chats, so that InternVL's system message takes few tokens."""

import json
from functools import cache

import tokenizers  # type: ignore[import-not-found]

from .chats import CHATS, INTERNVL_SYSTEM, TINY_SYSTEM, Json, flatten
from .folder import CHECKPOINTS

# It lends its way of splitting text, and the texts that a tokenizer is tested on.
DONOR = "qwen3-moe-awq"
PIECES = 464
END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|im_end|>"
QWEN_TOKENS = [
    END_OF_TEXT,
    "<|im_start|>",
    END_OF_TURN,
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
# Added tokens that are not special.
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


@cache
def trained() -> str:
    donor = tokenizers.Tokenizer.from_file(str(CHECKPOINTS / DONOR / "tokenizer.json"))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    for stage in ["normalizer", "pre_tokenizer", "post_processor", "decoder"]:
        setattr(tokenizer, stage, getattr(donor, stage))
    texts = [INTERNVL_SYSTEM, INTERNVL_SYSTEM, TINY_SYSTEM]
    for chat in CHATS:
        texts += ["system", "assistant", chat.answer, chat.answer]
        texts += [f"{message['role']}\n{flatten(message, '')}" for message in chat.messages]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=PIECES, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    assert tokenizer.get_vocab_size() == PIECES
    return str(tokenizer.to_str())


def numbered(added: list[str]) -> dict[str, int]:
    return {token: PIECES + index for index, token in enumerate(added)}


def tokenizer_files(ids: dict[str, int], **settings: object) -> dict[str, str | Json]:
    """`ids` are the added tokens, and `settings` go into `tokenizer_config.json`."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = {number: {"content": token, **flags, "special": token not in TAGS} for token, number in ids.items()}
    tokenizer = json.loads(trained())
    tokenizer["added_tokens"] = [{"id": number, **token} for number, token in added.items()]
    merges = (" ".join(pair) for pair in tokenizer["model"]["merges"])
    return {
        "tokenizer.json": tokenizer,
        "vocab.json": tokenizer["model"]["vocab"],
        "merges.txt": "\n".join(["#version: 0.2", *merges]),
        "tokenizer_config.json": {
            "added_tokens_decoder": added,
            "bos_token": None,
            "clean_up_tokenization_spaces": False,
            "eos_token": END_OF_TURN,
            "pad_token": END_OF_TEXT,
            "tokenizer_class": "Qwen2Tokenizer",
            "unk_token": None,
            **settings,
        },
    }


def chat_template(image: str, system: str | None) -> str:
    """ChatML, with `image` for each image, and `system` for a chat that brings no system message."""
    default = ["{% if messages[0].role != 'system' %}", f"<|im_start|>system\n{system}<|im_end|>\n", "{% endif %}"]
    return "".join(
        [
            *(default if system else []),
            "{% for turn in messages %}<|im_start|>{{ turn.role }}\n",
            "{% for part in ([{'text': turn.content}] if turn.content is string else turn.content) %}",
            "{{ part.text if 'text' in part else " + repr(image) + " }}",
            "{% endfor %}<|im_end|>\n{% endfor %}",
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        ]
    )
