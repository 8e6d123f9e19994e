// `halfbyte serve` through Vercel's AI SDK, over each of its providers that we speak. tests/clients has the other clients.

import assert from "node:assert/strict";
import { test } from "node:test";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { embedMany, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import { serveModel } from "./server.js";

const [agentUrl, embedderUrl] = await Promise.all(["qwen2-agent", "qwen3-embedding"].map(serveModel));
const settings = { baseURL: `${agentUrl}/v1`, apiKey: "key" };
const MODELS = {
  responses: createOpenAI(settings)("tiny"),
  chat: createOpenAI(settings).chat("tiny"),
  "openai-compatible": createOpenAICompatible({ name: "halfbyte", ...settings })("tiny"),
  messages: createAnthropic(settings)("tiny"),
};

const lookUp = (results) => tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => results[city] });
const ERRANDS = {
  "one call": {
    system: "Be polite.",
    prompt: "Tell me about Oslo.",
    tools: { get_weather: lookUp({ Oslo: "snowy" }) },
    answer: "It is snowy in Oslo. You are welcome.",
  },
  "thinking and two calls": {
    system: "Think first.",
    prompt: "Tell me about Bogotá and Tokyo.",
    tools: { get_time: lookUp({ Bogotá: "noon", Tokyo: "midnight" }) },
    answer: "It is noon in Bogotá and midnight in Tokyo.",
  },
};

/** The SDK reports a stream's faults as parts of it, and goes on. */
async function streamedPieces(request) {
  const pieces = [];
  for await (const part of streamText(request).fullStream) {
    assert.ifError(part.error);
    if (part.type === "text-delta") pieces.push(part.text);
  }
  return pieces;
}

for (const [api, model] of Object.entries(MODELS)) {
  test(`a chat streams over ${api}`, async () => {
    const pieces = await streamedPieces({ model, prompt: "What is the capital of Colombia?" });
    assert.equal(pieces.join(""), "The capital of Colombia is Bogotá.");
    assert.ok(pieces.length > 1);
  });

  for (const [name, { answer, ...errand }] of Object.entries(ERRANDS)) {
    test(`a tool loop with ${name} ends in the answer over ${api}, whole and streamed`, async () => {
      const request = { model, ...errand, stopWhen: stepCountIs(2) };
      assert.equal((await generateText(request)).text, answer);
      assert.equal((await streamedPieces(request)).join(""), answer);
    });
  }
}

test("texts get the embeddings that a plain request gets", async () => {
  const input = ["It is snowy in Oslo.", "Bogotá"];
  const request = { method: "POST", headers: { authorization: "Bearer key" }, body: JSON.stringify({ input }) };
  const { data } = await (await fetch(`${embedderUrl}/v1/embeddings`, request)).json();
  const model = createOpenAI({ ...settings, baseURL: `${embedderUrl}/v1` }).embedding("tiny");
  const { embeddings } = await embedMany({ model, values: input });
  assert.deepEqual(
    embeddings,
    data.map((item) => item.embedding),
  );
});
