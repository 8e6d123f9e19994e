// `halfbyte serve`, for the tests of its JavaScript clients.

import { spawn } from "node:child_process";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after } from "node:test";
import { BINARY, CHECKPOINTS } from "./rig.js";

/** Serves a tiny checkpoint as "tiny", with the key "key", until the tests end. Resolves to its URL. */
export async function serveModel(name) {
  const flags = ["--backend=cpu", "--threads=1", "--port=0", "--model-name=tiny", "--api-keys=key"];
  const server = spawn(BINARY, ["serve", join(CHECKPOINTS, name), ...flags], { stdio: ["ignore", "ignore", "pipe"] });
  after(() => server.kill());
  return new Promise((resolve, reject) => {
    server.on("exit", reject).on("error", reject);
    createInterface(server.stderr).on("line", (line) => line.startsWith("serving") && resolve(line.split(" ").at(-1)));
  });
}
