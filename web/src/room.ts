// How much memory a model may take on this device. No browser says how much is free, so this is a rule of thumb.

import { builtin, inNode } from "./node.js";

const GIBIBYTE = 2 ** 30;
/** Only Chromium reports the device's memory. */
const GUESSED_GIBIBYTES = { phone: 3, computer: 8 };

export interface Room {
  bytes: number;
  /** Where that figure comes from, to follow "it may take". */
  reason: string;
}

/** A GPU often shares the device's memory, and the rest of the system needs its part. */
export function room(): Room {
  const half = (bytes: number, source: string): Room => ({
    bytes: bytes / 2,
    reason: `half of the ${(bytes / GIBIBYTE).toFixed(0)} GiB of memory that ${source}`,
  });
  if (inNode()) return half(builtin("node:os").totalmem(), "this machine has");
  const { deviceMemory } = navigator as { deviceMemory?: number };
  if (deviceMemory) return half(deviceMemory * GIBIBYTE, "the browser reports");
  const kind = /Mobi|Android/.test(navigator.userAgent) ? "phone" : "computer";
  return half(GUESSED_GIBIBYTES[kind] * GIBIBYTE, `a ${kind} is taken to have, since the browser does not say`);
}
