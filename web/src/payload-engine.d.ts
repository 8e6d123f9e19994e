// The build writes the payload modules. Bundlers and CDNs disagree on how a package finds its worker and its wasm, but
// they all follow an import.

import type { Wasm } from "./protocol.js";

export const wasm: Wasm;
/** The script of a worker that runs it. */
export const script: string;
