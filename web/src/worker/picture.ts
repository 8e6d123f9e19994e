// An image, as the engine reads it.

import type { SentImage } from "../protocol.js";
import type { Bytes } from "../store/store.js";
import { decode, fileInDataUrl, type Pixels } from "./decoder.js";
import type { Port } from "./port.js";

/** What PNG, WebP and JPEG call a colour profile. Finding one that is not there costs only time. */
const PROFILE = /iCCP|cICP|ICCP|ICC_PROFILE/;
const HEADER_BYTES = 1 << 20;
/** More than a model's tiles hold, and few enough that any PNG of them is within the limit on bytes. */
const MAX_REDRAWN_PIXELS = 8e6;

export class Picture {
  readonly place: string;
  readonly lowDetail: boolean;
  readonly minPixels: number | undefined;
  readonly maxPixels: number | undefined;
  private readonly file: SentImage["file"];

  constructor(
    { file, place, lowDetail, minPixels, maxPixels }: SentImage,
    private readonly port: Port,
  ) {
    this.place = place;
    this.lowDetail = lowDetail;
    this.minPixels = minPixels;
    this.maxPixels = maxPixels;
    this.file = file;
  }

  /** What the engine knows it by, which needs no decoders. */
  get bytes(): Bytes {
    return typeof this.file === "string" ? new TextEncoder().encode(this.file) : this.file;
  }

  /** The wasm decodes first, so that the browser never decodes an image that is over the limits. */
  async decode(): Promise<Pixels> {
    const file = typeof this.file === "string" ? await fileInDataUrl(this.file, this.port) : this.file;
    const pixels = await decode(file, this.port);
    const redrawn = await inSrgb(file);
    return redrawn ? decode(redrawn, this.port).catch(() => pixels) : pixels;
  }
}

/** A PNG of the file in sRGB, if it has a colour profile and there is a browser to apply that. */
async function inSrgb(file: Bytes): Promise<Bytes | undefined> {
  if (typeof OffscreenCanvas !== "function") return undefined;
  if (!PROFILE.test(new TextDecoder("latin1").decode(file.subarray(0, HEADER_BYTES)))) return undefined;
  // Where the browser fails, slightly wrong colours are better than no answer.
  return redraw(new Blob([file])).catch(() => undefined);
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
