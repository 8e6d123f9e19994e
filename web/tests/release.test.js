// Each release's exports and types are still there, and the caches that it wrote still open.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { cpSync, existsSync, mkdirSync, readFileSync, readdirSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { after, test } from "node:test";
import { gunzipSync } from "node:zlib";
import * as halfbyte from "halfbyte";
import { HOST, RELEASES, ask, host, inNode, inPage, listCache } from "./release/visiting.js";
import { CHECKPOINTS, FRANCE, WEB, launch, scratch, serve } from "./rig.js";

const releases = readdirSync(RELEASES).filter((name) => existsSync(join(RELEASES, name, "npm")));
assert.ok(releases.length > 0);
const site = await host();
const home = await serve({ "/": WEB });
after(() => Promise.all([site.close(), home.close()]));

/** Runs in the page. */
async function restoreCaches(entries) {
  for (const { cache, url, headers, body } of entries) {
    const gzipped = Uint8Array.from(atob(body), (character) => character.charCodeAt(0));
    const bytes = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
    await (await caches.open(cache)).put(url, new Response(bytes, { headers }));
  }
}

/** Offline comes first, because a load that reaches the server would repair the cache. */
async function opensWhole(run, { loads, listed }) {
  const found = await listCache(run);
  assert.deepEqual(
    found.map(({ name, bytes }) => ({ name, bytes })),
    listed,
  );
  const opens = async ({ source, maxTokens, text }) =>
    assert.deepEqual(await ask(run, source, maxTokens), { text, downloaded: 0 }, source);
  site.gone = true;
  for (const load of loads) await opens(load);
  site.gone = false;
  // Only the recorder's hub has the wide model.
  for (const load of loads.filter(({ source }) => source !== "acme/wide")) await opens(load);
}

for (const release of releases) {
  const folder = join(RELEASES, release, "npm");
  const pins = JSON.parse(readFileSync(join(folder, "pins.json"), "utf8"));
  const content = (hash) => join(folder, "contents", hash);

  test(`${release}: its exports are still there`, () => {
    for (const [name, kind] of Object.entries(pins.exports)) assert.equal(typeof halfbyte[name], kind, name);
  });

  test(`${release}: a program written against its types still compiles`, () => {
    const cwd = scratch();
    mkdirSync(join(cwd, "node_modules"));
    symlinkSync(WEB, join(cwd, "node_modules/halfbyte"));
    cpSync(join(folder, "program.ts"), join(cwd, "program.mts"));
    const flags = "--strict --noEmit --skipDefaultLibCheck --module nodenext --lib es2022,dom program.mts".split(" ");
    const { status, stdout } = spawnSync(join(WEB, "node_modules/.bin/tsc"), flags, { cwd, encoding: "utf8" });
    assert.equal(status, 0, stdout);
  });

  test(`${release}: its cache on disk opens with the server gone, and with it back`, async () => {
    const root = (process.env.XDG_CACHE_HOME = scratch());
    for (const [path, hash] of Object.entries(pins.node.files)) {
      mkdirSync(dirname(join(root, path)), { recursive: true });
      writeFileSync(join(root, path), gunzipSync(readFileSync(content(hash))));
    }
    await opensWhole(inNode(halfbyte, site), pins.node);
  });

  test(`${release}: its cache in a browser opens with the server gone, and with it back`, async (t) => {
    const browser = await launch({ webgpu: false });
    t.after(() => browser.close());
    const run = await inPage(browser, home, site);
    const entries = pins.page.entries.map((entry) => ({ ...entry, body: readFileSync(content(entry.body), "base64") }));
    await run(restoreCaches, entries);
    await opensWhole(run, pins.page);
  });
}

// The types do not tie these to the run-time check, which refuses any field that it does not know.
test("900f554: its chat fields are still taken", async (t) => {
  const model = await halfbyte.load(join(CHECKPOINTS, "qwen2-w4a16"), { backend: "cpu", onNotice() {} });
  t.after(() => model.dispose());
  await model.chat.completions.create({
    messages: FRANCE,
    max_tokens: 1,
    max_completion_tokens: 1,
    stop: ["~"],
    ignore_eos: true,
    seed: 1,
    temperature: 1,
    top_p: 1,
    top_k: 1,
    min_p: 0,
    presence_penalty: 0,
    frequency_penalty: 0,
    repetition_penalty: 1,
    chat_template_kwargs: {},
    stream: false,
    stream_options: { include_usage: true },
    model: "any",
    user: "any",
    store: true,
    metadata: {},
    n: 1,
    logprobs: false,
  });
});

test("900f554: Node still reads HF_ENDPOINT and HF_TOKEN", async () => {
  Object.assign(process.env, { HF_ENDPOINT: HOST, HF_TOKEN: "made-up" });
  site.gone = false;
  const run = inNode(halfbyte, site);
  const model = await run(() => halfbyte.load("acme/tiny", { backend: "cpu", cache: false, onNotice() {} }));
  await model.dispose();
  assert.equal(site.requests.at(-1).authorization, "Bearer made-up");
});
