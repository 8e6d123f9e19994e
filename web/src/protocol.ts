// The messages between a page and its worker.

import type { ErrorCode } from "./errors.js";
import type { Bytes } from "./store/store.js";
import type { DeviceOptions, Diagnosis, FinishReason, LoadOptions, ModelInfo, Progress } from "./types.js";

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
  gzipped: string;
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

/** What a worker asks of the page. */
export type Need = { kind: "need-images" } | ({ kind: "need-helpers"; count: number } & Compiled);

/** The answer to a `Need`. */
export interface Supply {
  kind: "supply";
  wasm?: Wasm;
  problem?: string;
}

export type Command =
  | ({ kind: "load"; place: Place; settings: LoadSettings } & Start)
  | ({ kind: "doctor" } & Start)
  | ({ kind: "help" } & Compiled)
  | Supply
  | { kind: "ask"; id: number; question: string; images: SentImage[] }
  | { kind: "cancel"; id: number }
  | { kind: "dispose" };

export interface Failure {
  code: ErrorCode;
  message: string;
}

/** News of one answer. An error or a finish reason is the last. */
export type Update = { id: number } & (
  | { promptIds: number[] }
  | { text: string; tokens: number[]; cachedTokens: number; finishReason: FinishReason | null }
  | { error: Failure }
);

export type Report =
  | Need
  /** A helper is about to join the pool. */
  | { kind: "ready" }
  | { kind: "progress"; progress: Progress }
  | { kind: "notice"; notice: string }
  | { kind: "loaded"; info: ModelInfo }
  | { kind: "diagnosis"; diagnosis: Diagnosis }
  | { kind: "updates"; updates: Update[] }
  /** The worker's last word, whether it failed or was disposed of. */
  | { kind: "ended"; error: Failure };
