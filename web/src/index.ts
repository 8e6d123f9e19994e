export { HalfbyteError, type ErrorCode } from "./errors.js";
export { doctor, load } from "./load.js";
export { clearCache, listCache } from "./cache.js";
export type * from "./types.js";
