// One answer on the page, drawn at most once a frame however fast tokens come.

import type { Limit, Piece } from "./answerer.js";
import type { Omission } from "./conversation.js";
import { copyButton } from "./copy.js";
import { make } from "./dom.js";
import { MarkdownView } from "./markdown/view.js";
import { RateMeter } from "./rate.js";
import type { Answer } from "./turn.js";

const ENDINGS: Record<Limit, string> = {
  tokens: "cut off at the token limit",
  context: "cut off: the context is full",
};

export class Reply {
  private readonly notice = make("p", "notice");
  private readonly thought = make("div", "markdown");
  private readonly fold = make("details", "thinking", make("summary", "", "Thinking"), this.thought);
  private readonly body = make("div", "text");
  private readonly stats = make("p", "stats");
  private readonly copy = copyButton("Copy answer", this.body, () => this.said.text);
  readonly element = make("article", "turn assistant", this.body, make("div", "turn-foot", this.stats, this.copy));

  private readonly views: Record<"text" | "thinking", { append(text: string): void }>;
  private readonly drawn = { text: 0, thinking: 0 };
  private readonly meter = new RateMeter();
  private frame: number | undefined;
  private limit: Limit | undefined;

  /** One that is yet to come. */
  static start(isMarkdown: boolean): Reply {
    const reply = new Reply({ text: "", thinking: "", isMarkdown, stats: "", leftOut: 0, notice: "" });
    reply.element.setAttribute("aria-busy", "true");
    return reply;
  }

  constructor(private said: Answer) {
    this.element.setAttribute("aria-label", "Answer");
    this.body.classList.add(said.isMarkdown ? "markdown" : "raw");
    const text = said.isMarkdown ? new MarkdownView(this.body) : this.body;
    this.views = { text, thinking: new MarkdownView(this.thought) };
    this.draw();
  }

  get isEmpty(): boolean {
    return this.said.text === "" && this.said.thinking === "";
  }

  /** What a screen reader should say. */
  get spoken(): string {
    return this.body.innerText;
  }

  add({ text, thinking, tokens, limit }: Piece): void {
    this.meter.record(tokens);
    this.limit = limit;
    this.said.text += text;
    this.said.thinking += thinking;
    this.frame ??= requestAnimationFrame(() => {
      this.said = this.answer();
      this.draw();
    });
  }

  noteOmission(omission: Omission): void {
    Object.assign(this.said, omission);
  }

  /** The answer, were it to end now in this way. */
  answer(ending = this.limit && ENDINGS[this.limit]): Answer {
    return { ...this.said, stats: [...this.meter.summary(), ...(ending ? [ending] : [])].join(" · ") };
  }

  finish(ending?: string): Answer {
    if (this.frame !== undefined) cancelAnimationFrame(this.frame);
    this.said = this.answer(ending);
    this.draw();
    this.element.removeAttribute("aria-busy");
    return this.said;
  }

  private draw(): void {
    this.frame = undefined;
    const { said } = this;
    for (const part of ["thinking", "text"] as const) {
      if (said[part].length > this.drawn[part]) this.views[part].append(said[part].slice(this.drawn[part]));
      this.drawn[part] = said[part].length;
    }
    if (said.thinking && !this.fold.parentNode) this.body.before(this.fold);
    if (said.notice && !this.notice.parentNode) {
      this.notice.textContent = said.notice;
      this.element.prepend(this.notice);
    }
    this.copy.hidden = said.text === "";
    this.stats.textContent = said.stats;
  }
}
