// The list of turns. It follows new text until the reader scrolls up.

import { picture, type Attachment } from "./attachments.js";
import { byId, make } from "./dom.js";
import { Reply } from "./reply.js";

/** Scroll positions are rounded, so the end is only ever nearly reached. */
const END_SLACK = 8;

export class Transcript {
  private readonly scroller = byId("scroller", HTMLElement);
  private readonly turns = byId("transcript", HTMLElement);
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
    observer.observe(this.turns);
    observer.observe(this.scroller);
  }

  addQuestion(text: string, images: readonly Attachment[]): void {
    const turn = make("article", "turn user", text);
    if (images.length > 0) turn.prepend(make("div", "pictures", ...images.map(picture)));
    turn.setAttribute("aria-label", "You");
    this.turns.append(turn);
  }

  addReply(markdown: boolean): Reply {
    const reply = new Reply(markdown);
    this.turns.append(reply.element);
    this.following = true;
    return reply;
  }

  removeReply(): void {
    this.turns.lastElementChild?.remove();
  }

  clear(): void {
    this.turns.replaceChildren();
    this.following = false;
  }
}
