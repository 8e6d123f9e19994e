// The page's side of a loaded model: sends questions, and hands each update to its answer.

import type { Failure, Report, SentImage, Update } from "./protocol.js";
import type { Thread } from "./thread.js";

/** How long `dispose` lets the worker finish a step and free the GPU itself. */
const PATIENCE_MS = 2000;
const DISPOSED: Failure = { code: "disposed", message: "the model was disposed of; load it again" };

export class Engine {
  private readonly listeners = new Map<number, (update: Update) => void>();
  private nextId = 0;
  private failure: Failure | undefined;
  private onEnded: (() => void) | undefined;
  private disposal: Promise<void> | undefined;

  constructor(private readonly thread: Thread) {
    thread.keepAlive(false);
  }

  /** Returns a function that cancels the answer. */
  ask(question: string, images: SentImage[], listener: (update: Update) => void): () => void {
    const id = this.nextId++;
    if (this.failure) {
      listener({ id, error: this.failure });
    } else {
      this.listeners.set(id, listener);
      this.thread.keepAlive(true);
      this.thread.send({ kind: "ask", id, question, images });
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
      this.fail(DISPOSED);
      this.thread.send({ kind: "dispose" });
    }).then(() => {
      this.thread.terminate();
    });
    return this.disposal;
  }

  private fail(failure: Failure): void {
    const error = (this.failure ??= failure);
    this.deliver([...this.listeners.keys()].map((id) => ({ id, error })));
  }

  private deliver(updates: Update[]): void {
    for (const update of updates) {
      this.listeners.get(update.id)?.(update);
      if ("error" in update || ("finishReason" in update && update.finishReason)) this.forget(update.id);
    }
  }

  private forget(id: number): boolean {
    const known = this.listeners.delete(id);
    this.thread.keepAlive(this.listeners.size > 0);
    return known;
  }
}
