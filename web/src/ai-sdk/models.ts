// The AI SDK's language and embedding models, over a model's OpenAI API.

import type * as Sdk from "@ai-sdk/provider";
import type { CompletionChunk, CompletionFinishReason, CompletionUsage, ToolCall } from "../completion-types.js";
import type { Model } from "../types.js";
import { requestOf } from "./request.js";

/** The limit of `embeddings.create`. */
const MAX_EMBEDDINGS = 2048;
const FINISH_REASONS = { stop: "stop", length: "length", tool_calls: "tool-calls" } as const;

/** A model that may be yet to load. */
export interface Handle {
  name: string;
  get(signal: AbortSignal | undefined): Promise<Model>;
}

export function languageModel(handle: Handle): Sdk.LanguageModelV3 {
  return {
    specificationVersion: "v3",
    provider: "halfbyte",
    modelId: handle.name,
    supportedUrls: {},

    async doGenerate(call) {
      const [request, warnings] = requestOf(call);
      const signal = call.abortSignal;
      const { completions } = (await handle.get(signal)).chat;
      const { id, choices, usage } = await completions.create({ ...request, n: 1 }, { signal });
      const { message, finish_reason } = choices[0] ?? {};
      const content: Sdk.LanguageModelV3Content[] = [];
      if (message?.reasoning) content.push({ type: "reasoning", text: message.reasoning });
      if (message?.content) content.push({ type: "text", text: message.content });
      content.push(...(message?.tool_calls ?? []).map(callOf));
      return { content, ...ending(finish_reason, usage), response: { id }, warnings };
    },

    async doStream(call) {
      const [request, warnings] = requestOf(call);
      const signal = call.abortSignal;
      const { completions } = (await handle.get(signal)).chat;
      const streamed = { ...request, n: 1, stream: true as const, stream_options: { include_usage: true } };
      const parts = partsOf(await completions.create(streamed, { signal }));
      const stream = new ReadableStream<Sdk.LanguageModelV3StreamPart>({
        start(controller) {
          controller.enqueue({ type: "stream-start", warnings });
        },
        async pull(controller) {
          const { value } = await parts.next().catch((error: unknown) => {
            // The SDK tells an abort by the stream's own failure, and hands other errors to `onError` only as parts.
            if (signal?.aborted) throw error;
            return { value: { type: "error", error } as const };
          });
          if (value) controller.enqueue(value);
          else controller.close();
        },
        async cancel() {
          await parts.return();
        },
      });
      return { stream };
    },
  };
}

async function* partsOf(chunks: AsyncIterable<CompletionChunk>): AsyncGenerator<Sdk.LanguageModelV3StreamPart, void> {
  let open: { kind: "text" | "reasoning"; id: string } | undefined;
  let blocks = 0;
  let finishReason: CompletionFinishReason | undefined;
  for await (const { choices, usage } of chunks) {
    const { delta, finish_reason } = choices[0] ?? {};
    finishReason = finish_reason ?? finishReason;
    const kind = delta?.reasoning ? "reasoning" : "text";
    const said = delta?.reasoning ?? delta?.content;
    if (open && (said ? open.kind !== kind : (delta?.tool_calls ?? usage))) {
      yield { type: `${open.kind}-end`, id: open.id };
      open = undefined;
    }
    if (said && !open) {
      open = { kind, id: String(blocks++) };
      yield { type: `${kind}-start`, id: open.id };
    }
    if (said && open) yield { type: `${kind}-delta`, id: open.id, delta: said };
    yield* delta?.tool_calls?.map(callOf) ?? [];
    if (usage) yield { type: "finish", ...ending(finishReason, usage) };
  }
}

function callOf({ id, function: called }: ToolCall): Sdk.LanguageModelV3ToolCall {
  return { type: "tool-call", toolCallId: id, toolName: called.name, input: called.arguments };
}

function ending(
  reason: CompletionFinishReason | undefined,
  usage: CompletionUsage,
): Pick<Sdk.LanguageModelV3GenerateResult, "finishReason" | "usage"> {
  const { prompt_tokens: input, completion_tokens: output } = usage;
  const cacheRead = usage.prompt_tokens_details.cached_tokens;
  const reasoning = usage.completion_tokens_details?.reasoning_tokens ?? 0;
  return {
    finishReason: { unified: reason ? FINISH_REASONS[reason] : "other", raw: reason },
    usage: {
      inputTokens: { total: input, noCache: input - cacheRead, cacheRead, cacheWrite: undefined },
      outputTokens: { total: output, text: output - reasoning, reasoning },
    },
  };
}

/** `providerOptions.halfbyte` holds more of the request's fields: `dimensions` and `prompt_name`. */
export function embeddingModel(handle: Handle): Sdk.EmbeddingModelV3 {
  return {
    specificationVersion: "v3",
    provider: "halfbyte",
    modelId: handle.name,
    maxEmbeddingsPerCall: MAX_EMBEDDINGS,
    supportsParallelCalls: true,

    async doEmbed({ values, abortSignal: signal, providerOptions }) {
      const { embeddings } = await handle.get(signal);
      const { data, usage } = await embeddings.create({ ...providerOptions?.halfbyte, input: values }, { signal });
      return { embeddings: data.map((item) => item.embedding), usage: { tokens: usage.total_tokens }, warnings: [] };
    },
  };
}
