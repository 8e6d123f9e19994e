// Turns Marked's block tokens into trees. It is more lenient than CommonMark about indentation, because models are.

import type { MarkedToken, Token, Tokens } from "marked";
import { inlineTrees } from "./inline.js";
import { canNest, lex } from "./lexer.js";
import { branch, type Branch } from "./tree.js";

/** The page itself uses the first two levels. */
const HEADING_TAGS = ["h3", "h4", "h5"] as const;

export interface Block {
  trees: Branch[];
  /** Where it starts in the source. */
  start: number;
}

export function parseBlocks(source: string): Block[] {
  return blocksOf(lex(source, 0), 0);
}

function treesOf(tokens: readonly Token[], depth: number): Branch[] {
  return blocksOf(tokens, depth).flatMap((block) => block.trees);
}

function blocksOf(tokens: readonly Token[], depth: number): Block[] {
  const blocks: Block[] = [];
  let list: { tree: Branch; indent: number } | undefined;
  let start = 0;
  for (const token of tokens as MarkedToken[]) {
    const trees = convert(token, depth);
    const [first] = trees;
    const indent = token.raw.search(/[^ ]/);
    if (first && !(list && joinList(list.tree, trees, indent - list.indent))) {
      blocks.push({ trees, start });
      list = token.type === "list" ? { tree: first, indent } : undefined;
    }
    start += token.raw.length;
  }
  return blocks;
}

/** A list goes on under another marker, and what is indented by two belongs to its last item, however wide the marker. */
function joinList(list: Branch, trees: Branch[], indent: number): boolean {
  const parent = indent >= 2 ? (list.children.at(-1) as Branch) : list;
  const [first] = trees;
  if (parent === list && first?.tag !== list.tag) return false;
  for (const child of parent === list ? (first?.children ?? []) : trees) parent.children.push(child);
  return true;
}

function convert(token: MarkedToken, depth: number): Branch[] {
  switch (token.type) {
    case "paragraph":
    case "text":
      return [branch("p", inlineTrees(token.tokens ?? []))];
    case "heading":
      return [branch(HEADING_TAGS[token.depth - 1] ?? "h6", inlineTrees(token.tokens))];
    case "hr":
      return [branch("hr", [])];
    case "code": {
      // Models fence their code, and indent for other reasons.
      const isIndentedText = token.codeBlockStyle === "indented" && canNest(depth);
      return isIndentedText ? treesOf(lex(token.text, depth + 1), depth + 1) : [code(token)];
    }
    case "html":
      return [branch("details", [branch("summary", ["Thinking"]), ...treesOf(lex(token.text, 1), 1)])];
    case "blockquote":
      return [branch("blockquote", treesOf(token.tokens, depth + 1))];
    case "list": {
      const items = token.items.map((item) => branch("li", treesOf(withBoxAsText(item.tokens), depth + 1)));
      const start = token.ordered && token.start !== 1 ? { start: String(token.start) } : undefined;
      return [branch(token.ordered ? "ol" : "ul", items, start)];
    }
    case "table":
      return [table(token)];
    default:
      return [];
  }
}

/** Marked takes a task's `[x]` out of its text. */
function withBoxAsText(tokens: Token[]): Token[] {
  const [box, text, ...rest] = tokens as MarkedToken[];
  if (box?.type !== "checkbox" || text?.type !== "text") return tokens;
  return [{ ...text, tokens: [box, ...(text.tokens ?? [])] }, ...rest];
}

function code({ text, lang = "" }: Tokens.Code): Branch {
  const language = /^[\w+#.-]{1,24}/.exec(lang)?.[0];
  // The keyboard can scroll only what it can focus.
  const block = branch("pre", [branch("code", [text])], { tabindex: "0" });
  const copy = branch("button", [], { class: "copy quiet", "aria-label": "Copy code" });
  return branch("div", [block, copy], { class: "code", ...(language && { "data-language": language }) });
}

function table({ header, rows }: Tokens.Table): Branch {
  const cell = ({ header, align, tokens }: Tokens.TableCell) =>
    branch(header ? "th" : "td", inlineTrees(tokens), align && align !== "left" ? { class: align } : {});
  const row = (cells: Tokens.TableCell[]) => branch("tr", cells.map(cell));
  return branch("table", [branch("thead", [row(header)]), branch("tbody", rows.map(row))], { tabindex: "0" });
}
