// The cache of downloaded models, as callers see it.

import { store } from "./store/index.js";
import { PARTIAL } from "./store/store.js";
import type { CachedModel } from "./types.js";

/** Where storage is denied, nothing is cached. */
async function names(): Promise<string[]> {
  return store()
    .names()
    .catch(() => []);
}

/** The models that are wholly or partly downloaded. */
export async function listCache(): Promise<CachedModel[]> {
  const measure = async (name: string): Promise<CachedModel> => {
    const shelf = await store().open(name);
    return { name, bytes: await shelf.bytes(), partial: await shelf.has(PARTIAL) };
  };
  return (await Promise.all((await names()).sort().map(measure))).filter((model) => model.bytes > 0);
}

/** Removes the model with this name from the cache, or else every model. */
export async function clearCache(name?: string): Promise<void> {
  for (const cached of await names()) if (name === undefined || name === cached) await store().remove(cached);
}
