// One try at answering the last question. It is saved as it streams, but replaces an earlier answer only by succeeding.

import type { Archive } from "../storage/archive.js";
import type { Answerer } from "./answerer.js";
import type { Conversation } from "./conversation.js";
import { Reply } from "./reply.js";
import type { Settings } from "./settings.js";
import type { Transcript } from "./transcript.js";
import type { Turn } from "./turn.js";

const SAVE_INTERVAL_MS = 500;

export interface Stage {
  conversation: Conversation;
  transcript: Transcript;
  archive: Archive;
  /** The model, as it is now. */
  getAnswerer(): Promise<Answerer>;
}

export type Outcome = { spoken: string } | { failure: unknown };

export async function attempt(stage: Stage, turn: Turn, settings: Settings, signal: AbortSignal): Promise<Outcome> {
  const { conversation, transcript, archive } = stage;
  const earlier = turn.answer;
  let reply = Reply.start(true);
  let failed: { failure: unknown } | undefined;
  const saveSoFar = (): void => {
    if (!earlier && !reply.isEmpty) void archive.saveAnswer(conversation.id, turn.id, reply.answer("interrupted"));
  };
  const timer = setInterval(saveSoFar, SAVE_INTERVAL_MS);
  addEventListener("pagehide", saveSoFar);
  try {
    transcript.setLastReply(reply);
    const answerer = await stage.getAnswerer();
    if (!answerer.canChat) transcript.setLastReply((reply = Reply.start(false)));
    const pieces = conversation.answer(answerer, settings, signal, reply.noteOmission.bind(reply));
    for await (const piece of pieces) reply.add(piece);
  } catch (failure) {
    if (!signal.aborted) failed = { failure };
  }
  clearInterval(timer);
  removeEventListener("pagehide", saveSoFar);

  const answer = reply.finish(signal.aborted ? "stopped" : failed && "interrupted");
  const isWhole = !failed && !signal.aborted;
  const isKept = reply.isEmpty ? isWhole && !earlier : !(failed && earlier);
  if (isKept) {
    turn.answer = answer;
    void archive.saveAnswer(conversation.id, turn.id, answer);
  } else {
    transcript.setLastReply(earlier && new Reply(earlier));
  }
  transcript.markLeftOut(conversation.turns);
  return failed ?? { spoken: signal.aborted ? "Stopped." : reply.spoken };
}
