// The package's behaviour, in Node.

import assert from "node:assert/strict";
import { cpSync, openAsBlob, readFileSync, readdirSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { pathToFileURL } from "node:url";
import { crc32 } from "node:zlib";
import { HalfbyteError, load } from "halfbyte";
import { QWEN_05B, madeUp } from "./made-up.js";
import { CHECKPOINTS, FRANCE, PARIS, expected, imagePart, imagePath, scratch } from "./rig.js";

const TINY = join(CHECKPOINTS, "qwen2-awq");
const CPU = { backend: "cpu" };
const ENDLESS = { ignoreEos: true };
const model = await load(TINY, CPU);
after(() => model.dispose());

const refused = (code, message) => ({ name: "HalfbyteError", code, message });

function altered(change) {
  const folder = join(scratch(), "my model");
  cpSync(TINY, folder, { recursive: true });
  change((file) => join(folder, file));
  return folder;
}

test("a path, a file URL, files, and a folder saved on Windows all load", async () => {
  const files = readdirSync(TINY).map((name) => new File([readFileSync(join(TINY, name))], name));
  const fromWindows = altered((at) => {
    for (const file of ["config.json", "tokenizer.json", "tokenizer_config.json"].map(at)) {
      writeFileSync(file, `\uFEFF${readFileSync(file, "utf8").replaceAll("\n", "\r\n")}`);
    }
  });
  for (const source of [`${TINY}/`, pathToFileURL(TINY), files, fromWindows]) {
    const heard = [];
    const loaded = await load(source, { onNotice: (notice) => heard.push(notice), onProgress: (p) => heard.push(p) });
    assert.equal(await loaded.generate(FRANCE).text(), PARIS);
    assert.match(heard.pop(), /^running on the CPU: .*not WebGPU, because Node has none$/);
    assert.ok(heard.at(-1).total > 0 && heard.at(-1).loaded === heard.at(-1).total);
    await loaded.dispose();
  }
});

test("a bad source or option is refused by name", async () => {
  const huge = madeUp({ ...QWEN_05B, layers: 28, hidden: 3584, intermediate: 18_944, heads: 28 }).folder;
  const cases = [
    ["", {}, "request", /source is empty/],
    [42, {}, "request", /must be a string, a URL or a list/],
    ["./nowhere", {}, "not-found", /nowhere: no such folder/],
    [join(TINY, "config.json"), {}, "file", /is a file/],
    [[], {}, "file", /has no config.json/],
    [altered((at) => rmSync(at("model.safetensors"))), {}, "file", /has no model.safetensors/],
    [altered((at) => truncateSync(at("model.safetensors"), 500_000)), {}, "file", /cut short .* inside tensor/],
    [huge, {}, "memory", /needs 4\.9\d GB of memory, but 4.00 GB is available/],
    [TINY, { contextLength: 2 ** 31 }, "memory", /lower `contextLength`/],
    [TINY, { contextLength: 0 }, "request", /`contextLength` must be a whole number from 1/],
    [TINY, { backend: "cuda" }, "request", /`backend` must be "auto" or/],
    [TINY, { context_length: 9 }, "request", /`context_length` is not supported/],
    [TINY, { quantize: "int8" }, "request", /already AWQ.*; load it without `quantize`/],
  ];
  for (const [source, options, code, message] of cases)
    await assert.rejects(load(source, options), refused(code, message));
});

test("a bad request is refused by name, and the model goes on", async () => {
  const circular = {};
  circular.self = circular;
  const cases = [
    [[], {}, /at least one message/],
    ["", {}, /prompt is empty/],
    ["word ".repeat(9000), {}, /^the prompt has \d+ tokens.*raise `contextLength`/],
    ["x".repeat(5e6), {}, /over the limit of 4000000/],
    [[{ role: "robot", content: "" }], {}, /`messages\[0\].role`/],
    [[{ role: "user", content: [{ type: "input_audio" }] }], {}, /`messages\[0\].content`/],
    [expected("internvl2-awq").chats[2].messages, {}, /the model takes only text; leave out the images/],
    [FRANCE, { temperature: NaN }, /`temperature` must be a finite number/],
    [FRANCE, { topP: 2 }, /`top_p` is 2/],
    [FRANCE, { maxTokens: 1.5 }, /`maxTokens` must be a whole number/],
    [FRANCE, { stop: Array(65).fill("x") }, /`stop` must be/],
    [FRANCE, { templateVariables: circular }, /not JSON/],
  ];
  for (const [prompt, options, message] of cases) {
    await assert.rejects(async () => model.generate(prompt, options).text(), refused("request", message));
  }
  await model.generate("half a pair: \ud83d", { maxTokens: 1 }).text();
  assert.equal(await model.generate(FRANCE).text(), PARIS);
});

test("stop strings, token limits and seeds work", async () => {
  const [stopped, cut] = [model.generate(FRANCE, { stop: "nce is" }), model.generate(FRANCE, { maxTokens: 2 })];
  assert.deepEqual([await stopped.text(), stopped.finishReason], ["The capital of Fra", "stop"]);
  await cut.text();
  assert.deepEqual(
    [cut.outputIds, cut.finishReason],
    [expected("qwen2-awq").chats[0].output_ids.slice(0, 2), "length"],
  );
  const hot = (seed) => model.generate(FRANCE, { temperature: 9, maxTokens: 12, seed, ...ENDLESS }).text();
  assert.equal(await hot(-7), await hot(-7));
  assert.equal(new Set([await hot(1), await hot(2), await hot(), await hot()]).size, 4);
});

test("calls that overlap advance together, and each gets its solo answer", async () => {
  const ask = (seed) => model.generate(FRANCE, { temperature: 9, maxTokens: 200, seed, ...ENDLESS });
  const answers = [0, 1, 2].map(ask);
  const texts = answers.map((answer) => answer.text());
  await texts[0];
  assert.ok(answers[2].outputIds.length > 100);
  for (const [seed, text] of texts.entries()) assert.equal(await text, await ask(seed).text());
});

test("a follow-up turn reuses every whole page of the last", async () => {
  const chat = [{ role: "system", content: "Be brief. ".repeat(12) }, ...FRANCE];
  const first = model.generate(chat, { maxTokens: 1 });
  const next = model.generate([...chat, { role: "assistant", content: await first.text() }, ...FRANCE], {
    maxTokens: 1,
  });
  await next.text();
  assert.deepEqual([first.cachedTokens, next.cachedTokens], [0, first.promptIds.length & ~31]);
  assert.ok(next.cachedTokens >= 64);
});

test("leaving the loop or aborting frees the engine's room for others", { timeout: 20_000 }, async (t) => {
  // Each of these would fill the cache for minutes.
  const roomy = await load(TINY, { ...CPU, contextLength: 100_000, onNotice() {} });
  t.after(() => roomy.dispose());
  for (let round = 0; round < 20; round++) {
    for await (const piece of roomy.generate(FRANCE, ENDLESS)) if (piece) break;
    const control = new AbortController();
    const abortAtOnce = async () => {
      for await (const piece of roomy.generate(FRANCE, { ...ENDLESS, signal: control.signal })) control.abort(piece);
    };
    await assert.rejects(abortAtOnce, (reason) => reason === control.signal.reason);
  }
  await assert.rejects(load(TINY, { signal: AbortSignal.abort() }), { name: "AbortError" });
});

test("dispose ends answers in progress and later ones", async () => {
  const doomed = await load(TINY, CPU);
  const running = assert.rejects(doomed.generate(FRANCE, ENDLESS).text(), refused("disposed", /load it again/));
  await Promise.all([doomed.dispose(), doomed.dispose(), running]);
  await assert.rejects(doomed.generate(FRANCE).text(), HalfbyteError);
});

test("chat completions have OpenAI's shape, streamed and not", async () => {
  const { create } = model.chat.completions;
  const { prompt_ids, output_ids } = expected("qwen2-awq").chats[0];
  const messages = [{ role: "user", content: [{ type: "text", text: FRANCE[0].content }] }];
  const whole = await create({ model: "any", messages, max_tokens: null, n: 1, user: "u" });
  const message = { role: "assistant", content: PARIS, refusal: null };
  assert.deepEqual(whole.choices, [{ index: 0, message, logprobs: null, finish_reason: "stop" }]);
  assert.deepEqual([whole.usage.prompt_tokens, whole.usage.completion_tokens], [prompt_ids.length, output_ids.length]);

  const chunks = [];
  for await (const chunk of await create({ messages, stream: true, stream_options: { include_usage: true } })) {
    chunks.push(chunk);
  }
  const { choices, usage } = chunks.pop();
  assert.deepEqual([choices, usage], [[], whole.usage]);
  assert.equal(chunks.map(({ choices }) => choices[0].delta.content).join(""), PARIS);
  assert.deepEqual([chunks[0].choices[0].delta.role, chunks.at(-1).choices[0].finish_reason], ["assistant", "stop"]);
  assert.deepEqual([whole.object, chunks[0].object], ["chat.completion", "chat.completion.chunk"]);

  for (const field of [{ audio: {} }, { logit_bias: {} }, { top_p: 2 }]) {
    const named = refused("request", new RegExp(`\`${Object.keys(field)[0]}\``));
    await assert.rejects(create({ messages, stream: true, ...field }), named);
  }
});

test("images", async (t) => {
  const seer = await load(join(CHECKPOINTS, "internvl2-awq"), CPU);
  t.after(() => seer.dispose());
  const [WIDE, png] = [expected("internvl2-awq").chats[2], readFileSync(imagePath("wide"))];
  const about = (...parts) => [{ role: "user", content: [...parts, { type: "text", text: "What is this?" }] }];
  assert.deepEqual([seer.info.canSee, model.info.canSee], [true, false]);

  await t.test("a bad one is refused by its place", async () => {
    const vast = Buffer.from(png);
    for (const side of [16, 20]) vast.writeUInt32BE(9000, side);
    vast.writeUInt32BE(crc32(vast.subarray(12, 29)), 29);
    const cases = [
      [undefined, /url` must be a `data:` URL in base 64, a Blob or bytes/],
      [imagePath("wide"), /url` must be/],
      ["data:image/png,raw", /url` must be/],
      ["data:image/png;base64,%%%%", /is not in base 64/],
      [new Blob(["<svg/>"]), /is not PNG, JPEG, WebP or GIF/],
      [new Uint8Array(), /is not PNG/],
      [png.subarray(0, 9000), /cannot be decoded/],
      [vast, /has 9000 × 9000 pixels, and the limit is/],
      [new Uint8Array(2 ** 25 + 1), /over the limit of 33554432 bytes/],
      [`data:;base64,${Buffer.alloc(2 ** 25 + 1).toString("base64")}`, /over the limit of 33554432 bytes/],
    ];
    for (const [url, { source }] of cases) {
      const message = new RegExp(`^\`messages\\[0].content\\[1].image_url.*${source}`);
      await assert.rejects(
        async () => seer.generate(about(imagePart(png), imagePart(url))).text(),
        refused("request", message),
      );
    }
    const tooMany = about(...Array(33).fill(imagePart(png)));
    assert.throws(() => seer.generate(tooMany), refused("request", /33 images, over the limit of 32/));
    assert.throws(
      () => seer.generate(about(imagePart(png, { detail: "max" }))),
      refused("request", /`detail` must be/),
    );
  });

  await t.test("a Blob, bytes and a URL longer than any text all give upstream's answer", async () => {
    const [padded, inside] = [
      Buffer.concat([png, Buffer.alloc(4e6)]),
      Buffer.concat([Buffer.alloc(9), png]).subarray(9),
    ];
    const files = [await openAsBlob(imagePath("wide")), inside, new Uint8Array(png).buffer];
    for (const url of [...files, `data:image/png;base64,${padded.toString("base64")}`]) {
      const { choices, usage } = await seer.chat.completions.create({ messages: about(imagePart(url)) });
      assert.deepEqual([choices[0].message.content, usage.prompt_tokens], [WIDE.text, WIDE.prompt_ids.length]);
    }
  });

  await t.test("low detail is one tile, as a small image is", async () => {
    const answer = seer.generate(about(imagePart(png, { detail: "low" })), { maxTokens: 1 });
    await answer.text();
    assert.deepEqual(answer.promptIds, expected("internvl2-awq").chats[4].prompt_ids);
  });
});

test("a developer message is a system one", async () => {
  const prompts = ["developer", "system"].map((role) => model.generate([{ role, content: "Hi" }], { maxTokens: 0 }));
  await Promise.all(prompts.map((answer) => answer.text()));
  assert.deepEqual(prompts[0].promptIds, prompts[1].promptIds);
});
