// Decodes image files, with a wasm module that the page supplies on first use.

import bind from "../../build/images.js";
import type { Bytes } from "../store/store.js";
import { compile, instantiate } from "./instance.js";
import type { Port } from "./port.js";

export interface Pixels {
  width: number;
  /** Three bytes to a pixel, row by row. */
  rgb: Uint8Array;
}

export function decode(file: Bytes, port: Port): Promise<Pixels> {
  return inNewInstance(port, ({ Decoded }) => {
    const decoded = new Decoded(file);
    return { width: decoded.width(), rgb: decoded.rgb() };
  });
}

export function fileInDataUrl(url: string, port: Port): Promise<Bytes> {
  return inNewInstance(port, (decoders) => new Uint8Array(decoders.fileInDataUrl(url)));
}

/** No instance is used twice, because wasm memory never shrinks and a photo takes a lot. */
async function inNewInstance<T>(port: Port, work: (decoders: ReturnType<typeof bind>) => T): Promise<T> {
  const wasm = await port.part("images", "the image decoders");
  try {
    return work(await instantiate(bind, await compile(wasm, { shared: false })));
  } catch (cause) {
    // The decoders refuse with a string. Anything else is a trap, which ends only this instance.
    const message = typeof cause === "string" ? cause : `the image cannot be decoded (${String(cause)}); scale it down`;
    throw new Error(message, { cause });
  }
}
