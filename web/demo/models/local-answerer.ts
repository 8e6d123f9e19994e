// Lets the chat talk to a model in this tab.

import { HalfbyteError, type Generation, type Model } from "halfbyte";
import { ContextFull, Refused, plainText, type Answerer, type Piece } from "../chat/answerer.js";
import { inPageWords } from "./advice.js";
import { limitAt, piecesOf, streamingFields } from "./chunks.js";
import { presetFor } from "./presets.js";

export function localAnswerer(model: Model, name: string): Answerer {
  const { canChat, canSee, contextLength } = model.info;
  return {
    name,
    canChat,
    canSee,
    sampling: presetFor(name)?.sampling,
    async *answer(messages, sampling, signal) {
      try {
        if (canChat) {
          const request = { messages, separate_reasoning: true, ...streamingFields(sampling) };
          yield* piecesOf(await model.chat.completions.create(request, { signal }), contextLength);
        } else {
          yield* continuation(model.generate(plainText(messages), { ...sampling, signal }), contextLength);
        }
      } catch (error) {
        if (!(error instanceof HalfbyteError)) throw error;
        const isTooLong = /^the (prompt has \d+ tokens|request has \d+ characters)/.test(error.message);
        const Kind = error.code !== "request" ? Error : isTooLong ? ContextFull : Refused;
        throw new Kind(inPageWords(error.message), { cause: error });
      }
    },
  };
}

async function* continuation(generation: Generation, context: number): AsyncGenerator<Piece> {
  for await (const text of generation) yield { text, thinking: "", tokens: generation.outputIds.length };
  const { promptIds, outputIds, finishReason } = generation;
  const limit = finishReason === "length" ? limitAt(promptIds.length + outputIds.length, context) : undefined;
  yield { text: "", thinking: "", tokens: outputIds.length, limit };
}
