"""What `record.py` asks of a release. Its answers are stored with the questions, so edits here change no old pin."""

import base64

from observing import CHECKPOINTS, ON_WEBGPU, Json

# The words that start each command. With MODEL given, a flag that takes too few values leaves a stray one.
COMMANDS = ["run M P", "chat M", "serve M", "quantize M", "bench M", "eval M", "inspect M", "doctor"]
# `--help` gives the other flags, and their lists of values.
HIDDEN_FLAGS = {
    "": "--version, -V, -h, completions bash, completions zsh, completions fish, completions powershell, "
    "completions elvish, serve api_server M, lite auto_awq M",
    "serve M": "--dtype auto, --trust-remote-code, --eager-mode, --enable-prefix-caching, --enable-metrics, "
    "--cache-block-seq-len 64, --vision-max-batch-size 1, --tool-call-parser qwen, --reasoning-parser qwen, "
    "--quant-policy 0, --adapters a b, --dp 1, --ep 1, --nnodes 1, --log-level WARNING, --api-keys a b, "
    "--allow-origins * https://a.test, --allowed-media-domains a.test b.test:8, --cache-max-entry-count 0.5, "
    "--client-timeout 0.5, --step-timeout 0.5, --drain-timeout 0.5, --rope-scaling-factor 1.5",
    "quantize M": "--model-dir M, --output-dir O, --group-size 64, --use-weight-only, --weight-only-precision int8, "
    "--weight-only-precision int4, --weight-only-precision INT4_AWQ, --search-scale, --batch-size 1, --device cuda, "
    "--dtype auto, --trust-remote-code, --load-model-on-cpu, --workers 1, --tp-size 2, --pp-size 2, --per-group, "
    "--per-channel, --per-token, --smoothquant 0.5, --int8-kv-cache, --max-memory 4GiB, --max-memory 900MB",
    "eval M": "--ids 1,2",
}
# Every command that has the flag takes these too.
HIDDEN_USAGES = {
    "--backend": ["turbomind", "pytorch", "CPU"],
    "--quantize": ["INT4"],
    "--model-format": ["AWQ"],
    "--stop": ["-a --stop b"],
    "--system": ["-a"],
    "--image": ["a --image b"],
    "--presence-penalty": ["-0.5"],
    "--frequency-penalty": ["-0.5"],
    "--allow-origins": ["*"],
}

TINY = "{checkpoints}/qwen2-awq --threads=1"
SHORT_BENCH = f"bench {TINY} --prompt-tokens=4 --runs=1 --json"
RUNS = [
    f"run {TINY} Hi --max-tokens=1 --json",
    f"run {TINY} Hi --raw --ignore-eos --max-tokens=1 --temperature=1 --top-k=5 --top-p=0.9 --min-p=0.1 --seed=1",
    f"chat {TINY}",
    f"{SHORT_BENCH} --new-tokens=2 --peaks --profile",
    f"{SHORT_BENCH} --new-tokens=2 --profile {ON_WEBGPU}",
    f"{SHORT_BENCH} --new-tokens=0 --batch=2 --random-weights",
    f"eval {TINY} --text {{release}}/text.txt --window=8 --windows=1 --against {{checkpoints}}/qwen2-f16 --json",
    f"eval {TINY} --ids=1,2 --save-logits {{scratch}}/logits --json",
    f"inspect {TINY} --tp=2 --json",
    *(f"inspect {{checkpoints}}/qwen2-{name} --json" for name in ["f16", "f16 --quantize=int8", "gptq-int4", "w4a16"]),
    "doctor --json",
    "help run",
    "quantize --model_dir {checkpoints}/qwen2-f16 --output_dir {scratch} --use_weight_only --per_channel --tp_size 2 "
    "--pp_size 2 --workers 1 --dtype float16 --load_model_on_cpu --threads=1 --json",
    "lite auto_awq {checkpoints}/qwen2-f16 --work-dir {scratch} --calib-samples 0 --search-scale --batch-size 1 "
    "--device cuda --trust-remote-code --per-group --threads=1 --json",
    "run {scratch}/absent Hi",
    f"run {TINY} Hi --top-p=7",
]

