// Takes over a worker that the package has started, in a browser or in Node.

import { builtin, inNode } from "../node.js";
import type { Command } from "../protocol.js";
import type { DeviceBindings } from "./device.js";
import { instantiate, type Bind } from "./instance.js";
import { Port } from "./port.js";

/** The first command says whether the worker is to `run`, or to be a helper thread of another that does. */
export function takeOver(bind: Bind<DeviceBindings>, run: (port: Port) => Promise<void>): void {
  const port = "importScripts" in globalThis || !inNode() ? inBrowser() : inNodeWorker();
  const start = async (): Promise<void> => {
    const first = await port.arrival();
    if (first?.kind !== "help") return run(port);
    const { joinPool } = await instantiate(bind, first, port.end);
    port.report({ kind: "ready" });
    joinPool();
  };
  start().catch(port.end);
}

function inBrowser(): Port {
  const port = new Port((report) => {
    postMessage(report);
  });
  addEventListener("message", ({ data }: MessageEvent<Command>) => {
    port.receive(data);
  });
  addEventListener("messageerror", () => {
    port.end(new Error("the worker cannot receive what the page sent"));
  });
  addEventListener("error", (event) => {
    event.preventDefault();
    port.end(event.error ?? event.message);
  });
  addEventListener("unhandledrejection", (event) => {
    port.end(event.reason);
  });
  return port;
}

function inNodeWorker(): Port {
  const { parentPort } = builtin("node:worker_threads");
  const port = new Port((report) => parentPort?.postMessage(report));
  parentPort?.on("message", port.receive);
  process.on("uncaughtException", port.end);
  return port;
}
