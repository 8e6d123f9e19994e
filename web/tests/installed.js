// An app that has installed the packed tarball, as a user's would.

import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { WEB, scratch } from "./rig.js";

export const app = scratch();
export const installed = join(app, "node_modules/halfbyte");
export const run = (program, args, cwd = app) =>
  execFileSync(program, args, { cwd, encoding: "utf8", timeout: 60_000 });
export const write = (file, text) => writeFileSync(join(app, file), text);

// The package is already built.
const [{ filename }] = JSON.parse(run("npm", ["pack", "--json", "--ignore-scripts", "--pack-destination", app], WEB));
write("package.json", `{ "type": "module" }`);
run("npm", ["install", "--offline", "--no-audit", filename]);
