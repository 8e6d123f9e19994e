// The chat: joins the composer, the conversation and the transcript. An entry file gives it an `Answerer`.

import type { Answerer } from "./answerer.js";
import type { Attachment } from "./attachments.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { readSettings } from "./settings.js";
import { Transcript } from "./transcript.js";
import { messageOf } from "./wording.js";

export class Chat {
  private readonly transcript = new Transcript();
  private readonly composer = new Composer(this);
  private readonly regenerateButton = byId("regenerate", HTMLButtonElement);
  private readonly newChatButton = byId("new-chat", HTMLButtonElement);
  private answerer: Answerer | undefined;
  private conversation: Conversation | undefined;
  private running: AbortController | undefined;

  constructor() {
    this.regenerateButton.addEventListener("click", () => {
      this.transcript.removeReply();
      this.composer.focus();
      void this.answer();
    });
    this.newChatButton.addEventListener("click", () => {
      this.restart();
    });
    byId("examples", HTMLElement).addEventListener("click", ({ target }) => {
      if (!(target instanceof HTMLButtonElement)) return;
      this.send(target.textContent.trim());
      this.composer.focus();
    });
    this.refresh();
  }

  /** Starts a new chat with this model. */
  connect(answerer: Answerer): void {
    this.answerer = answerer;
    this.restart();
  }

  /** The transcript stays to be read. */
  disconnect(): void {
    this.stop();
    this.answerer = this.conversation = undefined;
    this.refresh();
  }

  send(text: string, images: readonly Attachment[] = []): void {
    if (!this.answerer || this.running) return;
    this.conversation ??= new Conversation(this.answerer);
    this.conversation.ask(
      text,
      images.map(({ url }) => url),
    );
    this.transcript.addQuestion(text, images);
    void this.answer();
  }

  stop(): void {
    this.running?.abort();
  }

  private restart(): void {
    this.stop();
    this.running = this.conversation = undefined;
    this.transcript.clear();
    this.refresh();
    this.composer.focus();
  }

  private async answer(): Promise<void> {
    if (!this.answerer || !this.conversation) return;
    const running = (this.running = new AbortController());
    const reply = this.transcript.addReply(this.answerer.canChat);
    this.refresh();
    announce("");
    try {
      const pieces = this.conversation.answer(readSettings(), running.signal, (turns) => {
        reply.noteDropped(turns);
      });
      for await (const piece of pieces) reply.add(piece);
    } catch (error) {
      if (!running.signal.aborted) reply.fail(messageOf(error));
    }
    const spoken = reply.finish(running.signal.aborted);
    // A new chat may have begun while this answer wound down.
    if (this.running !== running) return;
    this.running = undefined;
    announce(spoken);
    this.refresh();
  }

  private refresh(): void {
    const { answerer, conversation, running } = this;
    const mode = !answerer ? "off" : answerer.canChat ? "chat" : "continue";
    byId("chat", HTMLElement).dataset.mode = mode;
    byId("title", HTMLElement).textContent = answerer?.name ?? "";
    byId("system", HTMLTextAreaElement).disabled = mode === "continue";
    const placeholder = { off: "No model is loaded", chat: "Ask anything", continue: "Text to continue" }[mode];
    this.composer.show(
      !answerer ? "off" : running ? "busy" : "ready",
      placeholder,
      mode === "chat" && answerer?.canSee === true,
    );
    this.regenerateButton.hidden = !conversation || running !== undefined;
    this.newChatButton.disabled = !conversation;
  }
}

/** Screen readers hear an answer once, when it is whole, rather than at every token. */
function announce(text: string): void {
  byId("announcer", HTMLElement).textContent = text;
}
