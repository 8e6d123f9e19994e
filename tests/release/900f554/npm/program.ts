// Every exported type, as a caller relies on it. What goes in must still be taken, and what comes out must still fit.

import { HalfbyteError, clearCache, doctor, listCache, load } from "halfbyte";
import type * as H from "halfbyte";

/** `any` fits everything, so a type that has decayed to it must fail by another route. */
type Holds<Actual> = 0 extends 1 & Actual ? never : Actual;
declare function gives<Expected>(): <Actual extends Expected>(actual: Actual & Holds<Actual>) => void;
declare function some<T>(): T;

// What goes in. A literal may name no property that its type lacks, so these catch the loss of an optional one.

type Kernels = "baseline" | "f16" | "subgroups" | "f16-subgroups";
type Progress = { loaded: number; total: number; downloaded: number };
type Stop = string | readonly string[];
const signal = some<AbortSignal | undefined>();
const number = some<number | undefined>();
const nullable = some<number | null | undefined>();

some<string | URL | Iterable<File>>() satisfies H.Source;
some<Kernels>() satisfies H.WebGpuKernels;
const device: H.DeviceOptions[] = [{}, { backend: some<"auto" | "webgpu" | "cpu">(), webgpuKernels: "f16", signal }];
const loading: H.LoadOptions[] = [
  {},
  {
    backend: some<"auto" | "webgpu" | "cpu">(),
    webgpuKernels: some<Kernels>(),
    signal,
    contextLength: number,
    quantize: some<"int4" | "int8">(),
    cache: some<boolean>(),
    token: some<string>(),
    endpoint: some<string>(),
    onProgress: some<(progress: Progress) => void>(),
    onNotice: some<(notice: string) => void>(),
  },
];
const images: H.ImagePart[] = [
  { type: "image_url", image_url: { url: some<string | Blob | Uint8Array | ArrayBuffer>() } },
  { type: "image_url", image_url: { url: "", detail: some<"auto" | "low" | "high">() } },
];
const messages: readonly H.Message[] = [
  { role: some<"system" | "developer" | "user" | "assistant">(), content: some<string>() },
  { role: "user", content: some<readonly ({ type: "text"; text: string } | H.ImagePart)[]>() },
  { role: "user", content: images },
];
const generating: H.GenerateOptions[] = [
  {},
  {
    maxTokens: number,
    temperature: number,
    topK: number,
    topP: number,
    minP: number,
    repetitionPenalty: number,
    presencePenalty: number,
    frequencyPenalty: number,
    seed: number,
    stop: some<Stop>(),
    ignoreEos: some<boolean>(),
    templateVariables: some<Record<string, unknown>>(),
    signal,
  },
];
const request: H.ChatRequest = {
  messages,
  model: some<string>(),
  max_tokens: nullable,
  max_completion_tokens: nullable,
  temperature: nullable,
  top_p: nullable,
  presence_penalty: nullable,
  frequency_penalty: nullable,
  seed: nullable,
  stop: some<Stop | null>(),
  stream_options: some<boolean>() ? { include_usage: some<boolean>() } : some<Record<never, never> | null>(),
  top_k: nullable,
  min_p: nullable,
  repetition_penalty: nullable,
  ignore_eos: some<boolean | null>(),
  chat_template_kwargs: some<Record<string, unknown> | null>(),
};
request.stream_options?.include_usage satisfies boolean | undefined;
// The release says that more codes may come, so only these are asked for.
type Code = "not-found" | "unauthorized" | "cors" | "no-ranges" | "network" | "file" | "request" | "memory";
const error = new HalfbyteError(some<Code | "backend" | "disposed">(), "message");

// What comes out.

type Backend = "webgpu" | "cpu";
type Reason = "stop" | "length";
type Header = { id: string; created: number; model: string };
type Usage = {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  prompt_tokens_details: { cached_tokens: number };
};

gives<Error & { name: "HalfbyteError"; code: H.ErrorCode }>()(error);
gives<string>()(some<H.ErrorCode>());
gives<Progress>()(some<H.Progress>());
gives<Reason>()(some<H.FinishReason>());
some<Reason>() satisfies H.FinishReason;
gives<Usage>()(some<H.Usage>());
gives<{ name: string; bytes: number }>()(some<H.CachedModel>());
gives<{ ok: boolean; backend: Backend; device: string; checks: number; failures: string[] }>()(some<H.Diagnosis>());
gives<{
  name: string;
  backend: Backend;
  device: string;
  kernels: string[];
  contextLength: number;
  canChat: boolean;
  canSee: boolean;
  weightBytes: number;
  wasmBytes: number;
}>()(some<H.ModelInfo>());
gives<
  AsyncIterable<string> & {
    promptIds: readonly number[];
    outputIds: readonly number[];
    cachedTokens: number;
    finishReason: Reason | null;
    text: () => Promise<string>;
  }
>()(some<H.Generation>());
type Choice = {
  index: number;
  message: { role: "assistant"; content: string; refusal: null };
  logprobs: null;
  finish_reason: Reason;
};
gives<Header & { object: "chat.completion"; choices: [Choice]; usage: Usage }>()(some<H.ChatCompletion>());
const chunk = some<H.ChatCompletionChunk>();
gives<Header & { object: "chat.completion.chunk"; choices: { index: number; finish_reason: Reason | null }[] }>()(
  chunk,
);
gives<Usage | undefined>()(chunk.usage);
gives<"assistant" | undefined>()(chunk.choices[0].delta.role);
gives<string | undefined>()(chunk.choices[0].delta.content);

// The calls, with the fewest arguments and with the most.

gives<Promise<H.Model>>()(load(some<H.Source>()));
gives<Promise<H.Model>>()(load(some<H.Source>(), loading[0]));
gives<Promise<H.Diagnosis>>()(doctor());
gives<Promise<H.Diagnosis>>()(doctor(device[0]));
gives<Promise<H.CachedModel[]>>()(listCache());
gives<Promise<void>>()(clearCache());
gives<Promise<void>>()(clearCache("name"));

const model = some<H.Model>();
const completions: H.ChatCompletions = model.chat.completions;
gives<H.ModelInfo>()(model.info);
gives<H.Generation>()(model.generate(some<string | readonly H.Message[]>()));
gives<H.Generation>()(model.generate(messages, generating[0]));
gives<Promise<H.ChatCompletion>>()(completions.create({ messages }));
gives<Promise<H.ChatCompletion>>()(completions.create({ ...request, stream: some<false | null>() }, { signal }));
gives<Promise<AsyncIterable<H.ChatCompletionChunk>>>()(completions.create({ messages, stream: true }));
gives<Promise<AsyncIterable<H.ChatCompletionChunk>>>()(completions.create({ ...request, stream: true }, { signal }));
gives<Promise<void>>()(model.dispose());
