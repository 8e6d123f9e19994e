// One answer on the page, drawn at most once a frame however fast tokens come.

import type { Piece } from "./answerer.js";
import { make } from "./dom.js";
import { MarkdownView } from "./markdown/view.js";
import { RateMeter } from "./rate.js";

export class Reply {
  private readonly body = make("div", "text");
  private readonly stats = make("p", "stats");
  readonly element = make("article", "turn assistant", this.body, this.stats);

  private readonly view: { append(text: string): void };
  private readonly meter = new RateMeter();
  private undrawn = "";
  private frame: number | undefined;
  private ending: string | undefined;

  constructor(markdown: boolean) {
    this.element.setAttribute("aria-label", "Answer");
    this.element.setAttribute("aria-busy", "true");
    this.body.classList.add(markdown ? "markdown" : "raw");
    this.view = markdown ? new MarkdownView(this.body) : this.body;
  }

  add(piece: Piece): void {
    this.undrawn += piece.text;
    this.meter.record(piece.tokens);
    if (piece.cutOff) this.ending = "cut off at the token limit";
    this.frame ??= requestAnimationFrame(() => {
      this.draw();
    });
  }

  /** Says that older turns were left out of this answer's prompt. */
  noteDropped(turns: number): void {
    const what = turns === 1 ? "oldest turn was" : `${turns} oldest turns were`;
    this.element.prepend(make("p", "notice", `The context is full, so the ${what} dropped.`));
  }

  fail(message: string): void {
    const error = make("p", "error", message);
    error.setAttribute("role", "alert");
    this.stats.before(error);
  }

  /** Returns what a screen reader should say. */
  finish(stopped: boolean): string {
    if (stopped) this.ending = "stopped";
    if (this.frame !== undefined) cancelAnimationFrame(this.frame);
    this.draw();
    this.element.removeAttribute("aria-busy");
    return stopped ? "Stopped." : this.body.innerText;
  }

  private draw(): void {
    this.frame = undefined;
    if (this.undrawn !== "") this.view.append(this.undrawn);
    this.undrawn = "";
    this.stats.textContent = [...this.meter.summary(), ...(this.ending ? [this.ending] : [])].join(" · ");
  }
}
