// A model's files, as the engine reads them.

import type { Bytes } from "../store/store.js";
import type { Progress } from "../types.js";

/** A file, and a range of bytes in it. */
export type Extent = readonly [file: string, start: number, end: number];

export interface Folder {
  readonly name: string;
  /** `undefined` if there is no such file. */
  size(file: string): Promise<number | undefined>;
  /** The names of the files, as the JSON of a list. It is empty where a server cannot list them. */
  list(): Promise<string>;
  read(file: string, start: number, end: number): Promise<Bytes>;
  /** Announces all the reads that are left, as the JSON of a list of extents in the order that they start. */
  expect(extents: string): void;
  /** The bytes of those reads that must come over the network. */
  bytesToDownload(): Promise<number>;
}

export interface Listener {
  progress(progress: Progress): void;
  notice(notice: string): void;
  /** Throws once the caller has left. A load on the caller's own thread has no worker to terminate. */
  throwIfStopped?(): void;
}
