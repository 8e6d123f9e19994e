// Runs functions in headless Firefox. Playwright cannot drive a stock one, so a page takes its work from a loopback server.

import { spawn } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { scratch, serve } from "./rig.js";

/** A page that hangs fails its test after this long. */
const LIFETIME_MS = 600_000;
const PREFERENCES = {
  "dom.webgpu.enabled": true,
  // Lavapipe is on the blocklist, as a software driver.
  "gfx.webgpu.ignore-blocklist": true,
  "app.normandy.enabled": false,
  "app.update.disabledForTesting": true,
  "browser.aboutwelcome.enabled": false,
  "browser.newtabpage.enabled": false,
  "browser.region.network.url": "",
  "browser.safebrowsing.downloads.enabled": false,
  "browser.safebrowsing.malware.enabled": false,
  "browser.safebrowsing.phishing.enabled": false,
  "browser.shell.checkDefaultBrowser": false,
  "browser.startup.homepage_override.mstone": "ignore",
  "datareporting.healthreport.uploadEnabled": false,
  "datareporting.policy.dataSubmissionEnabled": false,
  "datareporting.usage.uploadEnabled": false,
  "dom.push.connection.enabled": false,
  "extensions.getAddons.cache.enabled": false,
  "extensions.systemAddon.update.enabled": false,
  "extensions.update.enabled": false,
  "media.gmp-manager.updateEnabled": false,
  "network.captive-portal-service.enabled": false,
  "network.connectivity-service.enabled": false,
  "network.dns.disabled": true,
  "network.trr.mode": 5,
  "toolkit.telemetry.enabled": false,
};

/** Remote settings have no switch, so the test's own server is the proxy for every other host, and refuses. */
function proxyPreferences(site) {
  const { hostname, port } = new URL(site.url);
  return {
    "network.proxy.type": 1,
    "network.proxy.http": hostname,
    "network.proxy.http_port": Number(port),
    "network.proxy.ssl": hostname,
    "network.proxy.ssl_port": Number(port),
    "network.proxy.failover_direct": false,
    "network.proxy.allow_bypass": false,
  };
}

/** Runs in the page. Each request brings one outcome, and is answered with the next piece of work. */
async function takeWork() {
  for (let outcome = {}; ;) {
    const source = await (await fetch("/work", { method: "POST", body: JSON.stringify(outcome) })).text();
    try {
      outcome = { value: await (0, eval)(source) };
    } catch (error) {
      outcome = { error: `${error}\n${error?.stack ?? ""}` };
    }
  }
}

/**
 * Opens a page on a server with these `routes`, in the Firefox that `HALFBYTE_FIREFOX` names, or else the one on the
 * path. `evaluate(work, argument)` is like Playwright's, for one call at a time and for values that JSON can hold.
 */
export async function firefoxPage(routes) {
  const events = new EventEmitter();
  const site = await serve(routes, (request, response) => {
    if (request.url === "/page") {
      return response
        .writeHead(200, { "Content-Type": "text/html" })
        .end(`<!doctype html><script>(${takeWork})()</script>`);
    }
    return request.url === "/work" && json(request).then((outcome) => events.emit("turn", { ...outcome, response }));
  });
  const firefox = start(site);
  const nextTurn = async () => (await Promise.race([once(events, "turn"), firefox.failure]))[0];
  const close = () => Promise.all([firefox.stop(), site.close()]);
  let turn = await nextTurn().catch(async (error) => {
    await close();
    throw error;
  });
  async function evaluate(work, argument) {
    turn.response.end(`(${work})(${JSON.stringify(argument)})`);
    turn = await nextTurn();
    if (turn.error) throw new Error(`in Firefox: ${turn.error}`);
    return turn.value;
  }
  return { evaluate, close };
}

/** `failure` rejects when Firefox ends, with what it printed. */
function start(site) {
  const profile = scratch();
  const preferences = Object.entries({ ...PREFERENCES, ...proxyPreferences(site) });
  const lines = preferences.map(([name, value]) => `user_pref("${name}", ${JSON.stringify(value)});\n`);
  writeFileSync(join(profile, "user.js"), lines.join(""));
  const program = process.env.HALFBYTE_FIREFOX ?? "firefox";
  const child = spawn(program, ["--headless", "--no-remote", "--profile", profile, `${site.url}/page`], {
    env: { ...process.env, HOME: profile, MOZ_CRASHREPORTER_DISABLE: "1" },
    stdio: ["ignore", "ignore", "pipe"],
    timeout: LIFETIME_MS,
  });
  let log = "";
  child.stderr.on("data", (text) => (log += text));
  const ended = once(child, "close").then(
    ([code, signal]) => `ended with ${signal ?? code}\n${log}`,
    ({ code }) => `cannot start (${code}); set HALFBYTE_FIREFOX, as \`cargo xtask test\` does`,
  );
  const failure = ended.then((reason) => Promise.reject(new Error(`${program}: ${reason}`)));
  const stop = () => {
    child.kill();
    return ended;
  };
  return { failure, stop };
}
