// `halfbyte serve`, through OpenAI's JavaScript client.

import assert from "node:assert/strict";
import { test } from "node:test";
import OpenAI from "openai";
import { zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";
import { FRANCE, PARIS, expected } from "./rig.js";
import { serveModel } from "./server.js";

const url = await serveModel("qwen2-awq");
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
