// The message box, its images, and the button that sends or stops. It is one button so that it keeps the focus.

import type { Archive } from "../storage/archive.js";
import { keepField } from "../storage/memos.js";
import { Attachments } from "./attachments.js";
import { byId } from "./dom.js";
import type { Attachment } from "./turn.js";

export type ComposerState = "off" | "ready" | "busy";

interface Actions {
  /** Returns whether the message was taken. */
  send(text: string, images: Attachment[]): boolean;
  stop(): void;
}

export class Composer {
  private readonly input = byId("message", HTMLTextAreaElement);
  private readonly button = byId("send", HTMLButtonElement);
  private readonly error = byId("message-error", HTMLElement);
  private readonly saveDraft = keepField(this.input);
  private readonly attachments: Attachments;
  private state: ComposerState = "off";

  constructor(
    archive: Archive,
    private readonly actions: Actions,
  ) {
    this.attachments = new Attachments(archive, this);
    this.button.addEventListener("click", () => {
      if (this.state === "busy") actions.stop();
      else void this.send();
    });
    this.input.addEventListener("input", () => {
      this.fit();
    });
    this.input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      event.preventDefault();
      void this.send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !isComposing(event)) actions.stop();
    });
    // A restored draft has no height while the sidebar covers it.
    new IntersectionObserver(this.fit.bind(this)).observe(this.input);
  }

  show(state: ComposerState, placeholder: string, canSee: boolean): void {
    this.state = state;
    this.attachments.allow(canSee);
    this.input.placeholder = placeholder;
    this.button.disabled = state === "off";
    this.button.textContent = state === "busy" ? "Stop" : "Send";
    this.button.classList.toggle("primary", state !== "busy");
  }

  showError(message: string): void {
    this.error.textContent = message;
  }

  focus(): void {
    // On a touch screen this would raise a keyboard over the answer.
    if (!matchMedia("(pointer: coarse)").matches) this.input.focus();
  }

  /** It goes before anything that has been typed since. */
  putBack(text: string, images: readonly Attachment[]): void {
    this.write([text, this.input.value].filter(Boolean).join("\n\n"));
    this.attachments.putBack(images);
  }

  private async send(): Promise<void> {
    const images = await this.attachments.all();
    const text = this.input.value;
    if (this.state !== "ready" || (text.trim() === "" && images.length === 0)) return;
    if (images.length > 0 && !this.attachments.isAllowed) {
      this.showError("This model cannot see images. Remove them, or choose a vision model.");
    } else if (this.actions.send(text, images)) {
      this.write("");
      this.attachments.clear();
    }
  }

  private write(text: string): void {
    this.input.value = text;
    this.saveDraft();
    this.fit();
  }

  private fit(): void {
    this.input.style.height = "";
    if (this.input.value !== "" && this.input.scrollHeight > 0)
      this.input.style.height = `${this.input.scrollHeight}px`;
  }
}

function isComposing(event: KeyboardEvent): boolean {
  // eslint-disable-next-line @typescript-eslint/no-deprecated -- Safari's only sign of the key that ends a composition.
  return event.isComposing || event.keyCode === 229;
}
