// A narrow screen has room for the sidebar or the chat, and a button swaps them. A wide one ignores this.

import { byId } from "./dom.js";

export class Sidebar {
  private readonly toggle = byId("sidebar-toggle", HTMLButtonElement);

  constructor() {
    this.toggle.addEventListener("click", () => {
      this.show(!document.body.classList.contains("sidebar-open"));
    });
  }

  show(open: boolean): void {
    document.body.classList.toggle("sidebar-open", open);
    this.toggle.setAttribute("aria-expanded", String(open));
    this.toggle.textContent = open ? "Back to chat" : "Menu";
  }
}
