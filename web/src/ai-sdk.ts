// The entry `halfbyte/ai-sdk`: a provider for Vercel's AI SDK. It takes only types from the SDK.

import type { EmbeddingModelV3, LanguageModelV3, ProviderV3 } from "@ai-sdk/provider";
import { embeddingModel, languageModel, type Handle } from "./ai-sdk/models.js";
import { HalfbyteError, load, type LoadOptions, type Model } from "./index.js";

/** A model is one that `load` gave, or else a hub id, URL or path, which is loaded on first use and then kept. */
export interface HalfbyteProvider extends ProviderV3 {
  (model: Model | string): LanguageModelV3;
  languageModel(model: Model | string): LanguageModelV3;
  embeddingModel(model: Model | string): EmbeddingModelV3;
  /** Frees the models that this provider has loaded. A later call loads its model again. */
  dispose(): Promise<void>;
}

/** `options` are for the models that it loads. */
export function createHalfbyte(options: LoadOptions = {}): HalfbyteProvider {
  const loads = new Map<string, Promise<Model>>();
  const loadOnce = (source: string): Promise<Model> => {
    const loading = loads.get(source) ?? load(source, options);
    loads.set(source, loading);
    // A load that failed is tried again by the next call.
    loading.catch(() => loads.get(source) === loading && loads.delete(source));
    return loading;
  };
  const handle = (model: Model | string): Handle =>
    typeof model === "string"
      ? { name: model, get: (signal) => unlessAborted(() => loadOnce(model), signal) }
      : { name: model.info.name, get: () => Promise.resolve(model) };

  const chat = (model: Model | string): LanguageModelV3 => languageModel(handle(model));
  return Object.assign(chat, {
    specificationVersion: "v3" as const,
    languageModel: chat,
    embeddingModel: (model: Model | string) => embeddingModel(handle(model)),
    imageModel(): never {
      throw new HalfbyteError("request", "halfbyte runs no model that makes images");
    },
    async dispose() {
      const all = [...loads.values()];
      loads.clear();
      await Promise.allSettled(all.map(async (loading) => (await loading).dispose()));
    },
  });
}

/** A provider that loads with the default options. */
export const halfbyte: HalfbyteProvider = /* @__PURE__ */ createHalfbyte();

/** Other calls may wait for the same load, so an abort ends only this call's wait. */
function unlessAborted(start: () => Promise<Model>, signal: AbortSignal | undefined): Promise<Model> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const abort = (): void => {
      reject(signal?.reason as Error);
    };
    signal?.addEventListener("abort", abort);
    void start()
      .then(resolve, reject)
      .finally(() => signal?.removeEventListener("abort", abort));
  });
}
