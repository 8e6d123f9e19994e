// One call's news, as an async iterator. The work starts when iteration does, and leaving the loop stops it.

import type { Engine } from "./engine.js";
import { HalfbyteError } from "./errors.js";
import type { Call, News, Update } from "./protocol.js";

export async function* newsOf(engine: Engine, call: Call, signal: AbortSignal | undefined): AsyncGenerator<News, void> {
  signal?.throwIfAborted();
  const unread: Update[] = [];
  let wake: (() => void) | undefined;
  const cancel = engine.start(call, (update) => {
    unread.push(update);
    wake?.();
  });
  const abort = (): void => {
    cancel();
    wake?.();
  };
  signal?.addEventListener("abort", abort);
  try {
    for (;;) {
      signal?.throwIfAborted();
      if (unread.length === 0) await new Promise<void>((resolve) => (wake = resolve));
      for (const update of unread.splice(0)) {
        signal?.throwIfAborted();
        if ("error" in update) throw new HalfbyteError(update.error.code, update.error.message);
        yield update;
        if (update.isLast) return;
      }
    }
  } finally {
    signal?.removeEventListener("abort", abort);
    cancel();
  }
}
