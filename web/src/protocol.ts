// The messages between a page and its worker.

import type { ErrorCode } from "./errors.js";
import type { Bytes } from "./store/store.js";
import type { CompletionFinishReason, TokenLogprobs } from "./completion-types.js";
import type { DeviceOptions, Diagnosis, Inspection, LoadOptions, ModelInfo, Progress } from "./types.js";

/** A `Source`, resolved where the page's address and the working directory are known. */
export type Place =
  | { kind: "hub"; name: string; repository: string; revision: string; endpoint: string; token: string | undefined }
  | { kind: "url"; name: string }
  | { kind: "files"; name: string; files: Map<string, Blob> }
  | { kind: "path"; name: string };

export type DeviceSettings = Omit<DeviceOptions, "signal">;
export type LoadSettings = DeviceSettings &
  Pick<LoadOptions, "contextLength" | "quantize" | "quantizeVision" | "maxPixels" | "embedding" | "cache">;

export interface SentImage {
  /** A `data:` URL, or a file's bytes. */
  file: string | Bytes;
  /** Where the caller put it, for errors. */
  place: string;
  lowDetail: boolean;
  minPixels: number | undefined;
  maxPixels: number | undefined;
}

/** The same `bytes` to write at each of `offsets`. */
export interface Patch {
  bytes: number[];
  offsets: number[];
}

/** A wasm module as the package ships it. */
export interface Wasm {
  /** In base 64. */
  packed: string;
  /** Its bytes, once unpacked. */
  length: number;
  /** The size that its memory starts at. */
  pages: number;
  /** Makes it import memory that is not shared. */
  unshare: Patch;
  /** Turns its relaxed SIMD instructions into traps. */
  unrelax: Patch;
}

/** What every thread of an engine instantiates. */
export interface Compiled {
  module: WebAssembly.Module;
  memory: WebAssembly.Memory;
}

/** The CPU backend's threads, the engine's own included. */
export interface Threads {
  count: number;
  reason: string;
  fewerThanAsked?: boolean;
}

/** What a worker's first command has. */
export interface Start {
  wasm: Wasm;
  settings: DeviceSettings;
  threads: Threads;
}

export interface Opening extends Start {
  kind: "load" | "inspect";
  place: Place;
  settings: LoadSettings;
}

/** A wasm module that the engine loads on first use. */
export type Part = "images" | "grammar";

/** What a worker asks of the page. */
export type Need = { kind: "need-part"; part: Part } | ({ kind: "need-helpers"; count: number } & Compiled);

/** The answer to a `Need`. */
export interface Supply {
  kind: "supply";
  wasm?: Wasm;
  problem?: string;
}

/** Work for a loaded model. `json` is a `Question` or `Texts` of `wasm/src/question.rs`. */
export type Call = { kind: "ask"; json: string; images: SentImage[] } | { kind: "embed"; json: string };

export type Command =
  | Opening
  | ({ kind: "doctor" } & Start)
  | ({ kind: "help" } & Compiled)
  | Supply
  | ({ id: number } & Call)
  | { kind: "cancel"; id: number }
  | { kind: "dispose" };

export interface Failure {
  code: ErrorCode;
  message: string;
}

export type Delta =
  { text: string } | { reasoning: string } | { call: { id: string; name: string; arguments: string } };

/** News of one of a call's answers. */
export interface AnswerNews {
  index: number;
  deltas: Delta[];
  logprobs: TokenLogprobs[];
  tokens: number[];
  cachedTokens: number;
  reasoningTokens: number;
  finishReason: CompletionFinishReason | null;
}

/** News of one call. The prompt's tokens come first, and nothing follows an error. */
export type News = { promptIds: number[] } | AnswerNews | { index: number; vector: number[] };
export type Update = { id: number; isLast?: boolean } & (News | { error: Failure });

export type Report =
  | Need
  /** A helper is about to join the pool. */
  | { kind: "ready" }
  | { kind: "progress"; progress: Progress }
  | { kind: "notice"; notice: string }
  | { kind: "loaded"; info: ModelInfo }
  | { kind: "inspected"; inspection: Inspection }
  | { kind: "diagnosis"; diagnosis: Diagnosis }
  | { kind: "updates"; updates: Update[] }
  /** The worker's last word, whether it failed or was disposed of. */
  | { kind: "ended"; error: Failure };
