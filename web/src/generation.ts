// One answer, as an async iterator.

import { GENERATE_RULES, checked, refuse } from "./arguments.js";
import type { Engine } from "./engine.js";
import { HalfbyteError } from "./errors.js";
import { forWorker, type GivenImage } from "./images.js";
import type { SentImage, Update } from "./protocol.js";
import { question } from "./question.js";
import type { FinishReason, GenerateOptions, Generation } from "./types.js";

export class Answer implements Generation {
  promptIds: number[] = [];
  outputIds: number[] = [];
  cachedTokens = 0;
  finishReason: FinishReason | null = null;

  readonly #start: (images: SentImage[]) => () => void;
  readonly #images: GivenImage[];
  readonly #signal: AbortSignal | undefined;
  #unread: Update[] = [];
  #wake: (() => void) | undefined;
  #iterated = false;

  constructor(engine: Engine, prompt: unknown, options: GenerateOptions) {
    const settings = checked(options, GENERATE_RULES);
    const { json, images } = question(prompt, settings);
    this.#images = images;
    this.#signal = settings.signal;
    this.#start = (sent) =>
      engine.ask(json, sent, (update) => {
        this.#unread.push(update);
        this.#wake?.();
      });
  }

  async text(): Promise<string> {
    let text = "";
    for await (const piece of this) text += piece;
    return text;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<string> {
    for await (const piece of this.pieces()) if (piece) yield piece;
  }

  /** With the empty ones, of which the first says that the engine has accepted the prompt. */
  async *pieces(): AsyncGenerator<string, void> {
    if (this.#iterated) refuse("an answer can be read only once; call `generate` again");
    this.#iterated = true;
    const images = await Promise.all(this.#images.splice(0).map(forWorker));
    this.#signal?.throwIfAborted();
    const cancel = this.#start(images);
    const abort = (): void => {
      cancel();
      this.#wake?.();
    };
    this.#signal?.addEventListener("abort", abort);
    try {
      while (this.finishReason === null) {
        this.#signal?.throwIfAborted();
        if (this.#unread.length === 0) await new Promise<void>((resolve) => (this.#wake = resolve));
        for (const update of this.#unread.splice(0)) {
          this.#signal?.throwIfAborted();
          yield this.#take(update);
        }
      }
    } finally {
      this.#signal?.removeEventListener("abort", abort);
      cancel();
    }
  }

  #take(update: Update): string {
    if ("error" in update) throw new HalfbyteError(update.error.code, update.error.message);
    if ("promptIds" in update) {
      this.promptIds = update.promptIds;
      return "";
    }
    this.outputIds.push(...update.tokens);
    this.cachedTokens = update.cachedTokens;
    this.finishReason = update.finishReason;
    return update.text;
  }
}
