// Splits lines into blocks. It is more lenient than CommonMark about indentation, because models are.
//
// Streaming relies on two properties: parsing may restart at any top-level block, and where a block ends depends on
// nothing beyond the first two lines of the next.

import { parseInline } from "./inline.js";
import { parseTable, startsTable } from "./table.js";
import { branch, type Branch } from "./tree.js";

/** Each level reads its lines once more, so this bounds time as well as depth. Deeper markers stay text. */
const MAX_DEPTH = 8;

const FENCE = /^(?:`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^#{1,6}(?=[ \t])/;
const RULE = /^(?:-\s*-\s*-[-\s]*|\*\s*\*\s*\*[*\s]*|_\s*_\s*_[_\s]*)$/;
const ITEM = /^(?:[-*+]|(\d{1,9})[.)])[ \t]/;
const THINK = "<think>";
const THINK_END = "</think>";
/** The page itself uses the first two levels. */
const HEADING_TAGS = ["h3", "h4", "h5"] as const;

export interface Block {
  tree: Branch;
  /** The index of its first line. */
  line: number;
  /** That line from where the block starts, which is part-way only after `</think>`. */
  firstLine: string;
}

export function parseBlocks(lines: readonly string[]): Block[] {
  return new BlockParser([...lines], 0).parse();
}

type Kind = "blank" | "fence" | "heading" | "rule" | "think" | "quote" | "list" | "table" | "text";

class BlockParser {
  private index = 0;

  constructor(
    private readonly lines: string[],
    private readonly depth: number,
  ) {}

  parse(): Block[] {
    const blocks: Block[] = [];
    while (this.more()) {
      const start = { line: this.index, firstLine: this.peek() };
      const kind = this.kind();
      if (kind === "blank") this.take();
      else blocks.push({ ...start, tree: this[kind]() });
    }
    return blocks;
  }

  private more(): boolean {
    return this.index < this.lines.length;
  }

  /** Past the end, lines are blank. */
  private peek(): string {
    return this.lines[this.index] ?? "";
  }

  private take(): string {
    return this.lines[this.index++] ?? "";
  }

  /** What the current line would start. */
  private kind(): Kind {
    const line = this.peek().trimStart();
    if (line === "") return "blank";
    if (FENCE.test(line)) return "fence";
    if (HEADING.test(line)) return "heading";
    if (RULE.test(line)) return "rule";
    if (this.depth === 0 && line.startsWith(THINK)) return "think";
    if (this.depth < MAX_DEPTH && line.startsWith(">")) return "quote";
    if (this.depth < MAX_DEPTH && ITEM.test(line)) return "list";
    return startsTable(line, this.lines[this.index + 1]) ? "table" : "text";
  }

  private nested(lines: string[]): Branch[] {
    return new BlockParser(lines, this.depth + 1).parse().map((block) => block.tree);
  }

  private text(): Branch {
    const lines = [this.take().trim()];
    while (this.kind() === "text") lines.push(this.take().trim());
    return branch("p", parseInline(lines.join("\n")));
  }

  private heading(): Branch {
    const line = this.take().trimStart();
    const level = HEADING.exec(line)?.[0].length ?? 1;
    return branch(HEADING_TAGS[level - 1] ?? "h6", parseInline(line.slice(level).trim()));
  }

  private rule(): Branch {
    this.take();
    return branch("hr", []);
  }

  /** A fence that is still open runs to the end. */
  private fence(): Branch {
    const indent = indentOf(this.peek());
    const opening = this.take().trim();
    const fence = FENCE.exec(opening)?.[0] ?? opening;
    const language = /^[\w+#.-]{1,24}/.exec(opening.slice(fence.length).trimStart())?.[0];
    const code: string[] = [];
    while (this.more()) {
      const line = this.take();
      const bare = line.trim();
      if (bare.startsWith(fence) && /^(?:`+|~+)$/.test(bare)) break;
      code.push(dedent(line, indent));
    }
    return branch("pre", [branch("code", [code.join("\n")])], language ? { "data-language": language } : {});
  }

  private think(): Branch {
    this.lines[this.index] = this.peek().trimStart().slice(THINK.length);
    const lines: string[] = [];
    while (this.more() && !this.peek().includes(THINK_END)) lines.push(this.take());
    if (this.more()) {
      const last = this.peek();
      const end = last.indexOf(THINK_END);
      lines.push(last.slice(0, end));
      this.lines[this.index] = last.slice(end + THINK_END.length);
    }
    return branch("details", [branch("summary", ["Thinking"]), ...this.nested(lines)]);
  }

  private quote(): Branch {
    const lines: string[] = [];
    while (this.kind() === "quote") lines.push(this.take().trimStart().replace(/^> ?/, ""));
    return branch("blockquote", this.nested(lines));
  }

  private list(): Branch {
    const number = () => ITEM.exec(this.peek().trimStart())?.[1];
    const first = number();
    const items = [this.item()];
    while (this.kind() === "list" && (number() === undefined) === (first === undefined)) items.push(this.item());
    if (first === undefined) return branch("ul", items);
    return branch("ol", items, Number(first) === 1 ? {} : { start: String(Number(first)) });
  }

  private item(): Branch {
    const indent = indentOf(this.peek());
    const first = this.take().trimStart();
    const marker = ITEM.exec(first)?.[0].length ?? 0;
    const lines = [first.slice(marker)];
    while (this.more()) {
      const kind = this.kind();
      const runsOn = kind === "text" && lines.at(-1)?.trim() !== "";
      if (kind !== "blank" && !runsOn && indentOf(this.peek()) < indent + 2) break;
      lines.push(dedent(this.take(), indent + marker));
    }
    return branch("li", this.nested(lines));
  }

  private table(): Branch {
    const header = this.take();
    const divider = this.take();
    const rows: string[] = [];
    while (["text", "table"].includes(this.kind()) && this.peek().includes("|")) rows.push(this.take());
    return parseTable(header, divider, rows);
  }
}

const WIDTHS: Partial<Record<string, number>> = { " ": 1, "\t": 4 };

function indentOf(line: string): number {
  let columns = 0;
  for (const character of line) {
    const width = WIDTHS[character];
    if (width === undefined) break;
    columns += width;
  }
  return columns;
}

/** Removes up to `columns` of indentation. */
function dedent(line: string, columns: number): string {
  let start = 0;
  for (let left = columns; left > 0; start++) {
    const width = WIDTHS[line.charAt(start)];
    if (width === undefined) break;
    left -= width;
  }
  return line.slice(start);
}
