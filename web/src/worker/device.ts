// Picks the backend, and falls back from WebGPU to the CPU and from several threads to one. Each attempt gets a new
// instance, so that nothing of a failed one is left in its memory.

import { HalfbyteError } from "../errors.js";
import { inNode } from "../node.js";
import type { Start, Threads } from "../protocol.js";
import { failure } from "./failure.js";
import { compile, hasRelaxedSimd, instantiate, type Bind, type Bindings } from "./instance.js";
import type { Port } from "./port.js";
import { prepareWebGpu } from "./webgpu.js";

export interface DeviceBindings extends Bindings {
  joinPool: () => void;
}

/** `work` gets the JSON of the settings, with `DeviceOptions` of `wasm/src/devices.rs`. It may be called twice. */
export async function onDevice<Made extends DeviceBindings, Result>(
  bind: Bind<Made>,
  start: Start,
  port: Port,
  work: (bindings: Made, options: string) => Promise<Result>,
): Promise<Result> {
  const { settings } = start;
  const onCpu = async (whyNotWebgpu?: string): Promise<Result> => {
    const [bindings, threads] = await withThreads(bind, start, port);
    if (threads.fewerThanAsked) port.report({ kind: "notice", notice: `one thread, because ${threads.reason}` });
    const relaxedSimd = hasRelaxedSimd();
    const reason = `${threads.reason}; this engine has ${relaxedSimd ? "" : "no "}relaxed SIMD`;
    const cpu = { threads: threads.count, relaxedSimd, reason, whyNotWebgpu };
    return work(bindings, JSON.stringify({ ...settings, cpu }));
  };
  if (settings.backend === "cpu") return onCpu();

  const askedFor = settings.backend === "webgpu" || settings.webgpuKernels !== undefined;
  let whyNot = whyNoWebGpu();
  if (whyNot === undefined) {
    const bindings = await alone(bind, start, port);
    try {
      const vendor = await prepareWebGpu();
      return await work(bindings, JSON.stringify({ ...settings, vendor, evenInSoftware: askedFor }));
    } catch (thrown) {
      const { code, message } = failure(thrown);
      // Any other failure would come again on the CPU. So would a lack of memory, since a phone has one pool of it.
      if (code !== "backend") throw thrown;
      whyNot = message;
    }
  }
  if (askedFor) throw new HalfbyteError("backend", `cannot use WebGPU: ${whyNot}; or use \`backend: "cpu"\``);
  return onCpu(whyNot);
}

function whyNoWebGpu(): string | undefined {
  if (inNode()) return "Node has none";
  if ("gpu" in navigator) return undefined;
  return isSecureContext ? "this browser has none" : "this page is neither on HTTPS nor on localhost";
}

async function alone<Made extends Bindings>(bind: Bind<Made>, { wasm }: Start, port: Port): Promise<Made> {
  return instantiate(bind, await compile(wasm, { shared: false }), port.end);
}

/** An instance, and the threads that it really has. */
async function withThreads<Made extends Bindings>(
  bind: Bind<Made>,
  start: Start,
  port: Port,
): Promise<[Made, Threads]> {
  const { wasm, threads } = start;
  if (threads.count === 1) return [await alone(bind, start, port), threads];
  try {
    const compiled = await compile(wasm, { shared: true });
    // The first instance of a memory fills it, so this one comes before the helpers'.
    const bindings = await instantiate(bind, compiled, port.end);
    await port.request({ kind: "need-helpers", count: threads.count - 1, ...compiled });
    return [bindings, threads];
  } catch (cause) {
    const reason = `${threads.count} threads cannot start: ${cause instanceof Error ? cause.message : String(cause)}`;
    return [await alone(bind, start, port), { count: 1, reason, fewerThanAsked: true }];
  }
}
