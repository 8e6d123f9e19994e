// How the server's page reads an answer's stream of events.

import assert from "node:assert/strict";
import { test } from "node:test";
import { importSource } from "./source.js";

const { Server } = await importSource("../demo/models/server.ts");

const chunk = (content) => JSON.stringify({ choices: [{ delta: { content }, finish_reason: null }], usage: null });

/** The answer's text, when `stream` arrives a byte at a time. */
async function answerOf(t, stream) {
  const bytes = Array.from(Buffer.from(stream), (byte) => Uint8Array.of(byte));
  t.mock.method(globalThis, "fetch", async () => new Response(ReadableStream.from(bytes)));
  let text = "";
  for await (const piece of new Server("").answerer({ can_chat: true }).answer([], {})) text += piece.text;
  return text;
}

test("events are read in every form that the standard allows", async (t) => {
  for (const stream of [
    `data: ${chunk("é")}\n\ndata: ${chunk("🌍")}\n\ndata: [DONE]\n\n`,
    `: alive\r\n\r\nid: 1\r\ndata:${chunk("é🌍")}\r\n\r\ndata: [DONE]\r\n\r\n`,
    `data: ${chunk("é🌍").replace(",", ",\ndata: ")}\n\ndata: [DONE]\n\n`,
  ]) {
    assert.equal(await answerOf(t, stream), "é🌍", JSON.stringify(stream));
  }
});

test("an error event, or an early end, fails the answer", async (t) => {
  const start = `data: ${chunk("a")}\n\n`;
  await assert.rejects(answerOf(t, `${start}data: {"error": {"message": "shutting down"}}\n\n`), /shutting down/);
  await assert.rejects(answerOf(t, `${start}data: {"choi`), /server cannot be reached/);
});
