// How many threads the CPU backend asks for.

import { builtin, inNode } from "./node.js";
import type { Threads } from "./protocol.js";

/** Past this, a decoded token's jobs are too short to share, and a phone's slow cores hold up its fast ones. */
const MAX_BY_DEFAULT = 8;

export function chooseThreads(asked: number | undefined, whyOneThread: string | undefined): Threads {
  if (whyOneThread && asked !== 1) return { count: 1, reason: whyOneThread, fewerThanAsked: asked !== undefined };
  if (asked !== undefined) return { count: asked, reason: "as `threads` asks" };
  const cores = inNode() ? builtin("node:os").availableParallelism() : navigator.hardwareConcurrency || 1;
  return { count: Math.min(cores, MAX_BY_DEFAULT), reason: `a thread for each core, up to ${MAX_BY_DEFAULT}` };
}
