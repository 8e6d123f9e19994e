// The images of the next message: chosen, pasted or dropped.

import { MAX_IMAGES } from "./answerer.js";
import { byId, make } from "./dom.js";

const MAX_MEBIBYTES = 32;

export interface Attachment {
  name: string;
  /** A `data:` URL, which the page, the package and the server all take. */
  url: string;
}

export class Attachments {
  private readonly button = byId("attach", HTMLButtonElement);
  private readonly input = byId("attach-files", HTMLInputElement);
  private readonly list = byId("attachments", HTMLElement);
  private readonly error = byId("attach-error", HTMLElement);
  private readonly held = new Set<Attachment>();
  private reading = Promise.resolve();

  constructor(private readonly returnFocus: () => void) {
    this.button.addEventListener("click", () => {
      this.input.click();
    });
    this.input.addEventListener("change", () => {
      this.add([...(this.input.files ?? [])]);
      // Or choosing the same file again would not be a change.
      this.input.value = "";
    });
    document.addEventListener("paste", (event) => {
      const data = event.clipboardData;
      // Office programs put a picture of the copied text beside the text.
      if (!data || !hasOnlyImages(data) || ["text/plain", "text/html"].every((t) => data.types.includes(t))) return;
      event.preventDefault();
      this.add([...data.files]);
    });
    this.watchDrops();
  }

  /** Whether the model can see. If not, what is attached goes. */
  allow(canSee: boolean): void {
    this.button.hidden = !canSee;
    if (!canSee) this.take();
  }

  /** How many there are, once every file is read. */
  async count(): Promise<number> {
    await this.reading;
    return this.held.size;
  }

  take(): Attachment[] {
    const all = [...this.held];
    this.held.clear();
    this.list.replaceChildren();
    this.error.textContent = "";
    return all;
  }

  /** These listeners capture, so that the one for a model's folder finds images already taken. */
  private watchDrops(): void {
    const watch = (event: DragEvent): void => {
      const data = event.dataTransfer;
      const isOurs = data !== null && hasOnlyImages(data);
      const isOver = isOurs && event.type === "dragover" && !this.button.hidden;
      byId("composer", HTMLElement).classList.toggle("receiving", isOver);
      if (!isOurs) return;
      event.preventDefault();
      if (event.type === "drop") this.add([...data.files]);
    };
    for (const type of ["dragover", "dragleave", "drop"] as const) document.addEventListener(type, watch, true);
  }

  private add(files: File[]): void {
    this.reading = this.reading.then(async () => {
      const problems = new Set<string | undefined>();
      for (const file of files) problems.add(await this.read(file));
      this.error.textContent = [...problems].filter(Boolean).join("\n");
    });
    this.returnFocus();
  }

  /** Returns what is wrong, if anything. */
  private async read(file: File): Promise<string | undefined> {
    const { name } = file;
    if (this.button.hidden) return "Images need a vision model, such as InternVL2.";
    if (this.held.size >= MAX_IMAGES) return `A message may have ${MAX_IMAGES} images.`;
    if (!this.input.accept.split(",").includes(file.type)) return `${name} is not PNG, JPEG, WebP or GIF.`;
    if (file.size > MAX_MEBIBYTES << 20) return `${name} is over ${MAX_MEBIBYTES} MiB. Scale it down.`;
    const url = await dataUrl(file);
    if (url === undefined) return `${name} cannot be read.`;
    this.hold({ name, url });
    return undefined;
  }

  private hold(attachment: Attachment): void {
    const remove = make("button", "", "×");
    const item = make("li", "", picture(attachment), remove);
    remove.setAttribute("aria-label", `Remove ${attachment.name}`);
    remove.addEventListener("click", () => {
      this.held.delete(attachment);
      item.remove();
      this.error.textContent = "";
      this.returnFocus();
    });
    this.held.add(attachment);
    this.list.append(item);
  }
}

export function picture({ name, url }: Attachment): HTMLImageElement {
  return Object.assign(make("img", ""), { alt: name, title: name, decoding: "async", src: url });
}

function hasOnlyImages({ items }: DataTransfer): boolean {
  const files = [...items].filter(({ kind }) => kind === "file");
  return files.length > 0 && files.every(({ type }) => type.startsWith("image/"));
}

function dataUrl(file: File): Promise<string | undefined> {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.addEventListener("loadend", () => {
      resolve(typeof reader.result === "string" ? reader.result : undefined);
    });
    reader.readAsDataURL(file);
  });
}
