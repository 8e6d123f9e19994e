// The demo's entry: loads the chosen model in this tab, and hands it to the chat and the benchmark.

import { inspect, load, type Inspection, type Model, type ModelInfo } from "halfbyte";
import { BenchmarkDialog } from "./benchmark/dialog.js";
import { Chat } from "./chat/chat.js";
import { byId } from "./chat/dom.js";
import { Sidebar } from "./chat/sidebar.js";
import { formatBytes, messageOf } from "./chat/wording.js";
import { inPageWords } from "./models/advice.js";
import { CacheList } from "./models/cache-list.js";
import { showCard } from "./models/card.js";
import { localAnswerer } from "./models/local-answerer.js";
import { Picker, type Choice } from "./models/picker.js";
import { LoadProgress } from "./models/progress.js";
import { showError, showStatus } from "./models/status.js";

let current: { model: Model; info: ModelInfo } | undefined;
/** The last model that loaded. It comes back if the one that it made room for fails. */
let lastWorking: Choice | undefined;
let loading: AbortController | undefined;

const sidebar = new Sidebar();
const chat = new Chat(sidebar);
const benchmark = new BenchmarkDialog();
const progress = new LoadProgress(() => loading?.abort());
const picker = new Picker((choice) => void switchTo(choice));
const cacheList = new CacheList(picker.choose.bind(picker));

async function switchTo(choice: Choice, { evenIfTooLarge = false } = {}): Promise<void> {
  showError("");
  sidebar.show(true);
  await attempt(choice.name, async (signal) => {
    // Most mistakes show here, while the working model is still loaded.
    const inspection = await inspect(choice.source, { ...choice.options, signal, onNotice: () => undefined });
    if (!inspection.fits && !evenIfTooLarge) {
      showError(tooLarge(choice.name, inspection), () => void switchTo(choice, { evenIfTooLarge: true }));
      return;
    }
    await replaceModel(choice, signal);
    chat.show();
  });
  const displaced = lastWorking;
  if (displaced && !current && !loading) {
    lastWorking = undefined;
    await attempt(displaced.name, (signal) => replaceModel(displaced, signal));
  }
}

/** Shows the progress of `work`, and says so if it fails or is cancelled. */
async function attempt(name: string, work: (signal: AbortSignal) => Promise<void>): Promise<void> {
  loading?.abort();
  const own = (loading = new AbortController());
  progress.begin(name);
  const failure = await work(own.signal).then(
    () => undefined,
    (error: unknown) => inPageWords(messageOf(error)),
  );
  // A later choice may have taken over.
  if (loading !== own) return;
  loading = undefined;
  const hadFocus = progress.end();
  if (own.signal.aborted) showStatus(`Loading ${name} was cancelled. Anything downloaded is kept for the next try.`);
  else if (failure !== undefined) showError(failure);
  picker.setOpen(hadFocus || !current);
  if (hadFocus) byId("load", HTMLButtonElement).focus({ preventScroll: true });
  await cacheList.refresh();
}

async function replaceModel(choice: Choice, signal: AbortSignal): Promise<void> {
  // First, because two models may not fit at once.
  await unload();
  const notices: string[] = [];
  const model = await load(choice.source, {
    ...choice.options,
    signal,
    onProgress: progress.update.bind(progress),
    onNotice: (notice) => {
      notices.push(inPageWords(notice));
      chat.transcript.showNotices(notices);
    },
  });
  if (signal.aborted) await model.dispose();
  signal.throwIfAborted();
  lastWorking = choice;
  current = { model, info: { ...model.info, name: choice.name } };
  showCard(current.info);
  chat.connect(localAnswerer(model, choice.name));
}

async function unload(): Promise<void> {
  const model = current?.model;
  current = undefined;
  chat.disconnect();
  chat.transcript.showNotices([]);
  showCard(undefined);
  await model?.dispose();
}

function tooLarge(name: string, { memoryBytes, reason }: Inspection): string {
  const fix = "choose a smaller model, round its weights, or lower `contextLength`";
  return inPageWords(`${name} may not fit: it needs ${formatBytes(memoryBytes)} of memory, and ${reason}; ${fix}`);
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
