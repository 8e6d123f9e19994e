// Lets the chat talk to a model in this tab.

import { HalfbyteError, type Model } from "halfbyte";
import { ContextFull, plainText, type Answerer } from "../chat/answerer.js";

export function localAnswerer(model: Model, name: string): Answerer {
  const { canChat, canSee } = model.info;
  return {
    name,
    canChat,
    canSee,
    async *answer(messages, sampling, signal) {
      try {
        const prompt = canChat ? messages : plainText(messages);
        const generation = model.generate(prompt, { ...sampling, signal });
        for await (const text of generation) yield { text, tokens: generation.outputIds.length };
        yield { text: "", tokens: generation.outputIds.length, cutOff: generation.finishReason === "length" };
      } catch (error) {
        throw isTooLong(error) ? new ContextFull(error.message) : error;
      }
    },
  };
}

function isTooLong(error: unknown): error is HalfbyteError {
  return error instanceof HalfbyteError && error.code === "request" && /^the prompt has \d+ tokens/.test(error.message);
}
