//! Measures the release binary from outside, as a user would run it.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Checked, command};

/// The binary with a model and the flags that load it.
#[derive(Clone)]
pub struct Ours {
    pub binary: PathBuf,
    pub model: OsString,
    pub flags: Vec<OsString>,
    pub environment: Vec<(&'static str, OsString)>,
}

pub struct Answer {
    /// From starting the process to its first byte of text.
    pub first_token_seconds: f64,
    pub last_token_seconds: f64,
    pub peak_bytes: u64,
    pub text: Vec<u8>,
}

impl Ours {
    pub fn on_cpu(binary: &Path, model: impl Into<OsString>, threads: usize) -> Self {
        let bare = Self { binary: binary.into(), model: model.into(), flags: Vec::new(), environment: Vec::new() };
        bare.with(["--backend", "cpu", "--threads", &threads.to_string()])
    }

    /// The same with more flags, a word each.
    pub fn with(&self, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let mut extended = self.clone();
        extended.flags.extend(flags.into_iter().map(Into::into));
        extended
    }

    fn command(&self, name: &str, flags: &str) -> Command {
        let mut command = command(&self.binary, name);
        command.arg(&self.model).args(&self.flags).args(flags.split_whitespace());
        command.envs(self.environment.clone());
        command
    }

    pub fn json(&self, name: &str, flags: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.command(name, flags).arg("--json").read()?)?)
    }

    pub fn bench_prompt(&self, prompt: &str, flags: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.command("bench", flags).args(["--json", "--prompt", prompt]).read()?)?)
    }

    /// Runs a real request, tokenizer and all.
    pub fn answer(&self, prompt: &str, flags: &str) -> Result<Answer> {
        let start = Instant::now();
        let mut child = self.command("run", flags).arg(prompt).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut stdout = child.stdout.take().context("no output")?;
        let mut first_token_seconds = None;
        let mut peak_bytes = None;
        let mut text = Vec::new();
        let mut piece = [0; 4096];
        let mut last_token_seconds = 0.0;
        while let length @ 1.. = stdout.read(&mut piece)? {
            text.extend(&piece[..length]);
            last_token_seconds = start.elapsed().as_secs_f64();
            first_token_seconds.get_or_insert(last_token_seconds);
            // The peak vanishes from /proc when the process ends, so it is read after each token.
            peak_bytes = peak_resident_bytes(child.id()).or(peak_bytes);
        }
        ensure!(child.wait()?.success(), "`halfbyte run` failed");
        let (first_token_seconds, peak_bytes) = first_token_seconds.zip(peak_bytes).context("there was no answer")?;
        Ok(Answer { first_token_seconds, last_token_seconds, peak_bytes, text })
    }
}

fn peak_resident_bytes(process: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with("VmHWM:"))?;
    Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? * 1024)
}