CHAT, TEXT = "POST /v1/chat/completions", "POST /v1/completions"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
ZURICH = {"messages": [{"role": "user", "content": "Weather in Zürich?"}], "tools": TOOLS}
WEATHER = {"type": "function", "function": {"name": "get_weather"}}
CALL = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
HISTORY = [
    {"role": "system", "content": "a"},
    {"role": "developer", "content": [{"type": "text", "text": "b"}]},
    {"role": "user", "content": "c", "name": "d"},
    {"role": "assistant", "content": None, "reasoning_content": "e", "tool_calls": [CALL]},
    {"role": "tool", "content": "f", "tool_call_id": "c"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "g"}]},
]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# Each goes alone, with both kinds of completion, so that a failure names its field.
SHARED_FIELDS: dict[str, list[Json]] = {
    "model": ["acme/tiny"],
    "max_completion_tokens": [1],
    "n": [2],
    "stream": [False],
    "stream_options": [{"include_usage": False, "include_obfuscation": False, "continuous_usage_stats": False}],
    "stop": ["~~", ["~~", "^^"]],
    "seed": [-1, 2**64 - 1],
    "temperature": [0.5],
    "top_p": [0.5],
    "top_k": [-1, 5],
    "min_p": [0.1],
    "presence_penalty": [-0.5],
    "frequency_penalty": [0.5],
    "repetition_penalty": [1.1],
    "logit_bias": [{"5": 1.5}],
    "response_format": [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "city", "strict": True, "schema": CITY}},
    ],
    "min_new_tokens": [1],
    "min_tokens": [1],
    "metadata": [{"a": "b"}],
    "prediction": [{"type": "content", "content": "a"}],
    "session_id": [1],
    "service_tier": ["auto"],
    "prompt_cache_retention": ["24h"],
    "any_unknown_field": [None],
    **{name: ["a"] for name in ["user", "safety_identifier", "prompt_cache_key"]},
    **{name: [True, False] for name in ["store", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"]},
    **{name: [True] for name in ["separate_reasoning", "stream_reasoning", "include_reasoning"]},
    **{name: [False] for name in ["continue_final_message", "no_stop_trim", "return_hidden_states"]},
}
CHAT_FIELDS: dict[str, list[Json]] = SHARED_FIELDS | {
    "messages": ["Hi", HISTORY],
    "chat_template_kwargs": [{"a": 1}],
    "enable_thinking": [True, False],
    "reasoning_effort": ["none"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "tools": [[{"type": "function", "function": {"name": "f", "description": "g", "strict": True}}]],
    "parallel_tool_calls": [True, False],
    "tool_choice": [
        "none",
        "auto",
        "required",
        WEATHER,
        {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER]}},
    ],
}
TEXT_FIELDS: dict[str, list[Json]] = SHARED_FIELDS | {
    "prompt": [["a", "b"], [1, 2], [[1], [2]]],
    "best_of": [2],
    "echo": [True],
    "suffix": [""],
}
PAGE_FILES = ["main.js", "icon.svg", "base.css", "chat.css", "markdown.css", "sidebar.css"]
PICTURE = "data:image/png;base64," + base64.b64encode((CHECKPOINTS / "images/small.png").read_bytes()).decode()


def ask(route: str, body: Json = None, **headers: str) -> Json:
    return {"route": route} | ({"body": body} if body else {}) | ({"headers": headers} if headers else {})


def both_ways(route: str, body: Json) -> list[Json]:
    return [ask(route, body), ask(route, body | STREAM)]


def with_picture(image_url: Json) -> Json:
    content = [{"type": "image_url", "image_url": image_url}]
    return ask(CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 1})


def accepting(route: str, body: Json, fields: dict[str, list[Json]]) -> Json:
    return ask(route, body) | {"fields": fields}


