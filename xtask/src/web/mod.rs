//! Builds the npm package and the demo site.

mod payload;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::shell::{Checked, command, conda, target_folder};

const WASM: &str = "wasm32-unknown-unknown";
const SERVER_SCRIPT: &str = "server/page.js";
const DEMO_STATIC: &str = "web/demo/static";
/// A committed copy of [`DEMO_STATIC`], because a crate's package holds only what is in its own folder.
const SERVER_STATIC: &str = "server/static";
const PUBLIC_MODULES: [&str; 9] =
    ["index", "in-worker", "ai-sdk", "cache", "errors", "load", "types", "completion-types", "embedding-types"];
const THREADS_CONFIG: &str = ".cargo/wasm-threads.toml";
/// The package's wasm modules: each one's name, its file as Cargo builds it, and whether it has a worker of its own.
const MODULES: [(&str, &str, bool); 4] = [
    ("engine", "halfbyte_wasm.wasm", true),
    ("doctor", "examples/halfbyte_doctor.wasm", true),
    ("images", "examples/halfbyte_images.wasm", false),
    ("grammar", "halfbyte_wasm_grammar.wasm", false),
];
const UNPACKER: &str = "examples/halfbyte_unpacker.wasm";
/// Each is built alone, so that only the second has core's feature `grammar`.
pub const PACKAGES: [&str; 2] = ["halfbyte-wasm", "halfbyte-wasm-grammar"];
/// How the site's files that load on first use begin.
const OPTIONAL_FILES: [&str; 3] = ["payload-doctor", "payload-grammar", "payload-images"];

/// One of the npm packages' programs, to run in `web`.
pub fn tool(name: &str, words: &str) -> Result<Command> {
    let lock = fs::read("web/package-lock.json")?;
    let stamp = "web/node_modules/.installed-from";
    if !fs::read(stamp).is_ok_and(|installed| installed == lock) {
        command("npm", "ci --no-audit --no-fund --ignore-scripts --loglevel=error").current_dir("web").run()?;
        fs::write(stamp, lock)?;
    }
    let mut tool = command(std::path::absolute("web/node_modules/.bin")?.join(name), words);
    tool.current_dir("web");
    Ok(tool)
}

/// A cargo command for the package's wasm. It rebuilds the standard library, which only that library's own compiler can
/// do, so conda-forge supplies both.
pub fn cargo(verb: &str, package: &str) -> Result<Command> {
    let programs = conda("wasm", "rust=1.95 rust-src=1.95")?.join("bin");
    let others = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([programs].into_iter().chain(std::env::split_paths(&others)))?;
    let mut cargo = command("cargo", &format!("{verb} --locked --package {package} --target {WASM}"));
    cargo.args(["--lib", "--examples", "--config", THREADS_CONFIG]).env("RUSTC_BOOTSTRAP", "1");
    cargo.env("PATH", path).env_remove("RUSTC").env_remove("CARGO");
    // rustup points this at its compiler's library, whose sysroot any rustc of the same version would then take.
    cargo.env_remove("LD_LIBRARY_PATH");
    Ok(cargo)
}

/// Fills `web/dist`.
pub fn package() -> Result<()> {
    for package in PACKAGES {
        cargo("build", package)?.args(["--profile", "wasm"]).run()?;
    }
    let compiled = target_folder()?.join(WASM).join("wasm");
    empty("web/build")?;
    fs::write("web/build/unpacker-wasm.json", payload::prepare_unpacker(&compiled.join(UNPACKER))?.to_string())?;
    let wasms = MODULES.map(|(name, file, _)| payload::prepare(name, &compiled.join(file)));

    empty("web/dist")?;
    for ((name, _, has_worker), wasm) in MODULES.into_iter().zip(wasms) {
        let mut payload = format!("export const wasm = {};\n", wasm?);
        if has_worker {
            let script =
                tool("esbuild", &format!("src/worker/{name}-main.ts --bundle --minify --target=es2022"))?.read()?;
            payload += &format!("export const script = {};\n", json!(script));
        }
        fs::write(format!("web/dist/payload-{name}.js"), payload)?;
    }
    let entries = "src/index.ts src/in-worker.ts src/ai-sdk.ts --bundle --format=esm --target=es2022 --outdir=dist";
    tool("esbuild", entries)?
        .arg("--external:./index.js")
        .args(MODULES.map(|(name, ..)| format!("--external:./payload-{name}.js")))
        .read()?;
    tool("tsc", "--project tsconfig.types.json")?.run()?;
    for module in PUBLIC_MODULES {
        fs::copy(format!("web/build/types/{module}.d.ts"), format!("web/dist/{module}.d.ts"))?;
    }
    fs::copy("LICENSE", "web/dist/LICENSE")?;
    Ok(())
}

