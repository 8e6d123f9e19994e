// All that the chat knows of a model, so that one in this tab and one behind an HTTP API serve alike.

/** In a conversation, for the package and the server alike. */
export const MAX_IMAGES = 32;

export type Part = { type: "text"; text: string } | { type: "image_url"; image_url: { url: string } };

export type ChatMessage =
  | { role: "system" | "user"; content: string | Part[] }
  | { role: "assistant"; content: string; reasoning_content?: string };

/** What is left out follows the model's defaults. */
export interface Sampling {
  temperature?: number;
  topP?: number;
  topK?: number;
  minP?: number;
  repetitionPenalty?: number;
  maxTokens?: number;
  seed?: number;
}

/** What ended an answer that the model did not. */
export type Limit = "tokens" | "context";

/** What is new since the last piece. Both texts may be empty. */
export interface Piece {
  text: string;
  thinking: string;
  /** The answer's tokens so far. */
  tokens: number;
  /** Only on the last piece. */
  limit?: Limit;
}

export interface Answerer {
  name: string;
  /** If false, `answer` is given one message, and continues its text. */
  canChat: boolean;
  /** Whether messages may hold images. */
  canSee: boolean;
  /** What suits it better than its own defaults do. */
  sampling?: Sampling;
  /** Throws `Refused` before any piece or never, and may throw anything once aborted. */
  answer(messages: readonly ChatMessage[], sampling: Sampling, signal: AbortSignal): AsyncIterable<Piece>;
}

/** The request itself is at fault, so the same one would fail again. */
export class Refused extends Error {}

export class ContextFull extends Refused {}

/** What a model that cannot chat is to continue. */
export function plainText(messages: readonly ChatMessage[]): string {
  return messages.map(({ content }) => (typeof content === "string" ? content : "")).join("");
}
