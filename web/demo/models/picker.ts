// The form that chooses a model. It loads nothing itself.

import type { LoadOptions, Source } from "halfbyte";
import { byId, make } from "../chat/dom.js";
import { messageOf } from "../chat/wording.js";
import { chosenFolder, watchDrops, type Folder } from "./folder.js";
import { PRESETS } from "./presets.js";

export interface Choice {
  name: string;
  source: Source;
  options: LoadOptions;
}

export class Picker {
  private readonly section = byId("picker", HTMLDetailsElement);
  private readonly source = byId("source", HTMLInputElement);
  private readonly backend = byId("backend", HTMLSelectElement);
  private readonly quantize = byId("quantize", HTMLSelectElement);
  private readonly presets = byId("presets", HTMLElement);

  constructor(private readonly onChoice: (choice: Choice) => void) {
    this.addPresets();
    this.prefill(new URLSearchParams(location.search));
    this.source.addEventListener("input", () => {
      this.markPreset();
    });
    byId("picker-form", HTMLFormElement).addEventListener("submit", (event) => {
      event.preventDefault();
      this.choose(this.source.value.trim());
    });
    this.watchFolders();
    this.section.hidden = false;
  }

  /** Chooses a hub id or URL, with the form's options. */
  choose(name: string): void {
    this.source.value = name;
    this.markPreset();
    this.onChoice({ name, source: name, options: this.options(PRESETS.find(({ id }) => id === name)?.quantize) });
  }

  setOpen(open: boolean): void {
    this.section.open = open;
  }

  showError(message: string): void {
    const error = byId("load-error", HTMLElement);
    error.textContent = message;
    if (message) error.scrollIntoView({ block: "nearest" });
  }

  private options(presetQuantize?: LoadOptions["quantize"]): LoadOptions {
    const backend = this.backend.value as NonNullable<LoadOptions["backend"]>;
    const quantize = (this.quantize.value || presetQuantize) as LoadOptions["quantize"];
    return quantize ? { backend, quantize } : { backend };
  }

  private addPresets(): void {
    for (const { id, title, description } of PRESETS) {
      const button = make("button", "preset", make("strong", "", title), make("small", "", description));
      button.type = "button";
      button.value = id;
      button.addEventListener("click", () => {
        this.source.value = id;
        this.markPreset();
      });
      this.presets.append(button);
    }
  }

  private markPreset(): void {
    for (const button of this.presets.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", String(button.value === this.source.value.trim()));
    }
  }

  /** A link only fills the form in: it must not be able to start a download. */
  private prefill(query: URLSearchParams): void {
    this.source.value = query.get("model") ?? PRESETS[0]?.id ?? "";
    this.markPreset();
    const option = [...this.backend.options].find(({ value }) => value === query.get("backend"));
    if (option) option.selected = true;
  }

  private watchFolders(): void {
    const choose = ({ name, files }: Folder) => {
      this.onChoice({ name, source: files, options: this.options() });
    };
    const input = byId("folder", HTMLInputElement);
    byId("choose-folder", HTMLButtonElement).addEventListener("click", () => {
      input.click();
    });
    input.addEventListener("change", () => {
      const folder = input.files && chosenFolder(input.files);
      // Or choosing the same folder again would not be a change.
      input.value = "";
      if (folder) choose(folder);
    });
    watchDrops((folder) => {
      folder.then(choose, (error: unknown) => {
        this.showError(`The folder could not be read: ${messageOf(error)}`);
      });
    });
  }
}
