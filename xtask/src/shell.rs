//! Runs other programs, and keeps the ones that the chores install.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// A command whose first arguments are the space-separated `words`.
pub fn command(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    // `cargo run` describes this package in variables that some build scripts watch. Passing those on would rebuild
    // the dependencies each time that a chore follows a plain `cargo` command.
    let describes_package = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_package)) {
        command.env_remove(name);
    }
    command
}

pub trait Checked {
    /// Shows the command and its output, and fails if it does.
    fn run(&mut self) -> Result<()>;

    /// The command's standard output. Its standard error shows only if it fails.
    fn read(&mut self) -> Result<String>;
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        let line = describe(self);
        eprintln!("$ {line}");
        let start = std::time::Instant::now();
        let status = self.status().with_context(|| format!("cannot start `{line}`; is it installed?"))?;
        ensure!(status.success(), "`{line}` failed: {status}");
        eprintln!("({:.0} s: {line})", start.elapsed().as_secs_f64());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let line = describe(self);
        let output = self.output().with_context(|| format!("cannot start `{line}`; is it installed?"))?;
        ensure!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// A folder in the user's cache that `make` has filled. It is made again whenever `recipe` changes.
pub fn cached(name: &str, recipe: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache.context("set HOME or XDG_CACHE_HOME")?.join("halfbyte-xtask").join(name);
    let stamp = folder.join("made-from");
    if !fs::read_to_string(&stamp).is_ok_and(|made_from| made_from == recipe) {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        make(&folder)?;
        fs::write(stamp, recipe)?;
    }
    Ok(folder)
}

/// The prefix of an environment with these conda-forge packages.
pub fn conda(name: &str, packages: &str) -> Result<PathBuf> {
    Ok(cached(name, packages, |folder| install_conda(packages, &folder.join("prefix")))?.join("prefix"))
}

/// Makes an environment with these conda-forge packages.
pub fn install_conda(packages: &str, prefix: &Path) -> Result<()> {
    let install = format!("create --yes --quiet --override-channels --channel conda-forge {packages} --prefix");
    command("micromamba", &install).arg(prefix).run()
}

/// Installs the standard library for `target`, unless it is there.
pub fn add_target(target: &str) -> Result<()> {
    let library = command("rustc", "--print target-libdir --target").arg(target).read()?;
    if Path::new(library.trim()).exists() { Ok(()) } else { command("rustup", "target add").arg(target).run() }
}

/// Builds a package, and returns the folder that it is in.
pub fn build_release(package: &str) -> Result<PathBuf> {
    command("cargo", "build --locked --release --package").arg(package).run()?;
    Ok(target_folder()?.join("release"))
}

/// Saves compiling the dependencies again. Our own crates are left out: cargo would take them for those of any commit.
pub fn copy_compiled_dependencies(target: &Path) -> Result<()> {
    fs::create_dir(target)?;
    let parts = [target_folder()?.join("release"), target_folder()?.join("CACHEDIR.TAG")];
    command("cp", "--archive --reflink=auto").args(parts).arg(target).run()?;
    command("cargo", "clean --locked --release --workspace --target-dir").arg(target).run()
}

pub fn target_folder() -> Result<PathBuf> {
    let metadata: serde_json::Value =
        serde_json::from_str(&command("cargo", "metadata --no-deps --format-version 1").read()?)?;
    Ok(metadata["target_directory"].as_str().context("no target directory")?.into())
}

/// The `bin` folder of a Python environment with the pinned tools.
pub fn python_tools() -> Result<PathBuf> {
    const REQUIREMENTS: &str = "xtask/python/requirements.txt";
    let environment = cached("python", &fs::read_to_string(REQUIREMENTS)?, |folder| {
        command("python3", "-m venv").arg(folder).run()?;
        command(folder.join("bin/pip"), "install --quiet --disable-pip-version-check -r").arg(REQUIREMENTS).run()
    })?;
    Ok(environment.join("bin"))
}

/// Installs Debian's `package`, unless there is a `program`.
pub fn debian(program: &str, package: &str) -> Result<()> {
    if command(program, "--version").read().is_ok() {
        return Ok(());
    }
    let advice = || format!("put a `{program}` on the PATH, or on Debian run this once as root");
    command("apt-get", "update -qq").run().with_context(advice)?;
    command("apt-get", "install -qq --yes --no-install-recommends").arg(package).read().with_context(advice).map(drop)
}
