// The demo's entry: loads the chosen model in this tab, and hands it to the chat and the benchmark.

import { load, type Model, type ModelInfo } from "halfbyte";
import { BenchmarkDialog } from "./benchmark/dialog.js";
import { Chat } from "./chat/chat.js";
import { byId, make } from "./chat/dom.js";
import { Sidebar } from "./chat/sidebar.js";
import { messageOf } from "./chat/wording.js";
import { CacheList } from "./models/cache-list.js";
import { showCard } from "./models/card.js";
import { localAnswerer } from "./models/local-answerer.js";
import { Picker, type Choice } from "./models/picker.js";
import { LoadProgress } from "./models/progress.js";

let current: { model: Model; info: ModelInfo } | undefined;
let loading: AbortController | undefined;

const chat = new Chat();
const sidebar = new Sidebar();
const benchmark = new BenchmarkDialog();
const notices = byId("notices", HTMLElement);
const progress = new LoadProgress(() => loading?.abort());
const picker = new Picker((choice) => void switchTo(choice));
const cacheList = new CacheList({ load: picker.choose.bind(picker), showError: picker.showError.bind(picker) });

async function switchTo({ name, source, options }: Choice): Promise<void> {
  loading?.abort();
  const attempt = (loading = new AbortController());
  const { signal } = attempt;
  notices.replaceChildren();
  picker.showError("");
  sidebar.show(true);
  progress.begin(name);
  try {
    // First, because two models may not fit at once.
    await unload();
    const model = await load(source, {
      ...options,
      signal,
      onProgress: (update) => {
        if (!signal.aborted) progress.update(update);
      },
      onNotice: (notice) => {
        if (!signal.aborted) notices.append(make("p", "notice", notice));
      },
    });
    if (signal.aborted) await model.dispose();
    else use(model, name);
  } catch (error) {
    if (!signal.aborted) picker.showError(messageOf(error));
  }
  // A later choice may have taken over.
  if (loading !== attempt) return;
  loading = undefined;
  progress.end();
  picker.setOpen(!current);
  if (!current) byId("load", HTMLButtonElement).focus({ preventScroll: true });
  await cacheList.refresh();
}

function use(model: Model, name: string): void {
  current = { model, info: { ...model.info, name } };
  showCard(current.info);
  sidebar.show(false);
  chat.connect(localAnswerer(model, name));
}

async function unload(): Promise<void> {
  const model = current?.model;
  current = undefined;
  chat.disconnect();
  showCard(undefined);
  await model?.dispose();
}

byId("run-benchmark", HTMLButtonElement).addEventListener("click", () => {
  chat.stop();
  if (current) void benchmark.run(current.model, current.info);
});
byId("welcome", HTMLElement).hidden = false;
sidebar.show(true);
void cacheList.refresh();

// Insecure origins have no service workers. The page works without one, though not offline.
if ("serviceWorker" in navigator) {
  navigator.serviceWorker.register("./service-worker.js").catch((error: unknown) => {
    console.warn("This page will not work offline:", error);
  });
}
