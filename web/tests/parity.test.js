// The packed tarball gives the server's results: in Node, in a page, and in a Manifest V3 extension.

import assert from "node:assert/strict";
import { cpSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { buildSync } from "esbuild";
import OpenAI from "openai";
import { app, write } from "./installed.js";
import { chatErrands, embeddingErrands, sdkErrands } from "./parity/errands.js";
import { CHECKPOINTS, WEB, allowAnyOrigin, extensionWorker, launch, serve } from "./rig.js";
import { serveModel } from "./server.js";

const [agent, embedder] = await Promise.all(["qwen2-agent", "qwen3-embedding"].map(serveModel));
const settings = (url) => ({ baseURL: `${url}/v1`, apiKey: "key" });
const provider = (url) =>
  createOpenAICompatible({ name: "server", includeUsage: true, supportsStructuredOutputs: true, ...settings(url) });
const wanted = {
  chat: await chatErrands(new OpenAI(settings(agent))),
  embeddings: await embeddingErrands(new OpenAI(settings(embedder))),
  sdk: await sdkErrands(provider(agent)("tiny"), provider(embedder).embeddingModel("tiny")),
};

for (const peer of ["ai", "zod"]) symlinkSync(join(WEB, "node_modules", peer), join(app, "node_modules", peer));
cpSync(join(WEB, "tests/parity/errands.js"), join(app, "errands.js"));
/** The main entry's provider loads its own models, and the other's is given them. */
const program = (entry) => `
  import { load } from "${entry}";
  import { createHalfbyte } from "halfbyte/ai-sdk";
  import { chatErrands, embeddingErrands, sdkErrands } from "./errands.js";
  globalThis.runErrands = async (root) => {
    const sources = [root + "/qwen2-agent", root + "/qwen3-embedding"];
    const [agent, embedder] = await Promise.all(sources.map((source) => load(source, { backend: "cpu" })));
    const provider = createHalfbyte({ backend: "cpu" });
    const [chatting, embedding] = ${entry === "halfbyte" ? "sources" : "[agent, embedder]"};
    const found = {
      chat: await chatErrands(agent),
      embeddings: await embeddingErrands(embedder),
      sdk: await sdkErrands(provider(chatting), provider.embeddingModel(embedding)),
    };
    await Promise.all([agent.dispose(), embedder.dispose(), provider.dispose()]);
    return JSON.stringify(found);
  };`;
const bundle = (entry, options) =>
  buildSync({ stdin: { contents: program(entry), resolveDir: app }, bundle: true, format: "esm", ...options });
const site = await serve({ "/": app, "/models/": CHECKPOINTS }, allowAnyOrigin);
after(() => site.close());

/** The two have different CPU kernels, which round differently. Ids of calls are random. */
function assertAlike(found, wanted, path = "") {
  const tolerance = /\.logprob$/.test(path) ? 0.02 + 0.02 * Math.abs(wanted) : 0.01;
  if (path.endsWith(".id")) {
    assert.match(found, /^call_\w{16}$/);
  } else if (typeof wanted === "number") {
    assert.ok(Math.abs(found - wanted) < tolerance, `${path}: ${found}, not ${wanted}`);
  } else if (typeof wanted !== "object" || wanted === null || found === null) {
    assert.equal(found, wanted, path);
  } else {
    assert.deepEqual(Object.keys(found).sort(), Object.keys(wanted).sort(), path);
    for (const key of Object.keys(wanted)) assertAlike(found[key], wanted[key], `${path}.${key}`);
  }
}

const check = (json) => assertAlike(JSON.parse(json), JSON.parse(JSON.stringify(wanted)));

test("the server's results are the ones that the model was taught", () => {
  const answer = "It is noon in Bogotá and midnight in Tokyo.";
  const [calling, answering] = wanted.chat.loop.map(({ choices }) => choices[0]);
  assert.deepEqual([calling.finish_reason, answering.message.content], ["tool_calls", answer]);
  assert.ok(calling.message.reasoning_content);
  assert.deepEqual(Object.keys(JSON.parse(wanted.chat.schema.choices[0].message.content)), ["city", "sure"]);
  assert.ok(new Set(wanted.chat.choices.choices.map(({ message }) => message.content)).size > 1);
  assert.deepEqual([wanted.sdk.whole[1].text, wanted.sdk.streamed[1].text], [answer, answer]);
});

test("in Node", async () => {
  write("program.js", program("halfbyte"));
  await import(join(app, "program.js"));
  check(await globalThis.runErrands(CHECKPOINTS));
});

test("in a page", async (t) => {
  bundle("halfbyte", { outdir: join(app, "page"), splitting: true });
  const browser = await launch({ webgpu: false });
  t.after(() => browser.close());
  const page = await browser.newPage();
  await page.goto(`${site.url}/blank`);
  check(await page.evaluate(() => import("/page/stdin.js").then(() => globalThis.runErrands("/models"))));
});

test("in an extension's service worker", async (t) => {
  const [{ text }] = bundle("halfbyte/in-worker", { write: false }).outputFiles;
  const { worker, close } = await extensionWorker(text);
  t.after(close);
  check(await worker.evaluate((root) => globalThis.runErrands(root), `${site.url}/models`));
});
