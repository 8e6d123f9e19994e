// The package in Firefox, whose WebGPU runs on lavapipe.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { firefoxPage } from "./firefox.js";
import { CHECKPOINTS, WEB, expected } from "./rig.js";

const page = await firefoxPage({ "/": WEB, "/models/": CHECKPOINTS });
after(() => page.close());

for (const backend of ["webgpu", "cpu"]) {
  test(`in Firefox, a tiny checkpoint gives upstream's tokens on ${backend}`, async () => {
    const chats = expected("qwen2-awq").chats.slice(0, 2);
    const found = await page.evaluate(
      async ([backend, chats]) => {
        const { load } = await import("/dist/index.js");
        const model = await load("/models/qwen2-awq", { backend });
        const answers = chats.map(async ({ messages }) => {
          const answer = model.generate(messages);
          return [await answer.text(), answer.promptIds, answer.outputIds, answer.finishReason];
        });
        return [model.info.backend, await Promise.all(answers).finally(() => model.dispose())];
      },
      [backend, chats],
    );
    assert.deepEqual(found, [backend, chats.map((chat) => [chat.text, chat.prompt_ids, chat.output_ids, "stop"])]);
  });
}

test("in Firefox, `doctor` passes on WebGPU", async (t) => {
  const { ok, backend, failures, checks, device } = await page.evaluate(async () => {
    const { doctor } = await import("/dist/index.js");
    return doctor({ backend: "webgpu" });
  });
  t.diagnostic(`${checks} checks on ${device}`);
  assert.deepEqual({ ok, backend, failures }, { ok: true, backend: "webgpu", failures: [] });
  assert.ok(checks > 0);
});
