// Pins a release's npm package: `node tests/release/record.js PACKAGE NAME`, where PACKAGE is the folder that holds its
// `dist`. Both caches hold the same few files, so their contents are stored once, gzipped, by hash.

import { createHash } from "node:crypto";
import { mkdirSync, readFileSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { gzipSync } from "node:zlib";
import { madeUp } from "../made-up.js";
import { launch, scratch, serve } from "../rig.js";
import { HOST, RELEASES, ask, host, inNode, inPage, listCache } from "./visiting.js";

// Cached weights are found by their byte ranges, and only a model of several slabs shows where those are cut. This one
// is all zeros, which take no room and give no answer worth asking for.
const WIDE = { layers: 1, hidden: 256, intermediate: 256, vocabulary: 20_000, heads: 4, kvHeads: 2 };
const LOADS = [
  { source: "acme/tiny", maxTokens: 32 },
  { source: `${HOST}/folder`, maxTokens: 32 },
  { source: "acme/wide", maxTokens: 0 },
];

const [folder, name] = process.argv.slice(2);
if (!name) throw new Error("usage: record.js PACKAGE NAME");
const target = join(RELEASES, name, "npm");
mkdirSync(join(target, "contents"), { recursive: true });

function keep(bytes) {
  const hash = createHash("sha256").update(bytes).digest("hex").slice(0, 16);
  writeFileSync(join(target, "contents", hash), gzipSync(bytes));
  return hash;
}

async function fill(run) {
  const loads = [];
  for (const load of LOADS) loads.push({ ...load, text: (await ask(run, load.source, load.maxTokens)).text });
  return { loads, listed: await listCache(run) };
}

/** Runs in the page. */
async function dumpCaches() {
  const entries = [];
  for (const name of await caches.keys()) {
    const cache = await caches.open(name);
    for (const request of await cache.keys()) {
      const response = await cache.match(request);
      const body = new Uint8Array(await response.arrayBuffer()).toBase64();
      entries.push({ cache: name, url: request.url, headers: Object.fromEntries(response.headers), body });
    }
  }
  return entries;
}

const root = (process.env.XDG_CACHE_HOME = scratch());
const halfbyte = await import(pathToFileURL(resolve(folder, "dist/index.js")));
const site = await host({ wide: madeUp(WIDE).folder });
const home = await serve({ "/": folder });
const browser = await launch({ webgpu: false });

const node = await fill(inNode(halfbyte, site));
const paths = readdirSync(root, { recursive: true }).filter((path) => statSync(join(root, path)).isFile());
node.files = Object.fromEntries(paths.sort().map((path) => [path, keep(readFileSync(join(root, path)))]));

const run = await inPage(browser, home, site);
const page = await fill(run);
page.entries = (await run(dumpCaches)).map((entry) => ({ ...entry, body: keep(Buffer.from(entry.body, "base64")) }));

const exports = Object.fromEntries(Object.entries(halfbyte).map(([name, value]) => [name, typeof value]));
writeFileSync(join(target, "pins.json"), `${JSON.stringify({ exports, node, page }, null, 1)}\n`);
await Promise.all([site.close(), home.close(), browser.close()]);
