// What `npm pack` makes, installed outside the checkout and used with no configuration.

import assert from "node:assert/strict";
import { cpSync, readFileSync, readdirSync, symlinkSync } from "node:fs";
import { basename, join } from "node:path";
import { after, test } from "node:test";
import { gzipSync } from "node:zlib";
import * as vite from "vite";
import { app, installed, run, write } from "./installed.js";
import {
  CHECKPOINTS,
  FRANCE,
  PARIS,
  WEB,
  allowAnyOrigin,
  expected,
  isolate,
  launch,
  packagePage,
  serve,
} from "./rig.js";

/** A question with an image, so that each way of packaging must also find a part that loads on first use. */
const PICTURE = expected("internvl2-awq").chats[2];
const ask = (from, source, options) => `
  import { load } from "${from}";
  const model = await load("${source}", ${JSON.stringify(options)});
  const answer = model.info.backend + ": " + (await model.generate(${JSON.stringify(PICTURE.messages)}).text());
  globalThis.document ? (document.title = answer) : console.log(answer);`;
const pageThatAsks = (from) => `<!doctype html><script type="module">${ask(from, "/model", {})}</script>`;

cpSync(join(CHECKPOINTS, "internvl2-awq"), join(app, "public/model"), { recursive: true });
write("index.html", pageThatAsks("halfbyte"));
const browser = await launch();
after(() => browser.close());

async function assertAnswers(url) {
  const page = await browser.newPage();
  const failed = new Promise((_, reject) => page.on("pageerror", reject));
  await page.goto(url);
  await Promise.race([failed, page.waitForFunction(() => document.title, null, { timeout: 120_000 })]);
  assert.equal(await page.title(), `cpu: ${PICTURE.text}`);
  await page.close();
}

test("it has no dependencies", () => {
  assert.deepEqual(
    readdirSync(join(app, "node_modules")).filter((name) => !name.startsWith(".")),
    ["halfbyte"],
  );
});

/** A page of its own site, and what that has fetched of the package so far. */
async function visit(t, intercept) {
  const site = await serve({ "/": installed, "/models/": CHECKPOINTS }, intercept);
  const page = await packagePage(browser, site);
  t.after(() => page.close().then(site.close));
  const fetched = () => site.requests.filter(({ url }) => url.startsWith("/dist/")).map(({ url }) => basename(url));
  return { page, site, fetched };
}

const gzippedBytes = (file) => gzipSync(readFileSync(join(installed, "dist", file))).length;

/** Runs in the page. */
async function chat([name, options, messages]) {
  const model = await globalThis.halfbyte.load(`/models/${name}`, options);
  const text = model.generate(messages).text();
  return text.catch(({ code, message }) => `${code}: ${message}`).finally(() => model.dispose());
}

for (const [where, options, intercept] of [
  ["WebGPU", { backend: "webgpu" }],
  ["the CPU", { backend: "auto" }],
  ["two threads", { backend: "auto", threads: 2 }, isolate],
]) {
  test(`a plain chat on ${where} downloads at most 1.2 MB of it, gzipped`, async (t) => {
    const { page, fetched } = await visit(t, intercept);
    assert.equal(await page.evaluate(chat, ["qwen2-awq", options, FRANCE]), PARIS);
    const bytes = fetched().reduce((sum, file) => sum + gzippedBytes(file), 0);
    t.diagnostic(`${bytes} bytes gzipped`);
    assert.deepEqual(fetched(), ["index.js", "payload-engine.js"]);
    assert.ok(bytes <= 1_200_000);
  });
}

test("the op suite, the image decoders and the grammars load on first use", async (t) => {
  const { page, fetched } = await visit(t);
  assert.ok(await page.evaluate(async () => (await globalThis.halfbyte.doctor({ backend: "cpu" })).ok));
  assert.deepEqual(fetched(), ["index.js", "payload-doctor.js"]);
  assert.equal(await page.evaluate(chat, ["internvl2-awq", {}, PICTURE.messages]), PICTURE.text);
  assert.deepEqual(fetched().slice(2), ["payload-engine.js", "payload-images.js"]);
  const complete = async (fields) => {
    const model = await globalThis.halfbyte.load("/models/qwen2-awq", { backend: "cpu" });
    await model.chat.completions.create({ max_tokens: 1, ...fields }).finally(model.dispose);
  };
  const { messages, tools } = expected("qwen2-awq").chats[5];
  await page.evaluate(complete, { messages, tools, logprobs: true, n: 2 });
  assert.equal(fetched().length, 4, "calls that the model is free to make need no grammar");
  await page.evaluate(complete, { messages, tools, tool_choice: "required" });
  assert.deepEqual(fetched().slice(4), ["payload-grammar.js"]);
  for (const file of fetched()) t.diagnostic(`${file}: ${gzippedBytes(file)} bytes gzipped`);
});

