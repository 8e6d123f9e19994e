//! `cargo xtask install-check`: installs halfbyte outside the checkout in each way that a user can, and uses it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::dist::{self, COMPLETIONS};
use crate::listening::Listening;
use crate::old_system::OldSystem;
use crate::shell::{Checked, command, copy_compiled_dependencies};

const CHECKPOINT: &str = "qwen2-awq";

pub fn check() -> Result<()> {
    check_archive()?;
    check_git()
}

/// A folder outside the checkout, with a copy of the checkpoint.
fn new_home() -> Result<TempDir> {
    let home = tempfile::tempdir()?;
    command("cp", "-r").arg(format!("tests/checkpoints/{CHECKPOINT}")).arg(home.path().join("model")).run()?;
    Ok(home)
}

pub fn check_archive() -> Result<()> {
    let archive = dist::archive_path()?;
    ensure!(archive.exists(), "there is no {}; run `cargo xtask dist` first", archive.display());
    let home = new_home()?;
    let home = home.path();
    command("tar", "--extract --file").arg(archive).current_dir(home).run()?;
    let unpacked = home.join(dist::NAME);
    for (shell, file) in COMPLETIONS {
        let script = fs::read_to_string(unpacked.join("completions").join(file))?;
        ensure!(script.contains("cpu-kernels"), "the completions for {shell} lack the flags");
    }
    let binary = unpacked.join("halfbyte");
    smoke_test("from the archive", home, || Command::new(&binary))?;
    let old = OldSystem::install()?;
    let libraries = std::env::join_paths([old.root.join("lib64")].iter().chain(&old.libraries))?;
    smoke_test("from the archive, on the oldest glibc", home, || {
        let mut loader = command(old.root.join("lib64/ld-linux-x86-64.so.2"), "--inhibit-cache --library-path");
        loader.arg(&libraries).arg(&binary);
        loader
    })
}

fn check_git() -> Result<()> {
    let checkout = std::env::current_dir()?;
    let home = new_home()?;
    let home = home.path();
    let target = home.join("target");
    copy_compiled_dependencies(&target)?;
    command("cargo", "install --locked halfbyte-cli --root installed --git")
        .arg(format!("file://{}", checkout.display()))
        .arg("--target-dir")
        .arg(target)
        .current_dir(home)
        .run()?;
    let installed = home.join("installed/bin/halfbyte");
    println!("`cargo install` makes a binary of {:.1} MB", dist::check_size(&installed)? as f64 / 1e6);
    smoke_test("from git", home, || Command::new(&installed))
}

/// Requires every backend to be built in, and upstream's answer from both `run` and `serve`.
fn smoke_test(origin: &str, home: &Path, binary: impl Fn() -> Command) -> Result<()> {
    let halfbyte = |words: &str| {
        let mut halfbyte = binary();
        halfbyte.args(words.split_whitespace()).current_dir(home).env_clear().env("HOME", home);
        halfbyte
    };
    let report: Value = serde_json::from_str(&halfbyte("doctor --json").read()?)?;
    for backend in ["cpu", "cuda", "wgpu"] {
        let ran = report["devices"].as_array().into_iter().flatten().any(|device| device["backend"] == backend);
        ensure!(ran || report["unavailable"][backend].is_string(), "{origin}, halfbyte has no {backend} backend");
    }

    let expected: Value = serde_json::from_slice(&fs::read(format!("tests/checkpoints/expected/{CHECKPOINT}.json"))?)?;
    let messages = &expected["chats"][0]["messages"];
    let answer = &expected["chats"][0]["text"];
    let question = messages[0]["content"].as_str().context("the checkpoint has no expected chat")?;
    let ran = halfbyte("run model --temperature 0").arg(question).read()?;
    ensure!(ran.trim_end() == *answer, "{origin}, `run` answered {ran:?}, not {answer}");

    let server = Listening::start(&mut halfbyte("serve model"))?;
    let served = command("curl", "--silent --show-error --max-time 60 --noproxy * --json")
        .arg(json!({ "model": "model", "messages": messages, "temperature": 0 }).to_string())
        .arg(format!("http://127.0.0.1:{}/v1/chat/completions", server.port))
        .read()?;
    let content = &serde_json::from_str::<Value>(&served)?["choices"][0]["message"]["content"];
    ensure!(content == answer, "{origin}, `serve` answered {served}, not {answer}");
    println!("Installed {origin}, halfbyte runs and serves {CHECKPOINT}");
    Ok(())
}
