// Where downloads are kept. Names and keys are a stored format: a later release must still find them.

/** The key of an empty entry, which a model has from a download's first change until a load succeeds. */
export const PARTIAL = "partial";

export type Bytes = Uint8Array<ArrayBuffer>;

/** One model's entries. Each is written whole or not at all. */
export interface Shelf {
  get(key: string): Promise<Bytes | undefined>;
  has(key: string): Promise<boolean>;
  put(key: string, bytes: Bytes): Promise<void>;
  /** Removes every other entry. */
  keepOnly(keys: ReadonlySet<string>): Promise<void>;
  bytes(): Promise<number>;
}

export interface Store {
  names(): Promise<string[]>;
  open(name: string): Promise<Shelf>;
  remove(name: string): Promise<void>;
}
