// Times the package's CPU backend and wllama in turns, and prints the rates as JSON. `cargo xtask bench` runs it.
//
// wllama.js ROUNDS PROMPT_TOKENS NEW_TOKENS FOLDER GGUF

import { basename, dirname } from "node:path";
import { WEB, launch, packagePage, serve } from "../tests/rig.js";

const [rounds, promptTokens, newTokens] = process.argv.slice(2, 5).map(Number);
const [folder, gguf] = process.argv.slice(5);

async function race([rounds, promptTokens, newTokens, gguf]) {
  const ours = await globalThis.halfbyte.load("/folder", { backend: "cpu", quantize: "int4", cache: false });
  const { Wllama } = await import("/node_modules/@wllama/wllama/esm/index.js");
  const file = await (await fetch(`/gguf/${gguf}`)).blob();
  const peers = [];
  for (const flash_attn of [false, true]) {
    const peer = new Wllama({ default: "/node_modules/@wllama/wllama/esm/wasm/wllama.wasm" });
    await peer.loadModel([file], { n_threads: 1, n_gpu_layers: 0, n_ctx: 512, flash_attn });
    if (peer.getNumThreads() !== 1) throw new Error("wllama is not on one thread");
    peers.push(peer);
  }

  // From the page, so with tokenizing, sampling and messages.
  async function timeOurs(prompt, maxTokens) {
    const [answer, start] = [ours.generate(prompt, { maxTokens, temperature: 0, ignoreEos: true }), performance.now()];
    await answer.text();
    return (
      ((answer.outputIds.length > 1 ? answer.outputIds : answer.promptIds).length / (performance.now() - start)) * 1000
    );
  }
  // By its own clock, so without them.
  async function timePeer(peer, prompt, max_tokens) {
    const request = { prompt, max_tokens, temperature: 0, ignore_eos: true, cache_prompt: false };
    const { timings } = await peer.createCompletion(request);
    if (timings.predicted_n !== max_tokens) throw new Error(`wllama stopped early: ${JSON.stringify(timings)}`);
    return max_tokens > 1 ? timings.predicted_per_second : timings.prompt_per_second;
  }

  const timers = [timeOurs, ...peers.map((peer) => timePeer.bind(null, peer))];
  const rates = timers.map(() => []);
  // The first round lets the browser optimise both programs, and does not count.
  for (let round = 0; round <= rounds; round++) {
    // Each digit is a token, and a new first one keeps prompts out of any cache.
    const prompt = String(round).padEnd(promptTokens, " 27 1828");
    for (const [index, time] of timers.entries()) {
      const measured = { decode: await time("Once", newTokens), prompt: await time(prompt, 1) };
      if (round > 0) rates[index].push(measured);
    }
  }
  return rates;
}

const site = await serve({ "/": WEB, "/folder/": folder, "/gguf/": dirname(gguf) });
const browser = await launch({ webgpu: false });
try {
  const page = await packagePage(browser, site);
  const [halfbyte, plain, flash] = await page.evaluate(race, [rounds, promptTokens, newTokens, basename(gguf)]);
  const better = (round, work) => Math.max(plain[round][work], flash[round][work]);
  const wllama = plain.map((_, round) => ({ decode: better(round, "decode"), prompt: better(round, "prompt") }));
  console.log(JSON.stringify({ browser: `Chromium ${browser.version()}`, halfbyte, wllama }));
} finally {
  await Promise.all([browser.close(), site.close()]);
}
