// The op suite, in the form of `payload-engine.js`.

import type { Wasm } from "./protocol.js";

export const wasm: Wasm;
export const script: string;
