// The engine's end of its channel to the caller.

import { inNode } from "../node.js";
import type { Command, Need, Part, Report, Supply, Wasm } from "../protocol.js";
import { failure } from "./failure.js";

export class Port {
  /** Whether the caller has left. Only a port on the caller's own thread lives to see that. */
  closed = false;
  private inbox: Command[] = [];
  private wake: (() => void) | undefined;
  private onSupply: ((supply: Supply) => void) | undefined;
  private turn: MessageChannel | undefined;

  constructor(readonly report: (report: Report) => void) {}

  readonly receive = (command: Command): void => {
    if (command.kind === "supply") {
      this.onSupply?.(command);
    } else {
      this.inbox.push(command);
      this.wake?.();
    }
  };

  readonly end = (thrown: unknown): void => {
    this.report({ kind: "ended", error: failure(thrown) });
  };

  readonly close = (): void => {
    this.closed = true;
    this.receive({ kind: "dispose" });
  };

  /** The commands since the last call. With `wait`, at least one. */
  async commands(wait: boolean): Promise<Command[]> {
    if (wait) await this.arrival();
    return this.inbox.splice(0);
  }

  /** The next command, which stays in the inbox. */
  async arrival(): Promise<Command | undefined> {
    if (this.inbox.length === 0) await new Promise<void>((resolve) => (this.wake = resolve));
    return this.inbox[0];
  }

  /** Asks the caller for one thing at a time. */
  async request(need: Need): Promise<Supply> {
    const supply = await new Promise<Supply>((resolve) => {
      this.onSupply = resolve;
      this.report(need);
    });
    if (supply.problem !== undefined) throw new Error(supply.problem);
    return supply;
  }

  /** A module that loads on first use. `name` is how an error calls it. */
  async part(part: Part, name: string): Promise<Wasm> {
    const { wasm } = await this.request({ kind: "need-part", part }).catch((cause: unknown) => {
      throw new Error(`${name} cannot be downloaded (${failure(cause).message}); reload when online`);
    });
    if (!wasm) throw new Error(`the page did not send ${name}`);
    return wasm;
  }

  /** Lets messages in. A timer would be throttled. */
  breathe(): Promise<unknown> {
    return new Promise((resolve) => {
      if (inNode()) {
        setImmediate(resolve);
      } else {
        this.turn ??= new MessageChannel();
        this.turn.port1.onmessage = resolve;
        this.turn.port2.postMessage(null);
      }
    });
  }
}
