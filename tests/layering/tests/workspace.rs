//! The order in which the workspace's crates and modules may import each other.

use std::path::Path;
use std::process::Command;

use halfbyte_layering::{ModuleTree, check_dependencies, check_order, find_cycles};
use serde_json::Value;

/// A module of core imports only from those before it, and from what `lib.rs` itself defines.
const CORE_ORDER: &[&str] = &[
    "error",
    "random",
    "weights",
    "sampling",
    "image",
    "communicator",
    "kv",
    "graph",
    "step",
    "screen",
    "backend",
    "reference",
    "gpu",
    "checkpoint",
    "conformance",
    "text",
    "models",
    "engine",
    "load",
    "chat",
];

const FOUNDATION: &[&str] = &["halfbyte-core", "halfbyte-shaders"];
const BACKENDS: &[&str] = &["halfbyte-cpu", "halfbyte-cuda", "halfbyte-wgpu"];

/// A crate depends only on earlier layers. Test code and chores come last, so the product cannot depend on them.
const NATIVE_LAYERS: &[&[&str]] = &[
    FOUNDATION,
    BACKENDS,
    &["halfbyte"],
    &["halfbyte-quantize", "halfbyte-server"],
    &["halfbyte-cli"],
    &["halfbyte-python"],
    &["halfbyte-fuzz", "halfbyte-layering", "halfbyte-radv", "halfbyte-simulator", "halfbyte-test-kit"],
    &["halfbyte-stand-in-driver", "xtask"],
];

const WASM: &[&str] = &["halfbyte-wasm", "halfbyte-wasm-grammar"];
/// A browser has no files or threads for the runtime to use.
const WASM_LAYERS: &[&[&str]] = &[FOUNDATION, BACKENDS, WASM];

fn packages() -> Vec<Value> {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    list(&metadata, "packages").to_vec()
}

fn list<'a>(object: &'a Value, field: &str) -> &'a [Value] {
    object[field].as_array().unwrap()
}

fn text<'a>(object: &'a Value, field: &str) -> &'a str {
    object[field].as_str().unwrap()
}

fn modules(target: &Value) -> ModuleTree {
    let tree = ModuleTree::load(Path::new(text(target, "src_path")), |file| std::fs::read_to_string(file).ok());
    tree.unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn no_sibling_modules_form_a_cycle() {
    let mut cycles = Vec::new();
    for package in packages() {
        for target in list(&package, "targets") {
            cycles.extend(find_cycles(&modules(target)));
        }
    }
    assert_none(&cycles);
}

#[test]
fn cores_modules_import_only_from_earlier_ones() {
    let core = packages().into_iter().find(|package| package["name"] == "halfbyte-core").unwrap();
    let library = list(&core, "targets").iter().find(|target| target["name"] == "halfbyte_core").unwrap();
    assert_none(&check_order(&modules(library), CORE_ORDER));
}

#[test]
fn crates_depend_only_on_earlier_layers() {
    let mut faults = Vec::new();
    for package in packages() {
        let name = text(&package, "name");
        let is_checked = |dependency: &&Value| dependency["path"].is_string() && dependency["kind"] != "dev";
        let dependencies = list(&package, "dependencies").iter().filter(is_checked);
        let dependencies = Vec::from_iter(dependencies.map(|dependency| text(dependency, "name")));
        let layers = if WASM.contains(&name) { WASM_LAYERS } else { NATIVE_LAYERS };
        faults.extend(check_dependencies(layers, text(&package, "manifest_path"), name, &dependencies));
    }
    assert_none(&faults);
}
