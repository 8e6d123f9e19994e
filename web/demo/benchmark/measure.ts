// Times a model through the public API, so the figures include all that a caller would wait for.

import type { Model } from "halfbyte";
import { RateMeter } from "../chat/rate.js";
import { formatRate, formatTokens } from "../chat/wording.js";

const PROMPT_TOKENS = 512;
const DECODE_TOKENS = 128;
const WARM_UP_WORDS = 32;
const WORDS = "the of and to in is that it for on with as at by from this one all we can time day way world".split(" ");

/** Runs both kinds of kernel once, so that compiling them is not timed. Returns the tokens that a word takes. */
export async function warmUp(model: Model, signal: AbortSignal): Promise<number> {
  const generation = model.generate(randomWords(WARM_UP_WORDS), { maxTokens: 4, ignoreEos: true, signal });
  await generation.text();
  return generation.promptIds.length / WARM_UP_WORDS;
}

export async function measurePrompt(model: Model, tokensPerWord: number, signal: AbortSignal): Promise<string> {
  // A fresh prompt each time, or the prefix cache would do the work.
  const prompt = randomWords(Math.round(Math.min(PROMPT_TOKENS, model.info.contextLength / 2) / tokensPerWord));
  const start = performance.now();
  const generation = model.generate(prompt, { maxTokens: 1, temperature: 0, signal });
  await generation.text();
  const tokens = generation.promptIds.length - generation.cachedTokens;
  return `${formatRate(tokens, performance.now() - start)} (${formatTokens(tokens)})`;
}

export async function measureDecode(model: Model, signal: AbortSignal): Promise<string> {
  const maxTokens = Math.min(DECODE_TOKENS, Math.floor(model.info.contextLength / 2));
  const start = performance.now();
  const meter = new RateMeter();
  const generation = model.generate("Once upon a time", { maxTokens, temperature: 0, ignoreEos: true, signal });
  const pieces = generation[Symbol.asyncIterator]();
  while (!(await pieces.next()).done) meter.record(generation.outputIds.length);
  const tokens = generation.outputIds.length;
  meter.record(tokens);
  // If few pieces came, or all at once, only the whole run can be timed.
  return `${meter.rate() ?? formatRate(tokens, performance.now() - start)} (${formatTokens(tokens)})`;
}

function randomWords(count: number): string {
  return Array.from({ length: count }, () => WORDS[Math.floor(Math.random() * WORDS.length)]).join(" ");
}
