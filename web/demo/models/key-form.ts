// Asks for the key of a server that was started with one.

import { byId, make } from "../chat/dom.js";
import { recall, remember } from "../storage/memos.js";

const MEMO = "api-key";

export class KeyForm {
  /** The last one that was entered. */
  key = recall(MEMO) ?? "";
  private readonly input = make("input", "");
  private readonly verdict = make("p", "error");
  private readonly form = make("form", "card");

  constructor(onKey: () => void) {
    // A header can carry no other characters.
    Object.assign(this.input, { type: "password", required: true, pattern: "[ -~]+", title: "Plain ASCII" });
    this.verdict.setAttribute("role", "alert");
    this.form.hidden = true;
    this.form.append(
      make("h2", "", "This server asks for a key"),
      make("small", "", "Ask whoever runs it. This tab keeps the key until you close it."),
      make("label", "", "API key", this.input),
      this.verdict,
      make("button", "primary", "Connect"),
    );
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.key = this.input.value.trim();
      this.verdict.textContent = "";
      remember(MEMO, this.key, "tab");
      onKey();
    });
    byId("load-error", HTMLElement).after(this.form);
  }

  get isShown(): boolean {
    return !this.form.hidden;
  }

  show(): void {
    if (this.key) this.verdict.textContent = "The server does not accept that key.";
    if (this.isShown) return;
    this.form.hidden = false;
    this.input.focus();
  }

  hide(): void {
    this.form.hidden = true;
  }
}
