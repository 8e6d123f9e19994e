// `halfbyte serve`, through OpenAI's JavaScript client and through its own page.

import assert from "node:assert/strict";
import { test } from "node:test";
import OpenAI from "openai";
import { zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";
import { FRANCE, PARIS, expected, imagePath, launch } from "./rig.js";
import { serveModel } from "./server.js";

const [url, thinkerUrl, seerUrl] = await Promise.all(["qwen2-awq", "qwen3-awq", "internvl2-awq"].map(serveModel));
const { completions } = new OpenAI({ baseURL: `${url}/v1`, apiKey: "key" }).chat;
const model = "tiny";

test("the client chats, streamed and not", async () => {
  assert.equal((await completions.create({ model, messages: FRANCE })).choices[0].message.content, PARIS);
  assert.equal(await completions.stream({ model, messages: FRANCE }).finalContent(), PARIS);
});

test("the client's tool loop calls a function and gets the answer, streamed and not", async () => {
  const { messages, tools } = expected("qwen2-awq").chats[5];
  for (const create of [(request) => completions.create(request), (r) => completions.stream(r).finalChatCompletion()]) {
    const [{ message, finish_reason }] = (await create({ model, messages, tools })).choices;
    const [{ id, function: call }] = message.tool_calls;
    assert.deepEqual(
      [finish_reason, call.name, JSON.parse(call.arguments)],
      ["tool_calls", "get_weather", { city: "Zürich" }],
    );
    const history = [...messages, message, { role: "tool", tool_call_id: id, content: "sunny" }];
    assert.equal(
      (await create({ model, messages: history, tools })).choices[0].message.content,
      "It is sunny in Zürich.",
    );
  }
});

test("the client parses an answer with a schema", async () => {
  const schema = z.object({ city: z.enum(["Paris", "Rome"]), sure: z.boolean() });
  const response_format = zodResponseFormat(schema, "answer");
  const [{ message }] = (await completions.parse({ model, messages: FRANCE, response_format })).choices;
  assert.deepEqual(message.parsed, schema.parse(JSON.parse(message.content)));
});

test("the client gets typed errors", async () => {
  const isAbout = (Kind, param) => (error) => error instanceof Kind && error.param === param;
  await assert.rejects(
    completions.create({ model, messages: FRANCE, top_p: 7 }),
    isAbout(OpenAI.BadRequestError, "top_p"),
  );
  await assert.rejects(completions.create({ model: "gpt", messages: FRANCE }), isAbout(OpenAI.NotFoundError, "model"));
  await assert.rejects(new OpenAI({ baseURL: `${url}/v1`, apiKey: "no" }).models.list(), OpenAI.AuthenticationError);
});

test("the server's page asks for the key, chats, and takes images if the model can see", async (t) => {
  const browser = await launch({ webgpu: false });
  t.after(() => browser.close());
  const [page, errors] = [await browser.newPage(), []];
  page.on("pageerror", (error) => errors.push(error));
  await page.goto(thinkerUrl);
  for (const [key, outcome] of [
    ["wrong", "missing or wrong"],
    ["key", "paged f16 attention"],
  ]) {
    await page.getByLabel("API key").fill(key);
    await page.keyboard.press("Enter");
    await page.getByText(outcome).waitFor();
  }
  await page.getByLabel("Message").fill(FRANCE[0].content);
  await page.keyboard.press("Enter");
  await page.getByRole("button", { name: "Regenerate" }).waitFor();
  assert.match(await page.locator(".turn.assistant details").textContent(), /That is Paris\.$/);
  assert.equal(await page.locator(".turn.assistant p").filter({ hasText: PARIS }).count(), 1);
  assert.equal(await page.locator("#attach").isVisible(), false);

  await page.goto(seerUrl);
  await page.getByLabel("API key").fill("key");
  await page.keyboard.press("Enter");
  await page.getByRole("button", { name: "Attach images" }).waitFor();
  await page.locator("#attach-files").setInputFiles(imagePath("tall"));
  await page.getByLabel("Message").fill("What is this?");
  await page.keyboard.press("Enter");
  await page.getByRole("button", { name: "Regenerate" }).waitFor();
  // This rejects if the page's Content-Security-Policy forbids the picture.
  await page.locator(".turn.user img").evaluate((image) => image.decode());
  assert.deepEqual(
    [await page.locator(".turn .text").textContent(), errors],
    [expected("internvl2-awq").chats[3].text, []],
  );
});
