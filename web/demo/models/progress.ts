// The progress of a load, with its cancel button.

import type { Progress } from "halfbyte";
import { byId } from "../chat/dom.js";
import { formatBytes } from "../chat/wording.js";

export class LoadProgress {
  private readonly section = byId("loading", HTMLElement);
  private readonly bar = byId("loading-bar", HTMLProgressElement);
  private readonly sizes = byId("loading-sizes", HTMLElement);
  private readonly cancel = byId("cancel", HTMLButtonElement);

  constructor(onCancel: () => void) {
    this.cancel.addEventListener("click", onCancel);
  }

  begin(name: string): void {
    this.section.hidden = false;
    byId("loading-name", HTMLElement).textContent = `Loading ${name}`;
    this.bar.removeAttribute("value");
    this.sizes.textContent = "Starting…";
    this.cancel.focus();
  }

  update({ loaded, total, downloaded }: Progress): void {
    if (total === 0) return;
    this.bar.value = loaded / total;
    const sizes = `${formatBytes(loaded)} of ${formatBytes(total)}`;
    const partlyCached = downloaded > 0 && downloaded < loaded;
    this.sizes.textContent = partlyCached ? `${sizes}\n${formatBytes(loaded - downloaded)} from the cache` : sizes;
  }

  /** Returns whether the focus was still here. */
  end(): boolean {
    const hadFocus = this.section.contains(document.activeElement);
    this.section.hidden = true;
    return hadFocus;
  }
}
