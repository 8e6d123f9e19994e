// Says what is loaded, and what it runs on.

import type { ModelInfo } from "halfbyte";
import { byId, make } from "../chat/dom.js";
import { formatBytes, formatTokens } from "../chat/wording.js";

export const BACKEND_NAMES: Record<ModelInfo["backend"], string> & Partial<Record<string, string>> = {
  webgpu: "WebGPU",
  wgpu: "WebGPU",
  cuda: "CUDA",
  cpu: "CPU",
};

/** A server names its backend in its own words. */
type Card = Pick<ModelInfo, "name" | "device" | "kernels" | "weightBytes" | "contextLength"> & { backend: string };

export function showCard(info: Card | undefined): void {
  byId("card", HTMLElement).hidden = !info;
  if (!info) return;
  const fields = {
    "card-name": info.name,
    "card-backend": BACKEND_NAMES[info.backend] ?? info.backend,
    "card-device": info.device,
    "card-weights": formatBytes(info.weightBytes),
    "card-context": formatTokens(info.contextLength),
  };
  for (const [id, text] of Object.entries(fields)) byId(id, HTMLElement).textContent = text;
  byId("card-kernels", HTMLElement).replaceChildren(...info.kernels.map((kernel) => make("li", "", kernel)));
}
