//! Which of the other tools' flags get a notice, and which are refused.

use super::Handling::{Notice, Refuse};
use super::{Row, Table};

pub struct ForServe;
pub struct ForBatch;
pub struct ForChat;
pub struct ForQuantize;

impl Table for ForServe {
    const ROWS: &[&[Row]] = &[&[REMOTE_CODE], ENGINE, REQUESTS, HTTP];
}

impl Table for ForBatch {
    const ROWS: &[&[Row]] = &[&[REMOTE_CODE], ENGINE, REQUESTS];
}

impl Table for ForChat {
    const ROWS: &[&[Row]] = &[&[REMOTE_CODE], ENGINE, TERMINAL];
}

impl Table for ForQuantize {
    const ROWS: &[&[Row]] = &[&[REMOTE_CODE], CONVERSION];
}

const REMOTE_CODE: Row = ("trust-remote-code", Notice("no code from a model's folder is ever run"));
const ONE_REPLICA: &str = "one process runs one replica on one machine; use --tp, or start several behind a router";

/// How a model is loaded and run. A row with a flag that is also respelled has the values which that leaves.
const ENGINE: &[Row] = &[
    (
        "dtype= mamba-cache-dtype= mamba-ssm-cache-dtype= mm-encoder-attn-dtype=",
        Notice("each kernel has its own number format"),
    ),
    (
        "enable-prefix-caching no-enable-prefix-caching disable-prefix-caching enable-mamba-shared-prefix-checkpoint \
         prefix-cache-state-budget= prefix-cache-decode-state-interval= prefix-caching-hash-algo=",
        Notice("the prefix cache is always on"),
    ),
    ("cache-block-seq-len= block-size= kernel-block-size= prefix-match-unit=", Notice("a page always holds 32 tokens")),
    (
        "enable-chunked-prefill no-enable-chunked-prefill num-tokens-per-iter= max-prefill-iters= \
         prefill-schedule-interval=",
        Notice("long prompts are always chunked"),
    ),
    ("async= async-scheduling no-async-scheduling", Notice("a GPU always has steps in flight")),
    ("swap-space=", Notice("a preempted sequence is recomputed, not swapped")),
    (
        "optimization-level= compilation-config= attention-backend= attention-config= kernel-config= linear-backend= \
         moe-backend= ir-op-priority= additional-config= cudagraph-capture-batch-sizes=* mm-encoder-attn-backend= \
         mm-encoder-fp8-scale-path= mamba-backend= mamba-cache-philox-rounds= enable-mamba-cache-stochastic-rounding \
         use-replayssm replayssm-buffer-len= engram-config= max-cudagraph-capture-size= model-impl=",
        Notice("it tunes kernels that are not ours"),
    ),
    (
        "communicator= distributed-executor-backend= disable-custom-all-reduce all2all-backend= enable-expert-parallel \
         enable-eplb eplb-config= enable-microbatch enable-dbo enable-prefill-hold prefill-hold-max-wait= \
         prefill-hold-ttft-weight= mm-encoder-tp-mode= all2all-timeout-seconds= cpu-distributed-timeout-seconds=",
        Notice("--tp has one way to split a model and join its ranks"),
    ),
    ("numa-bind numa-bind-nodes=* numa-bind-cpus=*", Notice("threads keep the affinity that numactl gives them")),
    ("speculative-num-draft-tokens=", Notice("each draft is as long as pays")),
    ("reasoning-parser= enable-reasoning", Notice("the format of thinking is read from the tokenizer")),
    ("runner= task=", Notice("the model's folder says whether it generates or embeds")),
    ("language-model-only", Notice("a vision model's tower is always loaded")),
    (
        "vision-max-batch-size= mm-processor-cache-type= mm-processor-cache-gb= mm-ipc-gpu-memory-gb= \
         mm-hasher-algorithm= skip-mm-profiling",
        Notice("tiles are encoded one at a time, and their cache has a fixed size"),
    ),
    ("model-loader-extra-config=", Notice("weights are always streamed from the folder")),
    ("max-model-len=", Refuse(&["auto", "-1"], "give a number of tokens, such as 8192 or 32k")),
    (
        "quantization=",
        Refuse(&[], "AWQ, GPTQ and compressed-tensors are detected, and --quantize rounds a dense model"),
    ),
    ("quantization-config=", Refuse(&[], "--quantize rounds a dense model, to int4 or int8")),
    (
        "kv-cache-dtype= kv-cache-dtype-skip-layers=*",
        Refuse(&[], "every layer's cache is f16, or with --kv-cache int8 half of that"),
    ),
    (
        "cpu-offload-gb=",
        Refuse(&["0"], "the whole model is on one kind of device; use --tp, --quantize or --backend cpu"),
    ),
    ("load-format=", Refuse(&["auto", "safetensors", "pt"], "weights are read from the model's folder")),
    ("model-share-config= weight-transfer-config=", Refuse(&[], "weights are read from the model's folder")),
    (
        "tokenizer= tokenizer-revision= hf-config-path= pooler-config=",
        Refuse(&[], "put those files in the model's folder"),
    ),
    ("tokenizer-mode=", Refuse(&["auto", "hf", "slow"], "the tokenizer is read from its Hugging Face files")),
    ("enable-lora max-loras= max-lora-rank=", Notice("all adapters that are given are loaded, each at its own rank")),
    (
        "max-expert-lora-rank= max-lora-cls-labels= lora-target-modules=* default-mm-loras= \
         enable-lora-embedding-modules enable-mixed-moe-lora-format",
        Refuse(&[], "an adapter is applied whole, and only to a layer's projections; merge any other into the model"),
    ),
    (
        "dp= ep= cp= nnodes= pipeline-parallel-size= data-parallel-size= data-parallel-size-local= \
         prefill-context-parallel-size= decode-context-parallel-size=",
        Refuse(&["1"], ONE_REPLICA),
    ),
    ("node-rank= data-parallel-rank= data-parallel-start-rank=", Refuse(&["0"], ONE_REPLICA)),
    (
        "master-addr= master-port= dist-init-addr= headless data-parallel-address= data-parallel-rpc-port= \
         data-parallel-backend= proxy-url= enable-scale-out data-parallel-external-lb data-parallel-hybrid-lb \
         data-parallel-coordinator-startup-timeout-seconds= dp-sync-interval= enable-elastic-ep \
         elastic-ep-max-dp-size= enable-fault-tolerance fault-tolerance-config=",
        Refuse(&[], ONE_REPLICA),
    ),
    (
        "role= migration-backend= kv-transfer-config= ec-transfer-config= ec-events-config= mm-tensor-refs-config= \
         kv-offloading-backend=",
        Refuse(&["Hybrid"], "one process encodes, prefills and decodes, and shares no cache"),
    ),
    (
        "dllm-block-length= dllm-unmasking-strategy= dllm-denoising-steps= dllm-confidence-threshold=",
        Refuse(&[], "diffusion models do not run here"),
    ),
    ("device-ids=", Refuse(&[], "CUDA_VISIBLE_DEVICES picks the cards")),
    ("config=", Refuse(&[], "give the file's settings as flags")),
];

