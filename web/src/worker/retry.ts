// Whether a failed request is made again, and after what pause.

/** The longest that a request keeps trying. It covers two of the hub's five-minute rate-limit windows. */
export const PATIENCE_MS = 600_000;
const QUICK_PAUSES_MS = [250, 1000, 3000];
/** Short, so that a download goes on soon after the network is back. */
const OUTAGE_PAUSE_MS = 5000;
/** Across origins a page may not see the headers that say how long a rate limit lasts. */
const RATE_LIMIT_PAUSE_MS = 30_000;

export interface Setback {
  /** A `fault` is not expected to pass, and gets only the quick retries. */
  kind: "fault" | "outage" | "rate-limit";
  /** The pause that the server asked for. */
  askedMs?: number | undefined;
}

/** One request's failures in a row. */
export class Backoff {
  private readonly counts = { fault: 0, outage: 0, "rate-limit": 0 };
  private firstFailure: number | undefined;

  /** Whether the next fault is the last. */
  get isSpent(): boolean {
    return this.counts.fault >= QUICK_PAUSES_MS.length;
  }

  /** The pause before the next attempt, or `undefined` if there should be none. */
  next({ kind, askedMs = 0 }: Setback, now: number): number | undefined {
    this.firstFailure ??= now;
    const steadyPause = { fault: undefined, outage: OUTAGE_PAUSE_MS, "rate-limit": RATE_LIMIT_PAUSE_MS }[kind];
    const ownPause = QUICK_PAUSES_MS[this.counts[kind]++] ?? steadyPause;
    if (ownPause === undefined) return undefined;
    const pause = Math.max(ownPause, askedMs);
    return now + pause - this.firstFailure <= PATIENCE_MS ? pause : undefined;
  }
}

/** The rest of the window in the hub's `RateLimit: "api";r=0;t=55`, or else `Retry-After`, in seconds or as a date. */
export function askedPause(status: number, headers: Headers): number | undefined {
  // The hub sends this header with every reply, and it explains a 429 only if no requests remain.
  const window = /;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)/.exec(headers.get("RateLimit") ?? "");
  // `t` is rounded to seconds, so one more is sure to reach the next window.
  if (status === 429 && window) return 1000 * (Number(window[1]) + 1);
  const retryAfter = headers.get("Retry-After") ?? "";
  const pause = /^\d+$/.test(retryAfter) ? 1000 * Number(retryAfter) : Date.parse(retryAfter) - Date.now();
  return pause > 0 ? pause : undefined;
}
