// The models on offer. Their sizes are what `inspect` says of them, so that the page can show those with no request.

import type { LoadOptions } from "halfbyte";
import type { Sampling } from "../chat/answerer.js";

export interface Preset {
  id: string;
  title: string;
  /** What sets it apart. */
  trait: string;
  downloadBytes: number;
  /** On whichever backend takes more. */
  memoryBytes: number;
  options: Pick<LoadOptions, "quantize" | "quantizeVision">;
  sampling: Sampling;
}

/** SmolLM2's folders set no sampling, and a model so small strays at any but a low temperature. */
const CAREFUL: Sampling = { temperature: 0.2, topP: 0.9 };

export const PRESETS: readonly Preset[] = [
  {
    id: "Qwen/Qwen2.5-0.5B-Instruct-AWQ",
    title: "Qwen2.5 0.5B",
    trait: "a quick start",
    downloadBytes: 458e6,
    memoryBytes: 783e6,
    options: {},
    sampling: { temperature: 0.7, topP: 0.8, topK: 20, repetitionPenalty: 1.1 },
  },
  {
    id: "Qwen/Qwen3-0.6B",
    title: "Qwen3 0.6B",
    trait: "thinks first",
    downloadBytes: 1192e6,
    memoryBytes: 1545e6,
    options: { quantize: "int8" },
    sampling: { temperature: 0.6, topP: 0.95, topK: 20 },
  },
  {
    id: "Qwen/Qwen3.5-0.8B",
    title: "Qwen3.5 0.8B",
    trait: "sees images",
    downloadBytes: 1706e6,
    memoryBytes: 2230e6,
    options: { quantize: "int8", quantizeVision: "int8" },
    sampling: { temperature: 0.7, topP: 0.8, topK: 20 },
  },
  {
    id: "HuggingFaceTB/SmolLM2-135M-Instruct",
    title: "SmolLM2 135M",
    trait: "the smallest",
    downloadBytes: 269e6,
    memoryBytes: 483e6,
    options: { quantize: "int8" },
    sampling: CAREFUL,
  },
  {
    id: "HuggingFaceTB/SmolVLM-256M-Instruct",
    title: "SmolVLM 256M",
    trait: "sees images",
    downloadBytes: 513e6,
    memoryBytes: 675e6,
    options: { quantize: "int8", quantizeVision: "int8" },
    sampling: CAREFUL,
  },
];

/** A copy of the model in another place has the same last name. */
export function presetFor(name: string): Preset | undefined {
  const lastName = (path: string) => path.split("/").findLast(Boolean)?.toLowerCase();
  return PRESETS.find(({ id }) => lastName(id) === lastName(name));
}
