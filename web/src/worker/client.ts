// One load's requests: which failures are waited out, what the user is told meanwhile, and why it gave up.

import { HalfbyteError } from "../errors.js";
import type { Listener } from "./folder.js";
import { answers, attempt, onlyCorsFails, type Reply, type Request } from "./http.js";
import { Backoff, PATIENCE_MS, askedPause, type Setback } from "./retry.js";

/** A pause shorter than this is not worth a notice. */
const NOTICED_PAUSE_MS = 1000;

/** A reply to try again after, or the reason that there was none. */
type Failure = Reply | string;

interface Clock {
  now(): number;
  sleep(milliseconds: number): Promise<void>;
}

const REAL_CLOCK: Clock = {
  now: () => performance.now(),
  sleep: (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds)),
};

export class Client {
  /** The addresses that have given a usable reply. */
  private readonly reached = new Set<string>();
  /** Slabs download side by side, and one notice covers all that wait together. */
  private readonly waiting = new Set<Request>();

  constructor(
    private readonly listener: Pick<Listener, "notice" | "throwIfStopped">,
    private readonly clock = REAL_CLOCK,
  ) {}

  /** A reply of any status that trying again would not change, except a refusal. */
  async send(request: Request): Promise<Reply> {
    const backoff = new Backoff();
    try {
      for (;;) {
        // The probe comes first, so that a network which returns after a failure is not blamed on the file's host.
        const offline = backoff.isSpent && (await this.lostNetwork(request));
        const outcome = await attempt(request);
        if (typeof outcome !== "string" && !mayPass(request, outcome)) return this.accept(request, outcome);
        const setback = this.classify(request, outcome, offline);
        const pause = request.hurried ? undefined : backoff.next(setback, this.clock.now());
        if (pause === undefined) throw await giveUp(request, outcome, setback);
        if (setback.kind !== "fault" && pause >= NOTICED_PAUSE_MS) this.announce(request, outcome, setback);
        await this.clock.sleep(pause);
        this.listener.throwIfStopped?.();
      }
    } finally {
      this.waiting.delete(request);
    }
  }

  private accept(request: Request, reply: Reply): Reply {
    if ([401, 403].includes(reply.status)) throw refusal(request, reply);
    this.reached.add(request.url);
    return reply;
  }

  /** A new file may be on a host that is blocked, and a page cannot see redirects. An older file tells the two apart. */
  private async lostNetwork({ url, token }: Request): Promise<boolean> {
    const [witness] = this.reached;
    return witness !== undefined && !this.reached.has(url) && !(await answers(witness, token));
  }

  private classify(request: Request, failure: Failure, offline: boolean): Setback {
    if (typeof failure !== "string") {
      const askedMs = askedPause(failure.status, failure.headers);
      if (isExpiredLink(request, failure)) return { kind: "fault" };
      if (failure.status === 429 || askedMs !== undefined) return { kind: "rate-limit", askedMs };
    }
    return { kind: offline || this.reached.has(request.url) ? "outage" : "fault" };
  }

  private announce(request: Request, failure: Failure, { askedMs }: Setback): void {
    const plan = askedMs ? `in ${seconds(askedMs)}, as it asks` : `for up to ${PATIENCE_MS / 60_000} minutes`;
    if (this.waiting.size === 0) this.listener.notice(`${trouble(request, failure)}; trying again ${plan}`);
    this.waiting.add(request);
  }
}

function mayPass(request: Request, reply: Reply): boolean {
  return reply.status >= 500 || [408, 429].includes(reply.status) || isExpiredLink(request, reply);
}

/** The hub redirects to signed links, and each attempt gets a new one. Its own refusals carry an error code. */
function isExpiredLink({ url }: Request, { status, headers, origin }: Reply): boolean {
  return status === 403 && origin !== new URL(url).origin && !headers.has("X-Error-Code");
}

function seconds(milliseconds: number): string {
  return `${Math.ceil(milliseconds / 1000)} s`;
}

function trouble({ url }: Request, failure: Failure): string {
  const cause = typeof failure === "string" ? failure : `${failure.origin} answered ${failure.status}`;
  return `${url}: cannot be downloaded (${cause})`;
}

function refusal({ url, token }: Request, { status, headers }: Reply): HalfbyteError {
  const fix = token ? "check that your `token` may read it" : "pass a hub `token` that may read it";
  const problem =
    headers.get("X-Error-Code") === "GatedRepo"
      ? `the model is gated; accept its terms on its hub page, and ${fix}`
      : // The hub does not tell a stranger whether a repository is private or missing.
        `the server answered ${status}; check the name for a typo, and if the model is private or gated, ${fix}`;
  return new HalfbyteError("unauthorized", `${url}: ${problem}`);
}

async function giveUp(request: Request, failure: Failure, { kind, askedMs }: Setback): Promise<HalfbyteError> {
  const { url, hurried } = request;
  if (typeof failure === "string" && !hurried && (await onlyCorsFails(url))) {
    const fix = `it must send \`Access-Control-Allow-Origin: ${location.origin}\` and allow the \`Range\` header`;
    return new HalfbyteError("cors", `${url}: the server does not let this page read it (CORS); ${fix}`);
  }
  if (typeof failure !== "string" && !hurried && isExpiredLink(request, failure)) {
    const fix = "the server redirects there, so check that no firewall or proxy blocks that host";
    return new HalfbyteError("unauthorized", `${trouble(request, failure)}; ${fix}`);
  }
  const wait = askedMs ? `wait ${seconds(askedMs)}, as it asks,` : "wait a few minutes";
  const fix = kind === "rate-limit" ? wait : "check the connection";
  return new HalfbyteError("network", `${trouble(request, failure)}; ${fix} and load again, which resumes`);
}
