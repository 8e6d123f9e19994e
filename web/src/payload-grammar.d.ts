// Schemas and grammars, which the engine's worker runs.

import type { Wasm } from "./protocol.js";

export const wasm: Wasm;
