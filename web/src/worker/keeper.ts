// One load's use of the cache. Storage may fail at any time, and that never fails the load.

import { HalfbyteError } from "../errors.js";
import { store } from "../store/index.js";
import type { Bytes, Shelf } from "../store/store.js";
import type { Listener } from "./folder.js";

/**
 * Downloads a file, or gives `undefined` if there is none. `hurried` says that a cached answer is at hand, or that the
 * server is known to be gone.
 */
type Download = (hurried: boolean) => Promise<Bytes | undefined>;

export class Keeper {
  private readonly shelf: Promise<Shelf | undefined>;
  private readonly used = new Set<string>();
  private writable = true;
  private offline = false;

  constructor(
    private readonly name: string,
    wanted: boolean,
    private readonly listener: Listener,
  ) {
    const open = (): Promise<Shelf | undefined> => store().open(name).catch(this.giveUp.bind(this));
    this.shelf = wanted ? open() : Promise.resolve(undefined);
  }

  /** Whether the server has failed to answer in this load, so that cached copies stand in for it. */
  get isOffline(): boolean {
    return this.offline;
  }

  async get(key: string): Promise<Bytes | undefined> {
    this.used.add(key);
    return (await this.shelf)?.get(key).catch(() => undefined);
  }

  async put(key: string, bytes: Bytes): Promise<void> {
    this.used.add(key);
    const shelf = await this.shelf;
    if (this.writable) await shelf?.put(key, bytes).catch(this.giveUp.bind(this));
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
      await this.put(bytes ? key : missing, bytes ?? new Uint8Array());
      return bytes;
    } catch (error) {
      if (!known || !(error instanceof HalfbyteError) || error.code !== "network") throw error;
      this.offline = true;
      this.listener.notice(`${this.name} cannot be reached, so the cached copy is used`);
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

  private giveUp(cause: unknown): undefined {
    const full = cause instanceof Error && cause.name === "QuotaExceededError";
    const reason = full ? "storage is full" : `storage is unavailable (${String(cause)})`;
    if (this.writable) this.listener.notice(`${reason}, so the model is not cached and will be downloaded again`);
    this.writable = false;
    return undefined;
  }
}
