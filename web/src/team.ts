// A worker, and what it asks the page for: helper threads for the CPU backend, and the parts that load on first use.
//
// The page owns the helpers because it can still act when one dies, while the engine's thread would wait for ever.

import { inNode } from "./node.js";
import type { Command, Report } from "./protocol.js";
import { spawn, type Thread } from "./thread.js";

/** How long the helpers may take to start. */
const PATIENCE_MS = 10_000;
const PARTS = { images: () => import("./payload-images.js"), grammar: () => import("./payload-grammar.js") };

export function whyNoHelpers(): string | undefined {
  const sharesMemory = inNode() || ("crossOriginIsolated" in globalThis && crossOriginIsolated);
  return sharesMemory ? undefined : "this page is not cross-origin isolated";
}

export function spawnTeam(script: string, hear: (report: Report) => void): Thread {
  const helpers: Thread[] = [];
  let ended = false;

  const dismissHelpers = (): void => {
    for (const helper of helpers.splice(0)) helper.terminate();
  };
  const terminate = (): void => {
    ended = true;
    dismissHelpers();
    leader.terminate();
  };

  const startHelpers = (count: number, help: Command): Promise<void> =>
    new Promise((resolve, reject) => {
      let starting = count;
      const timer = setTimeout(() => {
        reject(new Error(`no answer in ${PATIENCE_MS / 1000} s`));
      }, PATIENCE_MS);
      // Node must be free to exit once the leader has gone.
      if (typeof timer === "object") timer.unref();
      const hearHelper = (report: Report): void => {
        if (report.kind === "ready" && --starting === 0) resolve();
        if (report.kind !== "ended" || helpers.length === 0) return;
        if (starting > 0) {
          reject(new Error(report.error.message));
        } else {
          terminate();
          hear({ kind: "ended", error: { ...report.error, message: `a CPU thread died: ${report.error.message}` } });
        }
      };
      while (helpers.length < count) {
        const helper = spawn(script, hearHelper);
        helpers.push(helper);
        helper.keepAlive(false);
        helper.send(help);
      }
    });

  const supply = async (need: Extract<Report, { kind: `need-${string}` }>): Promise<Command> => {
    try {
      if (need.kind === "need-part") return { kind: "supply", wasm: (await PARTS[need.part]()).wasm };
      await startHelpers(need.count, { kind: "help", module: need.module, memory: need.memory });
      return { kind: "supply" };
    } catch (cause) {
      if (need.kind === "need-helpers") dismissHelpers();
      return { kind: "supply", problem: cause instanceof Error ? cause.message : String(cause) };
    }
  };

  const leader: Thread = spawn(script, (report) => {
    if (ended) return;
    if (report.kind === "ended") dismissHelpers();
    if (report.kind === "need-helpers" || report.kind === "need-part") void supply(report).then(leader.send);
    else hear(report);
  });
  return { ...leader, terminate };
}
