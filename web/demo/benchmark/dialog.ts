// The benchmark's dialog and report. It is modal, so that no chat shares the device with it.

import type { Model, ModelInfo } from "halfbyte";
import { copy } from "../chat/copy.js";
import { byId } from "../chat/dom.js";
import { formatBytes, messageOf } from "../chat/wording.js";
import { BACKEND_NAMES } from "../models/card.js";
import { measureDecode, measurePrompt, warmUp } from "./measure.js";

export class BenchmarkDialog {
  private readonly dialog = byId("benchmark", HTMLDialogElement);
  private readonly status = byId("benchmark-status", HTMLElement);
  private readonly report = byId("benchmark-report", HTMLElement);
  private readonly copyButton = byId("benchmark-copy", HTMLButtonElement);
  private readonly closeButton = byId("benchmark-close", HTMLButtonElement);
  private running: AbortController | undefined;

  constructor() {
    this.closeButton.addEventListener("click", () => {
      if (this.running) this.running.abort();
      else this.dialog.close();
    });
    this.dialog.addEventListener("close", () => this.running?.abort());
    this.copyButton.addEventListener("click", () => void this.copy());
  }

  async run(model: Model, info: ModelInfo): Promise<void> {
    const running = (this.running = new AbortController());
    const { signal } = running;
    const rates = { prompt: "–", decode: "–" };
    const show = (status: string) => {
      this.status.textContent = status;
      this.report.textContent = report(info, rates);
      this.closeButton.textContent = this.running ? "Stop" : "Close";
    };
    this.copyButton.disabled = true;
    show("Warming up…");
    this.dialog.showModal();

    let outcome = "Done.";
    try {
      const tokensPerWord = await warmUp(model, signal);
      show("Reading a prompt…");
      rates.prompt = await measurePrompt(model, tokensPerWord, signal);
      show("Decoding…");
      rates.decode = await measureDecode(model, signal);
    } catch (error) {
      outcome = signal.aborted ? "Stopped." : `Failed: ${messageOf(error)}`;
    }
    // The dialog may have been closed and opened again while this run wound down.
    if (this.running !== running) return;
    this.running = undefined;
    this.copyButton.disabled = false;
    show(outcome);
  }

  private async copy(): Promise<void> {
    const selected = "This page may not use the clipboard. The report is selected for you to copy.";
    this.status.textContent = (await copy(this.report.textContent, this.report)) ? "Copied." : selected;
  }
}

function report(info: ModelInfo, rates: { prompt: string; decode: string }): string {
  return [
    "halfbyte benchmark",
    `prompt:  ${rates.prompt}`,
    `decode:  ${rates.decode}`,
    `model:   ${info.name} (${formatBytes(info.weightBytes)} of weights)`,
    `backend: ${BACKEND_NAMES[info.backend]}`,
    `device:  ${info.device}`,
    `kernels: ${info.kernels.join("; ")}`,
    `browser: ${navigator.userAgent}`,
  ].join("\n");
}
