// Copy buttons. Their word is drawn by CSS, so that it is no part of a selection or of what a screen reader reads out.

import { announce, make } from "./dom.js";

const SHOWN_MS = 2000;

/** Returns false if the page may not use the clipboard, as over plain HTTP. `shown` is then selected instead. */
export async function copy(text: string, shown: Node): Promise<boolean> {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    getSelection()?.selectAllChildren(shown);
    return false;
  }
}

export function copyButton(label: string, shown: Node, text: () => string): HTMLButtonElement {
  const button = make("button", "copy quiet");
  button.setAttribute("aria-label", label);
  button.addEventListener("click", () => void copyWith(button, text(), shown));
  return button;
}

/** The Markdown renderer makes a button for each code block, and this makes them work. */
export function watchCodeButtons(root: HTMLElement): void {
  root.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement) || !target.matches(".code > .copy")) return;
    const code = target.previousElementSibling;
    if (code) void copyWith(target, code.textContent, code);
  });
}

async function copyWith(button: HTMLElement, text: string, shown: Node): Promise<void> {
  const outcome = (await copy(text, shown)) ? "Copied" : "Selected: now copy it";
  button.dataset.outcome = outcome;
  announce(outcome);
  setTimeout(() => delete button.dataset.outcome, SHOWN_MS);
}
