// Node's modules, reached in a way that no bundler tries to follow.

interface Modules {
  "node:crypto": typeof import("node:crypto");
  "node:fs/promises": typeof import("node:fs/promises");
  "node:os": typeof import("node:os");
  "node:path": typeof import("node:path");
  "node:url": typeof import("node:url");
  "node:worker_threads": typeof import("node:worker_threads");
}

function runtime(): Partial<NodeJS.Process> | undefined {
  return (globalThis as { process?: Partial<NodeJS.Process> }).process;
}

export function inNode(): boolean {
  return typeof runtime()?.getBuiltinModule === "function";
}

export function builtin<Name extends keyof Modules>(name: Name): Modules[Name] {
  return runtime()?.getBuiltinModule?.(name) as Modules[Name];
}

/** A variable of Node's environment. An empty one counts as unset. */
export function environment(name: string): string | undefined {
  const value = runtime()?.env?.[name];
  return value === "" ? undefined : value;
}
