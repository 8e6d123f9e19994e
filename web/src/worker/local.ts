// Folders that are already on this machine.

import { HalfbyteError } from "../errors.js";
import { builtin } from "../node.js";
import type { Bytes } from "../store/store.js";
import type { Extent, Folder, Listener } from "./folder.js";

type Files = Pick<Folder, "size" | "read"> & { names(): Promise<string[]> };

export function pickedFiles(files: Map<string, Blob>): Files {
  return {
    names: () => Promise.resolve([...files.keys()].filter((path) => !path.includes("/"))),
    size: (file) => Promise.resolve(files.get(file)?.size),
    read: async (file, start, end) => new Uint8Array((await files.get(file)?.slice(start, end).arrayBuffer()) ?? []),
  };
}

export function filesOnDisk(folder: string): Files {
  const fs = builtin("node:fs/promises");
  return {
    names: () => fs.readdir(folder),
    async size(file) {
      if (!(await fs.lstat(`${folder}/${file}`).catch(() => undefined))) return undefined;
      const found = await fs.stat(`${folder}/${file}`);
      if (!found.isFile()) throw new Error("it is not a regular file");
      return found.size;
    },
    async read(file, start, end) {
      const [handle, bytes] = [await fs.open(`${folder}/${file}`), new Uint8Array(end - start)];
      const { bytesRead } = await handle.read(bytes, 0, bytes.length, start).finally(() => handle.close());
      return bytes.subarray(0, bytesRead);
    },
  };
}

export class LocalFolder implements Folder {
  private progress: { loaded: number; total: number } | undefined;

  constructor(
    readonly name: string,
    private readonly files: Files,
    private readonly listener: Listener,
  ) {}

  size(file: string): Promise<number | undefined> {
    return this.files.size(file).catch((cause: unknown) => this.fail(file, cause));
  }

  async list(): Promise<string> {
    return JSON.stringify(await this.files.names().catch((cause: unknown) => this.fail("", cause)));
  }

  async read(file: string, start: number, end: number): Promise<Bytes> {
    const bytes = await this.files.read(file, start, end).catch((cause: unknown) => this.fail(file, cause));
    if (this.progress) {
      this.progress.loaded += bytes.length;
      this.listener.progress({ ...this.progress, downloaded: 0 });
    }
    return bytes;
  }

  expect(extents: string): void {
    const total = (JSON.parse(extents) as Extent[]).reduce((sum, [, start, end]) => sum + end - start, 0);
    this.progress = { loaded: 0, total };
  }

  bytesToDownload(): Promise<number> {
    return Promise.resolve(0);
  }

  private fail(file: string, cause: unknown): never {
    throw new HalfbyteError("file", `${this.name}/${file}: cannot be read: ${String(cause)}`);
  }
}
