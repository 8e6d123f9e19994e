// The entry `halfbyte/in-worker`, which runs on the caller's thread. It starts no worker and has no dynamic import,
// because a service worker or an extension may do neither.

import { diagnoseWith, inspectWith, loadWith, type Launcher } from "./launch.js";
import { wasm as doctorWasm } from "./payload-doctor.js";
import { wasm as engineWasm } from "./payload-engine.js";
import { wasm as grammarWasm } from "./payload-grammar.js";
import { wasm as imagesWasm } from "./payload-images.js";
import type { Wasm } from "./protocol.js";
import type { DeviceOptions, Diagnosis, Inspection, LoadOptions, Model, Source } from "./types.js";
import { runDoctor } from "./worker/doctor.js";
import { runModel } from "./worker/model.js";
import { Port } from "./worker/port.js";

export { HalfbyteError, type ErrorCode } from "./errors.js";
export { clearCache, listCache } from "./cache.js";
export type * from "./types.js";
export type * from "./completion-types.js";
export type * from "./embedding-types.js";

/** Loads a model from a Hugging Face folder as it is, on the calling thread. */
export function load(source: Source, options: LoadOptions = {}): Promise<Model> {
  return loadWith(() => onThisThread(engineWasm, runModel), source, options);
}

/** Says what `load` would download and take, and whether this device should hold that, with no download of weights. */
export function inspect(source: Source, options: LoadOptions = {}): Promise<Inspection> {
  return inspectWith(() => onThisThread(engineWasm, runModel), source, options);
}

/** Runs every kernel of the backend that `load` would pick, and compares each with a reference. */
export function doctor(options: DeviceOptions = {}): Promise<Diagnosis> {
  return diagnoseWith(() => onThisThread(doctorWasm, runDoctor), options);
}

function onThisThread(wasm: Wasm, run: (port: Port) => Promise<void>): Launcher {
  const parts = { images: imagesWasm, grammar: grammarWasm };
  return {
    wasm,
    whyOneThread: "`halfbyte/in-worker` starts no workers",
    start(hear) {
      const port: Port = new Port((report) => {
        // Later, as a worker's message would come, so that no callback runs inside a call to the engine.
        queueMicrotask(() => {
          if (report.kind === "need-part") port.receive({ kind: "supply", wasm: parts[report.part] });
          else if (!port.closed) hear(report);
        });
      });
      run(port).catch(port.end);
      return { send: port.receive, keepAlive: () => undefined, terminate: port.close };
    },
  };
}
