// From a place to its folder, for a load or an inspection.

import { HalfbyteError } from "../errors.js";
import type { Opening } from "../protocol.js";
import { Client } from "./client.js";
import { failure } from "./failure.js";
import type { Folder, Listener } from "./folder.js";
import { pin } from "./hub.js";
import { Keeper } from "./keeper.js";
import { LocalFolder, filesOnDisk, pickedFiles } from "./local.js";
import { RemoteFolder } from "./remote.js";

/** Each attempt at a load makes a folder of its own, because a folder's weights can be read only once. */
type Load<Result> = (newFolder: () => Folder) => Promise<Result>;

/** An inspection leaves the cache as it is. */
export async function open<Result>(
  { kind, place, settings }: Opening,
  listener: Listener,
  load: Load<Result>,
): Promise<Result> {
  if (place.kind === "files" || place.kind === "path") {
    const files = place.kind === "files" ? pickedFiles(place.files) : filesOnDisk(place.name);
    return load(() => new LocalFolder(place.name, files, listener));
  }
  const access = kind === "load" ? "write" : "read";
  const keeper = new Keeper(place.name, settings.cache === false ? "none" : access, listener);
  const client = new Client(listener);
  const site = place.kind === "hub" ? await pin(place, client, keeper) : { client, base: place.name };
  let folder: RemoteFolder | undefined;
  try {
    const result = await load(() => (folder = new RemoteFolder(place.name, site, keeper, listener)));
    if (kind === "load") await keeper.dropUnused();
    return result;
  } catch (thrown) {
    const { code, message } = failure(thrown);
    // Where the advice is to download a file again, the next load must do so.
    if (code === "file" && /download .*again/.test(message)) await keeper.dropAll();
    throw new HalfbyteError(code, code === "file" && folder ? folder.explain(message) : message);
  }
}
