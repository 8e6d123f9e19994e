// The list of turns. It follows new text until the reader scrolls up.

import { picture } from "./attachments.js";
import { watchCodeButtons } from "./copy.js";
import { byId, make } from "./dom.js";
import { Reply } from "./reply.js";
import type { Turn } from "./turn.js";

/** Scroll positions are rounded, so the end is only ever nearly reached. */
const END_SLACK = 8;

export class Transcript {
  private readonly scroller = byId("scroller", HTMLElement);
  private readonly list = byId("transcript", HTMLElement);
  private readonly notices = byId("notices", HTMLElement);
  /** For each turn, its question and then any answer. */
  private exchanges: HTMLElement[] = [];
  private following = false;

  constructor() {
    let lastTop = 0;
    this.scroller.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.scroller;
      if (scrollHeight - scrollTop - clientHeight < END_SLACK) this.following = true;
      else if (scrollTop < lastTop) this.following = false;
      lastTop = scrollTop;
    });
    // Observers run after layout, so this forces none of its own.
    const observer = new ResizeObserver(() => {
      if (this.following) this.scroller.scrollTop = this.scroller.scrollHeight;
    });
    for (const id of ["transcript", "turn-actions", "scroller"]) observer.observe(byId(id, HTMLElement));
    watchCodeButtons(this.list);
  }

  show(turns: readonly Turn[]): void {
    this.exchanges = [];
    this.list.replaceChildren(this.notices);
    for (const turn of turns) this.add(turn);
    this.markLeftOut(turns);
    this.following = turns.length > 0;
  }

  add({ question, images, answer }: Turn): void {
    const asked = make("article", "turn user", question);
    if (images.length > 0) asked.prepend(make("div", "pictures", ...images.map(picture)));
    asked.setAttribute("aria-label", "You");
    const exchange = make("div", "exchange", asked);
    this.exchanges.push(exchange);
    this.list.append(exchange);
    this.setLastReply(answer && new Reply(answer));
  }

  removeLast(): void {
    this.exchanges.pop()?.remove();
  }

  setLastReply(reply: Reply | undefined): void {
    const exchange = this.exchanges.at(-1);
    exchange?.querySelector(".assistant")?.remove();
    if (reply) exchange?.append(reply.element);
    this.following = true;
  }

  /** Marks the turns that the last answer's prompt did not have. */
  markLeftOut(turns: readonly Turn[]): void {
    const leftOut = turns.findLast(({ answer }) => answer)?.answer?.leftOut ?? 0;
    for (const [index, exchange] of this.exchanges.entries()) exchange.classList.toggle("left-out", index < leftOut);
  }

  /** Notices come after the turns so far, where the reader is. */
  showNotices(notices: readonly string[]): void {
    this.notices.replaceChildren(...notices.map((notice) => make("p", "notice", notice)));
    if (this.notices.nextSibling) this.list.append(this.notices);
  }
}
