// Models and kernels give upstream's results in Chromium.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readdirSync } from "node:fs";
import { after, test } from "node:test";
import { QWEN_05B, madeUp } from "./made-up.js";
import {
  BINARY,
  CHECKPOINTS,
  FRANCE,
  PARIS,
  REAL_MODEL,
  WEB,
  dataUrl,
  expected,
  imagePart,
  imagePath,
  isolate,
  launch,
  packagePage,
  serve,
} from "./rig.js";

const WITHOUT_UPSTREAM_CHATS = ["expected", "images", "qwen2-agent", "qwen2-lora", "qwen3-embedding"];
const ALL = readdirSync(CHECKPOINTS).filter((name) => !WITHOUT_UPSTREAM_CHATS.includes(name));
/** The software adapter is slow, so it gets only these chats. A model's chats run as one batch. */
const ON_WEBGPU = {
  "gemma3-w4a16": [0],
  "granite-moe": [0],
  "internvl2-awq": [2, 5],
  "llama3-bf16": [0],
  "mistral-window": [0],
  "qwen2-awq": [0, 1],
  "qwen2-awq-odd": [0],
  "qwen2-awq-overflow": [0],
  "qwen2-f16": [0],
  "qwen2-yarn-f32": [0],
  "qwen2_5-vl-awq": [4],
  "qwen3-awq": [0, 1],
  "qwen3-vl-w4a16": [2],
  "qwen3_5-moe-w4a16": [0],
};
const small = madeUp(QWEN_05B, { tokens: 151_643 });
const site = await serve({ "/": WEB, "/models/": CHECKPOINTS, "/small/": small.folder });
const browser = await launch();
const page = await packagePage(browser, site);
after(() => Promise.all([browser.close(), site.close()]));

/** Between Qwen-VL's `<img>` and `</img>`, upstream spells the image's path before it overwrites those slots. */
function withBlankSlots(name, ids) {
  const [opening, padding] = [694, 696];
  const first = name === "qwen-vl-gptq" ? ids.indexOf(opening) + 1 : 0;
  return first > 0 ? [...ids].fill(padding, first, first + 256) : ids;
}

/** Upstream's text keeps Granite's special token before a call. An answer leaves special tokens out. */
const shown = ({ text }) => text.replace("<|tool_call|>", "");

for (const backend of ["webgpu", "cpu"]) {
  test(`the tiny checkpoints give upstream's tokens on ${backend}`, async () => {
    assert.equal(ALL.length, 30);
    for (const name of backend === "cpu" ? ALL : Object.keys(ON_WEBGPU)) {
      const chats = expected(name).chats.filter((_, index) => backend === "cpu" || ON_WEBGPU[name].includes(index));
      const found = await page.evaluate(
        async ([name, backend, chats]) => {
          const model = await globalThis.halfbyte.load(`/models/${name}`, { backend });
          const answers = chats.map(async ({ messages, tools, prompt, chat_template_kwargs }) => {
            // `generate` takes no tools, so those chats go in as upstream rendered them.
            const answer = model.generate(tools ? prompt : messages, { templateVariables: chat_template_kwargs });
            return [await answer.text(), answer.promptIds, answer.outputIds, answer.finishReason];
          });
          return [model.info.backend, await Promise.all(answers).finally(() => model.dispose())];
        },
        [name, backend, chats],
      );
      const wanted = chats.map((chat) => [shown(chat), withBlankSlots(name, chat.prompt_ids), chat.output_ids, "stop"]);
      assert.deepEqual(found, [backend, wanted], name);
    }
  });
}

test("an image's pixels are bounded by its part, or else by the model's options", async () => {
  const [{ content }] = expected("qwen2_5-vl-awq").chats[2].messages;
  const found = await page.evaluate(async ([image, question]) => {
    const options = { backend: "cpu", maxPixels: 12 * 28 * 28, quantizeVision: "int8" };
    const model = await globalThis.halfbyte.load("/models/qwen2_5-vl-awq", options);
    const tokens = async (bounds) => {
      const part = { ...image, image_url: { ...image.image_url, ...bounds } };
      const answer = model.generate([{ role: "user", content: [part, question] }], { maxTokens: 1 });
      return answer.text().then(
        () => answer.promptIds.filter((id) => id === 486).length,
        ({ message }) => message,
      );
    };
    const counts = [await tokens({}), await tokens({ max_pixels: 3 * 28 * 28 }), await tokens({ min_pixels: 1e5 })];
    model.dispose();
    return [counts, model.info.kernels.join()];
  }, content);
  const [[usual, fewer, refusal], kernels] = found;
  assert.deepEqual([usual, fewer], [5 * 2, 2]);
  assert.match(refusal, /^`messages\[0\]\.content\[0\]\.image_url`: .* higher `maxPixels`/);
  assert.match(kernels, /int8/);
});

