// The public types of a chat completion with tools, a schema, thinking, logprobs or several choices. One without any of
// these has the narrower `ChatRequest`, `ChatCompletion` and `ChatCompletionChunk`.

import type { ChatRequest, FinishReason, Message, Usage } from "./types.js";

export interface CompletionRequest extends Omit<ChatRequest, "messages"> {
  messages: readonly CompletionMessage[];
  /** Up to 128. The model's own template shows them to it. */
  tools?: readonly Tool[] | null;
  /** A grammar enforces anything but `none` and `auto`, so any model can be made to call. */
  tool_choice?: ToolChoice | null;
  /** If false, an answer ends with its first call. */
  parallel_tool_calls?: boolean | null;
  /** A grammar holds the content to it, after any thinking. */
  response_format?: ResponseFormat | null;
  /** Moves thinking from `content` to `reasoning_content`. `tools` and a JSON `response_format` imply it. */
  separate_reasoning?: boolean | null;
  /** Turns thinking on or off, where the template allows. */
  enable_thinking?: boolean | null;
  /** How hard to think. A template that lacks a level gets the nearest that it has. */
  reasoning_effort?: "none" | "minimal" | "low" | "medium" | "high" | "xhigh" | "max" | null;
  /** How many answers, up to 128. They run as one batch. */
  n?: number | null;
  logprobs?: boolean | null;
  /** How many of the likeliest tokens to report beside each chosen one, up to 20. */
  top_logprobs?: number | null;
}

export type CompletionMessage = Message | AssistantMessage | ToolMessage;

/** A completion's `message` can be sent back as it is. */
export interface AssistantMessage {
  role: "assistant";
  content?: Message["content"] | null;
  reasoning_content?: string;
  tool_calls?: readonly ToolCall[];
}

export interface ToolMessage {
  role: "tool";
  tool_call_id: string;
  content: Message["content"];
}

export interface Tool {
  type: "function";
  function: {
    name: string;
    description?: string;
    /** A JSON schema. */
    parameters?: object;
    /** Whether a grammar holds the arguments to it even where the model is free not to call. */
    strict?: boolean | null;
  };
}

export type ToolChoice =
  | "none"
  | "auto"
  | "required"
  | { type: "function"; function: { name: string } }
  | { type: "allowed_tools"; allowed_tools: { mode: "auto" | "required"; tools: readonly Tool[] } };

export interface ToolCall {
  id: string;
  type: "function";
  /** `arguments` is the text of a JSON object. */
  function: { name: string; arguments: string };
}

export type ResponseFormat =
  | { type: "text" }
  | { type: "json_object"; schema?: object }
  | {
      type: "json_schema";
      json_schema: { schema?: object; name?: string; description?: string; strict?: boolean | null };
    };

export type CompletionFinishReason = FinishReason | "tool_calls";

export interface TokenLogprobs {
  /** Part of a character is `bytes:` and escapes. */
  token: string;
  logprob: number;
  bytes: number[];
  top_logprobs: Omit<TokenLogprobs, "top_logprobs">[];
}

export interface CompletionUsage extends Usage {
  /** Present if thinking is separated. */
  completion_tokens_details?: { reasoning_tokens: number };
}

/** Clients know thinking by either name, so both are set. */
interface Thinking {
  reasoning_content?: string;
  reasoning?: string;
}

export interface Completion {
  id: string;
  object: "chat.completion";
  created: number;
  model: string;
  choices: {
    index: number;
    /** `content` is `null` if there are only calls. */
    message: { role: "assistant"; content: string | null; refusal: null; tool_calls?: ToolCall[] } & Thinking;
    logprobs: { content: TokenLogprobs[]; refusal: null } | null;
    finish_reason: CompletionFinishReason;
  }[];
  usage: CompletionUsage;
}

export interface CompletionChunk {
  id: string;
  object: "chat.completion.chunk";
  created: number;
  model: string;
  /** Empty in the last chunk if `include_usage` was set. */
  choices: {
    index: number;
    /** Each call comes whole, in one chunk. */
    delta: { role?: "assistant"; content?: string; tool_calls?: (ToolCall & { index: number })[] } & Thinking;
    logprobs?: { content: TokenLogprobs[]; refusal: null };
    finish_reason: CompletionFinishReason | null;
  }[];
  usage?: CompletionUsage;
}
