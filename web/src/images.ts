// A message's images, on the page's side. The engine checks what is inside them.

import { MAX_PIXELS, checked, count, isRecord, oneOf, refuse, type Rule } from "./arguments.js";
import type { SentImage } from "./protocol.js";
import type { ImagePart } from "./types.js";

/** The engine has the same limits. Here they apply before anything is read or copied. */
const MAX_BYTES = 32 << 20;
export const MAX_IMAGES = 32;

type Fields = ImagePart["image_url"];

/** `place` is how errors name it. */
export type GivenImage = Fields & { place: string };

const RULES: Record<keyof Fields, Rule> = {
  url: ["a `data:` URL in base 64, a Blob or bytes; fetch any other address yourself", isFile],
  detail: oneOf("auto", "low", "high"),
  min_pixels: count(0, MAX_PIXELS),
  max_pixels: count(1, MAX_PIXELS),
};

function isFile(value: unknown): value is Fields["url"] {
  if (typeof value === "string") return /^data:[^,]*;base64,/i.test(value);
  return value instanceof Blob || value instanceof Uint8Array || value instanceof ArrayBuffer;
}

export function checkedImage(fields: unknown, place: string): GivenImage {
  if (!isRecord(fields) || !isFile(fields.url)) refuse(`\`${place}.url\` must be ${RULES.url[0]}`);
  if (size(fields.url) > MAX_BYTES) {
    refuse(`\`${place}\`: the image is over the limit of ${MAX_BYTES} bytes; scale it down`);
  }
  return { ...checked(fields as Fields, RULES), place };
}

function size(file: Fields["url"]): number {
  if (typeof file !== "string") return file instanceof Blob ? file.size : file.byteLength;
  const padding = file.endsWith("==") ? 2 : Number(file.endsWith("="));
  return Math.floor(((file.length - file.indexOf(",") - 1 - padding) * 3) / 4);
}

/** Blobs are read here, since Node cannot pass one that a file backs to a worker. */
export async function forWorker({ url, detail, min_pixels, max_pixels, place }: GivenImage): Promise<SentImage> {
  try {
    // A view is copied, or all of its buffer would go with it.
    const file = typeof url === "string" ? url : new Uint8Array(url instanceof Blob ? await url.arrayBuffer() : url);
    return { file, place, lowDetail: detail === "low", minPixels: min_pixels, maxPixels: max_pixels };
  } catch (cause) {
    return refuse(`\`${place}\`: the image cannot be read: ${String(cause)}`);
  }
}
