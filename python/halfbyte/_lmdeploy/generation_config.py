"""lmdeploy's settings for one answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import _texts
from .handling import Notices, changed, refuse

_REFUSED = {
    "logits_processors": "sampling runs on the model's device, where no Python does",
    "output_logits output_last_hidden_state return_routed_experts": "there are no tensors here; ask for `logprobs`",
    "return_ppl": "use `get_ppl`",
    "with_cache preserve_cache migration_request": "one process prefills and decodes, and shares no cache",
    "repetition_ngram_size repetition_ngram_threshold": "use `repetition_penalty` or `max_new_tokens`",
}
_IDLE = {
    "n": "as in lmdeploy, a prompt gets one answer; repeat the prompt for more",
    "spaces_between_special_tokens": "as with transformers' fast tokenizers, no spaces are added",
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass
class GenerationConfig:
    """How to answer. As in lmdeploy, that is greedy unless `do_sample` is set, whatever the model's own default."""

    n: int = 1
    max_new_tokens: int | None = 512
    do_sample: bool = False
    top_p: float = 1.0
    top_k: int = 50
    min_p: float = 0.0
    temperature: float = 0.8
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    random_seed: int | None = None
    stop_words: list[str] | None = None
    bad_words: list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_token_ids: list[int] | None = None
    min_new_tokens: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    logits_processors: list[Any] | None = None
    output_logits: str | None = None
    output_last_hidden_state: str | None = None
    include_stop_str_in_output: bool = False
    return_ppl: bool = False
    with_cache: bool = False
    preserve_cache: bool = False
    migration_request: Any = None
    return_routed_experts: bool = False
    repetition_ngram_size: int = 0
    repetition_ngram_threshold: int = 0


def manner(config: GenerationConfig, more_stops: list[str], notices: Notices) -> dict[str, Any]:
    """The fields of `python/src/manner.rs`."""
    given = notices.sift(changed(config), _REFUSED, _IDLE)
    if config.do_sample:
        sampling = {name: getattr(config, name) for name in _SAMPLING}
    else:
        notices.sift(given, {}, {" ".join(_SAMPLING): "as in lmdeploy, answers are greedy without `do_sample=True`"})
        sampling = {"temperature": 0, "repetition_penalty": 1}
    return {
        **sampling,
        "max_tokens": config.max_new_tokens,
        "min_tokens": config.min_new_tokens,
        "seed": config.random_seed,
        "ignore_eos": config.ignore_eos,
        "stop": [*_texts.strings(config.stop_words, "stop_words"), *more_stops],
        "stop_token_ids": config.stop_token_ids,
        "bad_words": config.bad_words,
        "bad_token_ids": config.bad_token_ids,
        "show_special_tokens": not config.skip_special_tokens,
        "show_stop_string": config.include_stop_str_in_output,
        "logprobs": config.logprobs or None,
        "schema": _schema(config.response_format),
        # lmdeploy's text is all that the model wrote, with its thinking and its calls.
        "verbatim": True,
    }


def _schema(response_format: Mapping[str, Any] | None) -> object:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    raise refuse("response_format", "its type must be text, json_object, or json_schema with a `schema`")
