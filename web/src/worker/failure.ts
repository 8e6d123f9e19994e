// Makes sense of what the wasm throws.

import { isRecord } from "../arguments.js";
import type { Failure } from "../protocol.js";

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
