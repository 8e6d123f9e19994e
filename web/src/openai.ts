// OpenAI's chat completions, over `generate`.

import { FLAG, GENERATE_RULES, RECORD, TEXT, checked, oneOf, type Rule } from "./arguments.js";
import type { Engine } from "./engine.js";
import { Answer } from "./generation.js";
import type {
  ChatCompletion,
  ChatCompletionChunk,
  ChatCompletions,
  ChatRequest,
  GenerateOptions,
  Usage,
} from "./types.js";

const OPTION_OF_FIELD = {
  max_tokens: "maxTokens",
  max_completion_tokens: "maxTokens",
  temperature: "temperature",
  top_p: "topP",
  presence_penalty: "presencePenalty",
  frequency_penalty: "frequencyPenalty",
  seed: "seed",
  stop: "stop",
  top_k: "topK",
  min_p: "minP",
  repetition_penalty: "repetitionPenalty",
  ignore_eos: "ignoreEos",
  chat_template_kwargs: "templateVariables",
} as const satisfies Partial<Record<keyof ChatRequest, keyof GenerateOptions>>;

function rules(): Record<string, Rule> {
  return {
    messages: ["a list", Array.isArray],
    stream: FLAG,
    stream_options: RECORD,
    ...Object.fromEntries(Object.entries(OPTION_OF_FIELD).map(([field, option]) => [field, GENERATE_RULES[option]])),
    // These change nothing.
    model: TEXT,
    user: TEXT,
    store: FLAG,
    metadata: RECORD,
    n: oneOf(1),
    logprobs: oneOf(false),
  };
}

type Header = Pick<ChatCompletion, "id" | "created" | "model">;

export function completions(engine: Engine, model: string): ChatCompletions {
  async function create(
    given: ChatRequest & { stream?: boolean | null },
    { signal }: { signal?: AbortSignal } = {},
  ): Promise<ChatCompletion | AsyncIterable<ChatCompletionChunk>> {
    const request = checked(given, rules());
    const fields = Object.entries(OPTION_OF_FIELD).filter(([field]) => field in request);
    const options = Object.fromEntries(fields.map(([field, option]) => [option, request[field as keyof ChatRequest]]));
    const answer = new Answer(engine, [request.messages].flat(), { ...options, signal });
    const id = `chatcmpl-${Math.random().toString(36).slice(2)}`;
    const header = { id, created: Math.floor(Date.now() / 1000), model };
    if (!request.stream) return whole(answer, header);
    // As with OpenAI's client, a request that is refused rejects here and not in the loop.
    const pieces = answer.pieces();
    await pieces.next();
    return chunks(answer, pieces, header, request.stream_options?.include_usage === true);
  }
  return { create } as ChatCompletions;
}

async function whole(answer: Answer, header: Header): Promise<ChatCompletion> {
  const message = { role: "assistant", content: await answer.text(), refusal: null } as const;
  const choice = { index: 0, message, logprobs: null, finish_reason: answer.finishReason ?? "stop" };
  return { ...header, object: "chat.completion", choices: [choice], usage: usage(answer) };
}

async function* chunks(
  answer: Answer,
  pieces: AsyncGenerator<string, void>,
  header: Header,
  includeUsage: boolean,
): AsyncGenerator<ChatCompletionChunk> {
  const chunk = { ...header, object: "chat.completion.chunk" } as const;
  try {
    yield { ...chunk, choices: [{ index: 0, delta: { role: "assistant", content: "" }, finish_reason: null }] };
    for await (const content of pieces) {
      if (content) yield { ...chunk, choices: [{ index: 0, delta: { content }, finish_reason: null }] };
    }
  } finally {
    await pieces.return();
  }
  yield { ...chunk, choices: [{ index: 0, delta: {}, finish_reason: answer.finishReason }] };
  if (includeUsage) yield { ...chunk, choices: [], usage: usage(answer) };
}

function usage({ promptIds, outputIds, cachedTokens }: Answer): Usage {
  return {
    prompt_tokens: promptIds.length,
    completion_tokens: outputIds.length,
    total_tokens: promptIds.length + outputIds.length,
    prompt_tokens_details: { cached_tokens: cachedTokens },
  };
}
