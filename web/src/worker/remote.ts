// A folder behind HTTP. Settings and tokenizers come whole, and weights by range.

import { HalfbyteError } from "../errors.js";
import type { Bytes } from "../store/store.js";
import type { Client } from "./client.js";
import type { Extent, Folder, Listener } from "./folder.js";
import { unexpected, type Reply } from "./http.js";
import type { Keeper } from "./keeper.js";
import { Slabs } from "./slabs.js";

export interface Site {
  client: Client;
  base: string;
  token?: string | undefined;
  /** Known only for a hub commit, whose files never change. */
  files?: ReadonlySet<unknown>;
}

/** A file of weights. `version` changes with its content. */
interface Weights {
  size: number;
  version: string;
}

export class RemoteFolder implements Folder {
  private readonly found = new Map<string, Bytes | Weights | undefined>();
  /** The files that the server answered with a web page. */
  private readonly pages = new Set<string>();
  private slabs: Slabs | undefined;

  constructor(
    readonly name: string,
    private readonly site: Site,
    private readonly keeper: Keeper,
    private readonly listener: Listener,
  ) {}

  async size(file: string): Promise<number | undefined> {
    if (!this.found.has(file)) this.found.set(file, await this.find(file));
    const found = this.found.get(file);
    return found instanceof Uint8Array ? found.length : found?.size;
  }

  list(): Promise<string> {
    return Promise.resolve(JSON.stringify([...(this.site.files ?? [])].filter((file) => typeof file === "string")));
  }

  async read(...extent: Extent): Promise<Bytes> {
    const [file, start, end] = extent;
    const found = this.found.get(file);
    if (found instanceof Uint8Array) return found.subarray(start, end);
    return this.slabs?.read(extent) ?? this.range(extent, () => undefined);
  }

  expect(extents: string): void {
    const progress = { loaded: 0, downloaded: 0 };
    const slabs = new Slabs(JSON.parse(extents) as Extent[], async (extent) => {
      let counted = 0;
      // A retry starts again from nothing, but progress does not go back.
      const count = (received: number, overNetwork = true): void => {
        const more = Math.max(Math.min(received, extent[2] - extent[1]) - counted, 0);
        counted += more;
        progress.loaded += more;
        if (overNetwork) progress.downloaded += more;
        this.listener.progress({ ...progress, total: slabs.total });
      };
      const bytes = await this.range(extent, count);
      count(bytes.length, false);
      return bytes;
    });
    this.slabs = slabs;
  }

  async bytesToDownload(): Promise<number> {
    const lacks = async (extent: Extent): Promise<number> =>
      (await this.keeper.has(this.key(extent))) ? 0 : extent[2] - extent[1];
    const lacking = await Promise.all(this.slabs?.extents().map(lacks) ?? []);
    return lacking.reduce((sum, bytes) => sum + bytes, 0);
  }

  /** Adds to a message that misses a file, if the server sent a page in that file's place. */
  explain(message: string): string {
    const file = [...this.pages].find((name) => message.includes(name));
    return file === undefined ? message : `${message}. ${this.pageInstead(file)}`;
  }

  private url(file: string): string {
    return `${this.site.base}/${file.split("/").map(encodeURIComponent).join("/")}`;
  }

  private key([file, start, end]: Extent): string {
    const { size, version } = this.found.get(file) as Weights;
    return `${this.url(file)} ${size} ${version} ${start}-${end}`;
  }

  private pageInstead(file: string): string {
    return `${this.url(file)}: the server sent an HTML page in its place, as a dev server does for a missing file`;
  }

  private async find(file: string): Promise<Bytes | Weights | undefined> {
    const { files } = this.site;
    if (files && !files.has(file)) return undefined;
    const isWeights = /\.(safetensors|bin|pt)$/i.test(file);
    const download = (hurried: boolean): Promise<Bytes | undefined> =>
      isWeights ? this.measure(file, hurried) : this.document(file, hurried);
    const bytes = await this.keeper.current(this.url(file), files !== undefined, download);
    return bytes && isWeights ? (JSON.parse(new TextDecoder().decode(bytes)) as Weights) : bytes;
  }

