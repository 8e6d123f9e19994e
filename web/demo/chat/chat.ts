// The chat: joins the composer, the conversation, the transcript and the archive. An entry file gives it an `Answerer`.

import { Archive } from "../storage/archive.js";
import { keepFields, recall, remember } from "../storage/memos.js";
import { Refused, type Answerer } from "./answerer.js";
import { attempt } from "./attempt.js";
import { ChatList } from "./chat-list.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { announce, byId, ignoreRepeatedPresses } from "./dom.js";
import { readSettings, showDefaults, type Settings } from "./settings.js";
import type { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";
import type { Attachment, Turn } from "./turn.js";
import { messageOf } from "./wording.js";

const OPEN_CHAT = "open-chat";
const MAX_TITLE_CHARACTERS = 80;

export interface Hooks {
  /** May `connect` another model, or throw why there can be no answer. */
  beforeAnswer?(signal: AbortSignal): Promise<void>;
  onFailure?(failure: unknown): void;
}

export class Chat {
  readonly transcript = new Transcript();
  private readonly archive = new Archive();
  private readonly composer = new Composer(this.archive, this);
  private readonly list = new ChatList({ open: this.open.bind(this), remove: this.remove.bind(this) });
  private readonly againButton = byId("regenerate", HTMLButtonElement);
  private readonly newChatButton = byId("new-chat", HTMLButtonElement);
  private readonly error = byId("turn-error", HTMLElement);
  private answerer: Answerer | undefined;
  private conversation = new Conversation();
  private running: AbortController | undefined;
  /** Answers and changes of chat happen one after another, so each finds the last one finished and saved. */
  private queue = Promise.resolve();

  constructor(
    private readonly sidebar: Sidebar,
    private readonly hooks: Hooks = {},
  ) {
    ignoreRepeatedPresses();
    keepFields(byId("settings-form", HTMLFormElement));
    this.againButton.addEventListener("click", () => {
      this.composer.focus();
      this.answer(() => this.conversation.turns.at(-1));
    });
    this.newChatButton.addEventListener("click", () => {
      this.open(undefined);
    });
    byId("examples", HTMLElement).addEventListener("click", ({ target }) => {
      if (!(target instanceof HTMLButtonElement)) return;
      this.send(target.textContent.trim(), []);
      this.composer.focus();
    });
    // Another tab may have added chats.
    addEventListener("focus", () => void this.refreshList());
    void this.enqueue(() => this.restore(Number(recall(OPEN_CHAT)) || undefined));
  }

  /** The conversation goes on with this model. */
  connect(answerer: Answerer): void {
    const earlier = this.answerer;
    if (answerer.name !== earlier?.name) this.conversation.forgetLimits();
    this.answerer = answerer;
    showDefaults(answerer.sampling);
    this.refresh();
    if (!earlier) this.composer.focus();
  }

  disconnect(): void {
    this.stop();
    this.answerer = undefined;
    this.refresh();
  }

  /** On a narrow screen, leaves the sidebar for the chat. */
  show(): void {
    this.sidebar.show(false);
    this.composer.focus();
  }

  /** Returns whether the message was taken. */
  send(text: string, images: Attachment[]): boolean {
    return this.answer(() => {
      const turn = this.conversation.ask(text, images);
      const { id, turns } = this.conversation;
      this.transcript.add(turn);
      remember(OPEN_CHAT, String(id));
      void this.archive.saveQuestion({ id, title: titleOf(turns[0] ?? turn), updated: turn.id }, turn);
      void this.refreshList();
      return turn;
    });
  }

  stop(): void {
    this.running?.abort();
  }

  private enqueue(work: () => Promise<void>): Promise<void> {
    return (this.queue = this.queue.then(work).catch(reportError));
  }

  /** Returns whether it will try. */
  private answer(getTurn: () => Turn | undefined): boolean {
    if (!this.answerer || this.running) return false;
    let settings: Settings;
    try {
      settings = readSettings();
    } catch (error) {
      this.composer.showError(messageOf(error));
      return false;
    }
    const { signal } = (this.running = new AbortController());
    this.composer.showError("");
    this.error.textContent = "";
    announce("");
    this.refresh();
    void this.enqueue(async () => {
      const turn = getTurn();
      if (turn) await this.answerTurn(turn, settings, signal).catch(reportError);
      this.running = undefined;
      this.refresh();
    });
    return true;
  }

  private async answerTurn(turn: Turn, settings: Settings, signal: AbortSignal): Promise<void> {
    const { conversation, transcript, archive } = this;
    const getAnswerer = async (): Promise<Answerer> => {
      await this.hooks.beforeAnswer?.(signal);
      if (!this.answerer) throw new Error("No model is loaded.");
      return this.answerer;
    };
    const outcome = await attempt({ conversation, transcript, archive, getAnswerer }, turn, settings, signal);
    if ("spoken" in outcome) {
      announce(outcome.spoken);
    } else if (outcome.failure instanceof Refused && !turn.answer) {
      await this.takeBack(turn, outcome.failure.message);
    } else {
      this.error.textContent = messageOf(outcome.failure);
      this.hooks.onFailure?.(outcome.failure);
    }
  }

  /** A question that can never be answered goes back to the box, or it would spoil every later turn. */
  private async takeBack(turn: Turn, reason: string): Promise<void> {
    const { id, turns } = this.conversation;
    turns.pop();
    this.transcript.removeLast();
    this.composer.putBack(turn.question, turn.images);
    this.composer.showError(reason);
    await (turns.length === 0 ? this.archive.deleteChat(id) : this.archive.deleteQuestion(id, turn.id));
    await this.refreshList();
  }

  /** Opens a saved chat, or a new one. */
  private open(id: number | undefined): void {
    this.stop();
    this.show();
    void this.enqueue(() => this.restore(id));
  }

  private async remove(id: number): Promise<void> {
    const isOpen = id === this.conversation.id;
    if (isOpen) this.stop();
    const work = async (): Promise<void> => {
      await this.archive.deleteChat(id);
      await (isOpen ? this.restore(undefined) : this.refreshList());
    };
    await (isOpen ? this.enqueue(work) : work());
  }

  private async restore(id: number | undefined): Promise<void> {
    this.conversation = new Conversation(id, id === undefined ? [] : await this.archive.turns(id));
    remember(OPEN_CHAT, String(id ?? ""));
    this.transcript.show(this.conversation.turns);
    this.error.textContent = "";
    this.refresh();
    await this.refreshList();
  }

  private async refreshList(): Promise<void> {
    this.list.show(await this.archive.chats(), this.conversation.id);
  }

  private refresh(): void {
    const { answerer, running } = this;
    const last = this.conversation.turns.at(-1);
    const mode = !answerer ? "off" : answerer.canChat ? "chat" : "continue";
    byId("chat", HTMLElement).dataset.mode = mode;
    byId("title", HTMLElement).textContent = answerer?.name ?? "";
    byId("system", HTMLTextAreaElement).disabled = mode === "continue";
    const placeholder = { off: "No model is loaded", chat: "Ask anything", continue: "Text to continue" }[mode];
    const canSee = mode === "chat" && answerer?.canSee === true;
    this.composer.show(!answerer ? "off" : running ? "busy" : "ready", placeholder, canSee);
    this.againButton.textContent = last?.answer && !this.error.textContent ? "Regenerate" : "Retry";
    this.againButton.hidden = !last || !answerer || running !== undefined;
    this.newChatButton.disabled = !last && !running;
  }
}

function titleOf({ question, images }: Turn): string {
  const words = question.trim().slice(0, MAX_TITLE_CHARACTERS).toWellFormed();
  return words || (images[0]?.name ?? "");
}
