//! `halfbyte chat`, through a pipe and on a real terminal.

use halfbyte_test_kit::{FRANCE, Halfbyte, PARIS, checkpoint, halfbyte};

fn chat() -> Halfbyte {
    halfbyte("chat", checkpoint("qwen2-awq"))
}

#[test]
fn clear_starts_over_and_exit_leaves() {
    let lines = format!("\u{FEFF}{FRANCE}\r\n\r\n/clear\r\nCount to ten.\r\n/exit\r\n{FRANCE}\r\n");
    assert_eq!(chat().stdin(lines).succeeds().stdout, format!("{PARIS}\n1, 2, 3, 4, 5, 6, 7, 8, 9, 10.\n"));
}

#[test]
fn the_oldest_turns_are_dropped_to_fit_and_a_message_that_cannot_fit_is_refused() {
    let lines = format!("{FRANCE}\n{}\n{FRANCE}\n", "word ".repeat(100));
    let outcome = chat().args(["--session-len=48"]).stdin(lines).succeeds();
    assert_eq!(outcome.stdout, format!("{PARIS}\n{PARIS}\n"));
    assert!(
        outcome.stderr.contains("but the context holds 48") && outcome.stderr.contains("dropped the oldest 1"),
        "{}",
        outcome.stderr
    );
}

#[cfg(unix)]
#[test]
fn on_a_terminal_ctrl_c_stops_only_the_answer_and_lines_can_be_edited_and_recalled() {
    let state = tempfile::tempdir().unwrap();
    let start = |flags: &[&str]| {
        let mut command = chat().args(flags).into_command();
        command.env("XDG_STATE_HOME", state.path()).env("TERM", "xterm");
        rexpect::session::spawn_command(command, Some(60_000)).unwrap()
    };
    let press = |terminal: &mut rexpect::session::PtySession, keys: &str| {
        // The editor switches bracketed paste on as it starts to read a line.
        terminal.exp_string("\x1b[?2004h").unwrap();
        terminal.send(keys).unwrap();
        terminal.flush().unwrap();
    };

    let mut terminal = start(&["--ignore-eos", "--session-len=200000"]);
    // Ctrl-A moves to the start of the line.
    press(&mut terminal, "is the capital of France?\x01What \r");
    terminal.exp_string(PARIS).unwrap();
    terminal.send_control('c').unwrap();
    press(&mut terminal, "\x04");
    terminal.exp_eof().unwrap();
    assert!(format!("{:?}", terminal.process.wait().unwrap()).ends_with(", 0)"));

    let mut terminal = start(&[]);
    press(&mut terminal, "\x1b[A\r");
    terminal.exp_string(PARIS).unwrap();
}