test("the real SmolVLM describes a picture", { skip: !REAL_MODEL && "real models are absent" }, async (t) => {
  const folder = execFileSync(BINARY, ["pull", "HuggingFaceTB/SmolVLM-256M-Instruct"], { encoding: "utf8" }).trim();
  const isolated = await serve({ "/": WEB, "/real/": folder }, isolate);
  const own = await packagePage(browser, isolated);
  t.after(() => own.close().then(isolated.close));
  const picture = imagePart(dataUrl(imagePath("small")), { detail: "low" });
  const text = await own.evaluate(async (picture) => {
    const model = await globalThis.halfbyte.load("/real/", { backend: "cpu", quantizeVision: "int8", cache: false });
    const content = [picture, { type: "text", text: "What shape is in the image, and what color is it?" }];
    return model.generate([{ role: "user", content }], { temperature: 0, maxTokens: 30 }).text();
  }, picture);
  // transformers' answer, in which every token leads the next best by 0.87 or more, so rounding cannot turn it.
  assert.equal(text, " The shape in the image is a circle.");
});

test("a colour profile is applied, and a browser's JPEG and WebP are read", async () => {
  const { messages, text } = expected("internvl2-awq").chats[2];
  const found = await page.evaluate(
    async ([
      {
        content: [wide, question],
      },
    ]) => {
      const model = await globalThis.halfbyte.load("/models/internvl2-awq", { backend: "cpu" });
      const ask = async ({ canvas }, type, options) => {
        const image = { type: "image_url", image_url: { url: await canvas.convertToBlob({ type }) } };
        const answer = model.generate([{ role: "user", content: [image, question] }], options);
        return { text: await answer.text(), cached: answer.cachedTokens };
      };
      const found = [];
      // The second red is beyond sRGB's, so it becomes the first. Only the very same pixels find a prompt in the cache.
      for (const [colorSpace, colour] of [
        ["srgb", "1 0 0"],
        ["display-p3", ".94 .08 .08"],
        ["srgb", ".94 .08 .08"],
      ]) {
        const context = new OffscreenCanvas(40, 40).getContext("2d", { colorSpace, willReadFrequently: true });
        context.fillStyle = `color(${colorSpace} ${colour})`;
        context.fillRect(0, 0, 40, 40);
        found.push(await ask(context, "image/png", { maxTokens: 1 }));
      }
      const bitmap = await createImageBitmap(await (await fetch(wide.image_url.url)).blob());
      const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d", { willReadFrequently: true });
      context.drawImage(bitmap, 0, 0);
      for (const type of ["image/jpeg", "image/webp"]) found.push(await ask(context, type, { maxTokens: 20 }));
      await model.dispose();
      return found;
    },
    messages,
  );
  assert.deepEqual(
    found.map((answer, index) => (index < 3 ? answer.cached : answer.text)),
    [0, 32, 0, text, text],
  );
});

test("the wasm SIMD kernels agree with the reference", async () => {
  const { ok, failures, device, checks } = await page.evaluate(() => globalThis.halfbyte.doctor({ backend: "cpu" }));
  assert.deepEqual([ok, failures, checks > 50, device.includes("wasm-simd-relaxed kernels")], [true, [], true, true]);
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
  // Four rows at five places, of the head and of the embedding, show that the head is a copy.
  const isSample = ([first, last]) => last + 1 - first === 4 * QWEN_05B.hidden * 2;
  const others = ranges.filter((range) => !isSample(range));
  assert.equal(ranges.length - others.length, 10);
  // Three for the header, and a short one at the end of the bytes on each side of the head.
  assert.ok(others.length <= bytes / 2 ** 23 + 5);
  assert.deepEqual(
    others.filter(([first, last]) => last >= small.head[0] && first < small.head[1]),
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
