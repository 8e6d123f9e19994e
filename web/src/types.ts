// The package's public types. Everything here is a promise to callers.

import type { Completion, CompletionChunk, CompletionRequest } from "./completion-types.js";
import type { Embeddings } from "./embedding-types.js";

/**
 * A Hugging Face folder: a hub id (`owner/name[@revision]`), the URL of a folder, the files that a user picked, or in
 * Node a path. Start a relative URL or path with `./` to tell it from a hub id.
 */
export type Source = string | URL | Iterable<File>;

/** The WebGPU kernels, by the optional features that they use. */
export type WebGpuKernels = "baseline" | "f16" | "subgroups" | "f16-subgroups";

export interface DeviceOptions {
  /** `auto`, the default, takes WebGPU if there is a real GPU, and else the CPU. `info.device` says why. */
  backend?: "auto" | "webgpu" | "cpu";
  /**
   * Forces these kernels, within WebGPU's default limits. Those with `dot4` round activations to int8. By default the
   * fastest that the adapter can run.
   */
  webgpuKernels?: WebGpuKernels | "dot4" | "f16-dot4" | "subgroups-dot4" | "f16-subgroups-dot4";
  /**
   * The CPU backend's threads, from 1 to 64. By default one for each core, up to 8. More than one needs Node or a page
   * that is cross-origin isolated. `info.device` says how many run, and why.
   */
  threads?: number;
  /** Stops the work and rejects with the signal's reason. What was downloaded stays in the cache. */
  signal?: AbortSignal;
}

export interface LoadOptions extends DeviceOptions {
  /** The most tokens in a prompt and its answer. By default the model's own, but at most 4,096 on the CPU. */
  contextLength?: number;
  /** Rounds a dense model's layers as they load. A quantized model needs none. */
  quantize?: "int4" | "int8";
  /** Rounds a dense vision tower as it loads, which halves its memory. */
  quantizeVision?: "int8";
  /** Larger images are scaled down to this many pixels. By default the model's own limit, or as many as fit. */
  maxPixels?: number;
  /** On WebGPU, rounds the embedding and the head as they load. For phones: a 0.5B model needs a third less memory. */
  embedding?: "int8";
  /** Whether downloads are kept for the next load. By default they are. */
  cache?: boolean;
  /** A Hugging Face access token, for a gated or private repository. It is sent only to the hub. */
  token?: string;
  /** The hub's address. By default `https://huggingface.co`. */
  endpoint?: string;
  /** Called as weights arrive. */
  onProgress?: (progress: Progress) => void;
  /** Called with each choice made on the user's behalf. By default they go to `console.warn`. */
  onNotice?: (notice: string) => void;
}

/** All in bytes of weights. */
export interface Progress {
  loaded: number;
  total: number;
  /** The part of `loaded` that came over the network, rather than from the cache or a disk. */
  downloaded: number;
}

export interface ModelInfo {
  /** The hub id, URL or folder. */
  name: string;
  backend: "webgpu" | "cpu";
  /** The adapter or processor in words, with the reason for any choice. */
  device: string;
  /** Each kernel that the model uses. */
  kernels: string[];
  contextLength: number;
  /** A base model has no chat template, and only continues text. */
  canChat: boolean;
  /** Whether messages may hold images. */
  canSee: boolean;
  /** Whether `embeddings.create` works. */
  canEmbed: boolean;
  /** The memory that the weights take on the device. */
  weightBytes: number;
  /** The size of the wasm heap after loading. On the CPU it includes the weights. */
  wasmBytes: number;
}

/** What a `load` with the same options would take. */
export interface Inspection extends Pick<ModelInfo, "name" | "backend" | "device"> {
  /** The GPU, as the browser names it. `null` on the CPU. */
  adapter: string | null;
  /** The weights that are neither cached nor on this machine. The tokenizer's few megabytes come on top. */
  downloadBytes: number;
  /** The weights as the device holds them, the working space, and the KV cache of `contextLength` tokens. */
  memoryBytes: number;
  /** As the options ask, or else the model's own but at most 4,096. On WebGPU the cache grows as it is used. */
  contextLength: number;
  /** Whether this device should hold it. No browser says how much memory is free, so it is a guess. */
  fits: boolean;
  /** What that guess rests on. */
  reason: string;
}

export interface Message {
  /** `developer` means `system`. */
  role: "system" | "developer" | "user" | "assistant";
  content: string | readonly ({ type: "text"; text: string } | ImagePart)[];
}

/** A PNG, JPEG, WebP or GIF file of up to 32 MiB and 67 megapixels. A request may have 32. */
export interface ImagePart {
  type: "image_url";
  image_url: {
    /** A `data:` URL in base 64, or the file itself. No other address is fetched. */
    url: string | Blob | Uint8Array | ArrayBuffer;
    /** `low` shows the model the image as one tile, or in as many pixels as 512 × 512, which is faster. */
    detail?: "auto" | "low" | "high";
    /** A smaller image is scaled up to about this many pixels. */
    min_pixels?: number;
    /** A larger one is scaled down to this many. */
    max_pixels?: number;
  };
}

