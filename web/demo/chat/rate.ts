// The decoding rate. The clock starts at the first tokens, so that reading the prompt does not count.

import { formatRate, formatTokens } from "./wording.js";

interface Sample {
  tokens: number;
  time: number;
}

export class RateMeter {
  private readonly start = performance.now();
  private first: Sample | undefined;
  private last: Sample | undefined;

  /** Takes the count of tokens so far. */
  record(tokens: number): void {
    if (tokens === (this.last?.tokens ?? 0)) return;
    this.last = { tokens, time: performance.now() };
    this.first ??= this.last;
  }

  /** In words, once there are two samples. */
  rate(): string | undefined {
    const { first, last } = this;
    if (!first || !last || last.time === first.time) return undefined;
    return formatRate(last.tokens - first.tokens, last.time - first.time);
  }

  summary(): string[] {
    if (!this.first || !this.last) return [];
    const wait = `first after ${((this.first.time - this.start) / 1000).toFixed(2)} s`;
    return [this.rate(), formatTokens(this.last.tokens), wait].filter((part) => part !== undefined);
  }
}
