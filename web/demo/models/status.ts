// What came of the last attempt to load a model. Each message replaces the one before.

import { byId } from "../chat/dom.js";

/** With `loadAnyway`, a button offers to go on regardless. */
export function showError(message: string, loadAnyway?: () => void): void {
  show({ "load-error": message, "load-status": "" }, loadAnyway);
}

export function showStatus(message: string): void {
  show({ "load-error": "", "load-status": message });
}

function show(texts: Record<string, string>, loadAnyway?: () => void): void {
  const button = byId("load-anyway", HTMLButtonElement);
  button.hidden = !loadAnyway;
  button.onclick = loadAnyway ?? null;
  for (const [id, text] of Object.entries(texts)) {
    const element = byId(id, HTMLElement);
    element.textContent = text;
    if (text) element.scrollIntoView({ block: "nearest" });
  }
}
