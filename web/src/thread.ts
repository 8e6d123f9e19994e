// Starts the worker, in a browser or in Node.

import { HalfbyteError } from "./errors.js";
import { builtin, inNode } from "./node.js";
import type { Command, Report } from "./protocol.js";

export interface Thread {
  send: (command: Command) => void;
  /** Whether the worker keeps a Node process running. */
  keepAlive: (alive: boolean) => void;
  terminate: () => void;
}

export function spawn(script: string, hear: (report: Report) => void): Thread {
  const crash = (message: string): void => {
    hear({ kind: "ended", error: { code: "backend", message } });
  };
  if (typeof Worker === "function") return inBrowser(script, hear, crash);
  if (inNode()) return inNodeWorker(script, hear, crash);
  throw new HalfbyteError("backend", "there are no workers here; halfbyte needs a browser, or Node 20.16 or later");
}

function inBrowser(script: string, hear: (report: Report) => void, crash: (message: string) => void): Thread {
  // A blob has the page's origin, wherever the package came from.
  const url = URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  const worker = new Worker(url, { name: "halfbyte" });
  worker.onmessage = (event: MessageEvent<Report>) => {
    hear(event.data);
  };
  worker.onerror = (event: Partial<ErrorEvent>) => {
    event.preventDefault?.();
    crash(event.message ?? "the worker cannot start; a Content-Security-Policy must allow `worker-src blob:`");
  };
  return {
    send: (command) => {
      worker.postMessage(command);
    },
    keepAlive: () => undefined,
    terminate: () => {
      worker.terminate();
      URL.revokeObjectURL(url);
    },
  };
}

function inNodeWorker(script: string, hear: (report: Report) => void, crash: (message: string) => void): Thread {
  const worker = new (builtin("node:worker_threads").Worker)(script, { eval: true, execArgv: [] });
  worker.on("message", hear).on("error", (error) => {
    crash(error.message);
  });
  const onExit = (): void => {
    crash("the worker was ended from outside");
  };
  worker.on("exit", onExit);
  return {
    send: (command) => {
      worker.postMessage(command);
    },
    keepAlive: (alive) => {
      if (alive) worker.ref();
      else worker.unref();
    },
    terminate: () => void worker.off("exit", onExit).terminate(),
  };
}
