//! Reads the names that one module defines, imports and mentions.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, Spacing, Span, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Ident, ImplItem, Item, ItemMod, Meta, Token, UseTree};

/// A path as the source spells it.
pub struct Mention {
    pub segments: Vec<String>,
    pub file: PathBuf,
    pub line: usize,
    /// Only a `use` can name a module. Any other path that ends in a module's name means a function or a variable.
    pub is_use: bool,
}

/// What a `use` brings into scope.
pub struct Binding {
    /// `None` for a glob.
    pub name: Option<String>,
    pub path: Vec<String>,
}

/// One module's names. Those inside its functions count as the module's own.
#[derive(Default)]
pub struct Scope {
    pub defined: HashSet<String>,
    pub bindings: Vec<Binding>,
    pub mentions: Vec<Mention>,
}

impl Scope {
    /// Takes in `items` of `file`, and returns the child modules that they declare.
    pub fn read<'a>(&mut self, file: &Path, items: &'a [Item]) -> Vec<&'a ItemMod> {
        let mut reader = Reader { scope: self, file, children: Vec::new() };
        for item in items {
            reader.visit_item(item);
        }
        reader.children
    }
}

struct Reader<'scope, 'ast> {
    scope: &'scope mut Scope,
    file: &'scope Path,
    children: Vec<&'ast ItemMod>,
}

impl Reader<'_, '_> {
    fn add_use(&mut self, mut path: Vec<String>, tree: &UseTree) {
        let (name, span) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree);
                }
                return;
            }
            UseTree::Name(leaf) => {
                push_unless_self(&mut path, &leaf.ident);
                (path.last().cloned(), leaf.ident.span())
            }
            UseTree::Rename(leaf) => {
                push_unless_self(&mut path, &leaf.ident);
                (Some(leaf.rename.to_string()), leaf.ident.span())
            }
            UseTree::Glob(glob) => (None, glob.star_token.span),
        };
        self.mention(path.clone(), span, true);
        self.scope.bindings.push(Binding { name, path });
    }

    fn add_path<'a>(&mut self, segments: impl Iterator<Item = &'a Ident>) {
        let segments = Vec::from_iter(segments);
        let Some(first) = segments.first() else { return };
        let span = first.span();
        self.mention(segments.into_iter().map(Ident::to_string).collect(), span, false);
    }

    fn mention(&mut self, segments: Vec<String>, span: Span, is_use: bool) {
        self.scope.mentions.push(Mention { segments, file: self.file.into(), line: span.start().line, is_use });
    }

    /// Finds paths among the tokens of a macro or an attribute, whose grammar is unknown.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let mut path = Vec::new();
        for (index, token) in tokens.iter().enumerate() {
            let continues_path = ends_with_path_separator(&tokens[..index]);
            match token {
                TokenTree::Ident(name) => {
                    if !continues_path {
                        self.add_path(path.drain(..));
                    }
                    path.push(name);
                }
                TokenTree::Group(group) if continues_path && group.delimiter() == Delimiter::Brace => {
                    if let Ok(tree) = syn::parse2(token.clone().into()) {
                        self.add_use(path.drain(..).map(Ident::to_string).collect(), &tree);
                    }
                }
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
        }
        self.add_path(path.into_iter());
    }
}

fn push_unless_self(path: &mut Vec<String>, name: &Ident) {
    if name != "self" {
        path.push(name.to_string());
    }
}

fn ends_with_path_separator(tokens: &[TokenTree]) -> bool {
    let [.., TokenTree::Punct(first), TokenTree::Punct(second)] = tokens else { return false };
    first.as_char() == ':' && first.spacing() == Spacing::Joint && second.as_char() == ':'
}

/// Whether the attributes hold `#[test]`, or a `cfg` that only a test build meets.
fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let is_cfg = attribute.path().is_ident("cfg");
        attribute.path().is_ident("test") || (is_cfg && attribute.parse_args().is_ok_and(|cfg| needs_test(&cfg)))
    })
}

fn needs_test(cfg: &Meta) -> bool {
    match cfg {
        Meta::List(all) if all.path.is_ident("all") => {
            let terms = all.parse_args_with(syn::punctuated::Punctuated::<Meta, Token![,]>::parse_terminated);
            terms.is_ok_and(|terms| terms.iter().any(needs_test))
        }
        other => other.path().is_ident("test"),
    }
}

/// An item's attributes, and its name if it has one.
fn describe(item: &Item) -> (&[Attribute], Option<&Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Impl(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

impl<'ast> Visit<'ast> for Reader<'_, 'ast> {
    fn visit_item(&mut self, item: &'ast Item) {
        let (attributes, name) = describe(item);
        if is_test_only(attributes) {
            return;
        }
        self.scope.defined.extend(name.map(Ident::to_string));
        match item {
            Item::Mod(child) => self.children.push(child),
            Item::Use(import) if import.leading_colon.is_none() => self.add_use(Vec::new(), &import.tree),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test_only(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        if path.leading_colon.is_none() {
            self.add_path(path.segments.iter().map(|segment| &segment.ident));
        }
        visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &'ast TokenStream) {
        self.add_tokens(tokens.clone());
    }

    /// `pub(in crate::text)` imports nothing.
    fn visit_visibility(&mut self, _: &'ast syn::Visibility) {}
}
