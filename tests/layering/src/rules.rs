//! The two checks on a crate's modules. Each returns one message for each fault.

use std::collections::{BTreeSet, VecDeque};

use crate::imports::{Import, sibling_imports};
use crate::modules::{ModuleId, ModuleTree, ROOT};

/// Reports the shortest cycle through each module that lies on one, with the imports that make it.
pub fn find_cycles(tree: &ModuleTree) -> Vec<String> {
    let imports = sibling_imports(tree);
    let name = |id: ModuleId| tree.modules[id].name.as_str();
    let mut reported = BTreeSet::new();
    let mut messages = Vec::new();
    for start in 0..tree.modules.len() {
        let Some(cycle) = shortest_cycle(&imports, start) else { continue };
        let members = BTreeSet::from_iter(cycle.iter().map(|import| import.from));
        if !reported.insert(members) {
            continue;
        }
        let mut parent = tree.ancestry(start);
        parent.pop();
        let parent = Vec::from_iter(parent.into_iter().map(name)).join("::");
        let round = Vec::from_iter(cycle.iter().map(|import| name(import.from))).join(" → ");
        let mut message = format!("import cycle in `{parent}`: {round} → {}", name(start));
        for step in cycle {
            for import in imports.iter().filter(|import| import.from == step.from && import.to == step.to) {
                message += &format!("\n  {} → {} at {}", name(import.from), name(import.to), import.place);
            }
        }
        messages.push(message);
    }
    messages
}

/// A breadth-first search from `start` back to itself.
fn shortest_cycle(imports: &[Import], start: ModuleId) -> Option<Vec<&Import>> {
    let mut seen = BTreeSet::new();
    let mut queue = VecDeque::from([(start, Vec::new())]);
    while let Some((at, route)) = queue.pop_front() {
        for import in imports.iter().filter(|import| import.from == at) {
            let longer = [&route[..], &[import]].concat();
            if import.to == start {
                return Some(longer);
            }
            if seen.insert(import.to) {
                queue.push_back((import.to, longer));
            }
        }
    }
    None
}

/// Reports each top-level module that `order` lacks, and each import from a module that comes later in `order`.
pub fn check_order(tree: &ModuleTree, order: &[&str]) -> Vec<String> {
    let root = &tree.modules[ROOT];
    let rank = |name: &str| order.iter().position(|listed| *listed == name);
    let unlisted = root.children.keys().filter(|name| rank(name).is_none());
    let mut messages = Vec::from_iter(
        unlisted.map(|name| format!("{}: module `{name}` has no place in the import order", tree.root_file.display())),
    );
    for import in sibling_imports(tree) {
        let from = &tree.modules[import.from];
        let to = &tree.modules[import.to];
        let goes_against_order = rank(&from.name).zip(rank(&to.name)).is_some_and(|(from, to)| from < to);
        if from.parent == Some(ROOT) && goes_against_order {
            messages.push(format!("{}: `{}` may not import `{}`, which comes later", import.place, from.name, to.name));
        }
    }
    messages
}
