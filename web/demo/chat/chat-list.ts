// The saved chats, in the sidebar.

import type { SavedChat } from "../storage/archive.js";
import { byId, make } from "./dom.js";

export class ChatList {
  private readonly section = byId("chats", HTMLElement);
  private readonly list = byId("saved-chats", HTMLElement);

  constructor(private readonly actions: { open(id: number): void; remove(id: number): Promise<void> }) {}

  show(chats: readonly SavedChat[], openId: number): void {
    const hadFocus = this.list.contains(document.activeElement);
    this.list.replaceChildren(...chats.map((chat) => this.row(chat, chat.id === openId)));
    this.section.hidden = chats.length === 0;
    // The button that had the focus is gone.
    if (hadFocus)
      (this.section.hidden ? byId("settings", HTMLElement) : this.section).querySelector("summary")?.focus();
  }

  private row({ id, title, updated }: SavedChat, isOpen: boolean): HTMLElement {
    const open = make("button", "saved-chat", title);
    open.title = new Date(updated).toLocaleString();
    open.setAttribute("aria-current", String(isOpen));
    open.addEventListener("click", () => {
      this.actions.open(id);
    });
    const remove = make("button", "quiet", "Delete");
    remove.setAttribute("aria-label", `Delete ${title}`);
    remove.addEventListener("click", () => void this.actions.remove(id));
    return make("li", "", open, remove);
  }
}
