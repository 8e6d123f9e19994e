// Finds what a load would take, and judges whether this device has that.

import bind from "../../build/engine.js";
import type { Opening } from "../protocol.js";
import { room } from "../room.js";
import type { Inspection } from "../types.js";
import { onDevice } from "./device.js";
import type { Listener } from "./folder.js";
import { open } from "./open.js";
import type { Port } from "./port.js";
import { adapterName } from "./webgpu.js";

interface Estimate extends Pick<Inspection, "backend" | "device" | "memoryBytes" | "contextLength"> {
  /** Whether it is within wasm's memory, or WebGPU's limits on a buffer. */
  isAddressable: boolean;
}

export function inspect(opening: Opening, port: Port, listener: Listener): Promise<Inspection> {
  return open(opening, listener, (newFolder) =>
    onDevice(bind, opening, port, async ({ estimate }, options) => {
      const folder = newFolder();
      const { isAddressable, ...found } = JSON.parse(await estimate(folder, options)) as Estimate;
      const { bytes, reason } = room();
      const limit =
        found.backend === "cpu" ? "the CPU backend's 4 GB" : "this GPU's largest buffer for a layer's KV cache";
      return {
        name: opening.place.name,
        ...found,
        adapter: found.backend === "webgpu" ? await adapterName() : null,
        downloadBytes: await folder.bytesToDownload(),
        fits: isAddressable && found.memoryBytes <= bytes,
        reason: isAddressable ? `a model may take ${reason}` : `a model may take no more than ${limit}`,
      };
    }),
  );
}
