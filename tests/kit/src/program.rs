//! Runs the binary.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// A run of the binary, not yet started.
pub struct Halfbyte {
    command: Command,
    stdin: Vec<u8>,
}

/// How a run ended.
pub struct Outcome {
    /// The exit code, unless a signal ended the run.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// The binary's path. Cargo sets the variable when it runs a test of `halfbyte-cli`.
pub fn binary() -> OsString {
    std::env::var_os("CARGO_BIN_EXE_halfbyte").expect("run this test with `cargo test`, or set CARGO_BIN_EXE_halfbyte")
}

/// `halfbyte <subcommand> <model>`, offline.
pub fn halfbyte(subcommand: &str, model: impl AsRef<OsStr>) -> Halfbyte {
    let mut command = Command::new(binary());
    command.arg(subcommand).arg(model).env("HF_HUB_OFFLINE", "1");
    // Hides any real GPU, so that tests mean the same on every machine.
    command.env("CUDA_VISIBLE_DEVICES", "");
    command.env("WGPU_BACKEND", if std::env::var_os("HALFBYTE_LAVAPIPE").is_some() { "vulkan" } else { "none" });
    Halfbyte { command, stdin: Vec::new() }
}

impl Halfbyte {
    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets what is piped to standard input.
    pub fn stdin(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { stdin: bytes.into(), ..self }
    }

    /// The bare command, for a test that connects its own pipes or terminal.
    pub fn into_command(self) -> Command {
        self.command
    }

    /// Runs to the end, and checks only that the program did not panic.
    pub fn outcome(mut self) -> Outcome {
        let stdin = if self.stdin.is_empty() { Stdio::null() } else { Stdio::piped() };
        let mut child = self.command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        if let Some(mut pipe) = child.stdin.take() {
            // The program may refuse before it has read everything.
            pipe.write_all(&self.stdin).ok();
        }
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Outcome { code: output.status.code(), stdout, stderr }
    }

    /// Checks that the program exits with 0.
    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        let outcome = self.outcome();
        assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
        outcome
    }

    /// Runs with `--json`, checks for success, and parses the output.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.args(["--json"]).succeeds().stdout).unwrap()
    }

    /// Checks that the program exits with `code`, prints no result, and gives an error that holds all of `words`.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) {
        let Outcome { code: found, stdout, stderr } = self.outcome();
        assert_eq!((found, stdout.as_str()), (Some(code), ""), "{stderr}");
        let (_, error) = stderr.split_once("error: ").unwrap();
        assert!(words.iter().all(|word| error.contains(word)), "expected {words:?} in: {error}");
    }
}
