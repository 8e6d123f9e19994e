// OpenAI's chat completions, whole and streamed.

import type { Completion, CompletionChunk, CompletionUsage, ToolCall } from "../completion-types.js";
import type { Engine } from "../engine.js";
import { newsOf } from "../news.js";
import type { AnswerNews, Delta, News } from "../protocol.js";
import type { ChatCompletions } from "../types.js";
import { decode, type Decoded, type Request } from "./request.js";

type Header = Pick<Completion, "id" | "created" | "model">;
type Choice = Completion["choices"][number];
type ChunkChoice = CompletionChunk["choices"][number];

export function completions(engine: Engine, model: string): ChatCompletions {
  async function create(
    given: Request,
    { signal }: { signal?: AbortSignal } = {},
  ): Promise<Completion | AsyncIterable<CompletionChunk>> {
    const decoded = decode(given);
    const id = `chatcmpl-${Math.random().toString(36).slice(2)}`;
    const header = { id, created: Math.floor(Date.now() / 1000), model };
    const news = newsOf(engine, await decoded.question(), signal);
    const tally = new Tally(decoded);
    // As with OpenAI's client, a request that is refused rejects here and not in the loop.
    const { value: first } = await news.next();
    if (first && "promptIds" in first) tally.promptTokens = first.promptIds.length;
    if (decoded.request.stream) return chunks(news, tally, header, decoded.request.stream_options?.include_usage);
    for await (const each of news) if ("deltas" in each) tally.add(each);
    return { ...header, object: "chat.completion", choices: tally.choices, usage: tally.usage() };
  }
  return { create } as ChatCompletions;
}

async function* chunks(
  news: AsyncGenerator<News, void>,
  tally: Tally,
  header: Header,
  includeUsage = false,
): AsyncGenerator<CompletionChunk> {
  const chunk = { ...header, object: "chat.completion.chunk" } as const;
  try {
    for (const { index } of tally.choices) {
      yield { ...chunk, choices: [{ index, delta: { role: "assistant", content: "" }, finish_reason: null }] };
    }
    for await (const each of news) {
      if ("deltas" in each) for (const choice of tally.add(each)) yield { ...chunk, choices: [choice] };
    }
  } finally {
    await news.return();
  }
  if (includeUsage) yield { ...chunk, choices: [], usage: tally.usage() };
}

/** A completion's choices and counts, as far as they have come. */
class Tally {
  readonly choices: Choice[];
  promptTokens = 0;
  private cachedTokens = 0;
  private completionTokens = 0;
  private readonly reasoningTokens: number[] = [];
  private readonly isParsed: boolean;

  constructor({ request, isParsed }: Decoded) {
    this.isParsed = isParsed;
    this.choices = Array.from({ length: request.n ?? 1 }, (_, index) => ({
      index,
      message: { role: "assistant", content: "", refusal: null },
      logprobs: request.logprobs ? { content: [], refusal: null } : null,
      finish_reason: "stop",
    }));
  }

  /** Returns the same news as a stream has it. */
  add({ index, deltas, logprobs, tokens, cachedTokens, reasoningTokens, finishReason }: AnswerNews): ChunkChoice[] {
    const choice = this.choices[index];
    if (!choice) return [];
    // Later choices find the first one's pages, which says nothing of earlier calls.
    if (index === 0) this.cachedTokens = cachedTokens;
    this.completionTokens += tokens.length;
    this.reasoningTokens[index] = reasoningTokens;
    choice.logprobs?.content.push(...logprobs);
    choice.finish_reason = finishReason ?? choice.finish_reason;

    const said = deltas.map((delta) => append(choice.message, delta));
    // The finish reason has a chunk of its own, and logprobs need one to go in.
    if (finishReason || (said.length === 0 && logprobs.length > 0)) said.push({});
    const ending = {
      ...(logprobs.length > 0 && { logprobs: { content: logprobs, refusal: null } }),
      finish_reason: finishReason,
    };
    return said.map((delta, at) => ({ index, delta, finish_reason: null, ...(at === said.length - 1 && ending) }));
  }

  usage(): CompletionUsage {
    const reasoning_tokens = this.reasoningTokens.reduce((sum, count) => sum + count, 0);
    return {
      prompt_tokens: this.promptTokens,
      completion_tokens: this.completionTokens,
      total_tokens: this.promptTokens + this.completionTokens,
      prompt_tokens_details: { cached_tokens: this.cachedTokens },
      ...(this.isParsed && { completion_tokens_details: { reasoning_tokens } }),
    };
  }
}

/** Adds a delta to its message, and returns it as a chunk has it. */
function append(message: Choice["message"], delta: Delta): ChunkChoice["delta"] {
  if ("text" in delta) {
    message.content = (message.content ?? "") + delta.text;
    return { content: delta.text };
  }
  if ("reasoning" in delta) {
    message.reasoning = message.reasoning_content = (message.reasoning ?? "") + delta.reasoning;
    return { reasoning_content: delta.reasoning, reasoning: delta.reasoning };
  }
  const { id, ...called } = delta.call;
  const call: ToolCall = { id, type: "function", function: called };
  const count = (message.tool_calls ??= []).push(call);
  if (message.content === "") message.content = null;
  return { tool_calls: [{ ...call, index: count - 1 }] };
}
