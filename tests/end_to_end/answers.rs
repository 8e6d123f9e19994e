//! What `run` takes into a prompt, and how it shows an answer. `chat` shares most of both.

use std::fs;
use std::io::{Write, pipe, read_to_string};
use std::process::Stdio;

use halfbyte_test_kit::{Altered, Expected, FRANCE, Halfbyte, PARIS, checkpoint, halfbyte};
use serde_json::{Value, json};

const CITY: &str = r#"{
    "type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"], "additionalProperties": false
}"#;

fn run() -> Halfbyte {
    halfbyte("run", checkpoint("qwen2-awq"))
}

fn thinker() -> Halfbyte {
    halfbyte("run", checkpoint("qwen3-awq")).args([FRANCE])
}

fn prompt_ids(run: Halfbyte) -> Value {
    run.args(["--max-tokens=1"]).json()["prompt_ids"].take()
}

#[test]
fn files_come_before_the_prompt_however_they_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my notes");
    let with_file = || run().args(["--file"]).args([&path]);
    let windows = "\u{FEFF}Zürich,\r\nthen Rome.\r\n";
    let whole = prompt_ids(run().args(["Zürich,\nthen Rome.\n\nPiped.\n\nSummarize"]));
    for bytes in [windows.into(), Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(prompt_ids(with_file().args(["--file", "-", "Summarize"]).stdin("Piped.\n")), whole);
    }
    assert_eq!(prompt_ids(with_file().stdin("Piped.\n\nSummarize\n")), whole);
    assert_eq!(prompt_ids(with_file()), prompt_ids(run().args(["Zürich,\nthen Rome."])));
    let raw = prompt_ids(run().args(["--raw", "Zürich,\r\nthen Rome.\r\nAnd"]));
    assert_eq!(prompt_ids(with_file().args(["--raw", "And"])), raw);
}

#[test]
fn a_file_that_is_no_text_is_refused_and_an_empty_one_noted() {
    run().args(["Hi", "--file=absent.txt"]).fails(1, &["absent.txt", "cannot be read"]);
    run().args(["Hi", "--file"]).args([checkpoint("images/tall.png")]).fails(1, &["tall.png", "not UTF-8"]);
    run().args(["Hi", "--file=-"]).stdin("H\0i\0").fails(1, &["standard input", "NUL"]);
    run().args(["--file=-"]).fails(2, &["the prompt is empty"]);
    assert!(run().args([FRANCE, "--file=-"]).succeeds().stderr.contains("standard input is empty"));
}

#[test]
fn piped_text_beside_a_prompt_gets_a_notice_and_is_neither_read_nor_waited_for() {
    let stderr = |stdin: Stdio| {
        let output = run().args([FRANCE]).into_command().stdin(stdin).output().unwrap();
        assert_eq!(output.stdout, format!("{PARIS}\n").as_bytes());
        String::from_utf8(output.stderr).unwrap()
    };
    let (reader, mut writer) = pipe().unwrap();
    for notes in ["", "My notes."] {
        writer.write_all(notes.as_bytes()).unwrap();
        let said = stderr(reader.try_clone().unwrap().into());
        assert!(said.contains("standard input is not read") && said.contains("--file -"), "{said}");
    }
    drop(writer);
    assert_eq!(read_to_string(reader).unwrap(), "My notes.");

    assert!(stderr(fs::File::open(checkpoint("qwen2-awq/config.json")).unwrap().into()).contains("--file -"));
    assert!(cfg!(not(unix)) || !stderr(Stdio::null()).contains("--file"));
    assert!(!run().args(["Hi", "--file=-", "--max-tokens=1"]).stdin("Notes.").succeeds().stderr.contains("--file"));
}

#[test]
fn under_a_schema_a_pipe_gets_only_the_json() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{FEFF}{CITY}\r\n")).unwrap();
    let outputs = [
        thinker().args(["--json-schema", CITY]).succeeds().stdout,
        thinker().args(["--json-schema"]).args([file.path()]).json()["text"].as_str().unwrap().to_owned(),
        run().args([FRANCE, "--raw", "--json-schema", CITY]).succeeds().stdout,
    ];
    for output in outputs {
        assert_eq!(serde_json::from_str::<Value>(&output).unwrap(), json!({ "city": "Paris" }));
    }
}

