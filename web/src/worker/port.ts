// The worker's end of its channel, in a browser or in Node.

import { builtin, inNode } from "../node.js";
import type { Command, Report } from "../protocol.js";

const parent = "importScripts" in globalThis || !inNode() ? undefined : builtin("node:worker_threads").parentPort;
const turn = new MessageChannel();
let inbox: Command[] = [];
let wake: (() => void) | undefined;

function receive(command: Command): void {
  inbox.push(command);
  wake?.();
}

if (parent) parent.on("message", receive);
else {
  addEventListener("message", ({ data }: MessageEvent<Command>) => {
    receive(data);
  });
}

export function report(message: Report): void {
  if (parent) parent.postMessage(message);
  else postMessage(message);
}

/** The commands since the last call. With `wait`, at least one. */
export async function commands(wait: boolean): Promise<Command[]> {
  if (wait && inbox.length === 0) await new Promise<void>((resolve) => (wake = resolve));
  const arrived = inbox;
  inbox = [];
  return arrived;
}

/** Lets messages in. A timer would be throttled. */
export function breathe(): Promise<unknown> {
  return new Promise((resolve) => {
    if (parent) {
      setImmediate(resolve);
    } else {
      turn.port1.onmessage = resolve;
      turn.port2.postMessage(null);
    }
  });
}
