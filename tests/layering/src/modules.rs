//! Follows `mod` declarations from a crate's root file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use syn::punctuated::Punctuated;
use syn::{Expr, ExprLit, Item, Lit, Meta, Token};

use crate::scope::Scope;

/// An index into a [`ModuleTree`].
pub type ModuleId = usize;
pub const ROOT: ModuleId = 0;

pub struct Module {
    pub name: String,
    pub parent: Option<ModuleId>,
    pub children: BTreeMap<String, ModuleId>,
    pub scope: Scope,
}

/// A crate's modules, without those that only tests compile.
pub struct ModuleTree {
    pub(crate) root_file: PathBuf,
    pub(crate) modules: Vec<Module>,
}

type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

impl ModuleTree {
    /// Parses the crate whose root file is `root`. `read` gives a file's text, or `None` if there is no such file.
    pub fn load(root: &Path, read: impl Fn(&Path) -> Option<String>) -> Result<Self, String> {
        let mut tree = Self { root_file: root.into(), modules: Vec::new() };
        tree.push("crate", None);
        tree.add_file(ROOT, root, folder_of(root), &read)?;
        Ok(tree)
    }

    /// The modules from the root down to `module`.
    pub(crate) fn ancestry(&self, module: ModuleId) -> Vec<ModuleId> {
        let mut chain = Vec::from_iter(std::iter::successors(Some(module), |&id| self.modules[id].parent));
        chain.reverse();
        chain
    }

    fn push(&mut self, name: &str, parent: Option<ModuleId>) -> ModuleId {
        let id = self.modules.len();
        let module = Module { name: name.into(), parent, children: BTreeMap::new(), scope: Scope::default() };
        self.modules.push(module);
        if let Some(parent) = parent {
            self.modules[parent].children.insert(name.into(), id);
        }
        id
    }

    /// `folder` is where the files of `module`'s children lie.
    fn add_file(&mut self, module: ModuleId, file: &Path, folder: &Path, read: ReadFile) -> Result<(), String> {
        let text = read(file).ok_or_else(|| format!("cannot read {}", file.display()))?;
        let place = |error: syn::Error| format!("{}:{}: {error}", file.display(), error.span().start().line);
        self.add_items(module, &syn::parse_file(&text).map_err(place)?.items, file, folder, read)
    }

    fn add_items(
        &mut self,
        module: ModuleId,
        items: &[Item],
        file: &Path,
        folder: &Path,
        read: ReadFile,
    ) -> Result<(), String> {
        for child in self.modules[module].scope.read(file, items) {
            // A name that has a file for each of several `cfg`s is one module.
            let name = child.ident.to_string();
            let known = self.modules[module].children.get(&name).copied();
            let id = known.unwrap_or_else(|| self.push(&name, Some(module)));

            let child_folder = folder.join(&name);
            let paths = Vec::from_iter(child.attrs.iter().flat_map(|attribute| explicit_paths(&attribute.meta)));
            if let Some((_, items)) = &child.content {
                self.add_items(id, items, file, &child_folder, read)?;
            } else if paths.is_empty() {
                let flat = child_folder.with_extension("rs");
                let child_file = if read(&flat).is_some() { flat } else { child_folder.join("mod.rs") };
                self.add_file(id, &child_file, &child_folder, read)?;
            } else {
                for child_file in paths.iter().map(|path| folder_of(file).join(path)) {
                    self.add_file(id, &child_file, folder_of(&child_file), read)?;
                }
            }
        }
        Ok(())
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// The files that a `#[path]` names, alone or within a `#[cfg_attr]`.
fn explicit_paths(attribute: &Meta) -> Vec<String> {
    match attribute {
        Meta::NameValue(pair) if pair.path.is_ident("path") => match &pair.value {
            Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => vec![path.value()],
            _ => Vec::new(),
        },
        Meta::List(list) if list.path.is_ident("cfg_attr") => {
            let arguments = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap_or_default();
            arguments.iter().skip(1).flat_map(explicit_paths).collect()
        }
        _ => Vec::new(),
    }
}
