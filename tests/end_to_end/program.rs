//! Runs the binary.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

pub struct Halfbyte(pub Command, Vec<u8>);

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn halfbyte(command: &str, model: impl AsRef<OsStr>) -> Halfbyte {
    let mut program = Command::new(env!("CARGO_BIN_EXE_halfbyte"));
    program.arg(command).arg(model).env("HF_HUB_OFFLINE", "1");
    // Hides any real GPU, so that tests mean the same on every machine.
    program.env("CUDA_VISIBLE_DEVICES", "");
    program.env("WGPU_BACKEND", if std::env::var_os("HALFBYTE_LAVAPIPE").is_some() { "vulkan" } else { "none" });
    Halfbyte(program, Vec::new())
}

impl Halfbyte {
    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.0.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn stdin(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self(self.0, bytes.into())
    }

    pub fn outcome(mut self) -> Outcome {
        let mut child = self.0.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // The program may refuse before it has read everything.
        child.stdin.take().unwrap().write_all(&self.1).ok();
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Outcome { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        let outcome = self.outcome();
        assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
        outcome
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.args(["--json"]).succeeds().stdout).unwrap()
    }

    /// Checks that it exits with `code`, prints no result, and gives an error that holds all of `words`.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) {
        let Outcome { code: found, stdout, stderr } = self.outcome();
        assert_eq!((found, stdout.as_str()), (Some(code), ""), "{stderr}");
        let (_, error) = stderr.split_once("error: ").unwrap();
        assert!(words.iter().all(|word| error.contains(word)), "expected {words:?} in: {error}");
    }
}