SERVERS = {
    "serve api_server {checkpoints}/qwen2-awq --session-len=1024 --allow-origins https://page.test --dtype auto "
    "--trust-remote-code --eager-mode --enable-prefix-caching --enable-metrics --cache-block-seq-len 64 "
    "--vision-max-batch-size 1 --tool-call-parser qwen --reasoning-parser qwen --quant-policy 0 --dp 1 --ep 1 "
    "--nnodes 1": [
        *both_ways(CHAT, {"messages": FRANCE, "logprobs": True, "top_logprobs": 2}),
        *both_ways(CHAT, {"messages": FRANCE, "max_tokens": 1}),
        *both_ways(CHAT, ZURICH),
        *both_ways(TEXT, {"prompt": "The capital", "max_tokens": 2, "ignore_eos": True, "logprobs": 2, "echo": True}),
        accepting(CHAT, ZURICH | {"max_tokens": 1}, CHAT_FIELDS),
        accepting(TEXT, {"prompt": "The", "max_tokens": 1, "logit_bias": {"5": 100}}, TEXT_FIELDS),
        ask(f"{CHAT}/render", {"messages": FRANCE}),
        ask(f"{TEXT}/render", {"prompt": "Hi"}),
        ask("POST /v1/encode", {"input": "Hi", "add_bos": False, "model": "acme/tiny"}),
        ask("POST /v1/encode", {"input": ["Hi"], "do_preprocess": True}),
        *(ask(f"GET {path}") for path in ["/v1/models", "/v1/models/acme/tiny"]),
        *(ask(f"GET /{name}", Authorization="") for name in PAGE_FILES),
        *(ask(f"{method} {path}", Authorization="") for method in ["GET", "HEAD"] for path in ["/", "/health"]),
        ask("OPTIONS /v1/completions", Origin="https://page.test", **{"Access-Control-Request-Method": "POST"}),
        ask(CHAT, {"messages": FRANCE, "temperature": -1}),
        ask(CHAT, {"messages": FRANCE, "bad_words": ["a"]}),
        ask(TEXT, {"prompt": "~^" * 1024}),
        ask("GET /v1/models/other"),
        ask("GET /v1/models", Authorization="Bearer wrong"),
        ask("GET /v1/models", Origin="https://other.test"),
        ask("GET /v1/completions"),
        ask("GET /no/such/route"),
        ask("GET /metrics", Authorization=""),
    ],
    "serve {checkpoints}/qwen3-awq": both_ways(CHAT, {"messages": FRANCE}),
    "serve {checkpoints}/internvl2-awq": [
        with_picture(PICTURE),
        with_picture({"url": PICTURE, "detail": "low", "max_dynamic_patch": 1}),
    ],
}


def conversion(checkpoint: str, flags: str, **config: Json) -> Json:
    """`config` replaces fields of the checkpoint's `config.json`."""
    return {"checkpoint": checkpoint, "config": config, "flags": flags}


INT8 = "--w-bits=8"
OWN_TEXT = "--calib-samples=2 --calib-seqlen=64"
FILE_TEXT = OWN_TEXT + " --calib-dataset {release}/text.txt"
FINISHED = {"awq": conversion("qwen2-f16", OWN_TEXT), "int8": conversion("llama3-bf16", INT8)}
# The held-out text is cut to the context, so a short one keeps the stored activations small.
HALFWAY = {
    "awq-halfway": conversion("qwen2-f16", FILE_TEXT, max_position_embeddings=128),
    "int8-halfway": conversion("llama3-bf16", INT8, max_position_embeddings=128),
}
MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "rope_scaling": None}
YARN = {"rope_type": "yarn", "factor": 2.5, "beta_fast": 16, "truncate": False, "attention_factor": 1.25}
DATA_SETS = ["wikitext2", "c4", "pileval", "gsm8k", "neuralmagic_calibration", "openwebtext"]
# A conversion that has only begun stores only its fingerprint. These cover each family, rope scaling and text source.
BEGUN = {
    "llama3": conversion("llama3-bf16", FILE_TEXT),
    "llama-plain": conversion("llama3-bf16", INT8, rope_scaling=None),
    "llama-linear": conversion("llama3-bf16", INT8, rope_scaling={"type": "linear", "factor": 2}),
    "llama-dynamic": conversion("llama3-bf16", INT8, rope_scaling={"type": "dynamic", "factor": 1.5}),
    "mistral": conversion("llama3-bf16", INT8, **MISTRAL, sliding_window=None),
    "mistral-window": conversion("llama3-bf16", FILE_TEXT, **MISTRAL, sliding_window=48),
    "qwen1": conversion("qwen1-bf16", "--calib-samples=0 --w-sym"),
    "qwen1-plain": conversion("qwen1-bf16", INT8, use_dynamic_ntk=False, use_logn_attn=False),
    "qwen2": conversion("qwen2-f16", f"{OWN_TEXT} --w-group-size=64"),
    "qwen2-window": conversion("qwen2-f16", INT8, use_sliding_window=True, max_window_layers=1, sliding_window=64),
    "qwen2-bin": conversion("qwen2-bin", INT8),
    "qwen2-yarn": conversion("qwen2-yarn-f32", FILE_TEXT),
    "qwen2-yarn-tuned": conversion("qwen2-yarn-f32", INT8, rope_scaling=YARN),
    "qwen3": conversion("qwen3-awq", INT8),
    "internlm2": conversion("internlm2-awq", INT8),
    "internvl2": conversion("internvl2-awq", INT8),
    "qwen-vl": conversion("qwen-vl-gptq", INT8),
    **{name: conversion("qwen2-f16", f"--calib-dataset={name}") | {"needs_hub": True} for name in DATA_SETS},
}
