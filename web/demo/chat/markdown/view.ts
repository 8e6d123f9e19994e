// Shows Markdown as it streams in. Blocks that can no longer change are never parsed or touched again.

import { parseBlocks } from "./blocks.js";
import { patch, type Tree } from "./tree.js";

export class MarkdownView {
  /** How many of the root's children are final. */
  private settled = 0;
  /** The source of the other children, and what it last parsed to. */
  private tail = "";
  private tailTrees: Tree[] = [];

  /** `root` starts empty, and nothing else may change its children. */
  constructor(private readonly root: Element) {}

  append(text: string): void {
    this.tail += text.replaceAll("\r", "");
    const lines = this.tail.split("\n");
    const blocks = parseBlocks(lines);
    const trees = blocks.map((block) => block.tree);
    patch(this.root, this.tailTrees, trees, this.settled);

    // Once a block's first two lines are whole, those before it are final.
    const final = Math.max(0, blocks.filter((block) => block.line + 2 < lines.length).length - 1);
    const next = blocks[final];
    if (next && final > 0) this.tail = [next.firstLine, ...lines.slice(next.line + 1)].join("\n");
    this.settled += final;
    this.tailTrees = trees.slice(final);
  }
}
