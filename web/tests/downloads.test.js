// Downloads and the cache, against servers that misbehave.

import assert from "node:assert/strict";
import { cpSync, readFileSync, renameSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import * as inNode from "halfbyte";
import { QWEN_05B, madeUp } from "./made-up.js";
import { CHECKPOINTS, FRANCE, PARIS, WEB } from "./rig.js";
import { allowAnyOrigin, browserPath, launch, packagePage, scratch, serve } from "./rig.js";

const COMMIT = "c0ffee".padEnd(40, "0");
const TINY = join(CHECKPOINTS, "qwen2-awq");
const SLAB = 2 ** 23;
/** One sample of a tied head, or of its embedding. */
const SAMPLE_BYTES = 4 * QWEN_05B.hidden * 2;
const medium = madeUp({ ...QWEN_05B, layers: 8, vocabulary: 512 });
const home = await serve({ "/": WEB });
const browser = await launch();
after(() => Promise.all([browser.close(), home.close()]));
process.env.XDG_CACHE_HOME = scratch();

/** A page with an empty cache, and a folder on another origin. */
async function visit(t, folder = TINY, intercept = () => false) {
  const host = await serve({ "/m/": folder }, (...both) => allowAnyOrigin(...both) || intercept(...both));
  const page = await packagePage(browser, home);
  t.after(() => Promise.all([page.close(), host.close()]));
  return { host, page, url: `${host.url}/m` };
}

/** Runs in the page or in Node. */
async function tryModel([source, options, messages], halfbyte = globalThis.halfbyte) {
  const outcome = { notices: [] };
  const onProgress = (progress) => Object.assign(outcome, progress);
  try {
    const onNotice = (notice) => outcome.notices.push(notice);
    const model = await halfbyte.load(source, { backend: "cpu", onProgress, onNotice, ...options });
    if (messages) outcome.text = await model.generate(messages).text();
    await model.dispose();
  } catch ({ code, message }) {
    outcome.error = `${code}: ${message}`;
  }
  return outcome;
}

const ask = (page, source, options) => page.evaluate(tryModel, [source, options, FRANCE]);
const listCache = (page) => page.evaluate(() => globalThis.halfbyte.listCache());
const isWeights = (request) => request.url.endsWith(".safetensors");
const firstByte = (request) => Number(request.headers.range?.match(/\d+/)[0] ?? 0);
const rangeBytes = ({ range }) => Number(range.split("-")[1]) + 1 - firstByte({ headers: { range } });
const PAGE = (response) => response.writeHead(200, { "Content-Type": "text/html" }).end("<!DOCTYPE html><title>App");

/** The hub's two routes, with weights behind a redirect to another origin. */
async function hub(t) {
  const cdn = await serve({ "/": TINY }, allowAnyOrigin);
  const siblings = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
  const site = await serve({ [`/acme/tiny/resolve/${COMMIT}/`]: TINY }, (request, response) => {
    if (allowAnyOrigin(request, response)) return true;
    if (request.url === "/api/models/acme/tiny/revision/main") {
      return response.end(JSON.stringify({ sha: COMMIT, siblings: siblings.map((rfilename) => ({ rfilename })) }));
    }
    if (request.url.startsWith("/acme/") && request.headers.authorization !== "Bearer secret") {
      return response.writeHead(401, { "X-Error-Code": "GatedRepo", "Access-Control-Expose-Headers": "*" }).end();
    }
    return isWeights(request) && response.writeHead(302, { Location: `${cdn.url}/model.safetensors` }).end();
  });
  t.after(() => Promise.all([cdn.close(), site.close()]));
  return { site, cdn };
}

for (const where of ["a page", "Node"]) {
  test(`in ${where}, a hub model is gated, pinned, cached, usable offline, listed and cleared`, async (t) => {
    const [{ page }, { site, cdn }] = [await visit(t), await hub(t)];
    const run = (work, argument) => (where === "Node" ? work(argument, inNode) : page.evaluate(work, argument));
    const ask = (id, token) => run(tryModel, [id, { endpoint: site.url, token }, FRANCE]);
    const call = (...call) => run(([name, id], halfbyte = globalThis.halfbyte) => halfbyte[name](id), call);

    assert.match((await ask("acme/tiny")).error, /^unauthorized: .*config.json: the model is gated; accept its terms/);
    assert.match((await ask("acme/typo")).error, /^not-found: acme\/typo: .* has no such model or revision/);
    const first = await ask("acme/tiny", "secret");
    assert.deepEqual([first.text, first.downloaded, first.notices], [PARIS, first.total, []]);
    assert.ok(cdn.requests.length > 0 && cdn.requests.every((request) => !request.authorization));

    site.requests.length = 0;
    assert.equal((await ask("acme/tiny")).downloaded, 0);
    assert.deepEqual(
      site.requests.map(({ url }) => url),
      ["/api/models/acme/tiny/revision/main"],
    );
    await Promise.all([site.close(), cdn.close()]);
    const offline = await ask("acme/tiny");
    assert.deepEqual(
      [offline.text, offline.notices],
      [PARIS, ["acme/tiny cannot be reached, so the cached copy is used"]],
    );

    await call("clearCache", "acme/other");
    const [{ name, bytes }, ...others] = await call("listCache");
    assert.deepEqual([name, bytes > first.total, others], ["acme/tiny", true, []]);
    await call("clearCache");
    assert.deepEqual(await call("listCache"), []);
  });
}

const FAILING = {
  "a 404": [(response) => response.writeHead(404).end(), "is no longer at its address"],
  "a 403": [(response) => response.writeHead(403).end(), "is refused by its server"],
  "a page": [PAGE, "is no longer at its address"],
};

test("a cached model loads with a notice, whatever its address now answers, and stays cached", async (t) => {
  const [{ page, host, url }, { site }] = [await visit(t), await hub(t)];
  const options = { endpoint: site.url, token: "secret" };
  for (const source of [url, "acme/tiny"]) await ask(page, source, options);
  const cached = await listCache(page);
  for (const [name, [answer, words]] of Object.entries(FAILING)) {
    host.intercept = site.intercept = (request, response) => allowAnyOrigin(request, response) || answer(response);
    const [byUrl, byId] = [await ask(page, url), await ask(page, "acme/tiny", options)];
    assert.deepEqual([byUrl.text, byUrl.notices], [PARIS, [`${url} ${words}, so the cached copy is used`]], name);
    assert.deepEqual([byId.text, byId.notices.length], [PARIS, 1], name);
  }
  assert.deepEqual(await listCache(page), cached);
});

for (const where of ["a page", "Node"]) {
  test(`in ${where}, inspect foretells a load, and the cache knows an unfinished one`, async (t) => {
    const { page, host, url } = await visit(t);
    const run = (work, argument) => (where === "Node" ? work(argument, inNode) : page.evaluate(work, argument));
    const call = (...call) => run(([name, ...rest], halfbyte = globalThis.halfbyte) => halfbyte[name](...rest), call);
    const partials = async () =>
      (await call("listCache")).filter(({ name }) => name === url).map(({ partial }) => partial);
    const inspect = () => call("inspect", url, { backend: "cpu" });

    const before = await inspect();
    const fetched = host.requests.filter(({ range }) => range).reduce((sum, request) => sum + rangeBytes(request), 0);
    assert.ok(fetched < before.downloadBytes / 20, `it fetched ${fetched} bytes`);
    assert.deepEqual([before.name, before.fits, before.adapter, await partials()], [url, true, null, []]);

    const { intercept } = host;
    const isSlab = ({ headers }) => headers.range && rangeBytes(headers) > before.downloadBytes / 4;
    host.intercept = (request, response) =>
      intercept(request, response) || (isSlab(request) && response.writeHead(404).end());
    assert.match((await run(tryModel, [url, {}])).error, /^not-found/);
    assert.deepEqual(await partials(), [true]);

    host.intercept = intercept;
    const { downloadBytes } = await inspect();
    const { total, downloaded } = await run(tryModel, [url, {}]);
    assert.deepEqual([before.downloadBytes, downloadBytes], [total, downloaded]);
    assert.deepEqual([(await inspect()).downloadBytes, await partials()], [0, [false]]);
  });
}

test("each kind of bad server has its own message", { concurrency: true }, async (t) => {
  const cases = {
    "a 404": [(_, response) => response.writeHead(404).end(), /^not-found: .*\/m\/config.json: not found \(404\)/],
    "a login": [(_, response) => response.writeHead(403).end(), /^unauthorized: .*answered 403/],
    "no ranges": [(request) => void delete request.headers.range, /^no-ranges: .*does not answer range requests/],
    "other bytes": [
      (request) => void (firstByte(request) > 8 && (request.headers.range = "bytes=0-99")),
      /^no-ranges: .*sent other bytes/,
    ],
    "no CORS": [
      (_, response) => void response.removeHeader("Access-Control-Allow-Origin"),
      /^cors: .*must send `Access-Control-Allow-Origin: http:\/\/127/,
    ],
    "no answer": [(request) => request.destroy(), /^network: .*config.json: cannot be downloaded/],
    "a 503": [(_, response) => response.writeHead(503).end(), /^network: .*answered 503/],
    "a page for everything": [(_, response) => PAGE(response), /^not-found: .*config.json: .*HTML page.*dev server/],
    "a page for weights": [
      (request, response) => /safetensors/.test(request.url) && PAGE(response),
      /^file: .*has no model.safetensors.*model.safetensors: the server sent an HTML page/,
    ],
  };
  const checks = Object.entries(cases).map(([name, [intercept, message]]) =>
    t.test(name, async (t) => {
      const { page, url } = await visit(t, TINY, intercept);
      assert.match((await ask(page, url)).error, message);
    }),
  );
  await Promise.all(checks);
});

test("a page for each optional file, and a 429, do no harm", async (t) => {
  let busy = 2;
  const { page, url } = await visit(t, TINY, (request, response) => {
    if (/quant|vocab|merges|added|template/.test(request.url)) return PAGE(response);
    return firstByte(request) > 8 && busy-- > 0 && response.writeHead(429).end();
  });
  assert.deepEqual([(await ask(page, url)).text, busy], [PARIS, -1]);
});

test("`.bin` shards come by range, a slab for many tensors, and only where there are no safetensors", async (t) => {
  const folder = scratch();
  cpSync(join(CHECKPOINTS, "qwen2-bin"), folder, { recursive: true });
  const { host, page, url } = await visit(t, folder);
  const shardRanges = () =>
    host.requests.splice(0).filter(({ method, url }) => method === "GET" && url.endsWith(".bin"));
  assert.equal((await ask(page, url)).text, PARIS);
  const lengths = shardRanges()
    .filter((request) => request.url.includes("-of-"))
    .map(rangeBytes);
  // The other reads are of headers, and of the end of each archive.
  assert.ok(lengths.filter((length) => length > 8000).length <= 4, lengths.join());

  cpSync(join(CHECKPOINTS, "qwen2-f16/model.safetensors"), join(folder, "model.safetensors"));
  assert.deepEqual([(await ask(page, url)).text, shardRanges()], [PARIS, []]);
});

test("a download that is cut or aborted keeps only whole slabs, and the next load resumes", async (t) => {
  const cutLateSlabs = (request, response) => {
    if (firstByte(request) < 5 * SLAB || firstByte(request) > 6 * SLAB) return false;
    return (
      response.writeHead(206, { "Content-Length": SLAB }).write(Buffer.alloc(SLAB / 2, 255), () => request.destroy()) ||
      true
    );
  };
  const { host, page, url } = await visit(t, medium.folder, cutLateSlabs);
  const aborted = await page.evaluate((url) => {
    const control = new AbortController();
    const options = { signal: control.signal, onProgress: () => control.abort("enough") };
    return globalThis.halfbyte.load(url, options).catch((reason) => reason);
  }, url);
  assert.equal(aborted, "enough");
  const notice = await page.evaluate((url) => {
    const control = new AbortController();
    const options = { backend: "cpu", signal: control.signal, onNotice: (notice) => control.abort(notice) };
    return globalThis.halfbyte.load(url, options).catch((reason) => reason);
  }, url);
  assert.match(notice, /model.safetensors: cannot be downloaded .*; trying again/);

  host.intercept = allowAnyOrigin;
  const { error, loaded, downloaded } = await page.evaluate(tryModel, [url]);
  assert.deepEqual([error, loaded], [undefined, medium.neededBytes]);
  assert.ok(downloaded >= SLAB && downloaded <= 3 * SLAB, `${downloaded}`);
});

test("a download outlasts an outage of nine seconds, with a notice, and repeats only the slab that was cut", async (t) => {
  const starts = [];
  let cuts = 0;
  const { page, url } = await visit(t, medium.folder, (request, response) => {
    if (request.method !== "GET" || firstByte(request) < SLAB) return false;
    if (rangeBytes(request.headers) === SAMPLE_BYTES) return false;
    const isCut = Math.floor(firstByte(request) / SLAB) === 3 && cuts < 4;
    if (!isCut) return void starts.push(firstByte(request));
    cuts++;
    response.writeHead(206, { "Content-Length": SLAB }).write("cut", () => request.destroy());
    return true;
  });
  const { error, loaded, notices } = await page.evaluate(tryModel, [url]);
  assert.deepEqual([error, loaded, cuts, notices.length], [undefined, medium.neededBytes, 4, 1]);
  assert.deepEqual(starts, [...new Set(starts)]);
});

test("in a page, a rate limit is obeyed and an expired link is resolved again", async (t) => {
  const { page } = await visit(t);
  const { site, cdn } = await hub(t);
  const failOnce = (server, status, headers) => {
    const usual = server.intercept;
    server.intercept = (request, response) => {
      if (request.method !== "GET" || firstByte(request) <= 8) return usual(request, response);
      server.intercept = usual;
      return allowAnyOrigin(request, response) || response.writeHead(status, headers).end();
    };
  };
  failOnce(site, 429, { RateLimit: '"resolvers";r=0;t=0', "Access-Control-Expose-Headers": "RateLimit" });
  failOnce(cdn, 403);
  const { text, notices } = await ask(page, "acme/tiny", { endpoint: site.url, token: "secret" });
  assert.deepEqual([text, notices.length, cdn.intercept], [PARIS, 1, allowAnyOrigin]);
  assert.match(notices[0], /answered 429\); trying again in 1 s, as it asks$/);
});

test("weights that changed or were damaged are downloaded again, and the old ones go", async (t) => {
  const [folder, day] = [scratch(), new Date(2020, 1, 1)];
  cpSync(TINY, folder, { recursive: true });
  const [weights, { page, url }] = [
    join(folder, "model.safetensors"),
    await visit(t, folder, (_, response) => {
      response.setHeader("Access-Control-Expose-Headers", "*");
    }),
  ];
  const save = (bytes, time) => [writeFileSync(weights, bytes), utimesSync(weights, time, time)];
  const good = readFileSync(weights);
  save(Buffer.from(good).fill(255, good.length - 9000), day);
  assert.match((await ask(page, url)).error, /NaN or infinity/);
  save(good, day);
  assert.equal((await ask(page, url)).text, PARIS);

  const before = await listCache(page);
  save(good, new Date(2021, 1, 1));
  const { downloaded, total } = await ask(page, url);
  assert.deepEqual([downloaded, await listCache(page)], [total, before]);
});

test("a tied model's saved head is used if it differs, and a copy of the embedding is only sampled", async (t) => {
  const folder = scratch();
  cpSync(join(CHECKPOINTS, "llama3-bf16"), folder, { recursive: true });
  const config = JSON.parse(readFileSync(join(folder, "config.json"), "utf8"));
  writeFileSync(join(folder, "config.json"), JSON.stringify({ ...config, tie_word_embeddings: true }));
  const differs = await visit(t, folder);
  const { text, notices } = await ask(differs.page, differs.url);
  assert.deepEqual([text, /`lm_head` differs/.test(notices.join())], [PARIS, true]);

  const { host, page, url } = await visit(t, medium.folder);
  assert.deepEqual((await page.evaluate(tryModel, [url])).notices, []);
  const [start, end] = medium.head;
  const ofHead = host.requests.filter(({ range }) => {
    const first = firstByte({ headers: { range } });
    return start <= first && first < end;
  });
  const sampled = ofHead.reduce((sum, request) => sum + rangeBytes(request), 0);
  assert.ok(sampled > 0 && sampled <= 5 * SAMPLE_BYTES, `${sampled}`);
});

test("a cache from before the head was sampled still opens offline", async (t) => {
  const { host, page, url } = await visit(t, medium.folder);
  await page.evaluate(tryModel, [url]);
  const dropped = await page.evaluate(
    async ([url, sampleBytes]) => {
      const cache = await caches.open(`halfbyte:1:${url}`);
      const isNew = (key) => {
        const [, start, end] = key.match(/(\d+)-(\d+)$/) ?? [];
        return end - start === sampleBytes || key.includes("quantization_config.json");
      };
      const keys = (await cache.keys()).filter((request) => isNew(decodeURIComponent(request.url)));
      await Promise.all(keys.map((key) => cache.delete(key)));
      return keys.length;
    },
    [url, SAMPLE_BYTES],
  );
  await host.close();
  const { error, downloaded, notices } = await page.evaluate(tryModel, [url]);
  assert.deepEqual([dropped > 8, error, downloaded], [true, undefined, 0]);
  assert.match(notices.join(), /cannot be checked offline/);
});

test("weights under another name are found by the settings over HTTP, and by the listing on a disk", async (t) => {
  const folder = scratch();
  cpSync(join(CHECKPOINTS, "qwen2-gptq-int4"), folder, { recursive: true });
  renameSync(join(folder, "model.safetensors"), join(folder, "gptq_model-4bit-32g.safetensors"));
  const { page, url } = await visit(t, folder);
  assert.equal((await ask(page, url)).text, PARIS);
  renameSync(join(folder, "gptq_model-4bit-32g.safetensors"), join(folder, "mine.safetensors"));
  assert.equal((await tryModel([folder, {}, FRANCE], inNode)).text, PARIS);
});

test("the cache's names and keys are those that earlier releases stored", async (t) => {
  const { page, url } = await visit(t);
  await ask(page, url);
  const keys = await page.evaluate(async (url) => {
    const requests = await (await caches.open(`halfbyte:1:${url}`)).keys();
    return requests.map((request) => decodeURIComponent(request.url).replace(`https://halfbyte.invalid/${url}/`, ""));
  }, url);
  const header = 8 + readFileSync(join(TINY, "model.safetensors")).readUInt32LE();
  const ranges = ["0-64", `8-${header}`, `${header}-885160`].map((range) => `model.safetensors 885160  ${range}`);
  for (const key of ["config.json", "vocab.json missing", "model.safetensors", ...ranges])
    assert.ok(keys.includes(key), key);
});

test("with storage full, denied or unwanted, the model loads uncached", async (t) => {
  const { page, url } = await visit(t);
  assert.deepEqual([(await ask(page, url, { cache: false })).text, await listCache(page)], [PARIS, []]);

  const devtools = await page.context().newCDPSession(page);
  await devtools.send("Storage.overrideQuotaForOrigin", { origin: home.url, quotaSize: 200_000 });
  const full = await ask(page, url);
  assert.deepEqual([full.text, full.notices.length], [PARIS, 1]);
  assert.match(full.notices[0], /^storage is full, so the model is not cached/);

  // A sandboxed page has no storage.
  const sandbox = await serve({ "/": WEB }, (request, response) => {
    response.setHeader("Content-Security-Policy", "sandbox allow-scripts");
    return allowAnyOrigin(request, response);
  });
  t.after(() => sandbox.close());
  const sandboxed = await packagePage(browser, sandbox);
  const denied = await ask(sandboxed, url);
  assert.deepEqual([denied.text, await listCache(sandboxed)], [PARIS, []]);
  assert.match(denied.notices[0], /^storage is unavailable/);
});

test("a model too big for the adapter fails before it is downloaded", async (t) => {
  // A software adapter's memory is its process's own, so a limit on that is a small GPU.
  const limited = join(scratch(), "chromium");
  writeFileSync(limited, `#!/bin/sh\nulimit -d 2500000\nexec '${browserPath()}' "$@"\n`, { mode: 0o755 });
  const huge = madeUp({ ...QWEN_05B, layers: 28, hidden: 3584, intermediate: 18_944, heads: 28 });
  const [small, { host, url }] = [await launch({ executablePath: limited }), await visit(t, huge.folder)];
  t.after(() => small.close());
  const { error } = await ask(await packagePage(small, home), url, { backend: "webgpu" });
  assert.match(
    error,
    /^memory: the GPU (ran out of memory|was lost) with \d+ MB asked for.*; use `embedding: "int8"`, a smaller model/,
  );
  const requested = host.requests.filter(({ range }) => range).reduce((sum, request) => sum + rangeBytes(request), 0);
  assert.ok(requested > 0 && requested < 100e6, `${requested} bytes`);
});
