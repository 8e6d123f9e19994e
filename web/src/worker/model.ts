// Inspects one model, or loads it and then steps its engine while there is work.

import bind from "../../build/engine.js";
import type { Session } from "../../build/engine_bindings.js";
import { HalfbyteError } from "../errors.js";
import type { Call, Update } from "../protocol.js";
import type { ModelInfo } from "../types.js";
import { onDevice } from "./device.js";
import { failure } from "./failure.js";
import type { Folder, Listener } from "./folder.js";
import { Grammars } from "./grammars.js";
import { inspect } from "./inspection.js";
import { open } from "./open.js";
import { Picture } from "./picture.js";
import type { Port } from "./port.js";

const PROGRESS_INTERVAL_MS = 50;

export async function runModel(port: Port): Promise<void> {
  const [first] = await port.commands(true);
  const listener = listenerOn(port);
  if (first?.kind === "inspect") port.report({ kind: "inspected", inspection: await inspect(first, port, listener) });
  if (first?.kind !== "load") return;
  const session = await open(first, listener, (newFolder) =>
    onDevice(bind, first, port, ({ Session }, options) =>
      Session.load(untilStopped(listener, newFolder()), options, new Grammars(port)),
    ),
  );
  const { notices, ...info } = JSON.parse(session.info()) as Omit<ModelInfo, "name"> & { notices: string[] };
  if (info.backend === "cpu" && first.settings.backend !== "cpu") notices.push(`running on the CPU: ${info.device}`);
  for (const notice of notices) listener.notice(notice);
  port.report({ kind: "loaded", info: { name: first.place.name, ...info } });
  await serve(session, port, info.backend === "cpu");
  session.free();
  port.report({ kind: "ended", error: { code: "disposed", message: "the model was disposed of" } });
}

function listenerOn(port: Port): Listener {
  let reported = { at: -Infinity, loaded: -1 };
  return {
    progress(progress) {
      const due = progress.loaded === progress.total || performance.now() - reported.at >= PROGRESS_INTERVAL_MS;
      if (!due || progress.loaded === reported.loaded) return;
      reported = { at: performance.now(), loaded: progress.loaded };
      port.report({ kind: "progress", progress });
    },
    notice(notice) {
      port.report({ kind: "notice", notice });
    },
    throwIfStopped() {
      if (port.closed) throw new HalfbyteError("disposed", "the load was stopped");
    },
  };
}

function untilStopped(listener: Listener, folder: Folder): Omit<Folder, "bytesToDownload"> {
  return {
    name: folder.name,
    size: folder.size.bind(folder),
    list: folder.list.bind(folder),
    expect: folder.expect.bind(folder),
    async read(file, start, end) {
      listener.throwIfStopped?.();
      return folder.read(file, start, end);
    },
  };
}

/** Commands wait for the end of a step, because the engine is borrowed until then. */
async function serve(session: Session, port: Port, stepsBlock: boolean): Promise<void> {
  for (;;) {
    for (const command of await port.commands(!session.busy())) {
      if (command.kind === "ask" || command.kind === "embed")
        port.report({ kind: "updates", updates: [await start(session, port, command)] });
      if (command.kind === "cancel") session.cancel(command.id);
      if (command.kind === "dispose") return;
    }
    if (!session.busy()) continue;
    port.report({ kind: "updates", updates: JSON.parse(await session.step()) as Update[] });
    if (stepsBlock) await port.breathe();
  }
}

async function start(session: Session, port: Port, call: Call & { id: number }): Promise<Update> {
  const { id, json } = call;
  try {
    if (call.kind === "embed") return { id, promptIds: [...session.embed(id, json)] };
    const pictures = call.images.map((image) => new Picture(image, port));
    return { id, promptIds: [...(await session.ask(id, json, pictures))] };
  } catch (thrown) {
    // The engine refuses with a plain object. An `Error` is a trap, which it does not survive.
    if (thrown instanceof Error) throw thrown;
    return { id, error: failure(thrown) };
  }
}
