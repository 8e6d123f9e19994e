// The page's side of a loaded model: sends calls, and hands each update to its reader.

import { Pacer } from "./pacer.js";
import type { Call, Failure, Report, Update } from "./protocol.js";
import type { Thread } from "./thread.js";

/** How long `dispose` lets the worker finish a step and free the GPU itself. */
const PATIENCE_MS = 2000;
const DISPOSED: Failure = { code: "disposed", message: "the model was disposed of; load it again" };

interface Reader {
  listener: (update: Update) => void;
  pacer: Pacer<Update>;
}

export class Engine {
  private readonly readers = new Map<number, Reader>();
  private nextId = 0;
  private failure: Failure | undefined;
  private onEnded: (() => void) | undefined;
  private disposal: Promise<void> | undefined;

  constructor(private readonly thread: Thread) {
    thread.keepAlive(false);
  }

  /** Returns a function that cancels the call. */
  start(call: Call, listener: (update: Update) => void): () => void {
    const id = this.nextId++;
    if (this.failure) {
      listener({ id, error: this.failure });
    } else {
      this.readers.set(id, { listener, pacer: new Pacer(listener) });
      this.thread.keepAlive(true);
      this.thread.send({ ...call, id });
    }
    return () => {
      if (this.forget(id)) this.thread.send({ kind: "cancel", id });
    };
  }

  hear(report: Report): void {
    if (report.kind === "ended") {
      this.fail(report.error);
      this.onEnded?.();
    }
    if (report.kind === "updates") this.deliver(report.updates);
  }

  dispose(): Promise<void> {
    this.disposal ??= new Promise<void>((resolve) => {
      const timer = setTimeout(resolve, this.failure ? 0 : PATIENCE_MS);
      this.onEnded = () => {
        clearTimeout(timer);
        resolve();
      };
      for (const { pacer } of this.readers.values()) pacer.drop();
      this.fail(DISPOSED);
      this.thread.send({ kind: "dispose" });
    }).then(() => {
      this.thread.terminate();
    });
    return this.disposal;
  }

  private fail(failure: Failure): void {
    const error = (this.failure ??= failure);
    this.deliver([...this.readers.keys()].map((id) => ({ id, error })));
  }

  private deliver(updates: Update[]): void {
    for (const update of updates) {
      const reader = this.readers.get(update.id);
      if ("deltas" in update && !update.isLast) {
        reader?.pacer.push(update);
        continue;
      }
      reader?.pacer.flush();
      reader?.listener(update);
      if (update.isLast || "error" in update) this.forget(update.id);
    }
  }

  private forget(id: number): boolean {
    this.readers.get(id)?.pacer.drop();
    const known = this.readers.delete(id);
    this.thread.keepAlive(this.readers.size > 0);
    return known;
  }
}
