// Drives the built demo page as a user would, on the real package. The software adapter is slow, so only the
// first test uses WebGPU.

import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { after, test } from "node:test";
import {
  FOLLOW_UP,
  FRANCE,
  MARKUP,
  QUESTION,
  RAMBLE,
  answer,
  ask,
  box,
  button,
  configure,
  drop,
  folder,
  lastReply,
  load,
  loaded,
  newChat,
  visitDemo,
} from "./page.js";
import { expected, imagePath, launch, REAL_MODEL } from "./rig.js";

const browser = await launch();
after(() => browser.close());
const visit = (t, options) => visitDemo(t, browser, options);

test("on WebGPU", async (t) => {
  const { page, server } = await visit(t, { backend: "webgpu" });

  await t.test("a link fills the form in but downloads nothing", async () => {
    await page.evaluate(async () => void (await navigator.serviceWorker.ready));
    assert.equal(await page.getByLabel("Hub id or URL").inputValue(), `${server.url}/tiny/qwen2-awq`);
    assert.doesNotMatch(JSON.stringify(server.requests), /\/tiny\/|payload-images/);
  });

  await t.test("loads, says what it runs on, and answers", async () => {
    await load(page);
    assert.equal(await page.locator("#card-backend").textContent(), "WebGPU");
    assert.notEqual(await page.locator("#card-device").textContent(), "");
    assert.ok((await page.locator("#card-kernels li").count()) > 0);
    assert.equal(await ask(page, QUESTION), FRANCE.text);
    assert.match(
      await lastReply(page).locator(".stats").textContent(),
      new RegExp(`${FRANCE.output_ids.length} tokens`),
    );
    assert.equal(await page.locator("#announcer").textContent(), FRANCE.text);
  });

  await t.test("the button or Escape stops an answer, and regenerate replaces it", async () => {
    await configure(page, RAMBLE);
    for (const stop of [() => button(page, "Stop").click(), () => page.keyboard.press("Escape")]) {
      await button(page, "Regenerate").click();
      await page.locator(".turn[aria-busy] .stats", { hasText: /[\d.]+ tokens\/s/ }).waitFor();
      await stop();
      assert.notEqual(await answer(page), "");
      assert.match(await lastReply(page).locator(".stats").textContent(), /stopped$/);
      assert.equal(await page.locator(".turn").count(), 2);
    }
  });

  await t.test("the benchmark can be stopped", async () => {
    await button(page, "Benchmark").click();
    await page.getByRole("dialog").getByRole("button", { name: "Stop" }).click();
    await page.getByRole("dialog").getByText("Stopped.").waitFor();
    await button(page, "Close").click();
  });

  await t.test("with the server down, the page reloads and the cached model answers", async () => {
    await server.close();
    // Otherwise the HTTP cache could stand in for the service worker.
    await (await page.context().newCDPSession(page)).send("Network.clearBrowserCache");
    await page.reload();
    assert.match(await page.locator("#cached-models li").textContent(), /qwen2-awq.*\d [kM]B/);
    await page.getByRole("button", { name: /^Load .*qwen2-awq/ }).click();
    await loaded(page);
    await newChat(page);
    await configure(page, {});
    await button(page, "Reset").click();
    assert.equal(await ask(page, QUESTION), FRANCE.text);
  });

  await t.test("a cached model can be removed", async () => {
    await page.getByRole("button", { name: /^Remove / }).click();
    await page.locator("#cache").waitFor({ state: "hidden" });
  });
});

test("settings and speed", async (t) => {
  const { page } = await visit(t);
  await load(page);

  await t.test("the system prompt reaches the model, and regenerate answers afresh", async () => {
    // The tiny model has only seen this question after this system prompt.
    assert.notEqual(await ask(page, FOLLOW_UP.messages.at(-1).content), FOLLOW_UP.text);
    await configure(page, { "System prompt": FOLLOW_UP.messages[0].content });
    await button(page, "Regenerate").click();
    assert.equal(await answer(page), FOLLOW_UP.text);
    await button(page, "Reset").click();
  });

  await t.test("the main thread has no task over 100 ms while generating", async () => {
    await newChat(page);
    await configure(page, { ...RAMBLE, "Max tokens": 256 });
    await browser.startTracing(page, { categories: ["toplevel", "blink.user_timing"] });
    await page.evaluate(() => void performance.mark("main-thread"));
    await ask(page, QUESTION);
    const { traceEvents } = JSON.parse(await browser.stopTracing());
    assert.match(await lastReply(page).locator(".stats").textContent(), /256 tokens .* cut off/);

    const main = traceEvents.find(({ name }) => name === "main-thread");
    const tasks = traceEvents.filter(({ pid, tid, tdur }) => pid === main.pid && tid === main.tid && tdur);
    // The thread's own CPU time: on a busy machine, wall time measures the other processes.
    const longest = tasks.reduce((most, { tdur }) => Math.max(most, tdur / 1000), 0);
    t.diagnostic(`the longest of ${tasks.length} tasks took ${longest} ms`);
    assert.ok(tasks.length > 0 && longest < 100);
    await button(page, "Reset").click();
  });

  await t.test("the benchmark's report can be copied", async () => {
    await button(page, "Benchmark").click();
    await button(page, "Copy report").click();
    await page.getByText("Copied.").waitFor();
    const report = await page.evaluate(() => navigator.clipboard.readText());
    assert.match(report, /^prompt: +[\d.]+ tokens\/s \([456]\d\d tokens\)$/m);
    assert.match(report, /^decode: +[\d.]+ tokens\/s \(128 tokens\)$/m);
    for (const line of [/^model: .*qwen2-awq/m, /^device: +\S/m, /^kernels: \S/m, /^browser: .*Chrome/m]) {
      assert.match(report, line);
    }
    await button(page, "Close").click();
  });
});

