// The settings form.

import type { Sampling } from "./answerer.js";
import { byId } from "./dom.js";

export interface Settings {
  system: string;
  sampling: Sampling;
}

const FIELDS: Record<keyof Sampling, string> = {
  temperature: "temperature",
  topP: "top-p",
  topK: "top-k",
  minP: "min-p",
  repetitionPenalty: "repetition-penalty",
  maxTokens: "max-tokens",
  seed: "seed",
};

/** A blank field shows the value that it stands for, where the page knows that. */
export function showDefaults(sampling: Sampling = {}): void {
  for (const [name, id] of Object.entries(FIELDS)) {
    const input = byId(id, HTMLInputElement);
    input.dataset.blank ??= input.placeholder;
    input.placeholder = String(sampling[name as keyof Sampling] ?? input.dataset.blank);
  }
}

/** Throws if a field is invalid. The browser's own bubble would not do, as the form may be out of sight. */
export function readSettings(): Settings {
  const sampling: Sampling = {};
  for (const [name, id] of Object.entries(FIELDS)) {
    const input = byId(id, HTMLInputElement);
    if (!input.validity.valid) {
      throw new Error(`Check “${input.labels?.[0]?.textContent.trim() ?? id}” in Settings. ${input.validationMessage}`);
    }
    if (input.value !== "") sampling[name as keyof Sampling] = input.valueAsNumber;
  }
  return { system: byId("system", HTMLTextAreaElement).value.trim(), sampling };
}
