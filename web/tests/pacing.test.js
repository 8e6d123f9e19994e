// Even streaming, on a simulated clock. The tests play the worker's side of the protocol.

import assert from "node:assert/strict";
import { test } from "node:test";
import { importSource } from "./source.js";

const { Engine } = await importSource("engine.ts");

/** One answer. `shown` has the time at which each update reached the caller. Timers fire on multiples of `timerMs`. */
function stream(t, timerMs = 1) {
  let now = 0;
  t.mock.restoreAll();
  t.mock.timers.reset();
  t.mock.timers.enable({ apis: ["setTimeout"] });
  t.mock.method(performance, "now", () => now);
  const engine = new Engine({ send() {}, keepAlive() {}, terminate() {} });
  const shown = [];
  const cancel = engine.start({ kind: "ask" }, (update) =>
    shown.push({ ...update, text: update.deltas?.[0].text, at: now }),
  );
  const post = (update) => engine.hear({ kind: "updates", updates: [{ id: 0, ...update }] });
  const runTo = (time) => {
    while (now < time) if (++now % timerMs === 0) t.mock.timers.tick(timerMs);
  };
  const play = (arrivals) => {
    for (const [index, time] of arrivals.entries()) {
      runTo(time);
      post({ deltas: [{ text: `${index}` }] });
    }
  };
  return { engine, shown, cancel, post, runTo, play };
}

/** How long after its arrival each piece is shown. */
function delays(t, arrivals, timerMs) {
  const { shown, play, runTo } = stream(t, timerMs);
  play(arrivals);
  runTo(arrivals.at(-1) + 3000);
  assert.deepEqual(
    shown.map(({ text }) => Number(text)),
    [...arrivals.keys()],
  );
  return shown.map(({ at }, index) => at - arrivals[index]);
}

const series = (length, item) => Array.from({ length }, (_, index) => item(index));
const bursts = (count, offsets, period) => series(count, (burst) => offsets.map((at) => burst * period + at)).flat();

test("bursts come out evenly, once their period is known", (t) => {
  for (const [offsets, period, learning] of [
    [[0, 0, 0, 0], 40, 1],
    [[0, 0, 0, 0, 0, 0, 0, 0], 104, 1],
    [[0, 2, 4, 6, 8, 10, 12, 14], 80, 1],
    // A slow processor, which takes a while over each step of a burst.
    [[0, 8, 16, 24], 200, 2],
  ]) {
    const arrivals = bursts(8, offsets, period);
    const times = delays(t, arrivals).map((delay, index) => arrivals[index] + delay);
    const even = series(arrivals.length, (index) => (index * period) / offsets.length);
    assert.deepEqual(times.slice(learning * offsets.length), even.slice(learning * offsets.length));
  }
});

test("pieces that already come evenly are not delayed, even after a stall", (t) => {
  for (const gap of [1, 3, 5, 12, 30, 200]) {
    const arrivals = series(80, (index) => index * gap);
    assert.deepEqual(new Set(delays(t, arrivals)), new Set([0]), `every ${gap} ms`);
    const stalled = arrivals.map((time, index) => (index < 40 ? time : time + 1000));
    const late = delays(t, stalled);
    // A fast stream that stalls looks like a burst, until it outgrows one.
    assert.ok(Math.max(...late) <= (gap <= 4 ? 16 * gap : 0), `every ${gap} ms: ${late}`);
  }
});

test("the end of an answer, or its failure, comes at once with all that was held", (t) => {
  for (const last of [{ deltas: [{ text: "end" }], isLast: true }, { error: { code: "backend" } }]) {
    const { shown, play, post } = stream(t);
    play(bursts(2, [0, 0, 0, 0], 100));
    assert.equal(shown.length, 5);
    post(last);
    assert.deepEqual(
      shown.slice(5).map(({ text, at }) => [text, at]),
      ["5", "6", "7", last.deltas?.[0].text].map((text) => [text, 100]),
    );
  }
});

test("no text is shown after a cancel or a dispose", (t) => {
  for (const [stop, codes] of [
    [({ cancel }) => cancel(), []],
    [({ engine }) => engine.dispose(), ["disposed"]],
  ]) {
    const answer = stream(t);
    answer.play(bursts(2, [0, 0, 0, 0], 100));
    stop(answer);
    answer.play([110, 200]);
    answer.runTo(1000);
    assert.deepEqual(
      answer.shown.slice(5).map(({ text, error }) => text ?? error.code),
      codes,
    );
  }
});

test("for any bursts and timers, pieces keep their order, and none waits past the next burst", (t) => {
  let held = 0;
  for (let seed = 1; seed <= 100; seed++) {
    let state = seed * 7919;
    const below = (limit) => (state = (state * 48_271) % 2_147_483_647) % limit;
    const arrivals = [];
    const deadlines = [];
    let start = below(500);
    for (let burst = 0; burst < 12; burst++) {
      const size = 1 + below(8);
      let time = start;
      for (let piece = 0; piece < size; piece++) arrivals.push((time += below(4)));
      start = time + 21 + (below(10) === 0 ? below(1000) : below(150));
      deadlines.push(...series(size, () => start));
      arrivals.push(start);
      deadlines.push(start);
    }
    // A background tab's timers fire once a second.
    const late = delays(t, arrivals, [1, 4, 1000][seed % 3]);
    assert.equal(late[0], 0, `seed ${seed}`);
    for (const [index, delay] of late.entries()) assert.ok(arrivals[index] + delay <= deadlines[index], `seed ${seed}`);
    held += late.filter((delay) => delay > 0).length;
  }
  assert.ok(held > 1000, `only ${held} pieces were paced`);
});
