// The build writes this module. Bundlers and CDNs disagree on how a package finds its worker and its wasm, but they
// all follow an import.

/** The worker's script. */
export const script: string;
/** The engine, gzipped and in base 64. */
export const wasm: string;
