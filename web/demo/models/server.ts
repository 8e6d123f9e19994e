// Lets the chat talk to the server that this page came from.

/*! Bundles eventsource-parser, under the MIT licence: https://github.com/rexxars/eventsource-parser */
import { EventSourceParserStream } from "eventsource-parser/stream";
import { ContextFull, Refused, plainText, type Answerer } from "../chat/answerer.js";
import { piecesOf, streamingFields, type Chunk } from "./chunks.js";

/** What a proxy answers for a server that is down. */
const GATEWAY_STATUSES = [502, 503, 504];

export class Unauthorized extends Error {
  override message = "The server asks for a key. Enter it, and then retry.";
}

export class Unreachable extends Error {
  override message = "The server cannot be reached. Check that it is running, and then retry.";
}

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

export class Server {
  constructor(private readonly key: string) {}

  async model(signal?: AbortSignal): Promise<ServedModel> {
    const response = await this.request("v1/models", { signal, cache: "no-store" });
    const { data } = (await response.json().catch(unreachable)) as { data: [ServedModel] };
    return data[0];
  }

  answerer({ id: name, can_chat: canChat, can_see: canSee, max_model_len: context }: ServedModel): Answerer {
    const request = this.request.bind(this);
    return {
      name,
      canChat,
      canSee,
      async *answer(messages, sampling, signal) {
        const body = JSON.stringify({
          ...(canChat ? { messages } : { prompt: plainText(messages) }),
          // A completion's own default is a few tokens.
          ...streamingFields({ maxTokens: context, ...sampling }),
        });
        const path = canChat ? "v1/chat/completions" : "v1/completions";
        yield* piecesOf(chunks(await request(path, { method: "POST", body, signal })), context);
      },
    };
  }

  private async request(path: string, init: RequestInit): Promise<Response> {
    const headers = { "Content-Type": "application/json", ...(this.key && { Authorization: `Bearer ${this.key}` }) };
    const response = await fetch(path, { ...init, headers }).catch(unreachable);
    if (response.ok) return response;
    const { status } = response;
    const { error } = (await response.json().catch(() => ({}))) as Failure;
    if (status === 401) throw new Unauthorized();
    if (!error && GATEWAY_STATUSES.includes(status)) throw new Unreachable();
    // A long conversation's images can outgrow the limit on a body before they fill the context.
    const isTooLong = status === 413 || error?.code === "context_length_exceeded";
    const Kind = isTooLong ? ContextFull : status === 400 ? Refused : Error;
    throw new Kind(error?.message ?? `The server answered ${status}.`);
  }
}

function unreachable(): never {
  throw new Unreachable();
}

async function* chunks(response: Response): AsyncGenerator<Chunk> {
  const events = response.body?.pipeThrough(new TextDecoderStream()).pipeThrough(new EventSourceParserStream());
  const reader = events?.getReader() ?? unreachable();
  for (;;) {
    const { data } = (await reader.read().catch(unreachable)).value ?? unreachable();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data) as Chunk & Failure;
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
}
