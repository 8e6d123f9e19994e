// An image, as the engine reads it.

import type { Failure, SentImage } from "../protocol.js";
import type { Bytes } from "../store/store.js";
import { decode, type Pixels } from "./decoder.js";
import type { Port } from "./port.js";

/** What PNG, WebP and JPEG call a colour profile. Finding one that is not there costs only time. */
const PROFILE = /iCCP|cICP|ICCP|ICC_PROFILE/;
const HEADER_BYTES = 1 << 20;
/** More than a model's tiles hold, and few enough that any PNG of them is within the limit on bytes. */
const MAX_REDRAWN_PIXELS = 8e6;

export class Picture {
  readonly place: string;
  readonly lowDetail: boolean;
  readonly bytes: Bytes;

  constructor(
    { file, place, lowDetail }: SentImage,
    private readonly port: Port,
  ) {
    this.place = place;
    this.lowDetail = lowDetail;
    this.bytes = typeof file === "string" ? fromDataUrl(file, place) : file;
  }

  /** The wasm decodes first, so that the browser never decodes an image that is over the limits. */
  async decode(): Promise<Pixels> {
    const pixels = await decode(this.bytes, this.port);
    const redrawn = await this.inSrgb();
    return redrawn ? decode(redrawn, this.port).catch(() => pixels) : pixels;
  }

  /** A PNG of it in sRGB, if it has a colour profile and there is a browser to apply that. */
  private async inSrgb(): Promise<Bytes | undefined> {
    if (typeof OffscreenCanvas !== "function") return undefined;
    if (!PROFILE.test(new TextDecoder("latin1").decode(this.bytes.subarray(0, HEADER_BYTES)))) return undefined;
    // Where the browser fails, slightly wrong colours are better than no answer.
    return redraw(new Blob([this.bytes])).catch(() => undefined);
  }
}

function fromDataUrl(url: string, place: string): Bytes {
  let text: string;
  try {
    text = atob(url.slice(url.indexOf(",") + 1));
  } catch {
    // eslint-disable-next-line @typescript-eslint/only-throw-error -- a refusal, like the engine's own
    throw { code: "request", message: `\`${place}\`: the image is not in base 64` } satisfies Failure;
  }
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

async function redraw(file: Blob): Promise<Bytes | undefined> {
  const bitmap = await createImageBitmap(file);
  try {
    const scale = Math.min(Math.sqrt(MAX_REDRAWN_PIXELS / (bitmap.width * bitmap.height)), 1);
    const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
    // This keeps the canvas off the GPU, which the model may have filled.
    const context = canvas.getContext("2d", { willReadFrequently: true });
    if (!context) return undefined;
    context.imageSmoothingQuality = "high";
    context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    return new Uint8Array(await (await canvas.convertToBlob()).arrayBuffer());
  } finally {
    bitmap.close();
  }
}
