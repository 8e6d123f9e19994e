// The images of the next message: chosen, pasted or dropped.

import type { Archive } from "../storage/archive.js";
import { MAX_IMAGES } from "./answerer.js";
import { byId, make } from "./dom.js";
import { readImage } from "./image-file.js";
import type { Attachment } from "./turn.js";

interface Box {
  focus(): void;
  showError(message: string): void;
}

export class Attachments {
  private readonly button = byId("attach", HTMLButtonElement);
  private readonly input = byId("attach-files", HTMLInputElement);
  private readonly list = byId("attachments", HTMLElement);
  private held: Attachment[] = [];
  private reading: Promise<void>;

  constructor(
    private readonly archive: Archive,
    private readonly box: Box,
  ) {
    this.reading = archive.draftImages().then(this.draw.bind(this));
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
      if (!data?.files.length || ["text/plain", "text/html"].every((type) => data.types.includes(type))) return;
      event.preventDefault();
      this.add([...data.files]);
    });
    this.watchDrops();
  }

  /** Whether the model can see. */
  get isAllowed(): boolean {
    return !this.button.hidden;
  }

  allow(canSee: boolean): void {
    this.button.hidden = !canSee;
  }

  /** Once every file is read. */
  async all(): Promise<Attachment[]> {
    await this.reading;
    return this.held;
  }

  clear(): void {
    this.hold([]);
  }

  putBack(images: readonly Attachment[]): void {
    this.hold([...images, ...this.held]);
  }

  /** These listeners come last, and take every file that no other has: the browser would leave the page to show it. */
  private watchDrops(): void {
    const watch = (event: DragEvent): void => {
      const data = event.dataTransfer;
      const isOurs = !event.defaultPrevented && data?.types.includes("Files") === true;
      byId("composer", HTMLElement).classList.toggle(
        "receiving",
        isOurs && event.type === "dragover" && this.isAllowed,
      );
      if (!isOurs) return;
      event.preventDefault();
      if (event.type === "drop") this.add([...data.files]);
    };
    for (const type of ["dragover", "dragleave", "drop"] as const) addEventListener(type, watch);
  }

  private add(files: File[]): void {
    this.reading = this.reading.then(async () => {
      const problems = new Set<string>();
      for (const file of files) {
        const read = this.refusal(file) ?? (await readImage(file));
        if (typeof read === "string") problems.add(read);
        else this.draw([...this.held, read]);
      }
      this.hold(this.held);
      this.box.showError([...problems].join("\n"));
    });
    this.box.focus();
  }

  private refusal({ name, type }: File): string | undefined {
    if (!this.isAllowed && !type.startsWith("image/")) return `${name} cannot be attached. Paste its text instead.`;
    if (!this.isAllowed) return "Images need a vision model, such as SmolVLM.";
    if (this.held.length >= MAX_IMAGES) return `A message may have ${MAX_IMAGES} images.`;
    return this.input.accept.split(",").includes(type) ? undefined : `${name} is not PNG, JPEG, WebP or GIF.`;
  }

  private hold(images: Attachment[]): void {
    this.draw(images);
    void this.archive.saveDraftImages(images);
  }

  private draw(images: Attachment[]): void {
    this.held = images;
    this.list.replaceChildren(...images.map(this.item.bind(this)));
  }

  private item(attachment: Attachment): HTMLElement {
    const remove = make("button", "", "×");
    remove.setAttribute("aria-label", `Remove ${attachment.name}`);
    remove.addEventListener("click", () => {
      this.hold(this.held.filter((other) => other !== attachment));
      this.box.showError("");
      this.box.focus();
    });
    return make("li", "", picture(attachment), remove);
  }
}

export function picture({ name, url }: Attachment): HTMLImageElement {
  return Object.assign(make("img", ""), { alt: name, title: name, decoding: "async", src: url });
}
