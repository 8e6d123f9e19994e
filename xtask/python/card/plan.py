"""What is timed: the models, the workloads, and the choices to try."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    """A model in AWQ, with groups of 128. It is a Qwen2, unless `family` has other settings."""

    name: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool
    family: tuple[tuple[str, object], ...] = ()

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def kv_numbers_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def config(self) -> dict[str, object]:
        return {
            "model_type": "qwen2",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "quantization_config": {"quant_method": "awq", "group_size": 128},
            **dict(self.family),
        }


@dataclass(frozen=True)
class Work:
    batch: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.prompt_tokens}-token prompt"


@dataclass(frozen=True)
class Choice:
    """A name in HALFBYTE_CUDA_TUNE, the values to try, and the workloads that it matters to."""

    name: str
    values: tuple[int, ...]
    rate: str
    works: tuple[Work, ...]


@dataclass(frozen=True)
class Plan:
    simulated: bool
    seconds: float
    # Processes that check results side by side. Timings run alone.
    checks_at_once: int
    large: Model
    medium: Model
    small: Model
    # A few of the large model's layers. It loads quickly, and serves to time single kernels and to try choices.
    shallow: Model
    # Those with experts or DeltaNet layers.
    families: tuple[Model, ...]
    # The workload that the goals are stated for.
    single: Work
    others: tuple[Work, ...]
    # Each one's prompts fit in one step, so that its kernels have one shape.
    beside_peer: tuple[Work, ...]
    long_context: Work
    choices: tuple[Choice, ...]


DECODE = "decode_tokens_per_s"
PROMPT = "prompt_tokens_per_s"
QWEN_7B = Model("Qwen2.5-7B", 28, 3584, 18944, 28, 4, 152064, tied=False)


def experts(count: int, chosen: int, width: int) -> dict[str, object]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


def qwen3_moe(model: Model, mixture: dict[str, object]) -> Model:
    return replace(model, family=tuple({"model_type": "qwen3_moe", "head_dim": 128, **mixture}.items()))


def qwen3_5(model: Model, key_heads: int) -> Model:
    """Three layers in four are DeltaNet."""
    settings = {
        "model_type": "qwen3_5_text",
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": 2 * key_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    return replace(model, family=tuple(settings.items()))


ON_A_CARD = Plan(
    simulated=False,
    seconds=460,
    checks_at_once=8,
    large=QWEN_7B,
    medium=Model("Qwen2.5-1.5B", 28, 1536, 8960, 12, 2, 151936, tied=True),
    small=Model("Qwen2.5-0.5B", 24, 896, 4864, 14, 2, 151936, tied=True),
    shallow=replace(QWEN_7B, name="4 layers of Qwen2.5-7B", layers=4, vocabulary=8192),
    families=(
        qwen3_moe(Model("Qwen3-30B-A3B", 48, 2048, 6144, 32, 4, 151936, tied=False), experts(128, 8, 768)),
        qwen3_5(Model("Qwen3.5-9B", 32, 4096, 12288, 16, 4, 248320, tied=False), key_heads=16),
    ),
    single=Work(1, 1024, 128),
    others=(Work(16, 512, 64), Work(64, 512, 64), Work(1, 4096, 64), Work(1, 512, 128)),
    beside_peer=(Work(1, 512, 8), Work(1, 4096, 8), Work(16, 512, 8), Work(64, 128, 8)),
    long_context=Work(16, 2048, 64),
    choices=(
        Choice("gemv_rows", (2, 4, 8), DECODE, (Work(4, 128, 128), Work(8, 128, 128))),
        Choice("gemm_rows", (64, 128), PROMPT, (Work(1, 512, 1), Work(1, 4096, 1))),
        Choice("attention_blocks", (1, 2, 4), DECODE, (Work(1, 4096, 128), Work(16, 512, 128))),
    ),
)

TOY = Model("large toy", 2, 256, 640, 2, 1, 1024, tied=False)

ON_THE_SIMULATOR = Plan(
    simulated=True,
    seconds=3600,
    checks_at_once=2,
    large=TOY,
    medium=Model("medium toy", 1, 256, 384, 4, 2, 1024, tied=True),
    small=Model("small toy", 1, 128, 384, 2, 1, 1024, tied=True),
    shallow=replace(TOY, name="shallow toy", vocabulary=384),
    families=(
        qwen3_moe(replace(TOY, name="toy with experts"), experts(4, 2, 128)),
        qwen3_5(replace(TOY, name="toy with DeltaNet", layers=4), key_heads=1),
    ),
    single=Work(1, 8, 2),
    others=(Work(16, 2, 2),),
    beside_peer=(Work(1, 40, 2), Work(16, 17, 2)),
    long_context=Work(2, 40, 2),
    choices=(
        Choice("gemv_rows", (2, 4, 8), DECODE, (Work(4, 2, 2),)),
        Choice("gemm_rows", (64, 128), PROMPT, (Work(1, 72, 1),)),
        Choice("attention_blocks", (1, 2, 4), DECODE, (Work(1, 40, 2),)),
    ),
)
