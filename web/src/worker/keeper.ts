// One load's use of the cache. Storage may fail at any time, and that never fails the load.

import { HalfbyteError, type ErrorCode } from "../errors.js";
import { store } from "../store/index.js";
import { PARTIAL, type Bytes, type Shelf } from "../store/store.js";
import type { Listener } from "./folder.js";

/**
 * Downloads a file, or gives `undefined` if there is none. `hurried` says that a cached answer is at hand, or that the
 * server is known to be gone.
 */
type Download = (hurried: boolean) => Promise<Bytes | undefined>;

/** The failures that a cached copy stands in for, with what the notice says of the model's address. */
const TROUBLES: Partial<Record<ErrorCode, string>> = {
  network: "cannot be reached",
  "not-found": "is no longer at its address",
  unauthorized: "is refused by its server",
  cors: "is refused by its server",
  "no-ranges": "is no longer served in ranges",
};

export class Keeper {
  private readonly shelf: Promise<Shelf | undefined>;
  private readonly used = new Set<string>();
  private writable: boolean;
  private isMarkedPartial = false;
  private offline = false;

  constructor(
    private readonly name: string,
    access: "none" | "read" | "write",
    private readonly listener: Listener,
  ) {
    const open = (): Promise<Shelf | undefined> => store().open(name).catch(this.giveUp.bind(this));
    this.writable = access === "write";
    this.shelf = access === "none" ? Promise.resolve(undefined) : open();
  }

  /** Whether the server has failed to answer in this load, so that cached copies stand in for it. */
  get isOffline(): boolean {
    return this.offline;
  }

  async get(key: string): Promise<Bytes | undefined> {
    this.used.add(key);
    return (await this.shelf)?.get(key).catch(() => undefined);
  }

  async has(key: string): Promise<boolean> {
    return (await (await this.shelf)?.has(key).catch(() => false)) ?? false;
  }

  async put(key: string, bytes: Bytes): Promise<void> {
    this.used.add(key);
    // An empty entry only says that a file is missing, and leaves a whole model whole.
    if (bytes.length > 0 && !this.isMarkedPartial) {
      this.isMarkedPartial = true;
      await this.write(PARTIAL, new Uint8Array());
    }
    await this.write(key, bytes);
  }

  /** Asks the server, unless what is cached cannot be out of date, and falls back on that if the server is gone. */
  async current(key: string, unchanging: boolean, download: Download): Promise<Bytes | undefined> {
    const missing = `${key} missing`;
    const cached = await this.get(key);
    const known = cached !== undefined || (await this.get(missing)) !== undefined;
    if (known && (unchanging || this.offline)) return cached;
    try {
      const bytes = await download(known || this.offline);
      if (!bytes) this.used.delete(key);
      const isNews = !bytes || cached?.length !== bytes.length || cached.some((byte, at) => byte !== bytes[at]);
      if (isNews) await this.put(bytes ? key : missing, bytes ?? new Uint8Array());
      return bytes;
    } catch (error) {
      const trouble = error instanceof HalfbyteError && TROUBLES[error.code];
      if (!trouble) throw error;
      // In an outage the engine does without a file that older caches lack.
      if (!known) throw this.offline ? new HalfbyteError("network", error.message) : error;
      this.offline = true;
      this.listener.notice(`${this.name} ${trouble}, so the cached copy is used`);
      return cached;
    }
  }

  /** After a whole load, what it did not use belongs to an older version of the model. */
  async dropUnused(): Promise<void> {
    await (await this.shelf)?.keepOnly(this.used).catch(() => undefined);
  }

  async dropAll(): Promise<void> {
    this.writable = false;
    this.used.clear();
    await this.dropUnused();
  }

  private async write(key: string, bytes: Bytes): Promise<void> {
    const shelf = await this.shelf;
    if (this.writable) await shelf?.put(key, bytes).catch(this.giveUp.bind(this));
  }

  private giveUp(cause: unknown): undefined {
    const full = cause instanceof Error && cause.name === "QuotaExceededError";
    const reason = full ? "storage is full" : `storage is unavailable (${String(cause)})`;
    if (this.writable) this.listener.notice(`${reason}, so the model is not cached and will be downloaded again`);
    this.writable = false;
    return undefined;
  }
}
