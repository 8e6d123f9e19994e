// The decoding rate. The clock starts at the first tokens, so that reading the prompt does not count.

import { formatRate, formatTokens } from "./wording.js";

/** Tokens come in bursts, so a rate over less than this would measure the bursts and not the model. */
const LEAST_SPAN = { tokens: 8, milliseconds: 250 };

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

  /** In words, once enough has been timed. */
  rate(): string | undefined {
    const { first, last } = this;
    if (!first || !last) return undefined;
    const tokens = last.tokens - first.tokens;
    const milliseconds = last.time - first.time;
    const isEnough = tokens >= LEAST_SPAN.tokens && milliseconds >= LEAST_SPAN.milliseconds;
    return isEnough ? formatRate(tokens, milliseconds) : undefined;
  }

  summary(): string[] {
    if (!this.first || !this.last) return [];
    const wait = `first after ${((this.first.time - this.start) / 1000).toFixed(2)} s`;
    return [this.rate(), formatTokens(this.last.tokens), wait].filter((part) => part !== undefined);
  }
}