test("an image is refused by its place if the decoders cannot be downloaded", async (t) => {
  const { page } = await visit(
    t,
    ({ url }, response) => url.includes("payload-images") && response.writeHead(503).end(),
  );
  const failure = await page.evaluate(chat, ["internvl2-awq", {}, PICTURE.messages]);
  assert.match(failure, /^request: `messages\[0].content\[0].*the image decoders cannot be downloaded/);
});

test("a schema is refused if the grammars cannot be downloaded, and the model goes on", async (t) => {
  const { page } = await visit(
    t,
    ({ url }, response) => url.includes("payload-grammar") && response.writeHead(503).end(),
  );
  const [failure, text] = await page.evaluate(async (messages) => {
    const model = await globalThis.halfbyte.load("/models/qwen2-awq", { backend: "cpu" });
    const bound = model.chat.completions.create({ messages, response_format: { type: "json_object" } });
    return [await bound.catch(({ message }) => message), await model.generate(messages).text()];
  }, FRANCE);
  assert.match(failure, /^the grammar compiler cannot be downloaded/);
  assert.equal(text, PARIS);
});

test("it runs under vite dev, and is harmless in server rendering", async (t) => {
  const server = await vite.createServer({ root: app, logLevel: "error", server: { host: "127.0.0.1", port: 0 } });
  t.after(() => server.close());
  await server.listen();
  await assertAnswers(server.resolvedUrls.local[0]);
  write("server.js", `import { load } from "halfbyte"; export const render = () => typeof load;`);
  assert.equal((await server.ssrLoadModule("/server.js")).render(), "function");
});

test("importing it starts nothing and touches no global", () => {
  const state = "[Object.getOwnPropertyNames(globalThis), process.getActiveResourcesInfo()].join()";
  const probe = `await new Promise(setImmediate); const before = ${state}; await import("halfbyte");
    await import("halfbyte/in-worker"); await import("halfbyte/ai-sdk");
    await new Promise((resolve) => setTimeout(resolve, 50)); await new Promise(setImmediate);
    const after = ${state}; console.log(before === after || after);`;
  assert.equal(run("node", ["--input-type=module", "--eval", probe]), "true\n");
});

test("it runs in a Vite production build", async (t) => {
  const warnings = [];
  const customLogger = { ...vite.createLogger("silent"), warn: (text) => warnings.push(text) };
  await vite.build({ root: app, customLogger });
  const site = await serve({ "/": join(app, "dist") });
  t.after(() => site.close());
  await assertAnswers(site.url);
  // The one about large chunks is true of the engine.
  assert.deepEqual(
    warnings.filter((text) => !text.includes("chunks are larger")),
    [],
  );
});

test("it runs with no bundler, from the page's origin and from another", async (t) => {
  const [site, cdn] = [
    await serve({ "/": app, "/model/": join(app, "public/model") }),
    await serve({ "/": app }, allowAnyOrigin),
  ];
  t.after(() => Promise.all([site.close(), cdn.close()]));
  for (const origin of ["", cdn.url]) {
    write("plain.html", pageThatAsks(`${origin}/node_modules/halfbyte/dist/index.js`));
    await assertAnswers(`${site.url}/plain.html`);
  }
});

test("it runs in Node, which exits even without dispose", () => {
  write("node.js", ask("halfbyte", "./public/model", { backend: "cpu" }));
  assert.equal(run("node", ["node.js"]), `cpu: ${PICTURE.text}\n`);
  write("node.js", ask("halfbyte/in-worker", "./public/model", { backend: "cpu" }));
  assert.equal(run("node", ["node.js"]), `cpu: ${PICTURE.text}\n`);
});

test("tsc --strict accepts the examples in the READMEs", () => {
  const readmes = [join(installed, "README.md"), join(WEB, "../README.md")].map((file) => readFileSync(file, "utf8"));
  const examples = readmes.map((text) => [...text.matchAll(/```ts\n(.*?)```/gs)].map(([, code]) => code).join("\n"));
  for (const [index, code] of examples.entries()) {
    assert.match(code, /from "halfbyte"/);
    write(`example-${index}.ts`, code);
  }
  for (const peer of ["ai", "@ai-sdk", "zod"])
    symlinkSync(join(WEB, "node_modules", peer), join(app, "node_modules", peer));
  for (const module of ["nodenext", "preserve"]) {
    const flags = ["--strict", "--noEmit", "--target", "es2022", "--module", module];
    // The AI SDK's own declarations need Node's. Ours are checked whole, by way of the example that has no SDK.
    run(join(WEB, "node_modules/.bin/tsc"), [...flags, "--skipLibCheck", "example-0.ts"]);
    run(join(WEB, "node_modules/.bin/tsc"), [...flags, "example-1.ts"]);
  }
});