#[test]
fn a_faulty_schema_is_refused_before_the_weights_are_sought() {
    let no_weights = Altered::of("qwen2-awq").without("model.safetensors");
    let file = no_weights.home.path().join("city.json");
    let deep = r#"{"items": "#.repeat(60) + "{}" + &"}".repeat(60);
    let cases = [
        (r#"{"type": "object",}"#, "line 1 column 19"),
        ("[1]", "give a JSON schema"),
        (r#"{"type": "thing"}"#, "type"),
        (r##"{"$ref": "#/$defs/absent"}"##, "$ref"),
        (r#"{"type": "integer", "minimum": 2, "maximum": 1}"#, "cannot be enforced"),
        (r#"{"name": "city", "schema": {"type": "object"}}"#, "inside `schema`"),
        (&deep, "48 levels"),
    ];
    for (schema, fault) in cases {
        fs::write(&file, schema).unwrap();
        halfbyte("run", &no_weights.path).args(["Hi", "--json-schema", schema]).fails(1, &["--json-schema", fault]);
        halfbyte("chat", &no_weights.path).args(["--json-schema"]).args([&file]).fails(1, &["city.json", fault]);
    }
    run().args(["Hi", "--json-schema=absent.json"]).fails(1, &["absent.json"]);
    run().args(["Hi", "--json-schema={}", "--ignore-eos"]).fails(2, &["--ignore-eos"]);
}

#[test]
fn thinking_reaches_a_pipe_as_it_was_written_unless_it_is_switched_off() {
    let upstream = Expected::of("qwen3-awq").chats;
    assert_eq!(thinker().env("CLICOLOR_FORCE", "1").succeeds().stdout, format!("{}\n", upstream[0].text));
    assert_eq!(thinker().args(["--stop=Paris"]).json()["text"], "<think>\nThat is ");

    let outcome = thinker().args(["--no-thinking"]).succeeds();
    assert_eq!(outcome.stdout, format!("{}\n", upstream[1].text));
    assert!(!outcome.stderr.contains("--no-thinking"));
    assert!(run().args([FRANCE, "--no-thinking"]).succeeds().stderr.contains("--no-thinking changes nothing"));
}

#[test]
fn a_cut_answer_says_what_cut_it() {
    let cases: [(&[&str], _); 4] = [
        (&["--max-tokens=2"], Some("at --max-tokens 2")),
        (&["--ignore-eos", "--session-len=64", "--max-tokens=100"], Some("at the end of the context, 64 tokens")),
        (&["--json-schema", CITY, "--stop=Paris"], Some("by --stop before its JSON was whole")),
        (&["--max-tokens=100"], None),
    ];
    for (flags, cause) in cases {
        let stderr = run().args([FRANCE]).args(flags).succeeds().stderr;
        assert_eq!(stderr.lines().find_map(|line| line.strip_prefix("note: the answer was cut ")), cause);
    }
}

#[test]
fn quiet_leaves_the_answer_errors_and_the_stats_that_were_asked_for() {
    let noisy = [FRANCE, "--no-thinking", "--max-tokens=2"];
    let outcome = run().args(noisy).args(["-q"]).stdin("Notes.").succeeds();
    assert_eq!((outcome.stdout, outcome.stderr), (run().args(noisy).succeeds().stdout, String::new()));
    run().args(["Hi", "--quiet", "--file=absent"]).fails(1, &["absent"]);

    let started = std::time::Instant::now();
    let outcome = run().args([FRANCE, "--quiet", "--stats"]).succeeds();
    let seconds = started.elapsed().as_secs_f64();
    let numbers = Vec::from_iter(outcome.stderr.split([' ', '(']).filter_map(|word| word.parse::<f64>().ok()));
    let [prompt, cached, prompt_rate, decoded, decode_rate] = numbers[..] else { panic!("{}", outcome.stderr) };
    let upstream = &Expected::of("qwen2-awq").chats[0];
    assert_eq!([prompt, cached, decoded], [upstream.prompt_ids.len(), 0, upstream.output_ids.len()].map(|n| n as f64));
    assert!(prompt / prompt_rate + (decoded - 1.0) / decode_rate < seconds, "{}", outcome.stderr);
    assert_eq!((outcome.stdout, outcome.stderr.lines().count()), (format!("{PARIS}\n"), 1));
}

#[cfg(unix)]
#[test]
fn a_terminal_gets_thinking_dimmed_and_no_line_leaves_it_so() {
    use crate::terminal::{DIM, PLAIN, Terminal};

    // The dim text, and the plain.
    let split = |run: Halfbyte| {
        let shown = Terminal::start(run.args(["--quiet"]).into_command()).rest().replace('\r', "");
        let mut runs = shown.split(DIM);
        let mut plain = runs.next().unwrap().to_owned();
        let mut dim = String::new();
        for (inside, after) in runs.map(|run| run.split_once(PLAIN).unwrap()) {
            dim += inside;
            plain += after;
        }
        (dim, plain.trim().to_owned())
    };
    assert_eq!(split(thinker()), ("<think>That is Paris.</think>".into(), PARIS.into()));
    assert_eq!(split(thinker().args(["--stop= Paris"])), ("<think>That is".into(), String::new()));
    assert_eq!(split(thinker().args([r#"--json-schema={"const": 1}"#])), ("That is Paris.".into(), "1".into()));
    let whole = Expected::of("qwen3-awq").chats.swap_remove(0).text;
    assert_eq!(split(thinker().env("NO_COLOR", "1")), (String::new(), whole));

    // Some templates open the thinking themselves.
    let opens = Altered::of("qwen3-awq").json("tokenizer_config.json", |config| {
        config["chat_template"] = json!(format!("{}<think>", config["chat_template"].as_str().unwrap()));
    });
    assert_eq!(split(halfbyte("run", &opens.path).args([FRANCE])), ("That is Paris.</think>".into(), PARIS.into()));

    assert!(!Terminal::start(thinker().into_command()).rest().contains("--file"));
}
