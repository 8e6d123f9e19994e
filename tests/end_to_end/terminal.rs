//! The binary on a real terminal, in a folder of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use halfbyte_test_kit::Halfbyte;
use rexpect::session::{PtySession, spawn_command};
use serde_json::Value;
use tempfile::TempDir;

/// ECMA-48's "faint", and its return to plain text.
pub const DIM: &str = "\x1b[2m";
pub const PLAIN: &str = "\x1b[0m";
/// The editor switches bracketed paste on as it starts to read a line, and off when it has one.
const READING: &str = "\x1b[?2004h";
const READ: &str = "\x1b[?2004l";

pub struct Terminal {
    session: PtySession,
    folder: TempDir,
}

fn spawn(mut command: Command, folder: &TempDir) -> PtySession {
    for name in ["NO_COLOR", "CLICOLOR", "CLICOLOR_FORCE"] {
        if command.get_envs().all(|(given, _)| given != name) {
            command.env_remove(name);
        }
    }
    command.current_dir(folder).env("XDG_STATE_HOME", folder.path()).env("TERM", "xterm");
    spawn_command(command, Some(60_000)).unwrap()
}

impl Terminal {
    pub fn start(command: Command) -> Self {
        let folder = TempDir::new().unwrap();
        Self { session: spawn(command, &folder), folder }
    }

    /// Starts a chat, and waits for its prompt.
    pub fn chat(chat: Halfbyte) -> Self {
        let mut terminal = Self::start(chat.into_command());
        terminal.wait_for_prompt();
        terminal
    }

    /// Starts another chat in the same folder.
    pub fn restart(&mut self, chat: Halfbyte) {
        self.session = spawn(chat.into_command(), &self.folder);
        self.wait_for_prompt();
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn press(&mut self, keys: &str) {
        self.session.send(keys).unwrap();
        self.session.flush().unwrap();
    }

    pub fn wait_for(&mut self, text: &str) -> String {
        self.session.exp_string(text).unwrap()
    }

    pub fn wait_for_prompt(&mut self) -> String {
        self.wait_for(READING)
    }

    /// All that is shown until the program ends.
    pub fn rest(&mut self) -> String {
        self.session.exp_eof().unwrap()
    }

    /// Types a line, and returns what is shown between it and the next prompt.
    pub fn enter(&mut self, line: &str) -> String {
        self.press(&format!("{line}\r"));
        self.wait_for(READ);
        self.wait_for_prompt()
    }

    /// Stops an answer.
    pub fn interrupt(&mut self) {
        self.session.send_control('c').unwrap();
        self.wait_for_prompt();
    }

    /// Checks that `keys` end the program well.
    pub fn leave_by(&mut self, keys: &str) {
        self.press(keys);
        self.rest();
        assert!(format!("{:?}", self.session.process.wait().unwrap()).ends_with(", 0)"));
    }

    /// The texts of one role in the conversation.
    pub fn said_by(&mut self, role: &str) -> Vec<String> {
        self.enter("/save so-far.json");
        said_by(role, &self.file("so-far.json"))
    }
}

/// The texts of one role in a saved chat.
pub fn said_by(role: &str, file: &Path) -> Vec<String> {
    let saved: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let said = saved["messages"].as_array().unwrap().iter().filter(|message| message["role"] == role);
    said.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}
