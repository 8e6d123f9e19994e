// Turns Marked's inline tokens into trees. A token that is not named here stays as it was written.

import type { MarkedToken, Token } from "marked";
import { branch, type Tree } from "./tree.js";

/** Strings that touch are joined, so that streaming can append to one text node. */
export function inlineTrees(tokens: readonly Token[], isInLink = false): Tree[] {
  const trees: Tree[] = [];
  for (const tree of tokens.flatMap((token) => treesOf(token as MarkedToken, isInLink))) {
    const last = trees.at(-1);
    if (typeof tree === "string" && typeof last === "string") trees[trees.length - 1] = last + tree;
    else if (tree !== "") trees.push(tree);
  }
  return trees;
}

function treesOf(token: MarkedToken, isInLink: boolean): Tree[] {
  switch (token.type) {
    case "em":
    case "strong":
    case "del":
      return [branch(token.type, inlineTrees(token.tokens, isInLink))];
    case "codespan":
      return [branch("code", [token.text])];
    case "escape":
      return [token.text];
    case "br":
      return ["\n"];
    // An image becomes a link too: loading it would let a model send the conversation to any server.
    case "image":
    case "link": {
      const label = token.tokens.length > 0 ? inlineTrees(token.tokens, true) : [token.href];
      return isInLink ? label : link(token.href, label);
    }
    default:
      return [token.raw];
  }
}

/** Only the label, unless the address is http(s). */
function link(address: string, label: Tree[]): Tree[] {
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) return label;
  return [branch("a", label, { href: new URL(address).href, rel: "noopener noreferrer", target: "_blank" })];
}
