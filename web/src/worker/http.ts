// Requests that retry, never hang, and say why they failed.

import { HalfbyteError } from "../errors.js";
import { inNode } from "../node.js";
import type { Bytes } from "../store/store.js";

const MAX_BODY_BYTES = 256 << 20;
const PAUSES_MS = [250, 1000, 3000];
const MAX_PAUSE_MS = 60_000;
/** How long a server may send nothing. */
const STALL_MS = 30_000;
const HURRIED_STALL_MS = 5000;

export interface Request {
  url: string;
  token?: string | undefined;
  method?: "HEAD";
  /** Start and end. */
  range?: readonly [number, number];
  /** One short attempt, for a caller that has something to fall back on. */
  hurried?: boolean;
  /** Told how much of this attempt's body has come. */
  onBytes?: (received: number) => void;
}

export interface Reply {
  status: number;
  headers: Headers;
  /** Empty unless the status is the one that the request asks for. */
  body: Bytes;
}

/** A reply of any status that trying again would not change, except a refusal. */
export async function send(request: Request): Promise<Reply> {
  for (let attempt = 0; ; attempt++) {
    const reply = await once(request).catch((cause: unknown) => {
      if (cause instanceof HalfbyteError) throw cause;
      return reason(cause);
    });
    if (typeof reply !== "string" && reply.status < 500 && ![408, 429].includes(reply.status)) {
      if ([401, 403].includes(reply.status)) throw refusal(request, reply);
      return reply;
    }
    const pause = request.hurried ? undefined : PAUSES_MS[attempt];
    if (pause === undefined) throw await giveUp(request, reply);
    const asked = typeof reply === "string" ? 0 : 1000 * Number(reply.headers.get("Retry-After"));
    await new Promise((resolve) => setTimeout(resolve, asked > pause ? Math.min(asked, MAX_PAUSE_MS) : pause));
  }
}

/** A status that no caller can use. */
export function unexpected(url: string, { status }: Reply): HalfbyteError {
  return new HalfbyteError(status === 404 ? "not-found" : "network", `${url}: the server answered ${status}`);
}

async function once({ url, token, method, range, hurried, onBytes }: Request): Promise<Reply> {
  const [control, patience] = [new AbortController(), hurried ? HURRIED_STALL_MS : STALL_MS];
  let timer: ReturnType<typeof setTimeout> | undefined;
  const rewind = (): void => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      control.abort(new Error(`it sent nothing for ${patience / 1000} s`));
    }, patience);
  };
  const headers = new Headers();
  // `fetch` drops this when a redirect leaves the origin.
  if (token) headers.set("Authorization", `Bearer ${token}`);
  if (range) headers.set("Range", `bytes=${range[0]}-${range[1] - 1}`);
  try {
    rewind();
    // The browser's own cache would keep weights a second time, and would take their ranges one by one.
    const cache = range || method ? "no-store" : "no-cache";
    const response = await fetch(url, { method: method ?? "GET", headers, cache, signal: control.signal });
    const reader = response.status === (range ? 206 : 200) ? response.body?.getReader() : undefined;
    const pieces: Uint8Array[] = [];
    let received = 0;
    for (let piece = await reader?.read(); piece && !piece.done; piece = await reader?.read()) {
      rewind();
      pieces.push(piece.value);
      received += piece.value.length;
      if (received > MAX_BODY_BYTES) {
        throw new HalfbyteError("file", `${url}: is over the limit of ${MAX_BODY_BYTES} bytes`);
      }
      onBytes?.(received);
    }
    return { status: response.status, headers: response.headers, body: join(pieces, received) };
  } finally {
    clearTimeout(timer);
    control.abort();
  }
}

function join(pieces: Uint8Array[], length: number): Bytes {
  const whole = new Uint8Array(length);
  let offset = 0;
  for (const piece of pieces) {
    whole.set(piece, offset);
    offset += piece.length;
  }
  return whole;
}

/** Node keeps the real reason one level down. */
function reason(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  return error.cause instanceof Error ? error.cause.message : error.message;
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

async function giveUp({ url, hurried }: Request, reply: Reply | string): Promise<HalfbyteError> {
  if (typeof reply === "string" && !hurried && (await onlyCorsFails(url))) {
    const fix = `it must send \`Access-Control-Allow-Origin: ${location.origin}\` and allow the \`Range\` header`;
    return new HalfbyteError("cors", `${url}: the server does not let this page read it (CORS); ${fix}`);
  }
  const cause = typeof reply === "string" ? reply : `the server answered ${reply.status}`;
  const fix = "check the connection and load again, which resumes";
  return new HalfbyteError("network", `${url}: cannot be downloaded (${cause}); ${fix}`);
}

/** A browser reports CORS and a dead network alike, but only the first lets a blind request through. */
async function onlyCorsFails(url: string): Promise<boolean> {
  const answers = (init: RequestInit): Promise<boolean> =>
    fetch(url, { method: "HEAD", cache: "no-store", signal: AbortSignal.timeout(HURRIED_STALL_MS), ...init }).then(
      () => true,
      () => false,
    );
  return !inNode() && (await answers({ mode: "no-cors" })) && !(await answers({ headers: { Range: "bytes=0-0" } }));
}
