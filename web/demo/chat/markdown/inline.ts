// Emphasis, code spans and links. One pass over the text with a bounded stack of open marks, so it takes linear time.

import { branch, type Tree } from "./tree.js";

/** Marks that open beyond this depth stay text. */
const MAX_OPEN = 12;

const TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<https?:\/\/[^\s<>]+>|\bhttps?:\/\/[^\s<>`*[\]"]+/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\)){0,2048})(?: "[^"\n]{0,256}")?\)/y;
const WORD = /[\p{L}\p{N}]/u;

/** A mark that waits for its partner, and what has come since. */
interface Span {
  mark: string;
  children: Tree[];
}

export function parseInline(text: string): Tree[] {
  return new InlineParser(text).parse();
}

class InlineParser {
  private readonly root: Span = { mark: "", children: [] };
  private readonly open: Span[] = [];
  /** Where the runs of backticks of each length start, last first. */
  private readonly backticks = new Map<number, number[]>();
  private position = 0;

  constructor(private readonly text: string) {
    for (const run of [...text.matchAll(/`+/g)].reverse()) {
      const starts = this.backticks.get(run[0].length) ?? [];
      starts.push(run.index);
      this.backticks.set(run[0].length, starts);
    }
  }

  parse(): Tree[] {
    for (;;) {
      TOKEN.lastIndex = this.position;
      const match = TOKEN.exec(this.text);
      this.add(this.text.slice(this.position, match?.index));
      if (!match) break;
      const token = match[0];
      this.position = match.index + token.length;
      if (token.startsWith("\\")) this.add(token.slice(1));
      else if (token.startsWith("`")) this.code(token);
      else if (/^[*_~]/.test(token)) this.emphasis(token);
      else if (token === "[" || token === "![") this.begin(token);
      else if (token === "]") this.endLink();
      else this.address(token);
    }
    this.abandonFrom(0);
    return this.root.children;
  }

  private add(tree: Tree): void {
    const { children } = this.open.at(-1) ?? this.root;
    const last = children.at(-1);
    if (typeof tree === "string" && typeof last === "string") children[children.length - 1] = last + tree;
    else if (tree !== "") children.push(tree);
  }

  private begin(mark: string): void {
    if (this.open.length < MAX_OPEN) this.open.push({ mark, children: [] });
    else this.add(mark);
  }

  /** Turns the open marks from `depth` up back into text. */
  private abandonFrom(depth: number): void {
    for (const span of this.open.splice(depth)) {
      this.add(span.mark);
      for (const child of span.children) this.add(child);
    }
  }

  /** Takes the span at `depth` off the stack, abandoning those inside it. */
  private close(depth: number): Span {
    this.abandonFrom(depth + 1);
    return this.open.pop() ?? this.root;
  }

  private innermost(test: (mark: string) => boolean): number {
    return this.open.map((span) => test(span.mark)).lastIndexOf(true);
  }

  private code(ticks: string): void {
    const starts = this.backticks.get(ticks.length) ?? [];
    let end = starts.pop();
    while (end !== undefined && end < this.position) end = starts.pop();
    if (end === undefined) {
      this.add(ticks);
      return;
    }
    const code = this.text.slice(this.position, end);
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim() !== "";
    this.add(branch("code", [padded ? code.slice(1, -1) : code]));
    this.position = end + ticks.length;
  }

  private emphasis(run: string): void {
    const sign = run.charAt(0);
    const before = this.text.charAt(this.position - run.length - 1);
    const after = this.text.charAt(this.position);
    const isMark = sign === "~" ? run.length === 2 : run.length <= 3;
    // Underscores inside a word belong to an identifier.
    const opens = isMark && after.trim() !== "" && !(sign === "_" && WORD.test(before));
    const closes = isMark && before.trim() !== "" && !(sign === "_" && WORD.test(after));

    let rest = run;
    while (closes && rest !== "") {
      // CommonMark's rule of three: in `*a**b**c*` the first `**` opens.
      const depth = this.innermost((mark) => mark.startsWith(sign) && !(opens && mark.length + run.length === 3));
      if (depth < 0) break;
      const { mark, children } = this.close(depth);
      const used = Math.min(2, mark.length, rest.length);
      if (mark.length > used) this.begin(mark.slice(used));
      this.add(branch(sign === "~" ? "del" : used === 2 ? "strong" : "em", children));
      rest = rest.slice(used);
    }
    if (opens && rest !== "") this.begin(rest);
    else this.add(rest);
  }

  /** An image becomes a link too: loading it would let a model send the conversation to any server. */
  private endLink(): void {
    const depth = this.innermost(isBracket);
    if (depth < 0) {
      this.add("]");
      return;
    }
    DESTINATION.lastIndex = this.position;
    const destination = DESTINATION.exec(this.text);
    if (!destination) {
      this.abandonFrom(depth);
      this.add("]");
      return;
    }
    this.position += destination[0].length;
    const address = destination[1] ?? "";
    const { children } = this.close(depth);
    // Links do not nest.
    const outer = this.open.findIndex((span) => isBracket(span.mark));
    if (outer >= 0) this.abandonFrom(outer);
    for (const tree of link(address, children.length > 0 ? children : [address])) this.add(tree);
  }

  private address(token: string): void {
    const bracketed = token.startsWith("<");
    const address = bracketed ? token.slice(1, -1) : withoutPunctuation(token);
    for (const tree of this.innermost(isBracket) < 0 ? link(address, [address]) : [address]) this.add(tree);
    if (!bracketed) this.position -= token.length - address.length;
  }
}

function isBracket(mark: string): boolean {
  return mark.endsWith("[");
}

/** What ends the sentence is not part of the address. */
function withoutPunctuation(address: string): string {
  const punctuation = address.includes("(") ? ".,:;!?'_~" : ".,:;!?'_~)";
  let end = address.length;
  while (punctuation.includes(address.charAt(end - 1))) end--;
  return address.slice(0, end);
}

/** Only the label, unless the address is http(s). */
function link(address: string, label: Tree[]): Tree[] {
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) return label;
  return [branch("a", label, { href: new URL(address).href, rel: "noopener noreferrer", target: "_blank" })];
}
