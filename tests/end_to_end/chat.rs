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
fn a_scripts_lines_go_to_the_model_unless_they_are_exactly_a_command() {
    use crate::terminal::said_by;

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("chat.json");
    let data = ["/hlep", "/clear the table", "/save", r#""""Hi""""#, r#""""never closed"#, "  last"];
    let script = format!("/SYSTEM Hi\n\"\"\"a\n/bye\n\"\"\"\n{}\n/save {}\n", data.join("\n"), file.display());
    chat().args(["--max-tokens=1"]).stdin(script).succeeds();
    assert_eq!(said_by("user", &file), [&["a\n/bye"], &data[..]].concat());
    assert_eq!(said_by("system", &file), ["Hi"]);
}

#[test]
fn a_script_may_be_in_utf_16() {
    let script = format!("\u{FEFF}{FRANCE}\r\n/bye\r\n{FRANCE}\r\n");
    let bytes = Vec::from_iter(script.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(chat().stdin(bytes).succeeds().stdout, format!("{PARIS}\n"));
}

#[test]
fn a_piped_file_with_nobody_to_type_is_the_one_message_and_must_fit() {
    assert_eq!(chat().args(["--file=-"]).stdin(FRANCE).succeeds().stdout, format!("{PARIS}\n"));
    chat().args(["--file=-", "--session-len=48"]).stdin("word ".repeat(100)).fails(1, &["--file", "holds 48"]);
}

#[test]
fn an_answer_that_fails_its_schema_is_an_error_and_the_chat_goes_on() {
    let schema = r#"{
        "type": "array", "items": {"type": "string", "pattern": "^a$"},
        "minItems": 2, "maxItems": 2, "uniqueItems": true
    }"#;
    let outcome = chat().args(["--json-schema", schema]).stdin("Hi\nHi\n").succeeds();
    assert_eq!(outcome.stderr.matches("against `uniqueItems`").count(), 2, "{}", outcome.stderr);
    assert_eq!(outcome.stdout.lines().count(), 2);
}

#[cfg(unix)]
mod on_a_terminal {
    use std::process::Command;

    use super::*;
    use crate::terminal::{DIM, Terminal};

    #[test]
    fn ctrl_c_stops_only_the_answer_and_lines_can_be_edited_and_recalled() {
        let mut terminal = Terminal::chat(chat().args(["--ignore-eos", "--session-len=200000"]));
        // Ctrl-A moves to the start of the line.
        terminal.press("is the capital of France?\x01What \r");
        terminal.wait_for(PARIS);
        terminal.interrupt();
        terminal.leave_by("\x04");

        terminal.restart(chat());
        assert!(terminal.enter("\x1b[A").contains(PARIS));
    }

    #[test]
    fn help_lists_the_commands_and_three_of_them_leave() {
        for word in ["/bye\r", "/QUIT\r", "/Exit\r"] {
            let mut terminal = Terminal::chat(chat().args(["--quiet"]));
            let help = terminal.enter("/Help");
            let listed = ["/system", "/image", "/save", "/load", "/clear", "/help", "/bye", "/quit", r#"""""#];
            assert!(listed.iter().all(|command| help.contains(command)), "{help}");
            terminal.leave_by(word);
        }
    }

    #[test]
    fn a_mistyped_command_gets_a_hint_and_a_path_goes_to_the_model() {
        let mut terminal = Terminal::chat(chat().args(["--max-tokens=1"]));
        let hints = [
            ("/hlep", "try /help"),
            ("/set nohistory", "/help lists"),
            ("/save", "needs a file"),
            ("/bye now", "alone"),
        ];
        for (line, hint) in hints {
            let shown = terminal.enter(line);
            assert!(shown.contains(hint), "{shown}");
        }
        let messages = ["/etc/hosts is what?", "/usr is what?", "/no_think Hi", "/think Hi"];
        for line in messages.into_iter().chain([r#""""/hlep""""#]) {
            terminal.enter(line);
        }
        assert_eq!(terminal.said_by("user"), [&messages[..], &["/hlep"]].concat());
    }

    #[test]
    fn quotes_hold_several_lines_typed_or_pasted_and_ctrl_c_gives_them_up() {
        let mut terminal = Terminal::chat(chat().args(["--max-tokens=1"]));
        for line in [r#""""One,"#, "", "/bye", r#"  two.""""#, r#""""Lost."#] {
            terminal.enter(line);
        }
        terminal.press("\x03");
        terminal.wait_for_prompt();
        terminal.enter("\"\"\"\x1b[200~\ndef f():\n    \"\"\"Doc.\"\"\" # one\n\x1b[201~");
        terminal.enter(r#"""""#);
        terminal.enter(r#""""Doc.""" is what?"#);
        let sent = ["One,\n\n/bye\n  two.", "def f():\n    \"\"\"Doc.\"\"\" # one", r#""""Doc.""" is what?"#];
        assert_eq!(terminal.said_by("user"), sent);
    }

    #[test]
    fn the_system_message_is_shown_set_and_removed() {
        let mut terminal = Terminal::chat(chat().args(["--system=Be long.", "--stats"]));
        assert!(terminal.enter("/system").contains("Be long."));
        terminal.enter("/system Be brief.");
        let by_flag = halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE, "--system=Be brief."]).json();
        let length = by_flag["prompt_ids"].as_array().unwrap().len();
        assert!(terminal.enter(FRANCE).contains(&format!("prompt: {length} tokens")));

        for line in [r#"/system """One,"#, r#"two.""""#, "/clear"] {
            terminal.enter(line);
        }
        assert_eq!(terminal.said_by("system"), ["One,\ntwo."]);
        terminal.enter(r#"/system """""""#);
        assert!(terminal.said_by("system").is_empty());

        terminal.restart(chat().args(["--raw"]));
        assert!(terminal.enter("/system Be brief.").contains("error: raw text has no place"));
    }

    #[test]
    fn a_piped_file_goes_with_the_first_typed_message_only() {
        let direct = chat().args(["--file=-", "--max-tokens=1"]).into_command();
        let mut piped = Command::new("sh");
        piped.args(["-c", r#"echo Notes. | "$@""#, "sh"]).arg(direct.get_program()).args(direct.get_args());
        piped.envs(direct.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let mut terminal = Terminal::start(piped);
        terminal.wait_for_prompt();
        assert!(terminal.enter("One?").contains("cut at --max-tokens 1"));
        terminal.enter("Two?");
        assert_eq!(terminal.said_by("user"), ["Notes.\n\nOne?", "Two?"]);
    }

    #[test]
    fn thinking_is_dim_or_switched_off_and_a_schema_holds_each_answer() {
        let thinker = || halfbyte("chat", checkpoint("qwen3-awq"));
        let mut terminal = Terminal::chat(thinker());
        assert!(terminal.enter(FRANCE).contains(&format!("{DIM}</think>")));
        assert_eq!(terminal.said_by("assistant"), [format!("<think>\nThat is Paris.\n</think>\n\n{PARIS}")]);

        terminal.restart(thinker().args(["--no-thinking", r#"--json-schema={"const": "yes"}"#]));
        let shown = terminal.enter(FRANCE) + &terminal.enter(FRANCE);
        assert!(!shown.contains(DIM) && shown.matches(r#""yes""#).count() == 2, "{shown}");
    }
}
