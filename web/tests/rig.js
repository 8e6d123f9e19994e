// A loopback file server and a browser with WebGPU, for tests and benchmarks.

import { createReadStream, existsSync, mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { delimiter, extname, join } from "node:path";
import { pipeline } from "node:stream";
import { chromium } from "playwright-core";

export const WEB = join(import.meta.dirname, "..");
export const CHECKPOINTS = join(WEB, "../tests/checkpoints");
export const BINARY = process.env.HALFBYTE_BINARY ?? join(WEB, "../target/debug/halfbyte");
export const REAL_MODEL = [join(WEB, "../../shared/models/smollm2-135m-awq")].find(existsSync);
export const FRANCE = [{ role: "user", content: "What is the capital of France?" }];
export const PARIS = "The capital of France is Paris.";

const TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".json": "application/json",
  ".png": "image/png",
  ".svg": "image/svg+xml",
  ".wasm": "application/wasm",
};

/** Upstream's results, with the images of its chats as OpenAI's parts. */
export function expected(name) {
  const withImages = (_, value) =>
    value?.type === "image" ? imagePart(dataUrl(join(CHECKPOINTS, value.image))) : value;
  return JSON.parse(readFileSync(join(CHECKPOINTS, `expected/${name}.json`), "utf8"), withImages);
}

export function imagePath(name) {
  return join(CHECKPOINTS, `images/${name}.png`);
}

export function dataUrl(path) {
  return `data:image/png;base64,${readFileSync(path, "base64")}`;
}

export function imagePart(url, more = {}) {
  return { type: "image_url", image_url: { url, ...more } };
}

/** A folder that goes when the process does. */
export function scratch() {
  const folder = mkdtempSync(join(tmpdir(), "halfbyte-"));
  process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

/**
 * `routes` maps URL prefixes to folders. `intercept(request, response)` sees each request first, and may be replaced
 * later. If it returns true, it has answered. `/blank` is an empty page.
 */
export async function serve(routes, intercept = () => false) {
  const server = createServer((request, response) => {
    site.requests.push({ method: request.method, url: request.url, ...request.headers });
    if (!site.intercept(request, response)) sendFile(routes, request, response);
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  const close = () => new Promise((resolve) => server.close(resolve).closeAllConnections());
  const site = { url: `http://127.0.0.1:${server.address().port}`, requests: [], intercept, close };
  return site;
}

function sendFile(routes, request, response) {
  const path = decodeURIComponent(new URL(request.url, "http://x").pathname).replace(/\/$/, "/index.html");
  if (path === "/blank") return response.writeHead(200, { "Content-Type": "text/html" }).end("<!doctype html>");
  const prefixes = Object.keys(routes).filter((prefix) => path.startsWith(prefix));
  const prefix = prefixes.sort((a, b) => b.length - a.length)[0];
  const file = prefix && join(routes[prefix], path.slice(prefix.length));
  const found = file && statSync(file, { throwIfNoEntry: false });
  if (!found?.isFile()) return response.writeHead(404).end();

  const range = /^bytes=(\d+)-(\d+)$/.exec(request.headers.range ?? "");
  const [start, end] = range ? [Number(range[1]), Math.min(range[2], found.size - 1)] : [0, found.size - 1];
  if (range && start > end) return response.writeHead(416, { "Content-Range": `bytes */${found.size}` }).end();
  response.writeHead(range ? 206 : 200, {
    "Content-Type": TYPES[extname(file)] ?? "application/octet-stream",
    "Content-Length": end + 1 - start,
    ETag: `"${found.mtimeMs}"`,
    ...(range && { "Content-Range": `bytes ${start}-${end}/${found.size}` }),
  });
  if (request.method === "HEAD" || found.size === 0) return response.end();
  pipeline(createReadStream(file, { start, end }), response, () => {});
}

/** An `intercept` that lets any origin read, as the simplest hosts do: it exposes no header. */
export function allowAnyOrigin(request, response) {
  response.setHeader("Access-Control-Allow-Origin", "*").setHeader("Access-Control-Allow-Headers", "authorization");
  return request.method === "OPTIONS" && response.writeHead(204).end();
}

/** An `intercept` that makes pages cross-origin isolated. */
export function isolate(request, response) {
  response.setHeader("Cross-Origin-Opener-Policy", "same-origin");
  response.setHeader("Cross-Origin-Embedder-Policy", "require-corp");
  return false;
}

const QUIET = ["background-networking", "component-update", "sync", "quic"].map((name) => `--disable-${name}`);

export function browserPath() {
  const candidates = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
  const found = candidates.find(existsSync);
  if (!found) throw new Error("there is no `chromium` on the PATH; `cargo xtask test` installs Debian's");
  return found;
}

/**
 * With a software adapter, unless `webgpu` is false. It takes about 10 s to compile a model's shaders and 0.2 s over a
 * tiny checkpoint's token, so real models and long answers belong on the CPU backend.
 */
export function launch({ webgpu = true, ...options } = {}) {
  const args = [...QUIET, ...(webgpu ? ["--enable-unsafe-webgpu"] : [])];
  return chromium.launch({ executablePath: browserPath(), args, ...options });
}

/** Runs `script` as the service worker of a Manifest V3 extension, in a browser with a software adapter. */
export async function extensionWorker(script) {
  const folder = scratch();
  const manifest = {
    manifest_version: 3,
    name: "halfbyte's test",
    version: "1",
    background: { service_worker: "background.js", type: "module" },
    content_security_policy: { extension_pages: "script-src 'self' 'wasm-unsafe-eval'" },
    host_permissions: ["http://127.0.0.1/*"],
  };
  writeFileSync(join(folder, "manifest.json"), JSON.stringify(manifest));
  writeFileSync(join(folder, "background.js"), script);
  const context = await chromium.launchPersistentContext(scratch(), {
    executablePath: browserPath(),
    args: [...QUIET, "--enable-unsafe-webgpu", `--load-extension=${folder}`],
    ignoreDefaultArgs: ["--disable-extensions"],
  });
  const worker = context.serviceWorkers()[0] ?? (await context.waitForEvent("serviceworker"));
  return { worker, close: () => context.close() };
}

/** A blank page of `site` in a context of its own, where `halfbyte` is the package that `site` has under `/dist/`. */
export async function packagePage(browser, site) {
  const page = await browser.newPage();
  await page.goto(`${site.url}/blank`);
  await page.evaluate(async () => void (globalThis.halfbyte = await import("/dist/index.js")));
  return page;
}
