//! The checks themselves, on small crates that break each rule.

use std::path::Path;

use halfbyte_layering::{ModuleTree, check_dependencies, check_order, find_cycles};

fn load(files: &[(&str, &str)]) -> Result<ModuleTree, String> {
    let read = |path: &Path| files.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| text.to_string());
    ModuleTree::load(Path::new("lib.rs"), read)
}

/// Whether `low` closes a cycle with `high`, which imports it. `root` is the rest of `lib.rs`.
fn closes_cycle(root: &str, low: &str) -> bool {
    let root = format!("mod low; mod high; {root}");
    let tree =
        load(&[("lib.rs", &root), ("low.rs", low), ("high.rs", "use crate::low::Low; pub struct High;")]).unwrap();
    let has_cycle = !find_cycles(&tree).is_empty();
    assert_eq!(check_order(&tree, &["low", "high"]).is_empty(), !has_cycle, "the two checks disagree");
    has_cycle
}

#[test]
fn every_way_to_name_a_sibling_is_an_import() {
    let cases = [
        ("", "use crate::high::High;"),
        ("", "use crate::high;"),
        ("", "use super::{high::{self as other}};"),
        ("", "use crate::high::*;"),
        ("", "pub use crate::high::High as Other;"),
        ("", "fn f() { use crate::high::High; }"),
        ("", "fn f() -> Vec<crate::high::High> {}"),
        ("", "fn f() { super::high::g(); }"),
        ("", "impl crate::high::Trait for u8 {}"),
        ("", "fn f() { let _ = <u8 as crate::high::Trait>::N; }"),
        ("", "fn f() { assert!(matches!(x, Some(crate::high::High))); }"),
        ("", "fn f() { vec![Low { field: crate::high::High }]; }"),
        ("", "macro_rules! m { () => { $crate::high::g() } }"),
        ("", "macro_rules! m { () => { use $crate::{high::High}; } }"),
        ("", "struct S { #[arg(value_parser = crate::high::g)] field: u8 }"),
        ("", "mod inner { use super::super::high::High; }"),
        ("", "#[cfg(windows)] use crate::high::High;"),
        ("", "#[cfg(not(test))] use crate::high::High;"),
        ("", "#[cfg(any(test, unix))] use crate::high::High;"),
        ("pub use high::High;", "use crate::High;"),
        ("use high::High as Other;", "fn f(_: super::Other) {}"),
        ("use high as other;", "use crate::other::High;"),
        ("pub use high::*;", "use crate::High;"),
        ("pub use high::high;", "fn f() { crate::high() }"),
        ("use high::High;", "use super::*; fn f(_: High) {}"),
        ("", "use super::*; fn f(_: high::High) {}"),
    ];
    for (root, low) in cases {
        assert!(closes_cycle(root, low), "{root} {low}");
    }
}

#[test]
fn tests_docs_and_the_parents_own_items_are_not_imports() {
    let cases = [
        ("", "#[cfg(test)] mod tests { use crate::high::High; }"),
        ("", "#[cfg(test)] mod in_a_file_that_is_not_read;"),
        ("", "#[cfg(all(unix, test))] use crate::high::High;"),
        ("", "#[test] fn f() { crate::high::g() }"),
        ("", "impl Low { #[cfg(test)] fn f() { crate::high::g() } }"),
        ("", "/// See [`crate::high::High`].\nfn f() { println!(\"crate::high::High\") }"),
        ("pub struct Shared(high::High);", "use crate::Shared;"),
        ("fn high() {}", "fn f() { super::high() }"),
        ("use high::High;", "use super::*; struct High; fn f(high: High) { drop(high) }"),
        ("pub use low::*;", "use super::*; fn f(_: Vec<u8>) {}"),
        ("", "use other_crate::high::High; use ::high::Other; use name::name;"),
    ];
    for (root, low) in cases {
        assert!(!closes_cycle(root, low), "{root} {low}");
    }
}

#[test]
fn a_nested_cycle_is_reported_once_with_its_files_and_imports() {
    let tree = load(&[
        ("lib.rs", "mod outer;"),
        ("outer/mod.rs", "mod a; mod b; mod c; mod bystander; pub use a::A;"),
        ("outer/a.rs", "use super::b::B;"),
        ("outer/b.rs", "mod deep;"),
        ("outer/b/deep.rs", "\nfn f() { crate::outer::c::g() }"),
        ("outer/c.rs", "use super::A; fn g(_: A) {}"),
        ("outer/bystander.rs", "use super::A;"),
    ]);
    let expected = [
        "import cycle in `crate::outer`: a → b → c → a",
        "  a → b at outer/a.rs:1: `super::b::B`",
        "  b → c at outer/b/deep.rs:2: `crate::outer::c::g`",
        "  c → a at outer/c.rs:1: `super::A`",
    ];
    let cycles = find_cycles(&tree.unwrap());
    assert_eq!(Vec::from_iter(cycles.iter().map(|cycle| cycle.replace('\\', "/"))), [expected.join("\n")]);
}

#[test]
fn every_platforms_file_of_a_module_is_read() {
    let root = r#"mod a { use crate::b; } #[cfg_attr(unix, path = "u.rs")] #[cfg_attr(windows, path = "w.rs")] mod b;"#;
    let cycles = find_cycles(&load(&[("lib.rs", root), ("u.rs", ""), ("w.rs", "use crate::a;")]).unwrap());
    assert!(cycles[0].ends_with("b → a at w.rs:1: `crate::a`"), "{cycles:?}");
}

#[test]
fn a_diamond_is_no_cycle() {
    let root = "mod top { use crate::{left, right}; } mod left { use crate::base; } mod right { use crate::base; }
        mod base {}";
    assert!(find_cycles(&load(&[("lib.rs", root)]).unwrap()).is_empty());
}

#[test]
fn an_import_from_later_in_the_order_or_an_unlisted_module_is_reported() {
    let tree = load(&[("lib.rs", "mod a; mod b {} mod new {}"), ("a.rs", "use crate::b::B;")]).unwrap();
    assert!(check_order(&tree, &["b", "a", "new"]).is_empty());
    let expected = [
        "lib.rs: module `new` has no place in the import order",
        "a.rs:1: `crate::b::B`: `a` may not import `b`, which comes later",
    ];
    assert_eq!(check_order(&tree, &["a", "b"]), expected);
}

#[test]
fn code_that_cannot_be_checked_is_an_error() {
    for (root, words) in [("mod gone;", "cannot read gone"), ("\nfn f", "lib.rs:")] {
        let error = load(&[("lib.rs", root)]).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_crate_may_use_only_earlier_layers() {
    let layers: &[&[&str]] = &[&["core"], &["cpu", "gpu"], &["cli"]];
    let check = |package, dependencies| check_dependencies(layers, "Cargo.toml", package, dependencies);
    assert!(check("cli", &["core", "gpu"]).is_empty());
    assert_eq!(check("cpu", &["core", "gpu"]), [r#"Cargo.toml: `cpu` may not use `gpu`, only ["core"]"#]);
    assert_eq!(check("core", &["cli", "unlisted"]).len(), 2);
    assert_eq!(check("new", &[]), ["Cargo.toml: `new` has no place in the order of crates"]);
}
