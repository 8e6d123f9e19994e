// Starts an engine, wherever it runs, and waits for its first result.

import { DEVICE_RULES, LOAD_RULES, checked } from "./arguments.js";
import { Engine } from "./engine.js";
import { HalfbyteError } from "./errors.js";
import { Answer } from "./generation.js";
import { completions } from "./openai/completions.js";
import { embeddings } from "./openai/embeddings.js";
import { locate } from "./place.js";
import type { Command, Report, Wasm } from "./protocol.js";
import { chooseThreads } from "./thread-count.js";
import type { Thread } from "./thread.js";
import type { DeviceOptions, Diagnosis, Inspection, LoadOptions, Model, Source } from "./types.js";

/** A wasm module, and the place where it runs. */
export interface Launcher {
  wasm: Wasm;
  /** Set if the CPU backend can have no helpers there. */
  whyOneThread: string | undefined;
  start(hear: (report: Report) => void): Thread;
}

/** Called only once the arguments have passed, since it may download code. */
type GetLauncher = () => Launcher | Promise<Launcher>;
type Hear<Result> = (report: Report, thread: Thread) => Result | undefined;

export function loadWith(getLauncher: GetLauncher, source: Source, options: LoadOptions): Promise<Model> {
  let engine: Engine | undefined;
  return runOn<Model>("load", getLauncher, source, options, (report, thread) => {
    engine?.hear(report);
    if (report.kind !== "loaded") return undefined;
    const loaded = (engine = new Engine(thread));
    return {
      info: report.info,
      generate: (prompt, options = {}) => new Answer(loaded, prompt, options),
      chat: { completions: completions(loaded, report.info.name) },
      embeddings: embeddings(loaded, report.info.name),
      dispose: () => loaded.dispose(),
    };
  });
}

export function inspectWith(getLauncher: GetLauncher, source: Source, options: LoadOptions): Promise<Inspection> {
  return runOn("inspect", getLauncher, source, options, (report, thread) => {
    if (report.kind !== "inspected") return undefined;
    thread.terminate();
    return report.inspection;
  });
}

async function runOn<Result>(
  kind: "load" | "inspect",
  getLauncher: GetLauncher,
  source: Source,
  options: LoadOptions,
  hear: Hear<Result>,
): Promise<Result> {
  const { signal, onProgress, onNotice = warn, token, endpoint, ...settings } = checked(options, LOAD_RULES);
  const place = await locate(source, { token, endpoint });
  const launcher = await getLauncher();
  const threads = chooseThreads(settings.threads, launcher.whyOneThread);
  return run(launcher, { kind, wasm: launcher.wasm, place, settings, threads }, signal, (report, thread) => {
    if (report.kind === "progress") onProgress?.(report.progress);
    if (report.kind === "notice") onNotice(report.notice);
    return hear(report, thread);
  });
}

export async function diagnoseWith(getLauncher: GetLauncher, options: DeviceOptions): Promise<Diagnosis> {
  const { signal, ...settings } = checked(options, DEVICE_RULES);
  const launcher = await getLauncher();
  const threads = chooseThreads(settings.threads, launcher.whyOneThread);
  return run(launcher, { kind: "doctor", wasm: launcher.wasm, settings, threads }, signal, (report, thread) => {
    if (report.kind !== "diagnosis") return undefined;
    thread.terminate();
    return report.diagnosis;
  });
}

function warn(notice: string): void {
  console.warn(`halfbyte: ${notice}`);
}

/** Resolves with the first result that `hear` makes of a report. If anything fails before that, the worker ends. */
async function run<Result>(
  launcher: Launcher,
  command: Command,
  signal: AbortSignal | undefined,
  hear: Hear<Result>,
): Promise<Result> {
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    const fail = (reason: unknown): void => {
      signal?.removeEventListener("abort", abort);
      thread.terminate();
      // eslint-disable-next-line @typescript-eslint/prefer-promise-reject-errors -- a signal's reason can be anything
      reject(reason);
    };
    const abort = (): void => {
      fail(signal?.reason);
    };
    const thread = launcher.start((report) => {
      try {
        const result = hear(report, thread);
        if (report.kind === "ended") fail(new HalfbyteError(report.error.code, report.error.message));
        if (result === undefined) return;
        signal?.removeEventListener("abort", abort);
        resolve(result);
      } catch (thrownByCallback) {
        fail(thrownByCallback);
      }
    });
    signal?.addEventListener("abort", abort);
    try {
      thread.send(command);
    } catch (cause) {
      fail(new HalfbyteError("request", `the source cannot be passed to a worker: ${String(cause)}`));
    }
  });
}
