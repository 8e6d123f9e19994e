// The CPU backend with and without threads and relaxed SIMD, and with threads that fail.

import assert from "node:assert/strict";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import workers from "node:worker_threads";
import { doctor, load } from "halfbyte";
import { CHECKPOINTS, FRANCE, PARIS, WEB, expected, isolate, launch, packagePage, serve } from "./rig.js";

const TINY = join(CHECKPOINTS, "qwen2-awq");
const RAMBLE = { temperature: 9, maxTokens: 100, seed: 1, ignoreEos: true };
const RELAXED = "wasm-simd-relaxed kernels \\(.*; this engine has relaxed SIMD\\)";
const PLAIN = "wasm-simd kernels \\(.*; this engine has no relaxed SIMD\\)";
const IN_NODE = process.versions.node.startsWith("20.") ? PLAIN : RELAXED;

const routes = { "/": WEB, "/models/": CHECKPOINTS };
const [isolated, plain] = [await serve(routes, isolate), await serve(routes)];
const browser = await launch();
after(() => Promise.all([browser.close(), isolated.close(), plain.close()]));

/** Runs in a page or in Node. */
async function ask([source, options, messages, settings], halfbyte = globalThis.halfbyte) {
  const notices = [];
  const model = await halfbyte.load(source, { backend: "cpu", ...options, onNotice: (notice) => notices.push(notice) });
  const text = await model.generate(messages, settings).text();
  await model.dispose();
  return { device: model.info.device, text, notices };
}

/** Node's workers are real, but `change(script, index)` gives each one's script. Returns them as they start. */
function watchWorkers(t, change = (script) => script) {
  const { Worker } = workers;
  const started = [];
  workers.Worker = class extends Worker {
    constructor(script, options) {
      super(change(script, started.length), options);
      this.exited = new Promise((resolve) => this.on("exit", resolve));
      started.push(this);
    }
  };
  t.after(() => (workers.Worker = Worker));
  return started;
}

/** An idle worker does not keep Node running, so a test that waits for its end must. */
async function allExit(started) {
  for (const worker of started) worker.ref();
  await Promise.all(started.map(({ exited }) => exited));
}

test("in Node, any number of threads gives the same answer, and dispose ends them all", async (t) => {
  const started = watchWorkers(t);
  const cores = Math.min(availableParallelism(), 8);
  const texts = new Set();
  for (const threads of [1, 3, undefined]) {
    const { device, text, notices } = await ask([TINY, { threads }, FRANCE, RAMBLE], { load });
    assert.match(device, new RegExp(`^${threads ?? cores} threads?, ${IN_NODE}$`));
    assert.deepEqual([notices, started.length], [[], threads ?? cores]);
    await allExit(started.splice(0));
    texts.add(text);
  }
  assert.equal(texts.size, 1);
  for (const threads of [0, 65, 1.5]) {
    await assert.rejects(load(TINY, { threads }), { code: "request", message: /`threads` must be .* from 1 to 64/ });
  }
});

test("the kernels agree with the reference on several threads", async () => {
  const page = await packagePage(browser, isolated);
  const options = { backend: "cpu", threads: 3 };
  const diagnoses = [
    [await doctor(options), IN_NODE],
    [await page.evaluate((options) => globalThis.halfbyte.doctor(options), options), RELAXED],
  ];
  for (const [{ device, checks, failures }, kernels] of diagnoses) {
    assert.match(device, new RegExp(`^3 threads, ${kernels}$`));
    assert.deepEqual([checks > 50, failures], [true, []]);
  }
});

test("an isolated page has threads, also once WebGPU is passed over, and can still use WebGPU", async () => {
  const page = await packagePage(browser, isolated);
  const { messages, text } = expected("internvl2-awq").chats[2];
  const seen = await page.evaluate(ask, ["/models/internvl2-awq", { backend: "auto", threads: 2 }, messages]);
  assert.match(seen.device, new RegExp(`^2 threads, ${RELAXED}; not WebGPU`));
  assert.equal(seen.text, text);
  const onGpu = await page.evaluate(ask, ["/models/qwen2-awq", { backend: "webgpu", threads: 2 }, FRANCE]);
  assert.deepEqual([onGpu.text, /thread/.test(onGpu.device)], [PARIS, false]);
});

test("a page that is not isolated has one thread, with a notice if it asked for more", async () => {
  const page = await packagePage(browser, plain);
  for (const threads of [undefined, 2]) {
    const { device, text, notices } = await page.evaluate(ask, ["/models/qwen2-awq", { threads }, FRANCE]);
    assert.match(device, /^1 thread, .*\(this page is not cross-origin isolated;/);
    const wanted = threads ? ["one thread, because this page is not cross-origin isolated"] : [];
    assert.deepEqual([text, notices], [PARIS, wanted]);
  }
});

const FAILED_STARTS = {
  "is refused": [() => assert.fail("no more threads"), "no more threads"],
  throws: [() => `throw new Error("a bad start")`, "a bad start"],
  exits: [() => "process.exit()", "ended from outside"],
  "never answers": [() => "setInterval(() => {}, 1000)", "no answer in 10 s"],
};
for (const [failure, [script, reason]] of Object.entries(FAILED_STARTS)) {
  test(`a helper that ${failure} leaves one thread and a notice`, async (t) => {
    const started = watchWorkers(t, (real, index) => (index === 2 ? script() : real));
    const { device, text, notices } = await ask([TINY, { threads: 3 }, FRANCE], { load });
    assert.match(notices.join("|"), new RegExp(`^one thread, because 3 threads cannot start: [^|]*${reason}$`));
    assert.match(device, /^1 thread, .*3 threads cannot start/);
    assert.equal(text, PARIS);
    await allExit(started);
  });
}

test("a helper that dies fails the answer and later ones, and ends the other threads", async (t) => {
  const started = watchWorkers(t);
  const model = await load(TINY, { backend: "cpu", threads: 3 });
  const died = { code: "backend", message: /^a CPU thread died/ };
  await assert.rejects(async () => {
    for await (const piece of model.generate(FRANCE, { ignoreEos: true })) if (piece) await started[1].terminate();
  }, died);
  await assert.rejects(model.generate(FRANCE).text(), died);
  await allExit(started);
});