/// What requests may ask, and what answers hold.
const REQUESTS: &[Row] = &[
    ("enable-auto-tool-choice", Notice("a request's tools are always offered to the model")),
    ("enable-prompt-tokens-details", Notice("usage always has cached_tokens")),
    ("limit-mm-per-prompt=", Notice("a conversation may have 32 images, and no video or audio")),
    ("chat-template-content-format=", Notice("a message's parts are always joined into one text")),
    (
        "kv-cache-memory-bytes= num-gpu-blocks-override= enable-extensible-kv-cache",
        Refuse(&[], "--cache-max-entry-count or --gpu-memory-utilization sizes the cache"),
    ),
    ("scheduling-policy=", Refuse(&["fcfs"], "requests run in order of arrival")),
    ("response-role=", Refuse(&["assistant"], "the model answers as the assistant")),
    ("max-logprobs=", Notice("a request may ask for 20")),
    ("logprobs-mode=", Refuse(&["raw_logprobs"], "logprobs are the model's own, before sampling changes them")),
    ("mm-processor-kwargs=", Refuse(&[], "of its settings there are only --max-dynamic-patch and --max-pixels")),
    ("media-io-kwargs= video-pruning-rate= video-pruning-method=", Refuse(&[], "the only media are still images")),
    ("allowed-local-media-path=", Refuse(&[], "a request never reads a local file; send the image as a data: URL")),
    ("logits-processors=* io-processor-plugin=", Refuse(&[], "there are no Python plugins")),
    (
        "enable-prompt-embeds enable-mm-embeds tokens-only enable-return-routed-experts return-sampling-mask \
         aux-output-config= watermark-config= tool-strict-level= reasoning-config= reasoning-effort-map= \
         enable-per-request-metrics per-request-spec-decode-metrics= return-tokens-as-token-ids skip-tokenizer-init \
         tool-server= trust-request-chat-template trust-request-mm-kwargs enable-tokenizer-info-endpoint \
         enable-trace-replay",
        Refuse(&[], "the API has no such feature"),
    ),
];

