// Keeps the site's own files, so that a second visit works offline. Models are the package's business.

/** All three are defined by the build. */
declare const SITE_FILES: string[];
/** The package's parts that load on first use, and are kept from then on. */
declare const OPTIONAL_FILES: string[];
declare const SITE_VERSION: string;

// TypeScript's worker library cannot share a program with the DOM's, so the little that is needed is declared here.
interface ExtendableEvent {
  waitUntil(work: Promise<unknown>): void;
}
interface FetchEvent {
  request: Request;
  respondWith(response: Promise<Response>): void;
}
declare const self: {
  registration: { scope: string };
  clients: { claim(): Promise<void> };
  skipWaiting(): Promise<void>;
  addEventListener(type: "install" | "activate", listener: (event: ExtendableEvent) => void): void;
  addEventListener(type: "fetch", listener: (event: FetchEvent) => void): void;
};

const { scope } = self.registration;
/** Caches belong to the origin, which may hold several copies of the site. */
const PREFIX = `halfbyte-site ${scope} `;
const CACHE = PREFIX + SITE_VERSION;
const addresses = (names: string[]): Set<string> => new Set(names.map((name) => new URL(name, scope).href));
const FILES = addresses(SITE_FILES);
const OPTIONAL = addresses(OPTIONAL_FILES);

self.addEventListener("install", (event) => {
  event.waitUntil(precache());
});

self.addEventListener("activate", (event) => {
  event.waitUntil(dropOldVersions());
});

self.addEventListener("fetch", (event) => {
  const url = new URL(event.request.url);
  const path = url.origin + url.pathname;
  const file = path === scope ? `${scope}index.html` : path;
  if (event.request.method !== "GET") return;
  if (FILES.has(file)) event.respondWith(respond(event.request, file));
  if (OPTIONAL.has(file)) event.respondWith(respondAndKeep(event.request, file));
});

async function precache(): Promise<void> {
  const cache = await caches.open(CACHE);
  await cache.addAll([...FILES].map((file) => new Request(file, { cache: "no-cache" })));
  await self.skipWaiting();
}

async function dropOldVersions(): Promise<void> {
  const old = (await caches.keys()).filter((name) => name.startsWith(PREFIX) && name !== CACHE);
  await Promise.all(old.map((name) => caches.delete(name)));
  await self.clients.claim();
}

/** The network goes first, so that a new build shows at once. */
async function respond(request: Request, file: string): Promise<Response> {
  const response = await fetch(request).catch(() => Response.error());
  if (response.type !== "error" && response.status < 400) return response;
  const cached = await caches.match(file, { cacheName: CACHE, ignoreVary: true });
  // A copy, because some hosts redirect index.html, and a navigation refuses a response that was redirected.
  return cached ? new Response(cached.body, cached) : response;
}

async function respondAndKeep(request: Request, file: string): Promise<Response> {
  const response = await respond(request, file);
  // Storage that is full must not cost the page its file.
  if (response.ok) await (await caches.open(CACHE)).put(file, response.clone()).catch(() => undefined);
  return response;
}

export {};
