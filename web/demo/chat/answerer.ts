// All that the chat knows of a model, so that one in this tab and one behind an HTTP API serve alike.

/** In a conversation, for the package and the server alike. */
export const MAX_IMAGES = 32;

export type Part = { type: "text"; text: string } | { type: "image_url"; image_url: { url: string } };

export interface ChatMessage {
  role: "system" | "user" | "assistant";
  content: string | Part[];
}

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

export interface Piece {
  /** What is new since the last piece. It may be empty. */
  text: string;
  /** The answer's tokens so far. */
  tokens: number;
  /** Set on the last piece if the answer ran into `maxTokens` or the end of the context. */
  cutOff?: boolean;
}

export interface Answerer {
  name: string;
  /** If false, `answer` is given one message, and continues its text. */
  canChat: boolean;
  /** Whether messages may hold images. */
  canSee: boolean;
  /** Throws `ContextFull` before any piece if the prompt is too long, and may throw anything once aborted. */
  answer(messages: readonly ChatMessage[], sampling: Sampling, signal: AbortSignal): AsyncIterable<Piece>;
}

export class ContextFull extends Error {}

/** What a model that cannot chat is to continue. */
export function plainText(messages: readonly ChatMessage[]): string {
  return messages.map(({ content }) => (typeof content === "string" ? content : "")).join("");
}
