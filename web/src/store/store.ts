// Where downloads are kept. Names and keys are a stored format: a later release must still find them.

export type Bytes = Uint8Array<ArrayBuffer>;

/** One model's entries. Each is written whole or not at all. */
export interface Shelf {
  get(key: string): Promise<Bytes | undefined>;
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
