// Shows Markdown as it streams in. Blocks that can no longer change are never parsed or touched again.

import { parseBlocks, type Block } from "./blocks.js";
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
    const blocks = parseBlocks(this.tail);
    const trees = blocks.flatMap((block) => block.trees);
    patch(this.root, this.tailTrees, trees, this.settled);

    // Once a block's first two lines are whole, those before it are final. Parsing can go on from it if it is not
    // indented, for the meaning of an indented line depends on what came before.
    const secondLastBreak = this.tail.lastIndexOf("\n", this.tail.lastIndexOf("\n") - 1);
    const canRestart = ({ start }: Block) => start < secondLastBreak && this.tail.charAt(start).trim() !== "";
    const final = Math.max(0, blocks.map(canRestart).lastIndexOf(true));
    const finalTrees = blocks.slice(0, final).flatMap((block) => block.trees).length;
    if (final > 0) this.tail = this.tail.slice(blocks[final]?.start);
    this.settled += finalTrees;
    this.tailTrees = trees.slice(finalTrees);
  }
}
