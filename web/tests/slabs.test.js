import assert from "node:assert/strict";
import { test } from "node:test";
import { buildSync } from "esbuild";
import { WEB } from "./rig.js";

const [{ text }] = buildSync({ entryPoints: [`${WEB}/src/worker/slabs.ts`], format: "esm", write: false }).outputFiles;
const { Slabs } = await import(`data:text/javascript,${encodeURIComponent(text)}`);

const content = ([file, start, end]) =>
  Uint8Array.from({ length: end - start }, (_, at) => file.length * 89 + start + at);

test("any reads get their bytes, and each needed byte is downloaded once and no other", async () => {
  for (let seed = 1; seed <= 300; seed++) {
    let state = seed;
    const below = (limit) => (state = (state * 48_271) % 2_147_483_647) % limit;
    const extents = Array.from({ length: 1 + below(12) }, () => {
      const start = 10 * below(20);
      return [["a", "bb"][below(2)], start, start + 10 * (1 + below(4))];
    });
    const downloads = [];
    const slabs = new Slabs(extents, async (extent) => downloads.push(extent) && content(extent), 1 + below(50));
    for (const [file, start, end] of extents) {
      const middle = start + below(end - start);
      for (const part of [
        [file, start, middle],
        [file, middle, end],
      ]) {
        assert.deepEqual(await slabs.read(part), content(part), `seed ${seed}`);
      }
    }
    const bytes = ([file, start, end]) => Array.from({ length: end - start }, (_, at) => `${file} ${start + at}`);
    const needed = [...new Set(extents.flatMap(bytes))].sort();
    assert.deepEqual([downloads.flatMap(bytes).sort(), slabs.total], [needed, needed.length], `seed ${seed}`);
    await assert.rejects(slabs.read(extents[0]), /not announced/, "a slab was kept after its last read");
  }
});
