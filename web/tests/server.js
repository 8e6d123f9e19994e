// `halfbyte serve`, for the tests of its JavaScript clients and its page.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { resolve as resolvePath } from "node:path";
import { createInterface } from "node:readline";
import { after } from "node:test";
import { BINARY, CHECKPOINTS } from "./rig.js";

/** `model` is a tiny checkpoint's name, or a path. */
export async function startServer(model, { port = 0, flags = [] } = {}) {
  const all = ["serve", resolvePath(CHECKPOINTS, model), "--backend=cpu", "--threads=1", `--port=${port}`, ...flags];
  const child = spawn(BINARY, all, { stdio: ["ignore", "ignore", "pipe"] });
  const exited = once(child, "exit");
  const log = [];
  const url = await new Promise((resolve, reject) => {
    exited.then(() => reject(new Error(log.join("\n"))), reject);
    createInterface(child.stderr).on("line", (line) => {
      log.push(line);
      if (line.startsWith("serving")) resolve(line.split(" ").at(-1));
    });
  });
  const kill = () => (child.kill("SIGKILL"), exited);
  return { url, port: new URL(url).port, kill };
}

/** Serves a tiny checkpoint as "tiny", with the key "key", until the tests end. Resolves to its URL. */
export async function serveModel(name) {
  const { url, kill } = await startServer(name, { flags: ["--model-name=tiny", "--api-keys=key"] });
  after(kill);
  return url;
}
