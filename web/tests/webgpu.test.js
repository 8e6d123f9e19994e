// What the package asks of a browser's WebGPU, and what it does when that fails. `halfbyte/in-worker` runs on the page's
// own thread, where a test can watch the real API and break it.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { CHECKPOINTS, FRANCE, PARIS, WEB, launch, serve } from "./rig.js";
import { QWEN_05B, madeUp } from "./made-up.js";

const shallow = madeUp({ ...QWEN_05B, layers: 2, vocabulary: 4096 });
const site = await serve({ "/": WEB, "/models/": CHECKPOINTS, "/shallow/": shallow.folder });
const browser = await launch();
after(() => Promise.all([browser.close(), site.close()]));

/** `wrap(Class, method, call)` puts `call(original, ...args)` in a method's place. */
async function newPage(t) {
  const page = await browser.newPage();
  t.after(() => page.close());
  await page.goto(`${site.url}/blank`);
  await page.evaluate(async () => {
    globalThis.halfbyte = await import("/dist/in-worker.js");
    globalThis.wrap = ({ prototype }, method, call) => {
      const original = prototype[method];
      prototype[method] = function (...args) {
        return call.call(this, (...given) => original.apply(this, given), ...args);
      };
    };
  });
  return page;
}

test("the device request names only raised limits, no shader has an override, and dot4 gives the answer", async (t) => {
  const page = await newPage(t);
  const { limits, sources, constants, text, kernels } = await page.evaluate(async (messages) => {
    const seen = { limits: [], sources: [], constants: [] };
    const { wrap, halfbyte, GPUAdapter, GPUDevice } = globalThis;
    wrap(GPUAdapter, "requestDevice", (request, settings) => {
      seen.limits.push(Object.keys(settings.requiredLimits).sort());
      return request(settings);
    });
    wrap(GPUDevice, "createShaderModule", (create, settings) => (seen.sources.push(settings.code), create(settings)));
    wrap(GPUDevice, "createComputePipeline", (create, settings) => {
      seen.constants.push(...Object.keys(settings.compute.constants ?? {}));
      return create(settings);
    });
    const options = { webgpuKernels: "subgroups-dot4", embedding: "int8" };
    const model = await halfbyte.load("/models/qwen2-awq", options);
    const text = await model.generate(messages).text();
    await model.dispose();
    await (await navigator.gpu.requestAdapter()).requestDevice({ requiredLimits: { maxBindGroups: 4 } });
    return { ...seen, text, kernels: model.info.kernels.join() };
  }, FRANCE);
  assert.deepEqual(limits, [["maxBufferSize", "maxStorageBufferBindingSize"], ["maxBindGroups"]]);
  assert.ok(sources.length > 10 && sources.some((source) => source.includes("dot4I8Packed")));
  assert.deepEqual([sources.filter((source) => source.includes("override")), constants], [[], []]);
  assert.equal(text, PARIS);
  assert.match(kernels, /subgroups-dot4 head int8/);
});

test("a pipeline that does not compile leads to the CPU with a notice, before any weight is sent", async (t) => {
  const page = await newPage(t);
  const { text, notices, submits, refusal } = await page.evaluate(async (messages) => {
    const { wrap, halfbyte, GPUAdapterInfo, GPUDevice, GPUQueue } = globalThis;
    // `auto` would pass over a software adapter at once.
    Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false });
    const spoil = (code) => code.replace("fn attention(", "fn attention)");
    wrap(GPUDevice, "createShaderModule", (create, settings) => create({ ...settings, code: spoil(settings.code) }));
    let submits = 0;
    wrap(GPUQueue, "submit", (submit, buffers) => (submits++, submit(buffers)));
    const refusal = await halfbyte.load("/models/qwen2-awq", { webgpuKernels: "baseline" }).catch((e) => e.message);
    const refused = { refusal, submits };
    const notices = [];
    const model = await halfbyte.load("/models/qwen2-awq", { onNotice: (notice) => notices.push(notice) });
    return { ...refused, text: await model.generate(messages).text(), notices };
  }, FRANCE);
  assert.match(refusal, /^cannot use WebGPU: the GPU refused the work.*or use `backend: "cpu"`$/s);
  assert.deepEqual([submits, text], [0, PARIS]);
  assert.match(notices.join(), /^running on the CPU: .*not WebGPU, because the GPU refused the work/);
});

test("loading keeps few submits in flight, and a GPU that hangs ends the answer with an error", async (t) => {
  const page = await newPage(t);
  await page.clock.install();
  const { most, all } = await page.evaluate(async () => {
    const { wrap, halfbyte, GPUBuffer, GPUQueue } = globalThis;
    const submits = { all: 0, done: 0, most: 0 };
    wrap(GPUQueue, "submit", (submit, buffers) => {
      submits.most = Math.max(submits.most, ++submits.all - submits.done);
      return submit(buffers);
    });
    wrap(GPUQueue, "onSubmittedWorkDone", (ask) => {
      const sent = submits.all;
      return ask().then(() => void (submits.done = sent));
    });
    // These kernels load without a mapping, so the first is a step's.
    const isWaiting = new Promise((resolve) => wrap(GPUBuffer, "mapAsync", () => new Promise(() => resolve())));
    const model = await halfbyte.load("/shallow", { webgpuKernels: "baseline", cache: false });
    const loading = { ...submits };
    const answer = model.generate("a", { maxTokens: 1 }).text();
    globalThis.outcome = answer.catch(({ code, message }) => ({ code, message }));
    await Promise.race([isWaiting, answer]);
    return loading;
  });
  assert.ok(most <= 34 && most < all, `${most} of ${all}`);
  // A wait that does end starts the count again, so the clock runs until the outcome is there.
  let outcome;
  while (!outcome) {
    await page.clock.runFor(121_000);
    outcome = await page.evaluate(() => Promise.race([globalThis.outcome, undefined]));
  }
  assert.deepEqual(outcome, {
    code: "backend",
    message: "the GPU was lost (it finished no work in 120 s); load the model again",
  });
});
