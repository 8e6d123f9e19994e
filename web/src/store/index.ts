// Picks the store that this platform has.

import { inNode } from "../node.js";
import { browserStore } from "./browser.js";
import { diskStore } from "./disk.js";
import type { Store } from "./store.js";

export function store(): Store {
  return !("caches" in globalThis) && inNode() ? diskStore : browserStore;
}
