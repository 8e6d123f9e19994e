//! Tells the chat's commands from its messages.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    System,
    Image,
    Save,
    Load,
    Clear,
    Help,
    Leave,
}

/// Each command's names, its argument, which is optional in brackets, and its help.
const COMMANDS: [(Command, &[&str], &str, &str); 7] = [
    (Command::System, &["/system"], "[TEXT]", "Set the system message, or show it"),
    (Command::Image, &["/image"], "FILE", "Add an image to the next message"),
    (Command::Save, &["/save"], "FILE", "Save the conversation"),
    (Command::Load, &["/load"], "FILE", "Go on with a saved conversation"),
    (Command::Clear, &["/clear"], "", "Start over, with the same system message"),
    (Command::Help, &["/help", "/?"], "", "Show this list"),
    (Command::Leave, &["/bye", "/exit", "/quit"], "", "Leave, as Ctrl-D does"),
];
/// Qwen3 reads these in a message.
const MODELS_SWITCHES: [&str; 2] = ["/think", "/no_think"];
/// The most edits between a slip and the command that is suggested for it.
const MAX_SLIP: usize = 2;
const HOW_TO_SEND: &str = r#"to send the line as it is, put it between """ and """"#;

#[derive(Debug, PartialEq, Eq)]
pub enum Line<'a> {
    /// With its argument, which may be empty.
    Command(Command, &'a str),
    /// It looks like a command and is none. The text says what to type.
    Mistake(String),
    Message,
}

pub fn parse(line: &str) -> Line<'_> {
    let line = line.trim();
    let (word, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let name = word.to_ascii_lowercase();
    match COMMANDS.iter().find(|(_, names, ..)| names.contains(&name.as_str())) {
        Some((_, _, "", _)) if !argument.is_empty() => Line::Mistake(format!("{name} stands alone; {HOW_TO_SEND}")),
        Some((_, _, "FILE", _)) if argument.is_empty() => Line::Mistake(format!("{name} needs a file: {name} FILE")),
        Some((command, ..)) => Line::Command(*command, argument.trim_start()),
        None if looks_like_command(word) && !MODELS_SWITCHES.contains(&name.as_str()) => {
            let guess = nearest(&name).map_or("/help lists them".into(), |known| format!("try {known}"));
            Line::Mistake(format!("{word} is not a command: {guess}; {HOW_TO_SEND}"))
        }
        None => Line::Message,
    }
}

/// A slash and a word, unless that is a path, as `/tmp` is.
fn looks_like_command(word: &str) -> bool {
    let is_word = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphabetic());
    word.strip_prefix('/').is_some_and(is_word) && !Path::new(word).exists()
}

fn nearest(name: &str) -> Option<&'static str> {
    let names = COMMANDS.iter().flat_map(|(_, names, ..)| *names);
    let (edits, known) = names.map(|known| (strsim::osa_distance(name, known), *known)).min()?;
    // Two edits would turn any very short word into another.
    (edits <= MAX_SLIP.min(name.len() / 3)).then_some(known)
}

pub fn help() -> String {
    let commands = COMMANDS.map(|(_, names, argument, help)| (format!("{} {argument}", names.join(", ")), help));
    let others = [(r#"""""#.into(), "Begin or end a text of several lines"), ("Ctrl-C".into(), "Stop an answer")];
    Vec::from_iter(commands.into_iter().chain(others).map(|(usage, help)| format!("  {usage:20}{help}"))).join("\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_argument_comes_through_as_it_was_typed(
            name in "/[sS][aA][vV][eE]", gap in "[ \t]{1,3}", file in r"\S(.*\S)?"
        ) {
            let line = format!("{gap}{name}{gap}{file}{gap}");
            prop_assert_eq!(parse(&line), Line::Command(Command::Save, &file));
        }

        #[test]
        fn prose_and_paths_are_messages(line in r"[^/\s].*|/(save|help|[a-z]*)[/.].*") {
            prop_assert_eq!(parse(&line), Line::Message);
        }
    }
}
