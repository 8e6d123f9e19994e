"""The keyword arguments of `load`, `quantize` and a model's methods."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

Path = str | os.PathLike[str]
Backend = Literal["auto", "cuda", "wgpu", "cpu", "reference"]


class LoadOptions(TypedDict, total=False):
    """Each but the last two is the flag of that name of `halfbyte serve`."""

    backend: Backend
    device: str | int | None
    threads: int | None
    tp: int
    session_len: int | None
    quantize: Literal["int4", "int8"] | None
    quantize_vision: Literal["int8"] | None
    max_pixels: int | None
    kv_cache: Literal["f16", "int8"]
    cache_max_entry_count: float
    max_batch_size: int | None
    max_prefill_token_num: int | None
    adapters: Mapping[str, Path] | None
    draft_model: Path | None
    no_speculation: bool
    chat_template: Path | None
    tool_call_parser: str | None
    hf_overrides: Mapping[str, Any] | None
    revision: str | None
    download_dir: Path | None
    allowed_media_domains: Sequence[str] | None
    trust_schemas: bool
    quiet: bool


class QuantizeOptions(TypedDict, total=False):
    """Each but `quiet` is the flag of that name of `halfbyte quantize`."""

    w_bits: Literal[4, 8]
    w_group_size: Literal[32, 64, 128] | None
    w_sym: bool
    calib_dataset: Path | None
    calib_samples: int
    calib_seqlen: int
    seed: int
    max_memory: int | str | None
    max_shard_size: int | str | None
    backend: Backend
    threads: int | None
    revision: str | None
    download_dir: Path | None
    quiet: bool


class GenerateOptions(TypedDict, total=False):
    """Sampling that is left out, or `None`, follows the model's `generation_config.json`."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    adapter: str | None


class ChatOptions(GenerateOptions, total=False):
    images: Sequence[Any] | None
    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    chat_template_kwargs: Mapping[str, Any] | None


def check_names(given: Collection[str], known: Collection[str]) -> None:
    """Does for `**options` what Python does for named parameters."""
    for name in given:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; there are {', '.join(sorted(known))}")
