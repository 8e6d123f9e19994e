// Node has no Cache API, so there each model is a folder. Names and keys can be any text, so paths are their hashes.

import { builtin, environment } from "../node.js";
import type { Shelf, Store } from "./store.js";

const NAME_FILE = "name";

const fs = (): typeof import("node:fs/promises") => builtin("node:fs/promises");
const hash = (text: string): string => builtin("node:crypto").createHash("sha256").update(text).digest("hex");
const root = (): string =>
  `${environment("XDG_CACHE_HOME") ?? `${builtin("node:os").homedir()}/.cache`}/halfbyte/npm-1`;
const absent = (): undefined => undefined;

export const diskStore: Store = {
  async names() {
    const folders = (await fs().readdir(root()).catch(absent)) ?? [];
    const names = folders.map((folder) => fs().readFile(`${root()}/${folder}/${NAME_FILE}`, "utf8").catch(absent));
    return (await Promise.all(names)).filter((name) => name !== undefined);
  },
  async open(name) {
    const folder = `${root()}/${hash(name)}`;
    await fs().mkdir(folder, { recursive: true });
    await writeWhole(`${folder}/${NAME_FILE}`, name);
    return shelf(folder);
  },
  remove(name) {
    return fs().rm(`${root()}/${hash(name)}`, { recursive: true, force: true });
  },
};

async function writeWhole(path: string, content: Uint8Array | string): Promise<void> {
  const partial = `${path}.${builtin("node:crypto").randomUUID()}`;
  try {
    await fs().writeFile(partial, content);
    await fs().rename(partial, path);
  } finally {
    await fs().rm(partial, { force: true });
  }
}

function shelf(folder: string): Shelf {
  const entries = async (): Promise<string[]> => (await fs().readdir(folder)).filter((file) => file !== NAME_FILE);
  return {
    get: (key) =>
      fs()
        .readFile(`${folder}/${hash(key)}`)
        .catch(absent),
    has: async (key) =>
      (await fs()
        .stat(`${folder}/${hash(key)}`)
        .catch(absent)) !== undefined,
    put: (key, bytes) => writeWhole(`${folder}/${hash(key)}`, bytes),
    async keepOnly(keys) {
      const kept = new Set([...keys].map(hash));
      for (const file of await entries()) if (!kept.has(file)) await fs().rm(`${folder}/${file}`, { force: true });
    },
    async bytes() {
      const found = await Promise.all((await entries()).map((file) => fs().stat(`${folder}/${file}`).catch(absent)));
      return found.reduce((sum, file) => sum + (file?.size ?? 0), 0);
    },
  };
}
