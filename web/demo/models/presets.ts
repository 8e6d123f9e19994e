// The models on offer.

import type { LoadOptions } from "halfbyte";

export interface Preset {
  id: string;
  title: string;
  description: string;
  quantize?: LoadOptions["quantize"];
}

export const PRESETS: readonly Preset[] = [
  {
    id: "Qwen/Qwen2.5-0.5B-Instruct-AWQ",
    title: "Qwen2.5 0.5B Instruct",
    description: "AWQ int4 · about 460 MB",
  },
  {
    id: "HuggingFaceTB/SmolLM2-135M-Instruct",
    title: "SmolLM2 135M Instruct",
    description: "Rounded to int4 as it loads · 269 MB",
    quantize: "int4",
  },
];
