// The message box, its images, and the button that sends or stops. It is one button so that it keeps the focus.

import { Attachments, type Attachment } from "./attachments.js";
import { byId } from "./dom.js";

export type ComposerState = "off" | "ready" | "busy";

export class Composer {
  private readonly input = byId("message", HTMLTextAreaElement);
  private readonly button = byId("send", HTMLButtonElement);
  private readonly attachments = new Attachments(this.focus.bind(this));
  private state: ComposerState = "off";

  constructor(private readonly actions: { send(text: string, images: Attachment[]): void; stop(): void }) {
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
  }

  show(state: ComposerState, placeholder: string, canSee: boolean): void {
    this.state = state;
    this.attachments.allow(canSee);
    this.input.placeholder = placeholder;
    this.input.disabled = this.button.disabled = state === "off";
    this.button.textContent = state === "busy" ? "Stop" : "Send";
    this.button.classList.toggle("primary", state !== "busy");
  }

  focus(): void {
    // On a touch screen this would raise a keyboard over the answer.
    if (!matchMedia("(pointer: coarse)").matches) this.input.focus();
  }

  private async send(): Promise<void> {
    const images = await this.attachments.count();
    const text = this.input.value;
    if (this.state !== "ready" || (text.trim() === "" && images === 0)) return;
    this.input.value = "";
    this.fit();
    this.actions.send(text, this.attachments.take());
  }

  private fit(): void {
    this.input.style.height = "";
    if (this.input.value !== "") this.input.style.height = `${this.input.scrollHeight}px`;
  }
}

function isComposing(event: KeyboardEvent): boolean {
  // eslint-disable-next-line @typescript-eslint/no-deprecated -- Safari's only sign of the key that ends a composition.
  return event.isComposing || event.keyCode === 229;
}
