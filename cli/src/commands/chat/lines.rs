//! The user's lines, with editing and a history that outlives the program when there is a terminal.

use std::collections::VecDeque;
use std::io::{BufRead, IsTerminal, stdin, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::{console, input};

const HISTORY_LINES: usize = 1000;
/// Opens and closes a text of several lines.
const QUOTES: &str = r#"""""#;

pub struct Lines {
    editor: DefaultEditor,
    history: Option<PathBuf>,
    /// Piped lines that were read ahead.
    unread: VecDeque<String>,
    /// Whether they come from a person, and not from a script.
    pub is_typed: bool,
}

enum Input {
    Line(String),
    CtrlC,
    End,
}

impl Lines {
    /// If `--file` has spent standard input, a person who watches the answers types at the terminal itself.
    pub fn new(is_stdin_spent: bool) -> Result<Self> {
        let reopens_terminal = is_stdin_spent && stdout().is_terminal();
        let is_typed = stdin().is_terminal() || reopens_terminal;
        let behavior = if reopens_terminal { Behavior::PreferTerm } else { Behavior::Stdio };
        let config = Config::builder().max_history_size(HISTORY_LINES)?.behavior(behavior).build();
        let mut editor = DefaultEditor::with_config(config)?;
        let history = if is_typed { history_file() } else { None };
        if let Some(file) = &history {
            // The file is absent on the first run.
            editor.load_history(file).ok();
        }
        // The editor takes only UTF-8, in which no text starts as UTF-16's byte-order marks do.
        let is_utf16 = !is_typed && matches!(stdin().lock().fill_buf(), Ok([0xFE | 0xFF, ..]));
        let decoded = if is_utf16 { input::read_text(input::STDIN, stdin())? } else { String::new() };
        Ok(Self { editor, history, unread: decoded.lines().map(str::to_owned).collect(), is_typed })
    }

    /// `None` at the end of input.
    pub fn next(&mut self) -> Result<Option<String>> {
        Ok(match self.read("> ")? {
            Input::Line(line) => Some(line),
            Input::CtrlC => Some(String::new()),
            Input::End => None,
        })
    }

    /// [`Self::whole`], except that a script's line which closes its own quotes is a message as it stands.
    pub fn message(&mut self, line: &str) -> Result<Option<String>> {
        if !self.is_typed && line.matches(QUOTES).count() > 1 { Ok(Some(line.to_owned())) } else { self.whole(line) }
    }

    /// `first`, or if that opens quotes, all up to the line that ends with them. `None` if the user gives it up.
    pub fn whole(&mut self, first: &str) -> Result<Option<String>> {
        let Some(opened) = opened(first) else { return Ok(Some(first.to_owned())) };
        let mut text = opened.to_owned();
        loop {
            if let Some(closed) = text.trim_end().strip_suffix(QUOTES) {
                return Ok(Some(closed.trim_matches('\n').to_owned()));
            }
            match self.read("... ")? {
                Input::Line(line) => text.extend(["\n", &line]),
                Input::End if !self.is_typed => break,
                Input::CtrlC | Input::End => return Ok(None),
            }
        }
        console::notice(format_args!("{QUOTES} is never closed, so each line is taken by itself"));
        self.unread = text.split('\n').skip(1).map(str::to_owned).collect();
        Ok(Some(first.to_owned()))
    }

    fn read(&mut self, prompt: &str) -> Result<Input> {
        if let Some(line) = self.unread.pop_front() {
            return Ok(Input::Line(line));
        }
        let line = match self.editor.readline(if self.is_typed { prompt } else { "" }) {
            Ok(line) => line.trim_start_matches('\u{FEFF}').to_owned(),
            Err(ReadlineError::Interrupted) => return Ok(Input::CtrlC),
            Err(ReadlineError::Eof) => return Ok(Input::End),
            Err(cause) => return Err(cause).context("standard input: cannot be read as lines of UTF-8"),
        };
        if self.editor.add_history_entry(&line)?
            && let Some(file) = &self.history
        {
            let folder = file.parent().map_or(Ok(()), std::fs::create_dir_all);
            if let Err(cause) = folder.map_err(ReadlineError::from).and_then(|()| self.editor.append_history(file)) {
                console::notice(format_args!("{}: history is not saved: {cause}", file.display()));
                self.history = None;
            }
        }
        Ok(Input::Line(line))
    }
}

/// What follows the quotes that `text` opens. Those that close in the middle of its first line are only a quotation.
fn opened(text: &str) -> Option<&str> {
    let rest = text.trim_start().strip_prefix(QUOTES)?;
    let line = rest.lines().next().unwrap_or_default().trim_end();
    (line.ends_with(QUOTES) || !line.contains(QUOTES)).then_some(rest)
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("halfbyte/history"))
}
