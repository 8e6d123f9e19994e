export { HalfbyteError, type ErrorCode } from "./errors.js";
export { doctor, inspect, load } from "./load.js";
export { clearCache, listCache } from "./cache.js";
export type * from "./types.js";
export type * from "./completion-types.js";
export type * from "./embedding-types.js";
