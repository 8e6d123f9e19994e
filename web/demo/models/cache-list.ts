// The models that this browser has kept.

import { clearCache, listCache, type CachedModel } from "halfbyte";
import { byId, make } from "../chat/dom.js";
import { formatBytes, messageOf } from "../chat/wording.js";
import { showError } from "./status.js";

export class CacheList {
  constructor(private readonly load: (name: string) => void) {}

  async refresh(): Promise<void> {
    // Where storage is denied there is nothing to list, and loading gives a notice.
    const models = await listCache().catch(() => []);
    byId("cached-models", HTMLElement).replaceChildren(...models.map((model) => this.row(model)));
    byId("cache", HTMLElement).hidden = models.length === 0;
  }

  private row({ name, bytes, partial }: CachedModel): HTMLElement {
    const button = (action: string, onClick: () => void) => {
      const element = make("button", "quiet", action);
      element.setAttribute("aria-label", `${action} ${name}`);
      element.addEventListener("click", onClick);
      return element;
    };
    const load = button(partial ? "Resume" : "Load", () => {
      this.load(name);
    });
    const remove = button("Remove", () => void this.remove(name));
    const size = partial ? `Unfinished: ${formatBytes(bytes)} so far` : formatBytes(bytes);
    return make("li", "", make("span", "name", name), make("small", "", size), load, remove);
  }

  private async remove(name: string): Promise<void> {
    try {
      await clearCache(name);
    } catch (error) {
      showError(`${name} could not be removed: ${messageOf(error)}`);
    }
    await this.refresh();
    // The button that had the focus is gone.
    const section = byId("cache", HTMLElement);
    (section.hidden ? byId("picker", HTMLElement) : section).querySelector("summary")?.focus();
  }
}
