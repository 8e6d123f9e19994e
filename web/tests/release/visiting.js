// Runs a build of the package against one made-up host, in Node or in a page. A cache's keys hold the host's address,
// which must therefore never change, so each request for it is sent on to a loopback server.

import { readdirSync } from "node:fs";
import { join } from "node:path";
import threads from "node:worker_threads";
import { CHECKPOINTS, FRANCE, WEB, allowAnyOrigin, packagePage, serve } from "../rig.js";

export const RELEASES = join(WEB, "../tests/release");
export const HOST = "https://models.invalid";
const MODEL = join(CHECKPOINTS, "qwen2-w4a16");
const COMMIT = "c0ffee".padEnd(40, "0");

/** A hub with `acme/tiny` and any `more` of acme's folders, and a plain folder. It hangs up while `site.gone` is set. */
export async function host(more = {}) {
  const models = Object.entries({ tiny: MODEL, ...more });
  const routes = Object.fromEntries(models.map(([name, folder]) => [`/acme/${name}/resolve/${COMMIT}/`, folder]));
  const site = await serve({ ...routes, "/folder/": MODEL }, (request, response) => {
    if (site.gone) return request.socket.destroy();
    // The rig's own tag is the file's time, which differs in each clone.
    const writeHead = response.writeHead.bind(response);
    response.writeHead = (status, headers) => writeHead(status, { ...headers, ETag: '"1"' });
    response.setHeader("Access-Control-Expose-Headers", "*");
    if (allowAnyOrigin(request, response)) return true;
    const [, folder] = models.find(([name]) => request.url === `/api/models/acme/${name}/revision/main`) ?? [];
    if (!folder) return false;
    const siblings = readdirSync(folder).map((rfilename) => ({ rfilename }));
    return response.end(JSON.stringify({ sha: COMMIT, siblings }));
  });
  return site;
}

/** Returns a function that runs `work(argument, halfbyte)`. */
export function inNode(halfbyte, site) {
  const redirect = `"use strict"; {
    const real = fetch;
    globalThis.fetch = async (url, init) => {
      if (!String(url).startsWith("${HOST}/")) throw new TypeError("not the made-up host: " + url);
      return real(String(url).replace("${HOST}", "${site.url}"), init);
    };
  }`;
  return async (work, argument) => {
    const { Worker } = threads;
    threads.Worker = class extends Worker {
      constructor(script, options) {
        super(redirect + script, options);
      }
    };
    try {
      return await work(argument, halfbyte);
    } finally {
      threads.Worker = Worker;
    }
  };
}

/** The same in a page of `home`, which has the package under `/dist/`. */
export async function inPage(browser, home, site) {
  const page = await packagePage(browser, home);
  await page.context().route(`${HOST}/**`, (route) =>
    route.fetch({ url: route.request().url().replace(HOST, site.url) }).then(
      (response) => route.fulfill({ response }),
      () => route.abort(),
    ),
  );
  return (work, argument) => page.evaluate(work, argument);
}

/** A model's answer, and how many bytes of its weights were downloaded. */
export function ask(run, source, maxTokens) {
  const work = async ([source, endpoint, messages, maxTokens], halfbyte = globalThis.halfbyte) => {
    let downloaded;
    const onProgress = (progress) => (downloaded = progress.downloaded);
    const model = await halfbyte.load(source, { backend: "cpu", endpoint, onProgress, onNotice() {} });
    const text = await model.generate(messages, { maxTokens }).text();
    await model.dispose();
    return { text, downloaded };
  };
  return run(work, [source, HOST, FRANCE, maxTokens]);
}

export function listCache(run) {
  return run((_, halfbyte = globalThis.halfbyte) => halfbyte.listCache());
}
