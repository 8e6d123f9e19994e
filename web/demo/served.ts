// The entry of the page that `halfbyte serve` has at `/`: the same chat, talking to that server.

import { Chat } from "./chat/chat.js";
import { byId } from "./chat/dom.js";
import { Sidebar } from "./chat/sidebar.js";
import { messageOf } from "./chat/wording.js";
import { showCard } from "./models/card.js";
import { KeyForm } from "./models/key-form.js";
import { Server, Unauthorized, Unreachable } from "./models/server.js";

const RETRY_MS = 2000;

const sidebar = new Sidebar();
const chat = new Chat(sidebar, { beforeAnswer: connect, onFailure: watch });
const keyForm = new KeyForm(check);
const problem = byId("load-error", HTMLElement);
let timer: ReturnType<typeof setTimeout> | undefined;

/** The server may have been started again since the last call, with another model or other keys. */
async function connect(signal?: AbortSignal): Promise<void> {
  const server = new Server(keyForm.key);
  const model = await server.model(signal);
  const { id: name, weight_bytes: weightBytes, max_model_len: contextLength } = model;
  showCard({ ...model, name, weightBytes, contextLength });
  problem.textContent = "";
  chat.connect(server.answerer(model));
  if (!keyForm.isShown) return;
  keyForm.hide();
  chat.show();
}

/** Follows up a failure that is the server's state, and not one answer's. */
function watch(error: unknown): void {
  clearTimeout(timer);
  if (error instanceof Unreachable) timer = setTimeout(check, RETRY_MS);
  if (!(error instanceof Unauthorized)) return;
  if (!keyForm.isShown) sidebar.show(true);
  keyForm.show();
}

function check(): void {
  connect().catch((error: unknown) => {
    const message = error instanceof Unauthorized ? "" : messageOf(error);
    // Or a screen reader would say it again at every try.
    if (problem.textContent !== message) problem.textContent = message;
    watch(error);
  });
}

byId("run-benchmark", HTMLButtonElement).hidden = true;
addEventListener("focus", check);
check();
