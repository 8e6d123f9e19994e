// What the model is told: the turns so far, less the oldest once they no longer fit.

import { ContextFull, MAX_IMAGES, type Answerer, type ChatMessage, type Part, type Piece } from "./answerer.js";
import type { Settings } from "./settings.js";

interface Turn {
  question: string;
  /** As `data:` URLs. */
  images: readonly string[];
  answer: string;
}

export class Conversation {
  private history: Turn[] = [];
  private latest: Turn = { question: "", images: [], answer: "" };
  /** The last answer ran into the end of the context, so the next needs more room. */
  private crowded = false;

  constructor(private readonly answerer: Answerer) {}

  ask(question: string, images: readonly string[]): void {
    // A question that got no answer is forgotten, or one that is too long would spoil every later turn.
    if (this.answerer.canChat && this.latest.answer !== "") this.history.push(this.latest);
    this.latest = { question, images, answer: "" };
  }

  /** Answers the latest question, in place of any earlier answer to it. */
  async *answer(settings: Settings, signal: AbortSignal, onDrop: (turns: number) => void): AsyncIterable<Piece> {
    const turn = this.latest;
    turn.answer = "";
    let kept = this.crowded ? newerHalf(this.history) : this.history;
    while (kept.length > 0 && [...kept, turn].flatMap(({ images }) => images).length > MAX_IMAGES)
      kept = newerHalf(kept);
    for (;;) {
      try {
        for await (const piece of this.answerer.answer(this.prompt(settings, kept), settings.sampling, signal)) {
          // Turns are only given up once that is known to help.
          if (kept.length < this.history.length) onDrop(this.history.length - kept.length);
          this.history = kept;
          this.crowded = piece.cutOff === true && piece.tokens !== settings.sampling.maxTokens;
          turn.answer += piece.text;
          yield piece;
        }
        return;
      } catch (error) {
        if (!(error instanceof ContextFull) || kept.length === 0) throw error;
        kept = newerHalf(kept);
      }
    }
  }

  private prompt({ system }: Settings, turns: readonly Turn[]): ChatMessage[] {
    const messages: ChatMessage[] = system && this.answerer.canChat ? [{ role: "system", content: system }] : [];
    for (const turn of turns) messages.push(asked(turn), { role: "assistant", content: turn.answer });
    return [...messages, asked(this.latest)];
  }
}

/** Images come before the words, as vision models were trained. */
function asked({ question, images }: Turn): ChatMessage {
  if (images.length === 0) return { role: "user", content: question };
  const parts = images.map((url): Part => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: question.trim() === "" ? parts : [...parts, { type: "text", text: question }] };
}

/** Any drop makes the model read the whole prompt again, so it is better done seldom than a turn at a time. */
function newerHalf(turns: readonly Turn[]): Turn[] {
  return turns.slice(Math.ceil(turns.length / 2));
}
