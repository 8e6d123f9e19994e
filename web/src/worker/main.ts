// The worker: loads one model, and then steps its engine while there is work.

import type { Command, Update } from "../protocol.js";
import type { Diagnosis, ModelInfo } from "../types.js";
import type { Listener } from "./folder.js";
import { open } from "./open.js";
import { Picture } from "./picture.js";
import { breathe, commands, report } from "./port.js";
import { doctor, failure, options, start, type Session } from "./wasm.js";

const PROGRESS_INTERVAL_MS = 50;

let reported = { at: -Infinity, loaded: -1 };
const listener: Listener = {
  progress(progress) {
    const due = progress.loaded === progress.total || performance.now() - reported.at >= PROGRESS_INTERVAL_MS;
    if (!due || progress.loaded === reported.loaded) return;
    reported = { at: performance.now(), loaded: progress.loaded };
    report({ kind: "progress", progress });
  },
  notice(notice) {
    report({ kind: "notice", notice });
  },
};

async function main(): Promise<void> {
  const [first] = await commands(true);
  if (!first || !("wasm" in first)) return;
  await start(first.wasm);
  if (first.kind === "doctor") {
    report({ kind: "diagnosis", diagnosis: JSON.parse(await doctor(options(first.settings))) as Diagnosis });
    return;
  }
  const session = await open(first.place, first.settings, listener);
  const { notices, ...info } = JSON.parse(session.info()) as Omit<ModelInfo, "name"> & { notices: string[] };
  if (info.backend === "cpu" && first.settings.backend !== "cpu") notices.push(`running on the CPU: ${info.device}`);
  for (const notice of notices) listener.notice(notice);
  report({ kind: "loaded", info: { name: first.place.name, ...info } });
  await serve(session, info.backend === "cpu");
  session.free();
  report({ kind: "ended", error: { code: "disposed", message: "the model was disposed of" } });
}

/** Commands wait for the end of a step, because the engine is borrowed until then. */
async function serve(session: Session, stepsBlock: boolean): Promise<void> {
  for (;;) {
    for (const command of await commands(!session.busy())) {
      if (command.kind === "ask") report({ kind: "updates", updates: [await ask(session, command)] });
      if (command.kind === "cancel") session.cancel(command.id);
      if (command.kind === "dispose") return;
    }
    if (!session.busy()) continue;
    report({ kind: "updates", updates: JSON.parse(await session.step()) as Update[] });
    if (stepsBlock) await breathe();
  }
}

async function ask(session: Session, { id, question, images }: Extract<Command, { kind: "ask" }>): Promise<Update> {
  try {
    const pictures = images.map((image) => new Picture(image));
    return { id, promptIds: [...(await session.ask(id, question, pictures))] };
  } catch (thrown) {
    // The engine refuses with a plain object. An `Error` is a trap, which it does not survive.
    if (thrown instanceof Error) throw thrown;
    return { id, error: failure(thrown) };
  }
}

function end(thrown: unknown): void {
  report({ kind: "ended", error: failure(thrown) });
}

// A trap inside one of the engine's futures rejects no promise, and surfaces here.
if ("importScripts" in globalThis) {
  addEventListener("error", (event) => {
    event.preventDefault();
    end(event.error ?? event.message);
  });
  addEventListener("unhandledrejection", (event) => {
    end(event.reason);
  });
} else {
  process.on("uncaughtException", end);
}
main().catch(end);
