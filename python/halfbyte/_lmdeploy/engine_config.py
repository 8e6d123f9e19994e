"""lmdeploy's settings for loading. Most are flags of its command line too, which ours already handles."""

from dataclasses import dataclass
from typing import Any

from .handling import Notices, changed

_ONE_REPLICA = "one process runs one replica on one machine; use `tp`"
_REFUSED = {
    "attn_cp_size attn_dp_size mlp_dp_size outer_dp_size dp_rank": _ONE_REPLICA,
    "devices": "CUDA_VISIBLE_DEVICES picks the cards",
    "device_type": 'models run on CUDA, WebGPU or the CPU; give `pipeline` a `backend`, such as "cpu"',
    "num_gpu_blocks": "`cache_max_entry_count` sizes the cache",
    "empty_init": "weights are read from the model's folder",
    "custom_module_map": "there are no Python plugins",
    "use_logn_attn": "the model's config.json decides that; use `hf_overrides`",
}
_IDLE = {
    "device_num attn_tp_size mlp_tp_size moe_tp_size": "`tp` has one way to split a model",
    "cache_chunk_size num_cpu_blocks": "the cache is one pool on the model's device",
    "cache_checkpoint_interval cache_prompt cache_prompt_boundary_skip cache_generation": (
        "the prefix cache keeps every full page"
    ),
    "prefill_interval": "prompts and answers share each step",
    "thread_safe": "threads can always share a pipeline",
    "enable_mp_engine mp_engine_backend enable_transfer_obj_ref": "the engine is a thread of this process",
    "enable_metrics": "only the server has metrics",
}


@dataclass(kw_only=True)
class _EngineConfig:
    dtype: str = "auto"
    model_format: str | None = None
    tp: int = 1
    dp: int = 1
    ep: int = 1
    attn_tp_size: int | None = None
    mlp_tp_size: int | None = None
    session_len: int | None = None
    max_batch_size: int | None = None
    max_prefill_token_num: int = 8192
    cache_max_entry_count: float = 0.8
    enable_prefix_caching: bool = False
    quant_policy: int = 0
    download_dir: str | None = None
    revision: str | None = None
    hf_overrides: dict[str, Any] | None = None
    empty_init: bool = False
    language_model_only: bool = False
    enable_metrics: bool = True


@dataclass(kw_only=True)
class TurbomindEngineConfig(_EngineConfig):
    """How to load a model. Either engine's config leaves the choice of backend to halfbyte."""

    cp: int = 1
    device_num: int | None = None
    attn_cp_size: int | None = None
    attn_dp_size: int | None = None
    mlp_dp_size: int | None = None
    outer_dp_size: int | None = None
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    devices: list[int] | None = None
    communicator: str = "nccl"
    cache_chunk_size: int = -1
    cache_block_seq_len: int = 64
    cache_checkpoint_interval: int = 4096
    cache_prompt: str = "auto"
    cache_prompt_boundary_skip: int = 1
    cache_generation: str = "auto"
    rope_scaling_factor: float = 0.0
    use_logn_attn: bool = False
    num_tokens_per_iter: int = 0
    max_prefill_iters: int = 1
    async_: int = 1


@dataclass(kw_only=True)
class PytorchEngineConfig(_EngineConfig):
    """How to load a model. Either engine's config leaves the choice of backend to halfbyte."""

    adapters: dict[str, str] | None = None
    eager_mode: bool = False
    device_type: str = "cuda"
    thread_safe: bool = False
    dp_rank: int = 0
    moe_tp_size: int | None = None
    prefill_interval: int = 16
    block_size: int = 64
    kernel_block_size: int = -1
    num_cpu_blocks: int = 0
    num_gpu_blocks: int = 0
    cudagraph_capture_batch_sizes: list[int] | None = None
    prefix_cache_state_budget: int = 0
    prefix_cache_decode_state_interval: int = 0
    custom_module_map: dict[str, str] | None = None
    distributed_executor_backend: str | None = None
    enable_microbatch: bool = False
    enable_eplb: bool = False
    enable_mp_engine: bool = False
    mp_engine_backend: str = "mp"
    logprobs_mode: str | None = None
    enable_return_routed_experts: bool = False
    enable_transfer_obj_ref: bool = False
    dllm_block_length: int | None = None
    dllm_unmasking_strategy: str = "low_confidence_dynamic"
    dllm_denoising_steps: int | None = None
    dllm_confidence_threshold: float = 0.85
    role: str = "Hybrid"
    migration_backend: str = "DLSlime"


@dataclass
class SpeculativeConfig:
    """What drafts tokens: `method` is `qwen3_5_mtp`, or `draft_model` with a `model`."""

    method: str
    model: str = ""
    num_speculative_tokens: int = 1


def flags(config: _EngineConfig | None, speculation: SpeculativeConfig | None, notices: Notices) -> dict[str, Any]:
    """The command line's flags for all that the configs change."""
    given = notices.sift(changed(config), _REFUSED, _IDLE) if config else {}
    if speculation:
        asked = changed(speculation)
        given["speculative_algorithm"] = speculation.method
        given["speculative_draft_model"] = asked.get("model")
        notices.sift(asked, {}, {"num_speculative_tokens": "each draft is as long as pays"})
    return given
