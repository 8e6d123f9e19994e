// Choosing and loading models in the demo, and all that can go wrong with that.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, readFileSync, readdirSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { inspect } from "halfbyte";
import { QWEN_05B, madeUp } from "./made-up.js";
import {
  FRANCE,
  MARKUP,
  PHONE,
  QUESTION,
  answer,
  ask,
  assertAccessible,
  button,
  configure,
  drop,
  folder,
  load,
  loaded,
  message,
  press,
  shown,
  visitDemo,
} from "./page.js";
import { BINARY, REAL_MODEL, WEB, launch, scratch } from "./rig.js";
import { importSource } from "./source.js";

const browser = await launch({ webgpu: false });
after(() => browser.close());
const visit = (t, options) => visitDemo(t, browser, options);
const { PRESETS } = await importSource("../demo/models/presets.ts");
const WITH_REAL_MODELS = { skip: !REAL_MODEL && "real models are absent" };
const pull = (id) => execFileSync(BINARY, ["pull", id], { encoding: "utf8" }).trim();

async function choose(page, source) {
  if (!(await page.getByLabel("Hub id or URL").isVisible()))
    await page.getByText("Choose a model", { exact: true }).click();
  await page.getByLabel("Hub id or URL").fill(source);
  await button(page, "Load model").click();
}

/** The chat has its first turn, and its model still answers. */
async function assertChatGoesOn(page) {
  await page.locator("#loading").waitFor({ state: "hidden" });
  await button(page, "Regenerate").click();
  await answer(page);
  assert.deepEqual(await shown(page), [QUESTION, FRANCE.text]);
}

test("a cached model loads with a notice when its address answers 404, 403 or a page", async (t) => {
  const { page, server } = await visit(t);
  await load(page);
  for (const [status, body] of [
    [404, ""],
    [403, ""],
    [200, "<!doctype html><title>Log in</title>"],
  ]) {
    server.intercept = ({ url }, response) => url.startsWith("/tiny/") && response.writeHead(status).end(body);
    await page.reload();
    await load(page);
    await page.getByText("so the cached copy is used").waitFor();
  }
  assert.equal(await ask(page, QUESTION), FRANCE.text);
});

test("a load that fails, early or late, leaves the model and the chat as they were", async (t) => {
  const broken = folder("broken");
  truncateSync(join(broken, "tokenizer.json"), 99);
  const { page, server } = await visit(t, { routes: { "/broken/": broken } });
  await load(page);
  await ask(page, QUESTION);
  await page.evaluate(() => {
    const count = () => (globalThis.unloads += Number(document.getElementById("card").hidden));
    globalThis.unloads = 0;
    new MutationObserver(count).observe(document.getElementById("card"), { attributeFilter: ["hidden"] });
  });
  const shards = folder("shards");
  rmSync(join(shards, "model.safetensors"));
  const index = { weight_map: { "model.embed_tokens.weight": `${MARKUP}.safetensors` } };
  writeFileSync(join(shards, "model.safetensors.index.json"), JSON.stringify(index));
  const mistakes = [
    [() => choose(page, `${server.url}/tiny/qwen2-awk`), "qwen2-awk/config.json: not found"],
    [() => choose(page, "ftp://models"), "neither a hub id nor"],
    [() => page.locator("#folder").setInputFiles(shards), MARKUP],
    [() => drop(page, join(shards, "tokenizer.json")), "has no config.json"],
  ];
  for (const [make, problem] of mistakes) {
    await make();
    await page.locator("#load-error", { hasText: problem }).waitFor();
    await assertChatGoesOn(page);
  }
  assert.deepEqual([await page.evaluate(() => globalThis.unloads), await page.locator("img[src=x]").count()], [0, 0]);

  // Only loading reads the tokenizer, and by then the working model has made room.
  await choose(page, `${server.url}/broken`);
  await page.locator("#load-error", { hasText: "tokenizer.json" }).waitFor();
  await assertChatGoesOn(page);
  assert.match(await message(page, "load-error"), /tokenizer.json/);
});

test("a cancelled download and an empty folder get a word, and what is unfinished is listed so", async (t) => {
  const { page, server } = await visit(t);
  const isSlab = ({ headers }) => /-\d{6}$/.test(headers.range) && !/=(\d+)\d{4}-\1\d{4}$/.test(headers.range);
  const stalled = new Promise((resolve) => (server.intercept = (request) => isSlab(request) && !resolve()));
  await button(page, "Load model").click();
  await stalled;
  await button(page, "Cancel").click();
  assert.match(await message(page, "load-status"), /qwen2-awq was cancelled/);
  await page.locator("#cached-models li", { hasText: "Unfinished" }).waitFor();
  assert.equal(await page.locator("#load-error").textContent(), "");

  server.intercept = () => false;
  await page.getByRole("button", { name: /^Resume .*qwen2-awq/ }).click();
  await loaded(page);
  await page.getByRole("button", { name: /^Load .*qwen2-awq/ }).waitFor();
  assert.equal(await page.locator("#load-status").textContent(), "");

  const empty = join(scratch(), "vacant");
  mkdirSync(empty);
  await drop(page, empty);
  assert.match(await message(page, "load-error"), /^vacant has no files/);
  await page
    .locator("#folder")
    .setInputFiles([])
    .catch(() => page.locator("#folder").dispatchEvent("cancel"));
  assert.match(await message(page, "load-status"), /the folder is empty/);
  assert.equal(await ask(page, QUESTION), FRANCE.text);
});