/// Fills `web/site`, from the package as it was last built.
pub fn site() -> Result<()> {
    copy_static_files("web/site")?;
    let page = "demo/main.ts --bundle --splitting --format=esm --minify --outdir=site --alias:halfbyte=./dist/index.js";
    tool("esbuild", page)?.read()?;

    let mut names = Vec::new();
    for file in fs::read_dir("web/site")? {
        names.push(file?.file_name().into_string().ok().context("a site file's name is not UTF-8")?);
    }
    names.sort();
    let mut version = DefaultHasher::new();
    for name in &names {
        fs::read(Path::new("web/site").join(name))?.hash(&mut version);
    }
    let is_optional = |name: &&String| OPTIONAL_FILES.iter().any(|start| name.starts_with(start));
    let (optional, needed): (Vec<_>, Vec<_>) = names.iter().partition(is_optional);
    tool("esbuild", "demo/service-worker.ts --bundle --minify --outdir=site")?
        .arg(format!("--define:SITE_FILES={}", json!(needed)))
        .arg(format!("--define:OPTIONAL_FILES={}", json!(optional)))
        .arg(format!("--define:SITE_VERSION=\"{:x}\"", version.finish()))
        .read()
        .map(drop)
}

/// The script of the server's page, which is committed so that a build needs only Rust.
fn server_script() -> Result<String> {
    let script = tool("esbuild", "demo/served.ts --bundle --format=esm --minify")?.read()?;
    Ok(format!("// Made from web/demo/served.ts by `cargo xtask web`.\n{script}"))
}

pub fn build_all() -> Result<()> {
    fs::write(SERVER_SCRIPT, server_script()?)?;
    copy_static_files(SERVER_STATIC)?;
    package()?;
    site()
}

/// Fails unless the committed files of the server's page are what [`build_all`] would write.
pub fn check_server_script() -> Result<()> {
    ensure!(fs::read_to_string(SERVER_SCRIPT)? == server_script()?, "{SERVER_SCRIPT} is stale; run `cargo xtask web`");
    ensure!(
        read_files(SERVER_STATIC)? == read_files(DEMO_STATIC)?,
        "{SERVER_STATIC} differs from {DEMO_STATIC}; edit only the latter, then run `cargo xtask web`"
    );
    Ok(())
}

/// Makes `folder` a copy of [`DEMO_STATIC`].
fn copy_static_files(folder: &str) -> Result<()> {
    empty(folder)?;
    for (name, bytes) in read_files(DEMO_STATIC)? {
        fs::write(Path::new(folder).join(name), bytes)?;
    }
    Ok(())
}

fn read_files(folder: &str) -> Result<BTreeMap<OsString, Vec<u8>>> {
    let mut files = BTreeMap::new();
    for file in fs::read_dir(folder)? {
        let file = file?;
        files.insert(file.file_name(), fs::read(file.path())?);
    }
    Ok(files)
}

/// Builds the site, and serves it on loopback until it is interrupted.
pub fn demo(port: u16) -> Result<()> {
    package()?;
    site()?;
    tool("esbuild", &format!("--servedir=site --serve=127.0.0.1:{port} --watch=forever"))?.run()
}

fn empty(folder: &str) -> Result<()> {
    if Path::new(folder).exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir(folder)?)
}
