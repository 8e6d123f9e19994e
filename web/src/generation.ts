// What `generate` returns: one answer, as the model wrote it.

import { GENERATE_RULES, checked, refuse } from "./arguments.js";
import type { Engine } from "./engine.js";
import { newsOf } from "./news.js";
import { question, type Question } from "./question.js";
import type { FinishReason, GenerateOptions, Generation } from "./types.js";

export class Answer implements Generation {
  promptIds: number[] = [];
  outputIds: number[] = [];
  cachedTokens = 0;
  finishReason: FinishReason | null = null;

  readonly #engine: Engine;
  readonly #signal: AbortSignal | undefined;
  #unasked: Question | undefined;

  constructor(engine: Engine, prompt: unknown, options: GenerateOptions) {
    const { signal, ...settings } = checked(options, GENERATE_RULES);
    this.#engine = engine;
    this.#signal = signal;
    this.#unasked = question(prompt, settings);
  }

  async text(): Promise<string> {
    let text = "";
    for await (const piece of this) text += piece;
    return text;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<string> {
    const asking = this.#unasked?.() ?? refuse("an answer can be read only once; call `generate` again");
    this.#unasked = undefined;
    for await (const news of newsOf(this.#engine, await asking, this.#signal)) {
      if ("promptIds" in news) this.promptIds = news.promptIds;
      if (!("deltas" in news)) continue;
      this.outputIds.push(...news.tokens);
      this.cachedTokens = news.cachedTokens;
      this.finishReason = news.finishReason as FinishReason | null;
      for (const delta of news.deltas) if ("text" in delta) yield delta.text;
    }
  }
}
