// Turns a prompt and its options into the JSON that the engine takes, and the images that go beside it.

import { isRecord, refuse } from "./arguments.js";
import { MAX_IMAGES, checkedImage, type GivenImage } from "./images.js";
import type { GenerateOptions } from "./types.js";

/** Far more than any context holds. Tokenizing takes about a hundred times as much memory. */
const MAX_CHARACTERS = 4_000_000;
const ROLES = ["system", "developer", "user", "assistant"];

export function question(prompt: unknown, options: GenerateOptions): { json: string; images: GivenImage[] } {
  const images: GivenImage[] = [];
  const now = new Date();
  const json = serialize({
    ...options,
    ...(typeof prompt === "string" ? { text: prompt } : { messages: messages(prompt, images) }),
    signal: undefined,
    stop: [options.stop ?? []].flat(),
    seed: options.seed ?? Math.floor(Math.random() * Number.MAX_SAFE_INTEGER),
    nowMs: now.getTime() - now.getTimezoneOffset() * 60_000,
  });
  if (json.length > MAX_CHARACTERS) {
    refuse(`the request has ${json.length} characters, over the limit of ${MAX_CHARACTERS}; shorten the prompt`);
  }
  if (images.length > MAX_IMAGES) {
    refuse(`the request has ${images.length} images, over the limit of ${MAX_IMAGES}; send fewer`);
  }
  return { json, images };
}

function serialize(value: object): string {
  try {
    // Half a surrogate pair, as `slice` can leave, has no UTF-8.
    return JSON.stringify(value, (_, part: unknown) => (typeof part === "string" ? part.toWellFormed() : part));
  } catch (cause) {
    return refuse(`the template's variables are not JSON: ${String(cause)}`);
  }
}

/** Each image goes to `images`, and leaves `null` among its message's parts. */
function messages(prompt: unknown, images: GivenImage[]): object[] {
  if (!Array.isArray(prompt) || prompt.length === 0) refuse("`messages` must be a list of at least one message");
  return prompt.map((message: unknown, index) => {
    const { role, content } = isRecord(message) ? message : {};
    if (typeof role !== "string" || !ROLES.includes(role)) {
      refuse(`\`messages[${index}].role\` must be one of ${ROLES.join(", ")}`);
    }
    const textOf = (part: unknown, at: number): string | null => {
      if (isRecord(part) && part.type === "text" && typeof part.text === "string") return part.text;
      if (!isRecord(part) || part.type !== "image_url") {
        refuse(`\`messages[${index}].content\` must be a string, or a list of \`text\` and \`image_url\` parts`);
      }
      images.push(checkedImage(part.image_url, `messages[${index}].content[${at}].image_url`));
      return null;
    };
    return { role, parts: typeof content === "string" ? [content] : [content].flat().map(textOf) };
  });
}
