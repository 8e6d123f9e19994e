// From a place to a loaded model.

import { HalfbyteError } from "../errors.js";
import type { LoadSettings, Place } from "../protocol.js";
import { Client } from "./client.js";
import type { Listener } from "./folder.js";
import { pin } from "./hub.js";
import { Keeper } from "./keeper.js";
import { LocalFolder, filesOnDisk, pickedFiles } from "./local.js";
import { RemoteFolder } from "./remote.js";
import { Session, failure, options } from "./wasm.js";

export async function open(place: Place, settings: LoadSettings, listener: Listener): Promise<Session> {
  if (place.kind === "files" || place.kind === "path") {
    const files = place.kind === "files" ? pickedFiles(place.files) : filesOnDisk(place.name);
    return Session.load(new LocalFolder(place.name, files, listener), options(settings));
  }
  const keeper = new Keeper(place.name, settings.cache !== false, listener);
  const client = new Client(listener);
  const site = place.kind === "hub" ? await pin(place, client, keeper) : { client, base: place.name };
  const folder = new RemoteFolder(place.name, site, keeper, listener);
  try {
    const session = await Session.load(folder, options(settings));
    await keeper.dropUnused();
    return session;
  } catch (thrown) {
    const { code, message } = failure(thrown);
    // Where the advice is to download a file again, the next load must do so.
    if (code === "file" && /download .*again/.test(message)) await keeper.dropAll();
    throw new HalfbyteError(code, code === "file" ? folder.explain(message) : message);
  }
}
