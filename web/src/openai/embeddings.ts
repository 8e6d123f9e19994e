// OpenAI's embeddings.

import { TEXT, checked, count, isText, oneOf, refuse, type Rule } from "../arguments.js";
import type { EmbeddingList, EmbeddingRequest, Embeddings } from "../embedding-types.js";
import type { Engine } from "../engine.js";
import { newsOf } from "../news.js";
import { serialize } from "../question.js";

const MAX_INPUTS = 2048;

function rules(): Record<keyof EmbeddingRequest | "user", Rule> {
  return {
    input: ["a string, or a list of strings", (value) => [value].flat().every(isText)],
    dimensions: count(1),
    prompt_name: TEXT,
    encoding_format: oneOf("float"),
    // These change nothing.
    model: TEXT,
    user: TEXT,
  };
}

export function embeddings(engine: Engine, model: string): Embeddings {
  return {
    async create(request, { signal } = {}) {
      const { input: given, dimensions, prompt_name } = checked<Partial<EmbeddingRequest>>(request, rules());
      const input = [given ?? []].flat();
      if (input.length === 0 || input.length > MAX_INPUTS) refuse(`\`input\` must have from 1 to ${MAX_INPUTS} texts`);
      const json = serialize({ input, dimensions, promptName: prompt_name });
      const data: EmbeddingList["data"] = [];
      let tokens = 0;
      for await (const news of newsOf(engine, { kind: "embed", json }, signal)) {
        if ("promptIds" in news) tokens = news.promptIds.length;
        if ("vector" in news) data.push({ object: "embedding", index: news.index, embedding: news.vector });
      }
      data.sort((a, b) => a.index - b.index);
      return { object: "list", data, model, usage: { prompt_tokens: tokens, total_tokens: tokens } };
    },
  };
}
