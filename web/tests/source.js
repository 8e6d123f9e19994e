// The package's private modules, for tests of one part.

import { buildSync } from "esbuild";
import { join } from "node:path";

/** `path` is relative to `src`. */
export function importSource(path) {
  const entryPoints = [join(import.meta.dirname, "../src", path)];
  const [{ text }] = buildSync({ entryPoints, bundle: true, format: "esm", write: false }).outputFiles;
  return import(`data:text/javascript,${encodeURIComponent(text)}`);
}
