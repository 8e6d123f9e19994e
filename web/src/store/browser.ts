// The Cache API, with a cache for each model. It refuses partial responses, so every entry is a whole one.

import type { Shelf, Store } from "./store.js";

const PREFIX = "halfbyte:1:";

/** Keys must be URLs. These are never fetched. */
const address = (key: string): string => `https://halfbyte.invalid/${encodeURIComponent(key).replaceAll("'", "%27")}`;

export const browserStore: Store = {
  async names() {
    return (await caches.keys()).filter((name) => name.startsWith(PREFIX)).map((name) => name.slice(PREFIX.length));
  },
  async open(name) {
    return shelf(await caches.open(PREFIX + name));
  },
  async remove(name) {
    await caches.delete(PREFIX + name);
  },
};

function shelf(cache: Cache): Shelf {
  return {
    async get(key) {
      const response = await cache.match(address(key));
      return response && new Uint8Array(await response.arrayBuffer());
    },
    async has(key) {
      return (await cache.keys(address(key))).length > 0;
    },
    put(key, bytes) {
      return cache.put(address(key), new Response(bytes, { headers: { "Content-Length": String(bytes.length) } }));
    },
    async keepOnly(keys) {
      const kept = new Set([...keys].map(address));
      const others = (await cache.keys()).filter((request) => !kept.has(request.url));
      await Promise.all(others.map((request) => cache.delete(request)));
    },
    async bytes() {
      return (await cache.matchAll()).reduce((sum, entry) => sum + Number(entry.headers.get("Content-Length")), 0);
    },
  };
}
