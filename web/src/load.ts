// The main entry's `load`, `inspect` and `doctor`: each starts a worker, and imports its code on first use.

import { diagnoseWith, inspectWith, loadWith, type Launcher } from "./launch.js";
import { spawnTeam, whyNoHelpers } from "./team.js";
import type { DeviceOptions, Diagnosis, Inspection, LoadOptions, Model, Source } from "./types.js";

/** Loads a model from a Hugging Face folder as it is, in a worker of its own. */
export function load(source: Source, options: LoadOptions = {}): Promise<Model> {
  return loadWith(async () => inWorker(await import("./payload-engine.js")), source, options);
}

/** Says what `load` would download and take, and whether this device should hold that, with no download of weights. */
export function inspect(source: Source, options: LoadOptions = {}): Promise<Inspection> {
  return inspectWith(async () => inWorker(await import("./payload-engine.js")), source, options);
}

/** Runs every kernel of the backend that `load` would pick, and compares each with a reference. */
export function doctor(options: DeviceOptions = {}): Promise<Diagnosis> {
  return diagnoseWith(async () => inWorker(await import("./payload-doctor.js")), options);
}

function inWorker({ script, wasm }: typeof import("./payload-engine.js")): Launcher {
  return { wasm, whyOneThread: whyNoHelpers(), start: (hear) => spawnTeam(script, hear) };
}
