// Parsed Markdown as plain data, and the one place where it becomes DOM. Strings only ever become text nodes.

export type Tree = string | Branch;

export interface Branch {
  tag: keyof HTMLElementTagNameMap;
  children: Tree[];
  attributes: Record<string, string>;
}

export function branch(tag: Branch["tag"], children: Tree[], attributes: Branch["attributes"] = {}): Branch {
  return { tag, children, attributes };
}

/**
 * Changes `parent`'s children from index `start` on, which show `before`, to show `after`. Nodes are kept where they
 * can be, so a selection, a scrolled code block and an opened `<details>` all survive streaming.
 */
export function patch(parent: Node, before: readonly Tree[], after: readonly Tree[], start = 0): void {
  let node: ChildNode | null = parent.childNodes.item(start);
  for (const [index, tree] of after.entries()) {
    const old = before[index];
    if (node === null || old === undefined) {
      parent.appendChild(build(tree));
      continue;
    }
    const next: ChildNode | null = node.nextSibling;
    if (!update(node, old, tree)) node.replaceWith(build(tree));
    node = next;
  }
  for (let extra = before.length - after.length; extra > 0; extra--) parent.lastChild?.remove();
}

/** Returns false if `node` cannot be reused. */
function update(node: Node, old: Tree, tree: Tree): boolean {
  if (old === tree) return true;
  if (typeof old === "string" || typeof tree === "string") {
    if (typeof old !== "string" || typeof tree !== "string" || !tree.startsWith(old)) return false;
    (node as Text).appendData(tree.slice(old.length));
    return true;
  }
  if (old.tag !== tree.tag || JSON.stringify(old.attributes) !== JSON.stringify(tree.attributes)) return false;
  patch(node, old.children, tree.children);
  return true;
}

function build(tree: Tree): Node {
  if (typeof tree === "string") return document.createTextNode(tree);
  const element = document.createElement(tree.tag);
  for (const [name, value] of Object.entries(tree.attributes)) element.setAttribute(name, value);
  for (const child of tree.children) element.appendChild(build(child));
  return element;
}