/** What is left out follows the model's `generation_config.json`. */
export interface GenerateOptions {
  /** By default the answer may run to the end of the context. */
  maxTokens?: number;
  /** 0 always takes the best token. */
  temperature?: number;
  /** 0 keeps all. */
  topK?: number;
  topP?: number;
  minP?: number;
  /** Covers the prompt and the answer. 1 is off. */
  repetitionPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  /** The same seed gives the same answer. */
  seed?: number;
  /** The answer ends before the first of these. */
  stop?: string | readonly string[];
  /** Goes on past the model's end tokens. */
  ignoreEos?: boolean;
  /** More variables for the chat template, such as `enable_thinking`. */
  templateVariables?: Record<string, unknown>;
  /** Stops the answer. The iterator then throws the signal's reason. */
  signal?: AbortSignal;
}

export type FinishReason = "stop" | "length";

/**
 * One answer, in pieces of whole characters. The work starts when iteration does, and leaving the loop stops it.
 * The fields fill in as it goes.
 */
export interface Generation extends AsyncIterable<string> {
  readonly promptIds: readonly number[];
  /** The answer's tokens so far, without an end token. */
  readonly outputIds: readonly number[];
  /** The prompt's tokens that an earlier call had already computed. */
  readonly cachedTokens: number;
  /** `null` until the answer is whole. */
  readonly finishReason: FinishReason | null;
  /** Waits for the whole answer, in place of iterating. */
  text(): Promise<string>;
}

export interface Model {
  readonly info: ModelInfo;
  /** Answers messages through the chat template, or continues a string as it is. Calls that overlap are batched. */
  generate(prompt: string | readonly Message[], options?: GenerateOptions): Generation;
  /** OpenAI's API. */
  readonly chat: { readonly completions: ChatCompletions };
  /** OpenAI's API, for a model whose `info.canEmbed`. */
  readonly embeddings: Embeddings;
  /** Ends every answer, and frees the GPU and the worker. */
  dispose(): Promise<void>;
}

/** A request whose answer is only text. */
type PlainRequest = ChatRequest & { tools?: undefined; separate_reasoning?: undefined };

export interface ChatCompletions {
  create(
    request: PlainRequest & { stream: true },
    options?: { signal?: AbortSignal },
  ): Promise<AsyncIterable<ChatCompletionChunk>>;
  create(
    request: PlainRequest & { stream?: false | null },
    options?: { signal?: AbortSignal },
  ): Promise<ChatCompletion>;
  create(
    request: CompletionRequest & { stream: true },
    options?: { signal?: AbortSignal },
  ): Promise<AsyncIterable<CompletionChunk>>;
  create(
    request: CompletionRequest & { stream?: false | null },
    options?: { signal?: AbortSignal },
  ): Promise<Completion>;
}

/** `CompletionRequest` has more fields. Any other that would change the answer is refused by name. */
export interface ChatRequest {
  messages: readonly Message[];
  /** Has no effect. */
  model?: string;
  max_tokens?: number | null;
  max_completion_tokens?: number | null;
  temperature?: number | null;
  top_p?: number | null;
  presence_penalty?: number | null;
  frequency_penalty?: number | null;
  seed?: number | null;
  stop?: string | readonly string[] | null;
  stream_options?: { include_usage?: boolean } | null;
  top_k?: number | null;
  min_p?: number | null;
  repetition_penalty?: number | null;
  ignore_eos?: boolean | null;
  chat_template_kwargs?: Record<string, unknown> | null;
}

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  prompt_tokens_details: { cached_tokens: number };
}

export interface ChatCompletion {
  id: string;
  object: "chat.completion";
  created: number;
  model: string;
  choices: [
    {
      index: number;
      message: { role: "assistant"; content: string; refusal: null };
      logprobs: null;
      finish_reason: FinishReason;
    },
  ];
  usage: Usage;
}

export interface ChatCompletionChunk {
  id: string;
  object: "chat.completion.chunk";
  created: number;
  model: string;
  /** Empty in the last chunk if `include_usage` was set. */
  choices: { index: number; delta: { role?: "assistant"; content?: string }; finish_reason: FinishReason | null }[];
  usage?: Usage;
}

export interface CachedModel {
  /** The hub id or URL, as in `ModelInfo`. */
  name: string;
  bytes: number;
  /** Whether a download was cancelled or failed part of the way. The next `load` resumes it. */
  partial: boolean;
}

/** The result of running every kernel against the reference. */
export interface Diagnosis {
  ok: boolean;
  backend: "webgpu" | "cpu";
  device: string;
  checks: number;
  failures: string[];
}
