// The form that chooses a model. It loads nothing itself.

import type { LoadOptions, Source } from "halfbyte";
import { room } from "../../src/room.js";
import { byId, make } from "../chat/dom.js";
import { formatBytes, messageOf } from "../chat/wording.js";
import { keepFields, remember } from "../storage/memos.js";
import { chosenFolder, watchDrops, type Folder } from "./folder.js";
import { PRESETS, presetFor } from "./presets.js";
import { showError, showStatus } from "./status.js";

export interface Choice {
  name: string;
  source: Source;
  options: LoadOptions;
}

export class Picker {
  private readonly section = byId("picker", HTMLDetailsElement);
  private readonly form = byId("picker-form", HTMLFormElement);
  private readonly source = byId("source", HTMLInputElement);
  private readonly presets = byId("presets", HTMLElement);

  constructor(private readonly onChoice: (choice: Choice) => void) {
    this.addPresets();
    this.source.value = PRESETS[0]?.id ?? "";
    keepFields(this.form);
    this.prefill(new URLSearchParams(location.search));
    this.source.addEventListener("input", () => {
      this.markPreset();
    });
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.choose(this.source.value.trim());
    });
    // The browser cannot point at a field that is folded away.
    this.form.addEventListener(
      "invalid",
      ({ target }) => (target as Element).closest("details")?.setAttribute("open", ""),
      true,
    );
    this.watchFolders();
    this.section.hidden = false;
  }

  /** Chooses a hub id or URL, with the form's options. */
  choose(name: string): void {
    this.setSource(name);
    this.onChoice({ name, source: name, options: this.options(name) });
  }

  setOpen(open: boolean): void {
    this.section.open = open;
  }

  /** The package checks them. */
  private options(name: string): LoadOptions {
    const text = (id: string) => (byId(id, HTMLElement) as HTMLInputElement).value.trim() || undefined;
    const number = (id: string) => text(id) && Number(text(id));
    const preset = presetFor(name)?.options;
    const quantize = text("quantize") ?? preset?.quantize;
    return {
      ...preset,
      backend: text("backend"),
      quantize: quantize === "no" ? undefined : quantize,
      embedding: text("embedding"),
      contextLength: number("context-length"),
      maxPixels: number("max-pixels"),
      token: text("token"),
    } as LoadOptions;
  }

  private addPresets(): void {
    for (const { id, title, trait, downloadBytes, memoryBytes } of PRESETS) {
      const fits = memoryBytes <= room().bytes;
      const verdict = make("span", fits ? "" : "too-large", fits ? "fits" : "may not fit");
      const sizes = `${formatBytes(downloadBytes)} download · ${formatBytes(memoryBytes)} of memory, `;
      const heading = make("span", "row", make("strong", "", title), " ", make("small", "", trait));
      const button = make("button", "preset", heading, " ", make("small", "", sizes, verdict));
      button.type = "button";
      button.value = id;
      button.title = `A model may take ${room().reason}.`;
      button.addEventListener("click", () => {
        this.setSource(id);
      });
      this.presets.append(button);
    }
  }

  private setSource(name: string): void {
    this.source.value = name;
    remember(this.source.id, name);
    this.markPreset();
  }

  private markPreset(): void {
    for (const button of this.presets.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", String(button.value === this.source.value.trim()));
    }
  }

  /** A link only fills the form in: it must not be able to start a download. */
  private prefill(query: URLSearchParams): void {
    this.source.value = query.get("model") ?? this.source.value;
    this.markPreset();
    const option = [...byId("backend", HTMLSelectElement).options].find(({ value }) => value === query.get("backend"));
    if (option) option.selected = true;
  }

  private watchFolders(): void {
    const choose = ({ name, files }: Folder) => {
      if (files.length > 0) this.onChoice({ name, source: files, options: this.options(name) });
      else showError(`${name} has no files of its own. Choose the folder that holds config.json.`);
    };
    const input = byId("folder", HTMLInputElement);
    byId("choose-folder", HTMLButtonElement).addEventListener("click", () => {
      input.click();
    });
    // Browsers report an empty folder as either event, and a closed dialog as the second.
    for (const type of ["change", "cancel"]) {
      input.addEventListener(type, () => {
        const folder = input.files && chosenFolder(input.files);
        // Or choosing the same folder again would not be a change.
        input.value = "";
        if (folder) choose(folder);
        else showStatus("Nothing was loaded: the folder is empty, or none was chosen.");
      });
    }
    watchDrops((folder) => {
      folder.then(choose, (error: unknown) => {
        showError(`The folder could not be read: ${messageOf(error)}`);
      });
    });
  }
}
