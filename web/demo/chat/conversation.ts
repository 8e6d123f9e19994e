// What the model is told: the turns on the screen, less the oldest once they no longer fit.

import { ContextFull, MAX_IMAGES, type Answerer, type ChatMessage, type Part, type Piece } from "./answerer.js";
import type { Settings } from "./settings.js";
import type { Answer, Attachment, Turn } from "./turn.js";

export type Omission = Pick<Answer, "leftOut" | "notice">;

export class Conversation {
  /** How many of the oldest turns did not fit in the last prompt. */
  private leftOut = 0;
  /** The last answer ran into the end of the context, so the next needs more room. */
  private crowded = false;

  constructor(
    readonly id = Date.now() + Math.random(),
    readonly turns: Turn[] = [],
  ) {}

  ask(question: string, images: Attachment[]): Turn {
    const turn = { id: Math.max(Date.now(), (this.turns.at(-1)?.id ?? 0) + 1), question, images };
    this.turns.push(turn);
    return turn;
  }

  /** Another model may have room for all of it. */
  forgetLimits(): void {
    this.leftOut = 0;
    this.crowded = false;
  }

  /** Answers the last question, whether or not it has an answer. `onOmission` is called before the first piece. */
  async *answer(
    answerer: Answerer,
    settings: Settings,
    signal: AbortSignal,
    onOmission: (omission: Omission) => void,
  ): AsyncIterable<Piece> {
    const last = this.turns.length - 1;
    const unseen = answerer.canSee ? 0 : this.turns.slice(0, last).findLastIndex(({ images }) => images.length > 0) + 1;
    // Any drop makes the model read the whole prompt again, so it is better done seldom than a turn at a time.
    const halved = (first: number): number => Math.ceil((first + last) / 2);
    const hasTooManyImages = (first: number): boolean =>
      this.turns.slice(first).flatMap(({ images }) => images).length > MAX_IMAGES;
    let first = Math.max(unseen, this.crowded ? halved(this.leftOut) : this.leftOut);
    while (first < last && hasTooManyImages(first)) first = halved(first);
    if (!answerer.canChat) first = last;
    for (;;) {
      try {
        const messages = prompt(answerer.canChat ? settings.system : "", this.turns.slice(first));
        let isFirstPiece = true;
        for await (const piece of answerer.answer(messages, { ...answerer.sampling, ...settings.sampling }, signal)) {
          // Turns are only given up once that is known to help.
          if (isFirstPiece && answerer.canChat) onOmission(this.omit(first, first === unseen));
          isFirstPiece = false;
          this.crowded = piece.limit === "context";
          yield piece;
        }
        return;
      } catch (error) {
        if (!(error instanceof ContextFull) || first === last) throw error;
        first = halved(first);
      }
    }
  }

  private omit(leftOut: number, forImages: boolean): Omission {
    this.leftOut = leftOut;
    const before = this.turns.slice(0, -1).findLast(({ answer }) => answer)?.answer?.leftOut;
    const why = forImages ? "This model cannot see images" : "The context is full";
    const what = leftOut === 1 ? "oldest turn was" : `${leftOut} oldest turns were`;
    return { leftOut, notice: leftOut === 0 || leftOut === before ? "" : `${why}, so the ${what} dropped.` };
  }
}

/** A question that got no answer joins the next, since many templates refuse two of the user's messages in a row. */
function prompt(system: string, turns: readonly Turn[]): ChatMessage[] {
  const messages: ChatMessage[] = system ? [{ role: "system", content: system }] : [];
  let unanswered: Turn[] = [];
  for (const turn of turns) {
    unanswered.push(turn);
    if (!turn.answer || turn === turns.at(-1)) continue;
    const { text, thinking } = turn.answer;
    messages.push(asked(unanswered), { role: "assistant", content: text, reasoning_content: thinking || undefined });
    unanswered = [];
  }
  return [...messages, asked(unanswered)];
}

/** Images come before the words, as vision models were trained. */
function asked(turns: readonly Turn[]): ChatMessage {
  const text = turns.flatMap(({ question }) => (question.trim() === "" ? [] : [question])).join("\n\n");
  const parts = turns
    .flatMap(({ images }) => images)
    .map(({ url }): Part => ({ type: "image_url", image_url: { url } }));
  if (parts.length === 0) return { role: "user", content: text };
  return { role: "user", content: text === "" ? parts : [...parts, { type: "text", text }] };
}
