// The entry of the page that `halfbyte serve` has at `/`: the same chat, talking to that server.

import { Chat } from "./chat/chat.js";
import { byId, make } from "./chat/dom.js";
import { Sidebar } from "./chat/sidebar.js";
import { messageOf } from "./chat/wording.js";
import { showCard } from "./models/card.js";
import { Server, Unauthorized } from "./models/server.js";

const chat = new Chat();
const sidebar = new Sidebar();
const problem = byId("load-error", HTMLElement);

const key = Object.assign(make("input", ""), { type: "password", required: true });
const keyLabel = make("label", "", "API key");
const keyForm = Object.assign(make("form", "card"), { hidden: true });
keyLabel.append(key);
keyForm.append(keyLabel, make("button", "primary", "Connect"));
problem.after(keyForm);
keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  void connect();
});

async function connect(): Promise<void> {
  try {
    const server = new Server(key.value.trim());
    const model = await server.model();
    const { id: name, weight_bytes: weightBytes, max_model_len: contextLength } = model;
    showCard({ ...model, name, weightBytes, contextLength });
    [problem.textContent, keyForm.hidden] = ["", true];
    sidebar.show(false);
    chat.connect(server.answerer(model));
  } catch (error) {
    const asksForKey = error instanceof Unauthorized && keyForm.hidden;
    problem.textContent = asksForKey ? "" : messageOf(error);
    if (asksForKey) keyForm.hidden = false;
    sidebar.show(true);
    key.focus();
  }
}

byId("run-benchmark", HTMLButtonElement).hidden = true;
void connect();
