// Short texts that outlive a reload: the draft, the settings, and which chat is open. Each is written at once, so none is
// lost as a page closes. The names are a stored format, which docs/pages.md describes.

import { warnUnsaved } from "./warning.js";

const PREFIX = "halfbyte-page:1:";

/** A secret lasts only as long as its `tab`. */
type Lifetime = "tab" | "browser";
type Field = HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement;

/** This tab's own comes first, so that two tabs do not trade drafts when they reload. */
export function recall(name: string): string | undefined {
  try {
    return sessionStorage.getItem(PREFIX + name) ?? localStorage.getItem(PREFIX + name) ?? undefined;
  } catch {
    // The first write will say that storage is denied.
    return undefined;
  }
}

export function remember(name: string, text: string, lifetime: Lifetime = "browser"): void {
  try {
    sessionStorage.setItem(PREFIX + name, text);
    if (lifetime === "browser") localStorage.setItem(PREFIX + name, text);
  } catch (error) {
    warnUnsaved(error);
  }
}

/** Restores a field, and keeps what is typed in it. Returns what saves a value that a script has set. */
export function keepField(field: Field): () => void {
  const save = (): void => {
    remember(field.id, field.value, field.type === "password" ? "tab" : "browser");
  };
  field.value = recall(field.id) ?? field.value;
  field.addEventListener("input", save);
  // A form is reset only after its event.
  field.form?.addEventListener("reset", () => setTimeout(save));
  return save;
}

export function keepFields(form: HTMLFormElement): void {
  for (const field of form.querySelectorAll<Field>("input:not([type=file]), select, textarea")) keepField(field);
}
