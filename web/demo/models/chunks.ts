// OpenAI's streamed completions, which the package and the server both speak.

import type { Limit, Piece, Sampling } from "../chat/answerer.js";

export interface Chunk {
  choices: { text?: string; delta?: { content?: string; reasoning_content?: string }; finish_reason: string | null }[];
  usage?: { completion_tokens: number; total_tokens: number } | null;
}

export function streamingFields({ temperature, topP, topK, minP, repetitionPenalty, maxTokens, seed }: Sampling) {
  return {
    ...{ temperature, top_p: topP, top_k: topK, min_p: minP, repetition_penalty: repetitionPenalty, seed },
    ...{ max_tokens: maxTokens, stream: true as const, stream_options: { include_usage: true } },
  };
}

export async function* piecesOf(chunks: AsyncIterable<Chunk>, context: number): AsyncGenerator<Piece> {
  let tokens = 0;
  let isCutOff = false;
  for await (const { choices, usage } of chunks) {
    const [choice] = choices;
    const thinking = choice?.delta?.reasoning_content ?? "";
    const text = choice?.delta?.content ?? choice?.text ?? "";
    isCutOff ||= choice?.finish_reason === "length";
    // Until the count comes, a chunk is about a token.
    if (text || thinking) yield { text, thinking, tokens: ++tokens };
    if (!usage) continue;
    const limit = isCutOff ? limitAt(usage.total_tokens, context) : undefined;
    yield { text: "", thinking: "", tokens: usage.completion_tokens, limit };
  }
}

/** `tokens` are the prompt's and the answer's. */
export function limitAt(tokens: number, context: number): Limit {
  return tokens >= context ? "context" : "tokens";
}
