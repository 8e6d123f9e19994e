// `inspect`'s memory, against what loading takes. downloads.test.js has its bytes to download.

import assert from "node:assert/strict";
import { join } from "node:path";
import { after, test } from "node:test";
import { inspect, load } from "halfbyte";
import { QWEN_05B, madeUp } from "./made-up.js";
import { CHECKPOINTS, WEB, launch, packagePage, serve } from "./rig.js";

const CPU = { backend: "cpu", threads: 1 };
const small = madeUp(QWEN_05B).folder;
const large = madeUp({ ...QWEN_05B, layers: 28, hidden: 3584, intermediate: 18_944, heads: 28 }).folder;
const site = await serve({ "/": WEB, "/small/": small, "/large/": large });
const browser = await launch();
after(() => Promise.all([browser.close(), site.close()]));

test("on the CPU, the memory covers the heap that a load ends with, and has only the allowance for working space to spare", async () => {
  const { memoryBytes, contextLength, downloadBytes, device } = await inspect(small, CPU);
  const { info, dispose } = await load(small, CPU);
  await dispose();
  assert.deepEqual([contextLength, downloadBytes, device], [info.contextLength, 0, info.device]);
  assert.ok(
    info.wasmBytes < memoryBytes && memoryBytes < info.wasmBytes + 200e6,
    `${memoryBytes}, and then ${info.wasmBytes}`,
  );
});

test("the options count", async () => {
  const bytes = async (folder, options) => (await inspect(folder, { ...CPU, ...options })).memoryBytes;
  const kvBytes = 24 * 2 * 2 * 64 * 2;
  assert.equal((await bytes(small, { contextLength: 8192 })) - (await bytes(small, {})), 4096 * kvBytes);
  const dense = join(CHECKPOINTS, "llama3-bf16");
  assert.ok((await bytes(dense, { quantize: "int4" })) < (await bytes(dense, {})));
});

test("what cannot be held is a finding, and what cannot be read is an error", async () => {
  for (const [folder, options] of [
    [large, {}],
    [small, { contextLength: 2 ** 20 }],
  ]) {
    const { fits, reason, memoryBytes } = await inspect(folder, { ...CPU, ...options });
    assert.deepEqual([fits, memoryBytes > 4e9], [false, true]);
    assert.match(reason, /the CPU backend's 4 GB/);
  }
  await assert.rejects(inspect(join(CHECKPOINTS, "images")), { code: "file", message: /has no config.json/ });
});

test("on WebGPU it names the adapter, and judges by the memory that the browser reports", async () => {
  const page = await packagePage(browser, site);
  const [usual, rounded, vast, gibibytes] = await page.evaluate(async () => {
    const inspect = (path, options) => globalThis.halfbyte.inspect(path, { backend: "webgpu", ...options });
    const found = [await inspect("/small/"), await inspect("/small/", { embedding: "int8" })];
    return [...found, await inspect("/large/", { contextLength: 2 ** 24 }), navigator.deviceMemory];
  });
  assert.deepEqual([usual.backend, usual.fits, vast.fits], ["webgpu", true, false]);
  assert.match(usual.adapter, /swiftshader/i);
  assert.match(usual.reason, new RegExp(`half of the ${gibibytes} GiB`));
  // The int8 copy replaces the f16 embedding and its int4 screen.
  assert.ok(usual.memoryBytes - rounded.memoryBytes > 200e6);
  assert.equal(usual.downloadBytes, madeUp(QWEN_05B).neededBytes);
});
