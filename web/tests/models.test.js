// Models and kernels give upstream's results in Chromium.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { after, test } from "node:test";
import { QWEN_05B, madeUp } from "./made-up.js";
import { CHECKPOINTS, FRANCE, PARIS, WEB, expected, launch, packagePage, serve } from "./rig.js";

const BASIC_SET = readdirSync(CHECKPOINTS).filter((name) => name !== "expected");
const small = madeUp(QWEN_05B, { tokens: 151_643 });
const site = await serve({ "/": WEB, "/models/": CHECKPOINTS, "/small/": small.folder });
const browser = await launch();
const page = await packagePage(browser, site);
after(() => Promise.all([browser.close(), site.close()]));

for (const backend of ["webgpu", "cpu"]) {
  test(`the tiny checkpoints give upstream's tokens on ${backend}`, async () => {
    assert.equal(BASIC_SET.length, 7);
    for (const name of BASIC_SET) {
      // The software adapter is slow, so it gets each model's first chat, and one batch of two.
      const chats = expected(name).chats.slice(0, backend === "cpu" ? Infinity : name === "qwen2-awq" ? 2 : 1);
      const found = await page.evaluate(
        async ([name, backend, chats]) => {
          const model = await globalThis.halfbyte.load(`/models/${name}`, { backend });
          const answers = chats.map(async ({ messages, tools, prompt, chat_template_kwargs }) => {
            // The package takes no tools, so those chats go in as upstream rendered them.
            const answer = model.generate(tools ? prompt : messages, { templateVariables: chat_template_kwargs });
            return [await answer.text(), answer.promptIds, answer.outputIds, answer.finishReason];
          });
          return [model.info.backend, await Promise.all(answers).finally(() => model.dispose())];
        },
        [name, backend, chats],
      );
      const wanted = chats.map((chat) => [chat.text, chat.prompt_ids, chat.output_ids, "stop"]);
      assert.deepEqual(found, [backend, wanted], name);
    }
  });
}

test("the wasm SIMD kernels agree with the reference", async () => {
  const { ok, failures, device, checks } = await page.evaluate(() => globalThis.halfbyte.doctor({ backend: "cpu" }));
  assert.deepEqual([ok, failures, checks > 50, device.includes("wasm-simd kernels")], [true, [], true, true]);
});

test("Qwen2.5-0.5B's shapes load under default limits, in few requests and a small heap", async (t) => {
  site.requests.length = 0;
  const { info, progress } = await page.evaluate(async () => {
    const progress = [];
    const options = { webgpuKernels: "baseline", cache: false, onProgress: (now) => progress.push(now) };
    const model = await globalThis.halfbyte.load("/small", options);
    await model.dispose();
    return { info: model.info, progress };
  });
  const ranges = site.requests.filter(({ range }) => range).map(({ range }) => range.match(/\d+/g).map(Number));
  t.diagnostic(`wasm heap ${Math.round(info.wasmBytes / 1e6)} MB, ${ranges.length} range requests`);
  assert.deepEqual([info.backend, info.contextLength], ["webgpu", 32_768]);
  assert.match(info.device, /baseline kernels/);
  assert.ok(info.wasmBytes < 256e6);

  const bytes = small.neededBytes;
  assert.deepEqual(progress.at(-1), { loaded: bytes, downloaded: bytes, total: bytes });
  assert.ok(progress.every((now, index) => index === 0 || now.loaded > progress[index - 1].loaded));
  // Three for the header, and a short one at the end of the bytes on each side of the head.
  assert.ok(ranges.length <= bytes / 2 ** 23 + 5);
  assert.deepEqual(
    ranges.filter(([first, last]) => last >= small.head[0] && first < small.head[1]),
    [],
  );
});

test("auto takes the CPU over a software adapter or none, and says why", async (t) => {
  const plain = await launch({ webgpu: false });
  t.after(() => plain.close());
  const plainPage = await packagePage(plain, site);
  const ask = (page, backend) =>
    page.evaluate(
      async ([backend, messages]) => {
        const notices = [];
        const model = await globalThis.halfbyte.load("/models/qwen2-awq", {
          backend,
          onNotice: (n) => notices.push(n),
        });
        return [await model.generate(messages).text(), ...notices].join("\n");
      },
      [backend, FRANCE],
    );
  const because = (reason) =>
    new RegExp(`^${PARIS}\nrunning on the CPU: .*wasm-simd.*not WebGPU, because .*${reason}$`);
  assert.match(await ask(page, "auto"), because("is no real GPU"));
  assert.match(await ask(plainPage, "auto"), because("offers no adapter"));
  await assert.rejects(ask(plainPage, "webgpu"), /cannot use WebGPU: .*or use `backend: "cpu"`/);
});