const HTTP: &[Row] = &[
    (
        "enable-metrics disable-metrics disable-log-stats custom-histogram-buckets= enable-mfu-metrics \
         kv-cache-metrics show-hidden-metrics-for-version=",
        Notice("/metrics is always on, and always the same"),
    ),
    (
        "max-log-len= enable-log-requests disable-log-requests no-enable-log-requests disable-uvicorn-access-log \
         uvicorn-log-level=",
        Notice("prompts are never logged, and --log-level says which requests are"),
    ),
    ("disable-fastapi-docs enable-offline-docs", Notice("there is no page of API docs")),
    ("enable-request-id-headers", Notice("every response has x-request-id")),
    ("enable-abort-handling", Notice("a request always ends when its client leaves")),
    (
        "allow-methods=* allow-headers=* allowed-methods= allowed-headers=",
        Notice("an allowed origin may use the whole API"),
    ),
    ("api-server-count=", Notice("one process has threads for all requests")),
    ("allowed-origins=", Refuse(&[], "give a JSON list of origins, or use --allow-origins")),
    (
        "ssl ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-ciphers=",
        Refuse(&[], "the server speaks plain HTTP; put a proxy such as nginx or Caddy in front"),
    ),
    ("uds= grpc grpc-port=", Refuse(&[], "the server speaks HTTP on a TCP port")),
    (
        "allow-terminate-by-client enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph \
         sleep-preserve-parameter-names=* enable-nccl-comm-suspend checkpoint-prepare-on-startup",
        Refuse(&[], "no client can stop or suspend the server; send it SIGTERM"),
    ),
    ("max-num-queued-reqs= max-num-queued-tokens=", Refuse(&[], "--max-concurrent-requests bounds the queue")),
    ("profiler-config=", Refuse(&[], "use `halfbyte bench --profile`")),
];

const TERMINAL: &[Row] = &[
    ("cache-max-entry-count=", Notice("the cache holds one context, which --session-len sets")),
    ("model-name=", Notice("only a server names its model")),
    ("keepalive=", Notice("the model is unloaded when the command ends")),
    ("nowordwrap", Notice("lines are never wrapped")),
];

const CONVERSION: &[Row] = &[
    ("search-scale", Notice("scales are always searched")),
    ("batch-size=", Notice("samples are streamed")),
    ("device=", Notice("--backend says where layers run")),
    ("dtype=", Notice("an AWQ folder is f16, and an int8 one keeps the model's type")),
    ("load-model-on-cpu", Notice("one layer is in memory at a time")),
    ("workers=", Notice("--threads sets the threads")),
    ("tp-size= pp-size=", Notice("one folder serves any number of devices")),
    ("per-group", Notice("4-bit weights are always in groups")),
    ("per-channel", Notice("int8 always has one scale for each output")),
    ("per-token smoothquant=", Refuse(&[], "only weights are quantized")),
    ("int8-kv-cache", Refuse(&[], "that needs no calibration here; run any model with --kv-cache int8")),
];
