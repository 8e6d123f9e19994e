// Starts the engine's wasm, and makes sense of what it throws.

import init from "../../build/halfbyte_wasm.js";
import { isRecord } from "../arguments.js";
import { inNode } from "../node.js";
import type { DeviceSettings, Failure } from "../protocol.js";

export { Session, doctor } from "../../build/halfbyte_wasm.js";

/** Takes the engine gzipped and in base 64. */
export async function start(wasm: string): Promise<void> {
  const text = atob(wasm);
  const gzipped = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const bytes = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  await init({ module_or_path: await new Response(bytes).arrayBuffer() });
}

export function options(settings: DeviceSettings): string {
  return JSON.stringify({ ...settings, noWebgpu: whyNoWebGpu() });
}

function whyNoWebGpu(): string | undefined {
  if (inNode()) return "Node has none";
  if ("gpu" in navigator) return undefined;
  return isSecureContext ? "this browser has none" : "this page is neither on HTTPS nor on localhost";
}

export function failure(thrown: unknown): Failure {
  if (isRecord(thrown) && typeof thrown.code === "string" && !("errno" in thrown)) {
    return { code: thrown.code, message: thrown.message } as Failure;
  }
  if (thrown instanceof WebAssembly.CompileError) {
    const needs = "it needs wasm SIMD, and any Content-Security-Policy must allow 'wasm-unsafe-eval'";
    return { code: "backend", message: `the engine cannot start (${thrown.message}); ${needs}` };
  }
  // Panics have a message of their own, so a bare trap is a failed allocation.
  if (
    thrown instanceof RangeError ||
    (thrown instanceof WebAssembly.RuntimeError && /unreachable/i.test(thrown.message))
  ) {
    return { code: "memory", message: `out of memory (${thrown.message}); use a smaller model or \`contextLength\`` };
  }
  return { code: "backend", message: thrown instanceof Error ? thrown.message : String(thrown) };
}
