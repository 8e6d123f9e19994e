// Numbers and errors as the page words them.

/** Decimal units, as the hub shows them. */
export function formatBytes(bytes: number): string {
  if (bytes >= 999.5e6) return `${(bytes / 1e9).toFixed(2)} GB`;
  if (bytes >= 999.5e3) return `${(bytes / 1e6).toFixed(bytes < 10e6 ? 1 : 0)} MB`;
  return `${(bytes / 1e3).toFixed(0)} kB`;
}

export function formatTokens(count: number): string {
  return `${count.toLocaleString("en")} ${count === 1 ? "token" : "tokens"}`;
}

export function formatRate(tokens: number, milliseconds: number): string {
  const rate = (1000 * tokens) / milliseconds;
  return `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
