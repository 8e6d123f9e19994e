// What a user does on either page, and the models that tests give it.

import assert from "node:assert/strict";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import axe from "axe-core";
import { CHECKPOINTS, REAL_MODEL, WEB, expected, scratch, serve } from "./rig.js";
import { startServer } from "./server.js";

export const [FRANCE, COUNT, , , FOLLOW_UP] = expected("qwen2-awq").chats;
export const QUESTION = FRANCE.messages[0].content;
export const MARKUP = "<img src=x onerror=alert(1)>";
export const PHONE = { viewport: { width: 360, height: 640 } };
/**
 * At this temperature tokens are all but random, and with this seed an end token is over 1,000 away. Top-k is off,
 * because near ties at its border would part one backend's answer from another's.
 */
export const RAMBLE = { Temperature: 100, "Top-k": 0, Seed: 11 };

/** A page in a fresh profile. Any error in it fails the test. */
async function newPage(t, browser, options) {
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"], ...options });
  context.setDefaultTimeout(240_000);
  const errors = [];
  context.on("weberror", (error) => errors.push(error.error()));
  t.after(async () => {
    await context.close();
    assert.deepEqual(errors, []);
  });
  return context.newPage();
}

/** Opens the demo under a sub-path, with the form filled in. `routes` are more folders to serve. */
export async function visitDemo(t, browser, { model = "/tiny/qwen2-awq", backend = "cpu", routes, ...options } = {}) {
  const own = { "/some/path/": join(WEB, "site"), "/tiny/": CHECKPOINTS, ...(REAL_MODEL && { "/real/": REAL_MODEL }) };
  const server = await serve({ ...own, ...routes });
  t.after(() => server.close());
  const page = await newPage(t, browser, options);
  await page.goto(`${server.url}/some/path/?${new URLSearchParams({ model: server.url + model, backend })}`);
  return { page, server };
}

/** Opens the page of a real server. `restart` starts it again at the same address, after killing any that runs. */
export async function visitServer(t, browser, { model = "qwen2-awq", flags, ...options } = {}) {
  let server = await startServer(model, { flags });
  t.after(() => server.kill());
  const page = await newPage(t, browser, options);
  await page.goto(server.url);
  const restart = async ({ model: next = model, flags } = {}) => {
    await server.kill();
    server = await startServer(next, { port: server.port, flags });
  };
  return { page, kill: () => server.kill(), restart };
}

export const button = (page, name) => page.getByRole("button", { name, exact: true });
export const box = (page) => page.getByLabel("Message");
export const lastReply = (page) => page.locator(".turn.assistant").last();
export const stats = (page) => lastReply(page).locator(".stats").textContent();
/** The questions and answers on the screen. */
export const shown = (page) => page.locator(".turn.user, .turn .text").allTextContents();
/** The text of the element with this id, once it has any. */
export const message = (page, id) => page.locator(`#${id}:not(:empty)`).textContent();

export async function loaded(page) {
  await page.locator("#loading").waitFor({ state: "hidden" });
  await page.locator("#card:not([hidden]), #load-error:not(:empty)").first().waitFor({ state: "attached" });
  assert.equal(await page.locator("#load-error").textContent(), "");
}

export async function load(page) {
  await button(page, "Load model").click();
  await loaded(page);
}

export async function configure(page, settings) {
  if (!(await page.getByLabel("Temperature").isVisible())) await page.getByText("Settings", { exact: true }).click();
  for (const [label, value] of Object.entries(settings)) await page.getByLabel(label).fill(String(value));
}

export async function send(page, text) {
  await box(page).fill(text);
  await button(page, "Send").click();
}

export async function answer(page) {
  await button(page, "Regenerate").waitFor();
  return lastReply(page).locator(".text").textContent();
}

export async function ask(page, text) {
  await send(page, text);
  return answer(page);
}

export async function newChat(page) {
  await button(page, "New chat").click();
  await page.locator("#empty").waitFor();
}

/** Waits until an answer is well under way. */
export function streaming(page) {
  return page.locator(".turn[aria-busy] .stats", { hasText: /\d\d tokens ·/ }).waitFor();
}

/** Drops files on the middle of an element. */
export async function drop(page, files, selector = "#scroller") {
  const { x, y, width, height } = await page.locator(selector).boundingBox();
  const session = await page.context().newCDPSession(page);
  const data = { items: [], files: [files].flat(), dragOperationsMask: 1 };
  for (const type of ["dragEnter", "dragOver", "drop"]) {
    await session.send("Input.dispatchDragEvent", { type, x: x + width / 2, y: y + height / 2, data });
  }
}

/** Tabs to the element that has this id, label or text, and presses Enter there. */
export async function press(page, target, key = "Enter") {
  const isThere = (target) => {
    const { id, ariaLabel, textContent } = document.activeElement;
    return [id, ariaLabel, textContent].includes(target);
  };
  for (let presses = 0; !(await page.evaluate(isThere, target)); presses++) {
    assert.ok(presses < 60, `Tab never reaches ${target}`);
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press(key);
}

/** Fails on a serious finding of axe's, in either colour scheme, and on a page that scrolls sideways. */
export async function assertAccessible(page, state) {
  await page.evaluate(axe.source);
  for (const colorScheme of ["dark", "light"]) {
    await page.emulateMedia({ colorScheme });
    const { violations, passes } = await page.evaluate(() => globalThis.axe.run());
    const serious = violations.filter(({ impact }) => ["serious", "critical"].includes(impact));
    assert.deepEqual(
      serious.map(({ id, nodes }) => `${id}: ${nodes.map(({ target }) => target)}`),
      [],
      state,
    );
    assert.ok(passes.length > 10);
  }
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth - innerWidth), 0, state);
}

/** A copy of the tiny checkpoint, with changes to its JSON files. A change may be a function of the file. */
export function folder(name, edits = {}) {
  const path = join(scratch(), name);
  cpSync(join(CHECKPOINTS, "qwen2-awq"), path, { recursive: true });
  for (const [file, changes] of Object.entries(edits)) {
    const json = JSON.parse(readFileSync(join(path, file), "utf8"));
    writeFileSync(join(path, file), JSON.stringify({ ...json, ...(changes.call ? changes(json) : changes) }));
  }
  return path;
}

/** A model that writes `text`, which is ASCII, where the tiny one writes " Paris". */
export function saying(text) {
  const respell = ({ model }) => {
    const { ĠParis: id, ...vocab } = model.vocab;
    const merges = model.merges.filter((pair) => pair.join("") !== "ĠParis" && !pair.includes("ĠParis"));
    return { model: { ...model, merges, vocab: { ...vocab, [text.replaceAll(" ", "Ġ").replaceAll("\n", "Ċ")]: id } } };
  };
  return folder("saying", { "tokenizer.json": respell });
}

/** A model that answers until its context is full, since its one end token is the one that starts a text. */
export function endless(context = 32_768) {
  return folder("endless", {
    "config.json": { eos_token_id: 480, max_position_embeddings: context },
    "generation_config.json": { eos_token_id: 480 },
    "tokenizer_config.json": { eos_token: "<|endoftext|>" },
  });
}
