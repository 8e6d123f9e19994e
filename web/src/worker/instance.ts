// Makes instances of the package's wasm modules. Each is built once, with shared memory and relaxed SIMD, and is patched
// here to do without either.

import bindUnpacker from "../../build/unpacker.js";
import unpacker from "../../build/unpacker-wasm.json";
import type { Compiled, Patch, Wasm } from "../protocol.js";
import type { Bytes } from "../store/store.js";

const PAGE_BYTES = 65_536;
/** wasm32's 4 GiB. */
const MAX_PAGES = 65_536;
/** A module whose one function is a relaxed dot product. */
const RELAXED_PROBE = [
  [0x00, 0x61, 0x73, 0x6d, 1, 0, 0, 0],
  [1, 8, 1, 0x60, 3, 0x7b, 0x7b, 0x7b, 1, 0x7b],
  [3, 2, 1, 0],
  [10, 13, 1, 11, 0, 0x20, 0, 0x20, 1, 0x20, 2, 0xfd, 0x93, 0x02, 0x0b],
];

export interface Bindings {
  default(options: { module_or_path: WebAssembly.Module; memory: WebAssembly.Memory }): Promise<unknown>;
}

/** Makes wasm-bindgen's bindings for one instance, which use `globals` in place of the real ones. */
export type Bind<Made extends Bindings> = (globals: object) => Made;

export function hasRelaxedSimd(): boolean {
  return WebAssembly.validate(new Uint8Array(RELAXED_PROBE.flat()));
}

interface MemoryOptions {
  /** Only for threads: shared memory reserves all its address space at once, and WebGPU may refuse views of it. */
  shared: boolean;
  maxBytes?: number;
}

/** Unpacking is slow, and each image, or each attempt at a backend, compiles the same module again. */
let lastUnpacked: { packed: string; code: Bytes } | undefined;

export async function compile(wasm: Wasm, options: MemoryOptions): Promise<Compiled> {
  const { packed } = wasm;
  if (lastUnpacked?.packed !== packed) lastUnpacked = { packed, code: await unpack(wasm) };
  // A copy, because it is patched in place.
  return compileCode(lastUnpacked.code.slice(), wasm, options);
}

async function compileCode(code: Bytes, wasm: Wasm, { shared, maxBytes }: MemoryOptions): Promise<Compiled> {
  if (!shared) apply(wasm.unshare, code);
  if (!hasRelaxedSimd()) apply(wasm.unrelax, code);
  const limits = shared ? { shared, maximum: MAX_PAGES } : maxBytes && { maximum: maxBytes / PAGE_BYTES };
  const memory = new WebAssembly.Memory({ initial: wasm.pages, ...limits });
  return { module: await WebAssembly.compile(code), memory };
}

/** Modules are packed with LZMA. The one that undoes that is gzipped. */
async function unpack({ packed, length }: Wasm): Promise<Bytes> {
  const stream = new Blob([fromBase64(unpacker.packed)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const code = new Uint8Array(await new Response(stream).arrayBuffer());
  const bindings = await instantiate(bindUnpacker, await compileCode(code, unpacker, { shared: false }));
  const unpacked = bindings.unpack(fromBase64(packed), length);
  if (!unpacked) throw new Error("the package's wasm is damaged; install it again");
  return unpacked as Bytes;
}

function fromBase64(base64: string): Bytes {
  const text = atob(base64);
  return new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
}

function apply({ bytes, offsets }: Patch, code: Uint8Array): void {
  for (const offset of offsets) code.set(bytes, offset);
}

/** `onTrap` hears of a trap inside one of the module's futures, which rejects no promise. */
export async function instantiate<Made extends Bindings>(
  bind: Bind<Made>,
  { module, memory }: Compiled,
  onTrap?: (thrown: unknown) => void,
): Promise<Made> {
  const bindings = bind({
    queueMicrotask(poll: () => void) {
      void Promise.resolve().then(poll).catch(onTrap);
    },
    crypto: {
      // The real one refuses a view of shared memory.
      getRandomValues(into: Uint8Array) {
        into.set(crypto.getRandomValues(new Uint8Array(into.length)));
      },
    },
  });
  await bindings.default({ module_or_path: module, memory });
  return bindings;
}
