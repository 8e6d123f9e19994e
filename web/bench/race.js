// Times the package's CPU backend, a release's and wllama in turns, and prints the rates as JSON. `cargo xtask bench`
// runs it.
//
// race.js ROUNDS PROMPT_TOKENS NEW_TOKENS FOLDER GGUF RELEASE_DIST

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { WEB, isolate, launch, packagePage, serve } from "../tests/rig.js";

const [rounds, promptTokens, newTokens] = process.argv.slice(2, 5).map(Number);
const [folder, gguf, release] = process.argv.slice(5);

const WLLAMA = "/node_modules/@wllama/wllama/esm";
const WLLAMA_BUILDS = ["single-thread/wllama.wasm", "multi-thread/wllama.wasm"];
/** `i32x4.dot_i16x8_s`, which llama.cpp's wasm kernels multiply with. wllama 3.13.0 is built without them. */
const SIMD_DOT = Buffer.from([0xfd, 0xba, 0x01]);
for (const build of WLLAMA_BUILDS) {
  assert.ok(readFileSync(join(WEB, WLLAMA, build)).includes(SIMD_DOT), `${build} has no SIMD dot product`);
}

async function race({ rounds, promptTokens, newTokens, gguf, wllama, builds }) {
  const devices = [];

  // With tokenizing, sampling and messages.
  async function halfbyte({ load }, options) {
    const model = await load("/folder", { backend: "cpu", quantize: "int4", cache: false, ...options });
    if (!model.info.device.startsWith(`${options?.threads ?? 1} thread`)) throw new Error(model.info.device);
    devices.push(model.info.device);
    const run = async (prompt, maxTokens) => {
      const answer = model.generate(prompt, { maxTokens, temperature: 0, ignoreEos: true });
      await answer.text();
      return answer;
    };
    return {
      decode: async () => (await run("Once", newTokens)).outputIds.length,
      prompt: async (text) => (await run(text, 1)).promptIds.length,
    };
  }

  // Without sampling, which favours it.
  async function peer(threads) {
    const { Wllama } = await import(`${wllama}/index.js`);
    const model = new Wllama(Object.fromEntries(builds.map((build) => [build, `${wllama}/${build}`])));
    await model.loadModel([await (await fetch(`/gguf/${gguf}`)).blob()], { n_threads: threads, n_ctx: 512 });
    if (model.getNumThreads() !== threads) throw new Error(`wllama is not on ${threads} threads`);
    const run = async (batches) => {
      await model.kvClear();
      for (const tokens of batches) await model.decode(tokens, {});
      return batches.flat().length;
    };
    return {
      decode: () => run(Array.from({ length: newTokens }, (_, index) => [1000 + index])),
      prompt: async (text) => run([await model.tokenize(text)]),
    };
  }

  const programs = Object.entries({
    "halfbyte 2": await halfbyte(globalThis.halfbyte, { threads: 2 }),
    "halfbyte 1": await halfbyte(globalThis.halfbyte, { threads: 1 }),
    release: await halfbyte(await import("/release/index.js")),
    "wllama 2": await peer(2),
    "wllama 1": await peer(1),
  });
  const rate = async (work) => {
    const start = performance.now();
    return ((await work()) / (performance.now() - start)) * 1000;
  };
  const rates = Object.fromEntries(programs.map(([name]) => [name, []]));
  // The first round lets the browser optimise every program, and does not count.
  for (let round = 0; round <= rounds; round++) {
    // Each digit is a token, and a new first one keeps prompts out of any cache.
    const text = String(round).padEnd(promptTokens, " 27 1828");
    for (const [name, { decode, prompt }] of programs) {
      const measured = { decode: await rate(decode), prompt: await rate(() => prompt(text)) };
      if (round > 0) rates[name].push(measured);
    }
  }
  return { devices, rates };
}

const site = await serve({ "/": WEB, "/folder/": folder, "/gguf/": dirname(gguf), "/release/": release }, isolate);
const browser = await launch({ webgpu: false });
try {
  const page = await packagePage(browser, site);
  const settings = { rounds, promptTokens, newTokens, gguf: basename(gguf), wllama: WLLAMA, builds: WLLAMA_BUILDS };
  console.log(JSON.stringify({ browser: `Chromium ${browser.version()}`, ...(await page.evaluate(race, settings)) }));
} finally {
  await Promise.all([browser.close(), site.close()]);
}
