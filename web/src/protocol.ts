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
export type LoadSettings = DeviceSettings & Pick<LoadOptions, "contextLength" | "quantize" | "cache">;

export interface SentImage {
  /** A `data:` URL, or a file's bytes. */
  file: string | Bytes;
  /** Where the caller put it, for errors. */
  place: string;
  lowDetail: boolean;
}

/** `wasm` is the engine, gzipped and in base 64. */
export type Command =
  | { kind: "load"; wasm: string; place: Place; settings: LoadSettings }
  | { kind: "doctor"; wasm: string; settings: DeviceSettings }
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
  | { kind: "progress"; progress: Progress }
  | { kind: "notice"; notice: string }
  | { kind: "loaded"; info: ModelInfo }
  | { kind: "diagnosis"; diagnosis: Diagnosis }
  | { kind: "updates"; updates: Update[] }
  /** The worker's last word, whether it failed or was disposed of. */
  | { kind: "ended"; error: Failure };
