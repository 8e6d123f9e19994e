// Turns many small reads into few large downloads that run ahead of them, and holds each only until it is used up.

import type { Bytes } from "../store/store.js";
import type { Extent } from "./folder.js";

/** Also the most that an interrupted request loses. Cached slabs are found by their range, so it must not change. */
export const SLAB_BYTES = 8 << 20;
/** Downloads in flight, and so about the most slabs that wait to be read. */
const AHEAD = 4;
/** In a `.bin` file, a zip header and padding lie between each tensor and the next. */
const ZIP_GAP_BYTES = 1024;

interface Slab {
  readonly file: string;
  readonly start: number;
  readonly end: number;
  /** Its place in the order of first use. */
  turn: number;
  unread: number;
  bytes?: Promise<Bytes> | undefined;
}

export class Slabs {
  readonly total: number;
  /** By file, and then by position. */
  private readonly slabs: Slab[];
  private readonly turns: Slab[] = [];
  private started = 0;

  constructor(
    extents: readonly Extent[],
    private readonly download: (extent: Extent) => Promise<Bytes>,
    slabBytes = SLAB_BYTES,
  ) {
    this.slabs = merge(extents).flatMap(([file, first, last]) =>
      Array.from({ length: Math.ceil((last - first) / slabBytes) }, (_, index) => {
        const start = first + index * slabBytes;
        return { file, start, end: Math.min(start + slabBytes, last), turn: -1, unread: 0 };
      }),
    );
    this.total = this.slabs.reduce((sum, slab) => sum + slab.end - slab.start, 0);
    for (const extent of extents) {
      for (const [slab, from, to] of this.parts(extent)) {
        if (slab.turn < 0) slab.turn = this.turns.push(slab) - 1;
        slab.unread += to - from;
      }
    }
  }

  /** What will be downloaded. */
  extents(): Extent[] {
    return this.slabs.map(({ file, start, end }) => [file, start, end]);
  }

  async read(extent: Extent): Promise<Bytes> {
    const [, start, end] = extent;
    const bytes = new Uint8Array(end - start);
    let filled = 0;
    for (const [slab, from, to] of this.parts(extent)) {
      this.startUpTo(slab.turn + AHEAD);
      if (!slab.bytes) break;
      bytes.set((await slab.bytes).subarray(from - slab.start, to - slab.start), from - start);
      filled += to - from;
      slab.unread -= to - from;
      if (slab.unread === 0) slab.bytes = undefined;
    }
    if (filled !== bytes.length) throw new Error(`a read of ${extent.join(" ")} was not announced`);
    return bytes;
  }

  private startUpTo(end: number): void {
    for (const slab of this.turns.slice(this.started, end)) {
      slab.bytes = this.download([slab.file, slab.start, slab.end]);
      // A failure surfaces when the slab is read.
      slab.bytes.catch(() => undefined);
    }
    this.started = Math.max(this.started, end);
  }

  /** The slabs that an extent touches, with the range that it covers of each. */
  private *parts([file, start, end]: Extent): Generator<[Slab, number, number]> {
    let [low, high] = [0, this.slabs.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      const slab = this.slabs[middle];
      if (slab && (slab.file === file ? slab.end <= start : slab.file < file)) low = middle + 1;
      else high = middle;
    }
    for (let slab = this.slabs[low]; slab?.file === file && slab.start < end; slab = this.slabs[++low]) {
      yield [slab, Math.max(start, slab.start), Math.min(end, slab.end)];
    }
  }
}

/** Sorted, with neighbours joined. */
function merge(extents: readonly Extent[]): Extent[] {
  const runs: [string, number, number][] = [];
  for (const [file, start, end] of extents.toSorted((a, b) => (a[0] === b[0] ? a[1] - b[1] : a[0] < b[0] ? -1 : 1))) {
    const last = runs.at(-1);
    const gap = file.endsWith(".bin") ? ZIP_GAP_BYTES : 0;
    if (last?.[0] === file && start <= last[2] + gap) last[2] = Math.max(last[2], end);
    else runs.push([file, start, end]);
  }
  return runs;
}
