// Turns a prompt and its options into the JSON that the engine takes, and the images that go beside it.

import { refuse } from "./arguments.js";
import { MAX_IMAGES, forWorker, type GivenImage } from "./images.js";
import { messages } from "./messages.js";
import type { Call } from "./protocol.js";
import type { GenerateOptions } from "./types.js";

/** Far more than any context holds. Tokenizing takes about a hundred times as much memory. */
const MAX_CHARACTERS = 4_000_000;

/** A question that has passed the page's checks. Calling it reads its images. */
export type Question = () => Promise<Call>;

/** `demands` are more fields of `Question` in `wasm/src/question.rs`. */
export function question(prompt: unknown, options: Omit<GenerateOptions, "signal">, demands: object = {}): Question {
  const images: GivenImage[] = [];
  const now = new Date();
  const json = serialize({
    ...options,
    ...demands,
    ...(typeof prompt === "string" ? { text: prompt } : { messages: messages(prompt, images) }),
    stop: [options.stop ?? []].flat(),
    seed: options.seed ?? Math.floor(Math.random() * Number.MAX_SAFE_INTEGER),
    nowMs: now.getTime() - now.getTimezoneOffset() * 60_000,
  });
  if (images.length > MAX_IMAGES) {
    refuse(`the request has ${images.length} images, over the limit of ${MAX_IMAGES}; send fewer`);
  }
  return async () => ({ kind: "ask", json, images: await Promise.all(images.map(forWorker)) });
}

export function serialize(request: object): string {
  let json: string;
  try {
    // Half a surrogate pair, as `slice` can leave, has no UTF-8.
    json = JSON.stringify(request, (_, part: unknown) => (typeof part === "string" ? part.toWellFormed() : part));
  } catch (cause) {
    refuse(`the template's variables, the tools or the schema are not JSON: ${String(cause)}`);
  }
  if (json.length > MAX_CHARACTERS) {
    refuse(`the request has ${json.length} characters, over the limit of ${MAX_CHARACTERS}; shorten the prompt`);
  }
  return json;
}
