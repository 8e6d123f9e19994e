// The public types of `embeddings.create`.

export interface Embeddings {
  /** Texts are batched. One that does not fit the context is refused, and never cut. */
  create(request: EmbeddingRequest, options?: { signal?: AbortSignal }): Promise<EmbeddingList>;
}

export interface EmbeddingRequest {
  /** Up to 2,048 texts. */
  input: string | readonly string[];
  /** Keeps only a vector's first numbers, before it is scaled to unit length. */
  dimensions?: number | null;
  /** Which of the model's own prompts goes before each text, such as `query`. By default, the model's default. */
  prompt_name?: string | null;
  encoding_format?: "float" | null;
  /** Has no effect. */
  model?: string;
}

export interface EmbeddingList {
  object: "list";
  /** In the order of the texts. */
  data: { object: "embedding"; index: number; embedding: number[] }[];
  model: string;
  usage: { prompt_tokens: number; total_tokens: number };
}
