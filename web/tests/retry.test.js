// Outages, rate limits and expired links, against loopback servers. Pauses are skipped, on a clock that counts them.

import assert from "node:assert/strict";
import { test } from "node:test";
import { serve } from "./rig.js";
import { importSource } from "./source.js";

const { Client } = await importSource("worker/client.ts");
const MINUTE = 60_000;
const QUICK = [250, 1000, 3000];

const cut = (request) => request.destroy();
const fine = (_, response) => response.end("fine");
const status = (code, headers) => (_, response) => response.writeHead(code, headers).end();

/** A client, and a server whose `intercept` the test sets. */
async function setUp(t) {
  const pauses = [];
  const notices = [];
  const site = await serve({}, fine);
  t.after(() => site.close());
  const now = () => pauses.reduce((sum, pause) => sum + pause, 0);
  const clock = { now, sleep: (pause) => pauses.push(pause) };
  const client = new Client({ notice: (notice) => notices.push(notice) }, clock);
  const get = (path, more) =>
    client.send({ url: `${site.url}/${path}`, ...more }).then(
      ({ body }) => new TextDecoder().decode(body),
      ({ code, message }) => `${code}: ${message}`,
    );
  return { site, get, now, pauses, notices };
}

test("an outage is waited out with one notice, on a file that had answered or on the next", async (t) => {
  for (const file of ["first", "next"]) {
    const { site, get, now, notices } = await setUp(t);
    await get("first");
    site.intercept = (...both) => (now() < 9 * MINUTE ? cut : fine)(...both);
    assert.equal(await get(file), "fine");
    assert.ok(now() <= 9 * MINUTE + 5000);
    assert.equal(notices.length, 1);
    assert.match(notices[0], new RegExp(`/${file}: cannot be downloaded .*; trying again for up to 10 minutes$`));
  }
});

test("requests that wait together share a notice, and a later outage has its own", async (t) => {
  const { site, get, now, notices } = await setUp(t);
  await get("file");
  for (const outages of [1, 2]) {
    site.intercept = (...both) => (now() < outages * MINUTE ? cut : fine)(...both);
    assert.deepEqual(await Promise.all([get("file"), get("file"), get("file")]), ["fine", "fine", "fine"]);
    assert.equal(notices.length, outages);
  }
});

test("an outage is given up on after ten minutes", async (t) => {
  const { site, get, now } = await setUp(t);
  await get("file");
  site.intercept = cut;
  assert.match(await get("file"), /^network: .*\/file: cannot be downloaded .*load again, which resumes/);
  assert.ok(now() > 10 * MINUTE - 5000 && now() <= 10 * MINUTE, `${now()}`);
});

test("a host that was never reached fails quickly, even behind one that was", async (t) => {
  const { site, get, pauses, notices } = await setUp(t);
  const blocked = await serve({}, cut);
  t.after(() => blocked.close());
  site.intercept = cut;
  assert.match(await get("config"), /^network: .*check the connection/);
  assert.deepEqual(pauses.splice(0), QUICK);

  const redirect = status(302, { Location: blocked.url });
  site.intercept = (request, response) => (request.url === "/weights" ? redirect : fine)(request, response);
  await get("config");
  assert.match(await get("weights"), /^network: .*\/weights: cannot be downloaded/);
  assert.deepEqual([pauses, notices], [QUICK, []]);
});

test("a request with a cached answer at hand never waits", async (t) => {
  const { site, get, pauses } = await setUp(t);
  await get("file");
  for (site.intercept of [cut, status(429, { "Retry-After": 5 })]) {
    assert.match(await get("file", { hurried: true }), /^network: /);
  }
  assert.deepEqual(pauses, []);
});

test("a server's pause is obeyed, with a notice", async (t) => {
  t.mock.timers.enable({ apis: ["Date"], now: Date.parse("2030-01-01T00:00:00Z") });
  for (const [code, headers, pause] of [
    [429, { RateLimit: '"resolvers";r=0;t=280', "Retry-After": 7 }, 281_000],
    [429, { RateLimit: '"api"; r=0; t=55' }, 56_000],
    [429, { RateLimit: '"api";r=40;t=280', "Retry-After": 7 }, 7000],
    [503, { RateLimit: '"api";r=0;t=280', "Retry-After": 90 }, 90_000],
    [503, { "Retry-After": "Tue, 01 Jan 2030 00:02:00 GMT" }, 120_000],
  ]) {
    const { site, get, now, pauses, notices } = await setUp(t);
    site.intercept = (...both) => (now() === 0 ? status(code, headers) : fine)(...both);
    assert.deepEqual([await get("file"), pauses], ["fine", [pause]]);
    assert.match(notices.join(), new RegExp(`answered ${code}\\); trying again in ${pause / 1000} s, as it asks$`));
  }
});

test("a rate limit of unknown length is outlasted, and a pause over the limit is refused at once", async (t) => {
  const { site, get, now, pauses } = await setUp(t);
  site.intercept = status(429, { "Retry-After": 3600 });
  assert.match(await get("file"), /^network: .*answered 429\); wait 3600 s, as it asks, and load again/);
  assert.deepEqual(pauses, []);
  site.intercept = (...both) => (now() < 5 * MINUTE ? status(429, { "Retry-After": "soon" }) : fine)(...both);
  assert.equal(await get("file"), "fine");
  assert.ok(pauses.length < 15, `${pauses}`);
});

test("a CDN's 403 gets a new link, and the hub's own is final", async (t) => {
  const { site, get, pauses } = await setUp(t);
  const cdn = await serve({}, (request, response) => (request.url === "/?n=2" ? fine : status(403))(request, response));
  t.after(() => cdn.close());
  let links = 0;
  site.intercept = (...both) => status(302, { Location: `${cdn.url}/?n=${++links}` })(...both);
  assert.deepEqual([await get("file"), pauses.splice(0)], ["fine", [250]]);

  const refused = await get("file");
  assert.match(refused, new RegExp(`^unauthorized: .*\\(${cdn.url} answered 403\\); .*firewall`));
  assert.deepEqual(pauses.splice(0), QUICK);

  // A mirror may redirect to the hub itself.
  cdn.intercept = status(403, { "X-Error-Code": "GatedRepo" });
  assert.match(await get("file"), /^unauthorized: .*the model is gated/);
  site.intercept = status(403);
  assert.match(await get("file"), /^unauthorized: .*answered 403; check the name/);
  assert.deepEqual(pauses, []);
});
