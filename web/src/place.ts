// Works out what a caller means by a source.

import { refuse } from "./arguments.js";
import { HalfbyteError } from "./errors.js";
import { builtin, environment, inNode } from "./node.js";
import type { Place } from "./protocol.js";
import type { LoadOptions, Source } from "./types.js";

const HUB = "https://huggingface.co";
const HUB_ID = /^(\w[\w.-]*\/\w[\w.-]*)(?:@(\w\S*))?$/;
/** What the address bar shows on a model's page. */
const HUB_PAGE = /^https:\/\/huggingface\.co\/([^/?#]+\/[^/?#]+)(?:\/tree\/([^/?#]+))?\/?$/;

export async function locate(source: Source, options: LoadOptions): Promise<Place> {
  if (typeof source !== "string" && !(source instanceof URL)) return picked(source);
  const text = source.toString().trim();
  if (text === "") refuse("the source is empty; give a hub id, a URL or a folder's files");
  const id = HUB_ID.exec(text) ?? HUB_PAGE.exec(text);
  if (typeof location === "undefined" && inNode() && !/^https?:/i.test(text)) {
    const path = onDisk(text);
    const found = await builtin("node:fs/promises")
      .stat(path)
      .catch(() => undefined);
    if (found?.isDirectory()) return { kind: "path", name: path };
    if (found) throw new HalfbyteError("file", `${path}: is a file; give the folder that holds config.json`);
    if (!id) throw new HalfbyteError("not-found", `${path}: no such folder, and not a hub id like owner/name`);
  }
  if (!id) return { kind: "url", name: folderUrl(text) };
  const [, repository = "", revision = "main"] = id;
  return {
    kind: "hub",
    name: revision === "main" ? repository : `${repository}@${revision}`,
    repository,
    revision,
    endpoint: folderUrl(options.endpoint ?? environment("HF_ENDPOINT") ?? HUB),
    token: options.token ?? environment("HF_TOKEN"),
  };
}

function onDisk(text: string): string {
  if (text.startsWith("file:")) return builtin("node:url").fileURLToPath(text);
  return builtin("node:path").resolve(text.replace(/^~(?=$|[/\\])/, () => builtin("node:os").homedir()));
}

/** Absolute, and with no trailing slash. */
function folderUrl(text: string): string {
  const base = typeof document === "undefined" ? (globalThis.location as Location | undefined)?.href : document.baseURI;
  const url = URL.canParse(text, base) ? new URL(text, base) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.search || url.username || url.password) {
    refuse(`\`${text}\` is neither a hub id nor a folder's http(s) URL, with no query and no login`);
  }
  return url.origin + url.pathname.replace(/\/$/, "");
}

/** A picked folder may hold other formats in its subfolders, so paths start at the outermost config.json. */
function picked(source: unknown): Place {
  const all: unknown[] = Symbol.iterator in Object(source) ? [...(source as Iterable<unknown>)] : [source];
  if (!all.every((file) => file instanceof File)) refuse("the source must be a string, a URL or a list of `File`s");
  const folderOf = (file: Partial<File>): string => file.webkitRelativePath?.split("/").slice(0, -1).join("/") ?? "";
  const configs = all.filter((file) => file.name === "config.json").map(folderOf);
  const folder = configs.sort((a, b) => a.split("/").length - b.split("/").length)[0] ?? "";
  const prefix = folder && `${folder}/`;
  const paths = all.map((file) => [[folderOf(file), file.name].filter(Boolean).join("/"), file] as const);
  const inside = paths.filter(([path]) => path.startsWith(prefix));
  const files = new Map(inside.map(([path, file]) => [path.slice(prefix.length), file]));
  return { kind: "files", name: folder || "your files", files };
}
