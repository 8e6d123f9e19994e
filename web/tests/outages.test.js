// The server's page, while its server is killed and started again.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import {
  FRANCE,
  PHONE,
  QUESTION,
  answer,
  ask,
  assertAccessible,
  box,
  button,
  configure,
  endless,
  lastReply,
  message,
  send,
  shown,
  stats,
  streaming,
  visitServer,
} from "./page.js";
import { imagePath, launch } from "./rig.js";

const browser = await launch({ webgpu: false });
after(() => browser.close());
const UNREACHABLE = /^The server cannot be reached/;

/** Returns a function that gives the messages of the last chat that the page has sent. */
function watchRequests(page) {
  let sent;
  page.on("request", (request) => (sent = request.postDataJSON()?.messages ?? sent));
  return () => sent.map(({ role, content }) => `${role}: ${content}`);
}

test("a message that is sent while it is down stays, and can be retried or followed by another", async (t) => {
  const { page, kill, restart } = await visitServer(t, browser);
  const sent = watchRequests(page);
  await page.locator("#send:enabled").waitFor();
  await kill();
  await send(page, QUESTION);
  assert.match(await message(page, "turn-error"), UNREACHABLE);
  await button(page, "Retry").click();
  assert.match(await message(page, "turn-error"), UNREACHABLE);
  assert.deepEqual(await shown(page), [QUESTION]);
  await restart();
  await button(page, "Retry").click();
  assert.equal(await answer(page), FRANCE.text);
  assert.equal(await page.locator("#turn-error").textContent(), "");

  await kill();
  await configure(page, { "Max tokens": 1 });
  await send(page, "First.");
  await button(page, "Retry").waitFor();
  await restart();
  await page.reload();
  await button(page, "Retry").waitFor();
  await ask(page, "Second.");
  assert.deepEqual(sent(), [`user: ${QUESTION}`, `assistant: ${FRANCE.text}`, "user: First.\n\nSecond."]);
});

test("regenerating while it is down keeps the old answer", async (t) => {
  const { page, kill, restart } = await visitServer(t, browser);
  await ask(page, QUESTION);
  const before = await stats(page);
  await kill();
  await button(page, "Regenerate").click();
  assert.match(await message(page, "turn-error"), UNREACHABLE);
  assert.deepEqual([await shown(page), await stats(page)], [[QUESTION, FRANCE.text], before]);

  await restart({ model: endless() });
  await button(page, "Retry").click();
  await streaming(page);
  await kill();
  assert.match(await message(page, "turn-error"), UNREACHABLE);
  assert.deepEqual(await shown(page), [QUESTION, FRANCE.text]);
  await restart();
  await page.reload();
  assert.equal(await answer(page), FRANCE.text);
});

test("an answer that its death cuts short is kept, and is part of the next prompt", async (t) => {
  const { page, kill, restart } = await visitServer(t, browser, { model: endless() });
  const sent = watchRequests(page);
  await send(page, QUESTION);
  await streaming(page);
  await kill();
  assert.match(await message(page, "turn-error"), UNREACHABLE);
  assert.match(await stats(page), /interrupted$/);
  await button(page, "Copy answer").click();
  await page.locator("[data-outcome=Copied]").waitFor();
  const kept = await page.evaluate(() => navigator.clipboard.readText());
  await restart();
  await configure(page, { "Max tokens": 1 });
  await ask(page, "Go on.");
  assert.deepEqual(sent(), [`user: ${QUESTION}`, `assistant: ${kept}`, "user: Go on."]);
});

test("when it comes back with keys, the page asks for one in a visitor's words, and keeps the chat", async (t) => {
  const { page, restart } = await visitServer(t, browser, PHONE);
  await ask(page, QUESTION);
  await restart({ flags: ["--api-keys=sesame"] });
  await send(page, "And now?");
  await page.getByText("This server asks for a key").waitFor();
  await page.keyboard.type("wrong");
  await page.keyboard.press("Enter");
  await page.getByText("The server does not accept that key.").waitFor();
  assert.doesNotMatch(await page.locator("body").innerText(), /Bearer|x-api-key|Authorization/);
  await assertAccessible(page, "the key form");

  await page.getByLabel("API key").fill("sesame");
  await page.keyboard.press("Enter");
  await button(page, "Retry").click();
  await answer(page);
  await page.reload();
  await button(page, "Regenerate").waitFor();
  assert.deepEqual((await shown(page)).slice(0, 3), [QUESTION, FRANCE.text, "And now?"]);
  assert.doesNotMatch(await page.evaluate(() => JSON.stringify(localStorage)), /sesame/);
});

test("when it comes back with another model, the page shows that, and sends it only what it can read", async (t) => {
  const { page, kill, restart } = await visitServer(t, browser, { model: "internvl2-awq" });
  const sent = watchRequests(page);
  await button(page, "Attach images").waitFor();
  await page.locator("#attach-files").setInputFiles(imagePath("wide"));
  await ask(page, "What is this?");
  await restart({ model: "qwen2-awq", flags: ["--model-name=second"] });
  assert.equal(await ask(page, QUESTION), FRANCE.text);
  assert.deepEqual([await page.locator("#title").textContent(), sent()], ["second", [`user: ${QUESTION}`]]);
  assert.match(await lastReply(page).locator(".notice").textContent(), /cannot see images, so the oldest turn was/);

  // After a failure it watches for the server by itself.
  await kill();
  await send(page, "Anyone there?");
  await message(page, "turn-error");
  await box(page).fill("a draft");
  await restart({ flags: ["--model-name=third"] });
  await page.locator("#title", { hasText: "third" }).waitFor();
  assert.deepEqual([(await shown(page)).length, await box(page).inputValue()], [5, "a draft"]);
});
