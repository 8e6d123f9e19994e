// What wgpu leaves undone in a browser: a device request that older browsers accept, and waits that are prompt and end.

/** As `backend-wgpu` labels its device. Any other on this thread is left alone. */
const LABEL = "halfbyte";
/** wgpu names every limit, and a browser refuses a name that it does not know. */
const RAISED_LIMITS = ["maxBufferSize", "maxStorageBufferBindingSize"];
/** A device that ends no wait for so long counts as lost. */
const HANG_SECONDS = 120;
/** Firefox looks for finished work every 100 ms, and at each submit. */
const NUDGE_MS = 4;

let isIntercepting = false;

/** Readies this thread for the WebGPU backend, and returns the vendor of the adapter that it will get. */
export async function prepareWebGpu(): Promise<string | undefined> {
  if (!isIntercepting) interceptDeviceRequests();
  isIntercepting = true;
  return (await adapterInfo())?.vendor;
}

/** Browsers leave out what would tell users apart, so it may have only the vendor, or nothing. */
export async function adapterName(): Promise<string> {
  const { description, vendor, architecture } = (await adapterInfo()) ?? {};
  return [description, `${vendor ?? ""} ${architecture ?? ""}`.trim()].find(Boolean) ?? "unnamed";
}

async function adapterInfo(): Promise<GPUAdapterInfo | undefined> {
  return (await navigator.gpu.requestAdapter({ powerPreference: "high-performance" }))?.info;
}

/** wgpu keeps its adapter to itself, so the prototype is the only way in. */
function interceptDeviceRequests(): void {
  // eslint-disable-next-line @typescript-eslint/unbound-method -- each call below gives it an adapter
  const request = GPUAdapter.prototype.requestDevice;
  GPUAdapter.prototype.requestDevice = async function (this: GPUAdapter, settings) {
    if (settings?.label !== LABEL) return request.call(this, settings);
    const raised = Object.entries(settings.requiredLimits ?? {}).filter(([name]) => RAISED_LIMITS.includes(name));
    const device = await request.call(this, { ...settings, requiredLimits: Object.fromEntries(raised) });
    watchWaits(device);
    return device;
  };
}

function watchWaits(device: GPUDevice): void {
  const watchdog = new Watchdog(device);
  const { queue } = device;
  const workDone = queue.onSubmittedWorkDone.bind(queue);
  const popErrorScope = device.popErrorScope.bind(device);
  const createBuffer = device.createBuffer.bind(device);
  queue.onSubmittedWorkDone = () => watchdog.watch(workDone(), () => undefined);
  device.popErrorScope = () => watchdog.watch(popErrorScope(), () => null);
  device.createBuffer = (settings) => {
    const buffer = createBuffer(settings);
    const map = buffer.mapAsync.bind(buffer);
    buffer.mapAsync = (...range) => watchdog.watch(map(...range), () => Promise.reject(new Error("the GPU has hung")));
    return buffer;
  };
}

/** Turns a device that has hung into a lost one, which the backend reports. */
class Watchdog {
  /** What ends each wait as on a lost device. */
  private readonly waits = new Set<() => void>();
  private timers: ReturnType<typeof setInterval>[] = [];
  /** Counted in ticks and not by the clock, which runs on while a laptop sleeps. */
  private silentSeconds = 0;
  private lose: ((info: GPUDeviceLostInfo) => void) | undefined;

  constructor(private readonly device: GPUDevice) {
    const hung = new Promise((resolve) => (this.lose = resolve));
    Object.defineProperty(device, "lost", { value: Promise.race([hung, device.lost]) });
  }

  watch<Result>(wait: Promise<Result>, ifLost: () => Result | Promise<Result>): Promise<Result> {
    if (this.waits.size === 0) this.startTimers();
    return new Promise((resolve, reject) => {
      const giveUp = (): void => {
        resolve(ifLost());
      };
      this.waits.add(giveUp);
      void wait.then(resolve, reject).then(() => {
        this.forget(giveUp);
      });
    });
  }

  private startTimers(): void {
    const nudge = (): void => {
      this.device.queue.submit([]);
    };
    this.timers = [setInterval(this.tick, 1000)];
    if (navigator.userAgent.includes("Firefox/")) this.timers.push(setInterval(nudge, NUDGE_MS));
  }

  private forget(giveUp: () => void): void {
    this.waits.delete(giveUp);
    this.silentSeconds = 0;
    if (this.waits.size === 0) this.timers.forEach(clearInterval);
  }

  private readonly tick = (): void => {
    if (++this.silentSeconds < HANG_SECONDS) return;
    this.lose?.({ reason: "unknown", message: `it finished no work in ${HANG_SECONDS} s` });
    this.device.destroy();
    // In a later task, so that the backend learns the cause first.
    setTimeout(() => {
      for (const giveUp of this.waits) {
        giveUp();
        this.forget(giveUp);
      }
    });
  };
}
