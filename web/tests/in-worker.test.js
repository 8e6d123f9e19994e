// `halfbyte/in-worker` in the service worker of a Manifest V3 extension, which may neither start a worker nor import.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { buildSync } from "esbuild";
import { QWEN_05B, madeUp } from "./made-up.js";
import { CHECKPOINTS, FRANCE, PARIS, WEB, allowAnyOrigin, expected, extensionWorker, serve } from "./rig.js";

const [{ text: script }] = buildSync({
  stdin: { contents: `import * as halfbyte from "halfbyte/in-worker"; self.halfbyte = halfbyte;`, resolveDir: WEB },
  format: "esm",
  bundle: true,
  write: false,
}).outputFiles;

const large = madeUp(QWEN_05B);
const site = await serve({ "/": CHECKPOINTS, "/large/": large.folder }, allowAnyOrigin);
const { worker, close } = await extensionWorker(script);
after(() => Promise.all([close(), site.close()]));

test("two models answer at once, one of them about an image, and are cached", async () => {
  const picture = expected("internvl2-awq").chats[2];
  const chats = { [`${site.url}/internvl2-awq`]: picture.messages, [`${site.url}/qwen2-awq`]: FRANCE };
  const [answers, cached] = await worker.evaluate(async (chats) => {
    const { load, listCache } = globalThis.halfbyte;
    const answers = Object.entries(chats).map(async ([source, messages]) => {
      const notices = [];
      const model = await load(source, { backend: "cpu", threads: 2, onNotice: (notice) => notices.push(notice) });
      const text = await model.generate(messages).text();
      await model.dispose();
      return [text, ...notices];
    });
    return [await Promise.all(answers), (await listCache()).map(({ name }) => name)];
  }, chats);
  const notice = "one thread, because `halfbyte/in-worker` starts no workers";
  assert.deepEqual(answers, [
    [picture.text, notice],
    [PARIS, notice],
  ]);
  assert.deepEqual(cached, Object.keys(chats));
});

test("a model answers on WebGPU", async () => {
  const answer = await worker.evaluate(
    async ([source, messages]) => {
      const model = await globalThis.halfbyte.load(source, { backend: "webgpu" });
      const text = await model.generate(messages).text();
      await model.dispose();
      return [model.info.backend, text];
    },
    [`${site.url}/qwen2-awq`, FRANCE],
  );
  assert.deepEqual(answer, ["webgpu", PARIS]);
});

test("doctor runs, and a failure has its code", async () => {
  const found = await worker.evaluate(async (source) => {
    const { doctor, load, HalfbyteError } = globalThis.halfbyte;
    const error = await load(source, { backend: "cpu" }).catch((error) => error);
    return [(await doctor({ backend: "cpu" })).ok, error instanceof HalfbyteError, error.code];
  }, `${site.url}/images`);
  assert.deepEqual(found, [true, true, "not-found"]);
});

test("an aborted load stops downloading", async () => {
  const reason = await worker.evaluate((source) => {
    const control = new AbortController();
    const options = { backend: "cpu", cache: false, signal: control.signal, onProgress: () => control.abort("enough") };
    return globalThis.halfbyte.load(source, options).catch((reason) => reason);
  }, `${site.url}/large`);
  const slabs = () => site.requests.filter(({ url, range }) => url.startsWith("/large/") && range).length;
  for (let seen; seen !== slabs();) {
    seen = slabs();
    await new Promise((resolve) => setTimeout(resolve, 2000));
  }
  assert.equal(reason, "enough");
  assert.ok(slabs() < large.neededBytes / 2 ** 23 / 2, `${slabs()} requests`);
});

test("an aborted load stops waiting for a busy server", async (t) => {
  const busy = await serve({}, (_, response) => response.writeHead(429, { "Retry-After": "1" }).end());
  t.after(() => busy.close());
  const reason = await worker.evaluate((source) => {
    const control = new AbortController();
    const options = { backend: "cpu", signal: control.signal, onNotice: () => control.abort("enough") };
    return globalThis.halfbyte.load(source, options).catch((reason) => reason);
  }, busy.url);
  const requests = busy.requests.length;
  await new Promise((resolve) => setTimeout(resolve, 4000));
  assert.deepEqual([reason, busy.requests.length], ["enough", requests]);
});
