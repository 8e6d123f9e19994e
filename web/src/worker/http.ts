// Single attempts at a request, which never hang.

import { HalfbyteError } from "../errors.js";
import { inNode } from "../node.js";
import type { Bytes } from "../store/store.js";

const MAX_BODY_BYTES = 256 << 20;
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
  /** Who answered, after any redirects. The rest of that address may be a secret. */
  origin: string;
  status: number;
  headers: Headers;
  /** Empty unless the status is the one that the request asks for. */
  body: Bytes;
}

/** The reply, or the reason that there was none. */
export function attempt(request: Request): Promise<Reply | string> {
  return download(request).catch((cause: unknown) => {
    if (cause instanceof HalfbyteError) throw cause;
    return reason(cause);
  });
}

/** A status that no caller can use. */
export function unexpected(url: string, { status }: Reply): HalfbyteError {
  return new HalfbyteError(status === 404 ? "not-found" : "network", `${url}: the server answered ${status}`);
}

async function download({ url, token, method, range, hurried, onBytes }: Request): Promise<Reply> {
  const control = new AbortController();
  const patience = hurried ? HURRIED_STALL_MS : STALL_MS;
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
    // A reply that a service worker made up has no address.
    const { origin } = new URL(response.url || url);
    return { origin, status: response.status, headers: response.headers, body: join(pieces, received) };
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

/** Whether the server gives any reply at all. */
export async function answers(url: string, token: string | undefined): Promise<boolean> {
  return typeof (await attempt({ url, token, method: "HEAD", hurried: true })) !== "string";
}

/** A browser reports CORS and a dead network alike, but only the first lets a blind request through. */
export async function onlyCorsFails(url: string): Promise<boolean> {
  const passes = (init: RequestInit): Promise<boolean> =>
    fetch(url, { method: "HEAD", cache: "no-store", signal: AbortSignal.timeout(HURRIED_STALL_MS), ...init }).then(
      () => true,
      () => false,
    );
  return !inNode() && (await passes({ mode: "no-cors" })) && !(await passes({ headers: { Range: "bytes=0-0" } }));
}