test("errors advise the page's own fields, and those work", async (t) => {
  const { page, server } = await visit(t);
  await page.getByText("More options").click();
  await page.getByLabel("Backend").selectOption("webgpu");
  await button(page, "Load model").click();
  assert.match(await message(page, "load-error"), /cannot use WebGPU.*“Backend: CPU”$/);
  await page.getByLabel("Backend").selectOption("cpu");

  await page.getByLabel("Context length").fill("2000000000");
  await button(page, "Load model").click();
  assert.match(await message(page, "load-error"), /may not fit: it needs [\d.]+ GB.*lower “Context length”/);
  await button(page, "Load anyway").click();
  assert.match(await message(page, "load-error"), /there is room for.*lower “Context length”/);
  await page.getByLabel("Context length").fill("128");
  await load(page);
  assert.equal(await page.locator("#card-context").textContent(), "128 tokens");

  // A hub that wants a token, in place of the real one.
  const tokens = [];
  await page.context().route("https://huggingface.co/**", async (route) => {
    tokens.push(await route.request().headerValue("authorization"));
    await route.fulfill({ status: 401, headers: { "Access-Control-Allow-Origin": server.url } });
  });
  await choose(page, "acme/gated");
  assert.match(await message(page, "load-error"), /give an “Access token” that may read it/);
  await page.getByLabel("Access token").fill("hf_secret");
  await button(page, "Load model").click();
  assert.match(await message(page, "load-error"), /check that your “Access token”/);
  assert.equal(tokens.at(-1), "Bearer hf_secret");
  assert.doesNotMatch(await page.evaluate(() => JSON.stringify(localStorage)), /hf_secret/);
});

test("every option that the package's advice can name has the page's words", async () => {
  const { inPageWords } = await importSource("../demo/models/advice.ts");
  const workerFiles = readdirSync(join(WEB, "src/worker")).map((name) => join("src/worker", name));
  const code = [...workerFiles, "wasm/src/boundary.rs", "wasm/src/question.rs"].map((file) =>
    readFileSync(join(WEB, file), "utf8")
      .replace(/^\s*(\/\/|\/?\*).*$/gm, "")
      .replaceAll("\\", ""),
  );
  const { LOAD_RULES } = await importSource("arguments.ts");
  const advised = code.join().match(new RegExp(`\`(${Object.keys(LOAD_RULES).join("|")})(: "\\w+")?\``, "g"));
  assert.ok(advised.length > 10);
  assert.deepEqual(
    advised.map(inPageWords).filter((words) => words.includes("`")),
    [],
  );
});

test("each preset shows its size and whether it fits, with no request, and can be loaded by keyboard", async (t) => {
  const { page } = await visit(t, PHONE);
  const requests = [];
  page.context().on("request", (request) => requests.push(new URL(request.url()).hostname));
  await page.addInitScript(() => Object.defineProperty(navigator, "deviceMemory", { value: 2 }));
  await page.reload();
  const labels = await page.locator(".preset").allTextContents();
  assert.match(labels.join("\n"), /^Qwen2.5 0.5B.* 458 MB download · \d+ MB of memory, fits$/m);
  assert.match(labels.join("\n"), /^Qwen3.5 0.8B.* GB of memory, may not fit$/m);
  assert.deepEqual(new Set(requests), new Set(["127.0.0.1"]));
  await press(page, "More options");
  await assertAccessible(page, "the picker");
  await press(page, "Load model");
  await loaded(page);
  assert.equal(await page.evaluate(() => document.activeElement.id), "message");
  await press(page, "Menu");
  await press(page, "Benchmark");
  await page.getByText("Done.").waitFor();
  await assertAccessible(page, "the benchmark");
});

test("the presets' sizes are those of their folders", WITH_REAL_MODELS, async () => {
  const folders = { "Qwen/Qwen2.5-0.5B-Instruct-AWQ": madeUp(QWEN_05B).folder };
  for (const { id } of PRESETS.filter(({ id }) => id.startsWith("HuggingFaceTB/"))) folders[id] = pull(id);
  for (const [id, path] of Object.entries(folders)) {
    const { options, memoryBytes } = PRESETS.find((preset) => preset.id === id);
    const ratio = (await inspect(path, { ...options, backend: "cpu" })).memoryBytes / memoryBytes;
    assert.ok(Math.abs(ratio - 1) < 0.05, `${id}: ${ratio}`);
  }
});

test("a quantized copy that has a preset's name can be loaded as it is", async (t) => {
  const { page } = await visit(t, { model: "/Qwen3-0.6B", routes: { "/Qwen3-0.6B/": folder("copy") } });
  await button(page, "Load model").click();
  assert.match(await message(page, "load-error"), /already AWQ.*without “Round dense weights”/);
  await page.getByLabel("Round dense weights").selectOption("No");
  await load(page);
});

test("with its preset's settings, SmolLM2 names France's capital every time", WITH_REAL_MODELS, async (t) => {
  const routes = { "/SmolLM2-135M-Instruct/": pull("HuggingFaceTB/SmolLM2-135M-Instruct") };
  const { page } = await visit(t, { model: "/SmolLM2-135M-Instruct", routes });
  await load(page);
  assert.equal(await page.getByLabel("Temperature").getAttribute("placeholder"), "0.2");
  await configure(page, { Seed: 0, "Max tokens": 16 });
  assert.match(await ask(page, QUESTION), /Paris/);
  for (let seed = 1; seed < 12; seed++) {
    await configure(page, { Seed: seed });
    await button(page, "Regenerate").click();
    assert.match(await answer(page), /Paris/);
  }
});
