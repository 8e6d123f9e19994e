//! Resolves the paths that modules mention to imports between siblings.

use std::collections::{BTreeMap, BTreeSet};

use crate::modules::{ModuleId, ModuleTree, ROOT};

/// A module, or one inside it, names something in one of that module's siblings.
pub struct Import {
    pub from: ModuleId,
    pub to: ModuleId,
    /// The file, the line and the path.
    pub place: String,
}

/// Every import between siblings, at every level.
pub fn sibling_imports(tree: &ModuleTree) -> Vec<Import> {
    let mut imports = Vec::new();
    for (id, module) in tree.modules.iter().enumerate() {
        // A `use` stands for the later mentions of the name that it binds, so each pair is reported once a module.
        let mut first_mentions = BTreeMap::new();
        for mention in &module.scope.mentions {
            let mut walk = Walk { tree, is_use: mention.is_use, following: Vec::new(), entered: BTreeSet::new() };
            walk.resolve(id, &mention.segments);
            for pair in walk.entered.into_iter().filter_map(|target| diverging_ancestors(tree, id, target)) {
                first_mentions.entry(pair).or_insert(mention);
            }
        }
        for ((from, to), mention) in first_mentions {
            let place = format!("{}:{}: `{}`", mention.file.display(), mention.line, mention.segments.join("::"));
            imports.push(Import { from, to, place });
        }
    }
    imports
}

/// The two siblings that hold `one` and `other`, unless one of these holds the other.
fn diverging_ancestors(tree: &ModuleTree, one: ModuleId, other: ModuleId) -> Option<(ModuleId, ModuleId)> {
    tree.ancestry(one).into_iter().zip(tree.ancestry(other)).find(|(one, other)| one != other)
}

/// The resolution of one path.
struct Walk<'a> {
    tree: &'a ModuleTree,
    is_use: bool,
    /// The bindings being followed, by module and index. `use name::name` and mutual globs would loop without it.
    following: Vec<(ModuleId, usize)>,
    /// Every module that the path leads into, directly or through re-exports.
    entered: BTreeSet<ModuleId>,
}

impl Walk<'_> {
    fn resolve(&mut self, at: ModuleId, path: &[String]) {
        let Some((name, rest)) = path.split_first() else { return };
        match name.as_str() {
            "crate" => self.resolve(ROOT, rest),
            "self" => self.resolve(at, rest),
            "super" => self.resolve(self.tree.modules[at].parent.unwrap_or(ROOT), rest),
            _ => self.look_up(at, name, rest),
        }
    }

    fn look_up(&mut self, at: ModuleId, name: &str, rest: &[String]) {
        let module = &self.tree.modules[at];
        let mut is_found = module.scope.defined.contains(name);
        let may_be_module = self.is_use || !rest.is_empty();
        if may_be_module && let Some(&child) = module.children.get(name) {
            self.entered.insert(child);
            if !rest.is_empty() {
                return self.resolve(child, rest);
            }
            // A function may share the module's name, and a `use` takes both.
            is_found = true;
        }
        for (index, binding) in module.scope.bindings.iter().enumerate() {
            if binding.name.as_deref() == Some(name) {
                is_found = true;
                self.follow(at, index, &[&binding.path, rest].concat());
            }
        }
        // Any other name shadows what a glob brings in.
        if is_found {
            return;
        }
        for (index, binding) in module.scope.bindings.iter().enumerate() {
            if binding.name.is_none() {
                self.follow(at, index, &[&binding.path[..], &[name.into()], rest].concat());
            }
        }
    }

    fn follow(&mut self, at: ModuleId, binding: usize, path: &[String]) {
        if !self.following.contains(&(at, binding)) {
            self.following.push((at, binding));
            self.resolve(at, path);
            self.following.pop();
        }
    }
}