  private async document(file: string, hurried: boolean): Promise<Bytes | undefined> {
    const reply = await this.site.client.send({ url: this.url(file), token: this.site.token, hurried });
    if (this.isMissing(file, reply)) return undefined;
    if (reply.status !== 200) throw unexpected(this.url(file), reply);
    return reply.body;
  }

  /** The JSON of a file's `Weights`. */
  private async measure(file: string, hurried: boolean): Promise<Bytes | undefined> {
    const request = { url: this.url(file), token: this.site.token, hurried };
    const reply = await this.site.client.send({ ...request, range: [0, 1] });
    if (this.isMissing(file, reply)) return undefined;
    // That is the answer for an empty file.
    if (reply.status !== 416) this.requirePartial(file, reply);
    // Across origins, a page sees this header only if the server exposes it.
    const total = reply.headers.get("Content-Range")?.split("/")[1];
    const size = Number(
      total ?? (await this.site.client.send({ ...request, method: "HEAD" })).headers.get("Content-Length") ?? NaN,
    );
    if (!Number.isSafeInteger(size)) {
      const fix = "it must send `Access-Control-Expose-Headers: Content-Range`";
      throw new HalfbyteError("cors", `${request.url}: the server does not let this page see its size; ${fix}`);
    }
    return new TextEncoder().encode(JSON.stringify({ size, version: this.version(reply) } satisfies Weights));
  }

  private async range([file, start, end]: Extent, onBytes: (received: number) => void): Promise<Bytes> {
    if (start === end) return new Uint8Array();
    const url = this.url(file);
    const { version } = this.found.get(file) as Weights;
    const key = this.key([file, start, end]);
    const cached = await this.keeper.get(key);
    if (cached?.length === end - start) return cached;
    // A check that an older cache lacks the bytes for must not hold up a load that is already offline.
    const hurried = this.keeper.isOffline && !this.slabs;
    const reply = await this.site.client.send({ url, token: this.site.token, range: [start, end], onBytes, hurried });
    this.requirePartial(file, reply);
    if (this.version(reply) !== version) {
      throw new HalfbyteError("network", `${url}: changed on the server during the download; load again`);
    }
    const sent = reply.headers.get("Content-Range");
    if (reply.body.length !== end - start || sent?.startsWith(`bytes ${start}-`) === false) {
      throw new HalfbyteError(
        "no-ranges",
        `${url}: the server sent other bytes than ${start} to ${end}; fix or replace it`,
      );
    }
    await this.keeper.put(key, reply.body);
    return reply.body;
  }

  /** A CDN's mirrors may tag one file differently, so a hub commit is taken at its word. */
  private version({ headers }: Reply): string {
    return this.site.files ? "" : (headers.get("ETag") ?? headers.get("Last-Modified") ?? "");
  }

  private isMissing(file: string, reply: Reply): boolean {
    const start = new TextDecoder().decode(reply.body.subarray(0, 64));
    const saysPage = reply.body.length <= 1 && reply.headers.get("Content-Type")?.startsWith("text/html");
    const isPage = reply.status < 300 && (saysPage === true || /^\s*<(!doctype html|html)/i.test(start));
    if (isPage) this.pages.add(file);
    if (!isPage && reply.status !== 404) return false;
    // Any other file may be optional, but the engine knows best.
    if (file !== "config.json" && !this.site.files) return true;
    const problem = isPage ? this.pageInstead(file) : `${this.url(file)}: not found (404)`;
    throw new HalfbyteError("not-found", `${problem}; give the address of the folder that holds the model's files`);
  }

  private requirePartial(file: string, reply: Reply): void {
    if (reply.status === 206) return;
    if (reply.status !== 200) throw unexpected(this.url(file), reply);
    const fix = "use a server that does, as nginx, Caddy, Vite and S3 do";
    throw new HalfbyteError("no-ranges", `${this.url(file)}: the server does not answer range requests; ${fix}`);
  }
}
