// Tables with pipes, as on GitHub.

import { parseInline } from "./inline.js";
import { branch, type Branch } from "./tree.js";

export function startsTable(header: string, divider = ""): boolean {
  if (!header.includes("|") || !divider.includes("|")) return false;
  const columns = cells(divider);
  return columns.length === cells(header).length && columns.every((cell) => /^:?-+:?$/.test(cell));
}

export function parseTable(header: string, divider: string, rows: readonly string[]): Branch {
  const alignments = cells(divider).map((cell) =>
    cell.endsWith(":") ? { class: cell.startsWith(":") ? "center" : "right" } : undefined,
  );
  // Short rows are not padded, as a wide header over many of them would take quadratic time.
  const row = (tag: "th" | "td", line: string) =>
    branch(
      "tr",
      cells(line)
        .slice(0, alignments.length)
        .map((cell, column) => branch(tag, parseInline(cell), alignments[column])),
    );
  const body = rows.map((line) => row("td", line));
  return branch("table", [branch("thead", [row("th", header)]), branch("tbody", body)]);
}

function cells(line: string): string[] {
  const parts = line.trim().split(/(?<!\\)\|/);
  if (parts[0] === "") parts.shift();
  if (parts.length > 1 && parts.at(-1) === "") parts.pop();
  return parts.map((cell) => cell.trim().replaceAll("\\|", "|"));
}
