// Lets the chat talk to the server that this page came from.

/*! Bundles eventsource-parser, under the MIT licence: https://github.com/rexxars/eventsource-parser */
import { EventSourceParserStream } from "eventsource-parser/stream";
import { ContextFull, plainText, type Answerer } from "../chat/answerer.js";

export class Unauthorized extends Error {}

export interface ServedModel {
  id: string;
  backend: string;
  device: string;
  kernels: string[];
  weight_bytes: number;
  max_model_len: number;
  can_chat: boolean;
  can_see: boolean;
}

interface Failure {
  error?: { message: string; code: string | null };
}

interface Chunk extends Failure {
  choices: { text?: string; delta?: { content?: string; reasoning_content?: string }; finish_reason: string | null }[];
  usage: { completion_tokens: number } | null;
}

export class Server {
  constructor(private readonly key: string) {}

  async model(): Promise<ServedModel> {
    const { data } = (await (await this.request("v1/models", {})).json()) as { data: [ServedModel] };
    return data[0];
  }

  answerer({ id: name, can_chat: canChat, can_see: canSee, max_model_len }: ServedModel): Answerer {
    const request = this.request.bind(this);
    return {
      name,
      canChat,
      canSee,
      async *answer(messages, { temperature, topP, topK, minP, repetitionPenalty, maxTokens, seed }, signal) {
        const body = JSON.stringify({
          ...(canChat ? { messages } : { prompt: plainText(messages) }),
          ...{ temperature, top_p: topP, top_k: topK, min_p: minP, repetition_penalty: repetitionPenalty, seed },
          ...{ max_tokens: maxTokens ?? max_model_len, stream: true, stream_options: { include_usage: true } },
        });
        const response = await request(canChat ? "v1/chat/completions" : "v1/completions", {
          method: "POST",
          body,
          signal,
        });
        let [tokens, thinking, cutOff] = [0, false, false];
        for await (const {
          choices: [choice],
          usage,
        } of chunks(response)) {
          const thought = choice?.delta?.reasoning_content;
          const text = thought ?? choice?.delta?.content ?? choice?.text ?? "";
          // The transcript folds thinking away by these tags.
          const tag = text && Boolean(thought) !== thinking ? (thought ? "<think>\n" : "\n</think>\n\n") : "";
          if (tag) thinking = !thinking;
          // Until the count comes, a chunk is about a token.
          tokens = usage?.completion_tokens ?? tokens + Number(text !== "");
          cutOff ||= choice?.finish_reason === "length";
          if (text || usage) yield { text: tag + text, tokens, cutOff };
        }
      },
    };
  }

  private async request(path: string, init: RequestInit): Promise<Response> {
    const headers = { "Content-Type": "application/json", ...(this.key && { Authorization: `Bearer ${this.key}` }) };
    const response = await fetch(path, { ...init, headers });
    if (response.ok) return response;
    const { error } = (await response.json().catch(() => ({}))) as Failure;
    // A long conversation's images can outgrow the limit on a body before they fill the context.
    const isTooLong = response.status === 413 || error?.code === "context_length_exceeded";
    const Kind = response.status === 401 ? Unauthorized : isTooLong ? ContextFull : Error;
    throw new Kind(error?.message ?? `the server answered ${response.status}`);
  }
}

async function* chunks(response: Response): AsyncGenerator<Chunk> {
  const events = response.body?.pipeThrough(new TextDecoderStream()).pipeThrough(new EventSourceParserStream());
  const reader = events?.getReader();
  for (let read = await reader?.read(); read?.done === false; read = await reader?.read()) {
    if (read.value.data === "[DONE]") return;
    const chunk = JSON.parse(read.value.data) as Chunk;
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("the server stopped in the middle of the answer");
}