test("Shift+Enter adds a line, and the Enter that ends a composition sends nothing", async (t) => {
  const { page } = await visit(t);
  await load(page);
  await page.keyboard.type("a");
  await page.keyboard.press("Shift+Enter");
  assert.equal(await box(page).inputValue(), "a\n");
  const session = await page.context().newCDPSession(page);
  await session.send("Input.imeSetComposition", { text: "に", selectionStart: 1, selectionEnd: 1 });
  await page.keyboard.press("Enter");
  assert.equal(await page.locator(".turn").count(), 0);
});

test("folders", async (t) => {
  const { page } = await visit(t);
  const choose = async (path) => {
    await page.locator("#folder").setInputFiles(path);
    await page.locator("#load-error:not(:empty), #title", { hasText: basename(path) }).waitFor();
    await loaded(page);
  };

  await t.test("a chosen folder answers, its subfolders are ignored, and markup stays text", async () => {
    const path = folder(MARKUP);
    mkdirSync(join(path, "onnx"));
    writeFileSync(join(path, "onnx/config.json"), "not this one");
    await choose(path);
    assert.equal(await page.locator("#card-name").textContent(), MARKUP);
    assert.equal(await ask(page, QUESTION), FRANCE.text);
    await configure(page, { "Max tokens": 2 });
    await ask(page, MARKUP);
    assert.equal(await page.locator(".turn.user").last().textContent(), MARKUP);
    assert.equal(await page.locator("img[src=x]").count(), 0);
  });

  await t.test("a dropped base model continues raw text, and says so", async () => {
    const path = folder("base", { "tokenizer_config.json": { chat_template: undefined } });
    await drop(page, path);
    await page.getByText("This is a base model").waitFor();
    await button(page, "Reset").click();
    assert.equal(await page.locator("#card-name").textContent(), "base");
    assert.equal(await ask(page, FRANCE.prompt), FRANCE.text);
  });

  await t.test("an image dropped on a text model is refused, and the model stays", async () => {
    await drop(page, imagePath("wide"));
    await page.getByText("Images need a vision model").waitFor();
    assert.deepEqual(
      [await page.locator("#attach").isVisible(), await page.locator("#title").textContent()],
      [false, "base"],
    );
  });
});

test("images", async (t) => {
  const { page, server } = await visit(t, { model: "/tiny/internvl2-awq" });
  const [, , , TALL, SMALL, BOTH] = expected("internvl2-awq").chats;
  const names = (within) => page.locator(`${within} img`).evaluateAll((images) => images.map(({ alt }) => alt));
  const attach = (files) => page.locator("#attach-files").setInputFiles(files);
  await load(page);

  await t.test("several are chosen, one is removed, and the rest are sent and shown", async () => {
    const [chooser] = await Promise.all([page.waitForEvent("filechooser"), button(page, "Attach images").click()]);
    await chooser.setFiles(["wide", "tall", "small"].map(imagePath));
    await button(page, "Remove tall.png").click();
    assert.equal(await ask(page, "Compare them."), BOTH.text);
    assert.deepEqual([await names(".turn.user"), await names("#attachments")], [["wide.png", "small.png"], []]);
  });

  await t.test("one can be pasted or dropped", async () => {
    await newChat(page);
    await page.evaluate(async () => {
      const png = await (await fetch("/tiny/images/tall.png")).blob();
      await navigator.clipboard.write([new ClipboardItem({ "image/png": png })]);
    });
    await page.keyboard.press("ControlOrMeta+V");
    await page.locator("#attachments img").waitFor();
    assert.equal(await ask(page, "What is this?"), TALL.text);

    await newChat(page);
    await drop(page, imagePath("small"));
    await button(page, "Remove small.png").waitFor();
    assert.equal(await ask(page, "What is this?"), SMALL.text);
  });

  await t.test("earlier ones count towards the limit, and their turns are dropped to keep within it", async () => {
    await configure(page, { "Max tokens": 2 });
    await attach(Array(33).fill(imagePath("small")));
    await page.getByText("A message may have 32 images.").waitFor();
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth - innerWidth), 0);
    await ask(page, "What is this?");
    assert.match((await lastReply(page).locator(".notice, .error").allTextContents()).join(), /turns? \w+ dropped\.$/);
  });

  await t.test("once they have been used, they work with the server down", async () => {
    await server.close();
    await (await page.context().newCDPSession(page)).send("Network.clearBrowserCache");
    await page.reload();
    await page.getByRole("button", { name: /^Load .*internvl2-awq/ }).click();
    await loaded(page);
    await newChat(page);
    await configure(page, { "Max tokens": "" });
    await attach(imagePath("small"));
    await button(page, "Remove small.png").waitFor();
    assert.equal(await ask(page, "What is this?"), SMALL.text);
  });
});

test("the real SmolLM2 AWQ model answers", { skip: !REAL_MODEL && "the model is absent" }, async (t) => {
  const { page } = await visit(t, { model: "/real/" });
  await button(page, "Load model").click();
  await page.getByText(/^[\d.]+ [kM]B of \d+ MB/).waitFor();
  await loaded(page);
  await configure(page, { Temperature: 0, "Max tokens": 6 });
  assert.equal(await ask(page, QUESTION), "The capital of France is Paris");
});
