//! `/save` and `/load`, on a real terminal.

use std::fs;

use halfbyte_core::image::file_in_data_url;
use halfbyte_test_kit::{FRANCE, Halfbyte, PARIS, checkpoint, halfbyte};
use serde_json::{Value, json};

use crate::terminal::{Terminal, said_by};

fn chat(model: &str) -> Halfbyte {
    halfbyte("chat", checkpoint(model))
}

fn save(terminal: &mut Terminal, name: &str) -> Value {
    let shown = terminal.enter(&format!("/save '{name}'"));
    assert!(shown.contains("Saved"), "{shown}");
    serde_json::from_slice(&fs::read(terminal.file(name)).unwrap()).unwrap()
}

fn load(terminal: &mut Terminal, bytes: impl AsRef<[u8]>) -> String {
    fs::write(terminal.file("given.json"), bytes).unwrap();
    terminal.enter("/load given.json")
}

/// Upstream answers "And of Italy?" after these with "Rome."
fn about_france() -> Value {
    json!([
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": FRANCE },
        { "role": "assistant", "content": "Paris." },
    ])
}

#[test]
fn a_chat_is_saved_with_its_version_and_goes_on_in_another_run() {
    let mut terminal = Terminal::chat(chat("qwen2-awq"));
    terminal.enter(FRANCE);
    let turn = json!([{ "role": "user", "content": FRANCE }, { "role": "assistant", "content": PARIS }]);
    let saved = save(&mut terminal, "my chat");
    assert_eq!(saved, json!({ "format": "halfbyte-chat", "version": 1, "messages": turn }));

    load(&mut terminal, about_france().to_string());
    save(&mut terminal, "my chat");
    terminal.restart(chat("qwen2-awq"));
    terminal.enter("/LOAD my chat");
    assert!(terminal.enter("And of Italy?").contains("Rome."));
    assert_eq!(terminal.said_by("user"), [FRANCE, "And of Italy?"]);
}

#[test]
fn files_are_loaded_as_people_save_them() {
    let saved = json!({ "format": "halfbyte-chat", "version": 1, "messages": about_france() });
    let windows = format!("\u{FEFF}{saved:#}\n").replace('\n', "\r\n");
    let mut request = json!({ "model": "any", "messages": about_france() });
    request["messages"][0]["role"] = json!("developer");
    request["messages"][1] = json!({ "role": "User", "content": [{ "type": "text", "text": FRANCE }] });
    request["messages"][2]["refusal"] = Value::Null;
    request["messages"][2]["tool_calls"] = Value::Null;
    let files: [Vec<u8>; 5] = [
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        about_france().to_string().into(),
        request.to_string().into(),
    ];
    let mut terminal = Terminal::chat(chat("qwen2-awq"));
    for file in files {
        load(&mut terminal, "[]");
        let shown = load(&mut terminal, file);
        assert_eq!(save(&mut terminal, "again.json"), saved, "{shown}");
    }
}

#[test]
fn thinking_and_tool_calls_are_kept() {
    let call = json!({ "type": "function", "id": "a", "function": { "name": "get_weather", "arguments": "{}" } });
    let messages = json!([
        { "role": "user", "content": "Weather?", "name": "Ada" },
        { "role": "assistant", "content": "", "reasoning_content": "Let me see.", "tool_calls": [call] },
        { "role": "tool", "content": "sunny", "tool_call_id": "a" },
    ]);
    let mut terminal = Terminal::chat(chat("qwen2-awq"));
    load(&mut terminal, messages.to_string());
    assert_eq!(save(&mut terminal, "again.json")["messages"], messages);
}

#[test]
fn images_are_saved_as_their_files_and_need_a_model_that_sees() {
    let image = checkpoint("images/tall.png");
    let mut terminal = Terminal::chat(chat("internvl2-awq").args(["--max-tokens=20", "--stats"]));
    terminal.enter(&format!("/image {}", image.display()));
    assert!(terminal.enter("What is this?").contains("A blue box."));
    let saved = save(&mut terminal, "box.json");
    let url = saved["messages"][0]["content"][0]["image_url"]["url"].as_str().unwrap();
    assert!(url.starts_with("data:image/png;base64,") && file_in_data_url(url).unwrap() == fs::read(image).unwrap());

    // The answer, and the length of its prompt.
    let go_on = |terminal: &mut Terminal| terminal.enter("Again?").split_once(" tokens (").unwrap().0.to_owned();
    let unbroken = go_on(&mut terminal);
    terminal.restart(chat("internvl2-awq").args(["--max-tokens=20", "--stats"]));
    terminal.enter("/load box.json");
    assert_eq!(go_on(&mut terminal), unbroken);

    terminal.restart(chat("qwen2-awq"));
    assert!(terminal.enter("/load box.json").contains("box.json: the model takes only text"));
}

#[test]
fn a_bad_file_is_named_with_its_fault_and_the_conversation_stays() {
    let user = |content: Value| json!([{ "role": "user", "content": content }]).to_string();
    let image = |url: &str| user(json!([{ "type": "image_url", "image_url": { "url": url } }]));
    let cases = [
        (String::new(), "is not JSON"),
        (about_france().to_string()[..40].to_owned(), "line 1 column 40"),
        ("[".repeat(100_000), "recursion limit"),
        (r#"{"model_type": "qwen2"}"#.into(), "no list of `messages`"),
        (r#"{"format": "halfbyte-chat", "version": 2, "messages": []}"#.into(), "format version 2"),
        (r#"[{"role": "user", "content": "a"}, {"role": "robot", "content": "b"}]"#.into(), "message 2: `role`"),
        (r#"[{"from": "human", "value": "a"}]"#.into(), "message 1: missing field `role`"),
        (user(json!(7)), "`content` must be"),
        (user(json!([{ "type": "input_audio" }])), "input_audio"),
        (image("cat.png"), "data:image/png;base64"),
        (image("data:image/png;base64,AAAA"), "not PNG"),
    ];
    let mut terminal = Terminal::chat(chat("qwen2-awq"));
    terminal.enter(FRANCE);
    for (file, fault) in cases {
        let shown = load(&mut terminal, file);
        assert!(shown.contains("error: given.json: ") && shown.contains(fault), "{shown}");
    }
    assert!(terminal.enter("/load absent.json").contains("absent.json: cannot be read"));
    assert_eq!(terminal.said_by("assistant"), [PARIS]);
}

#[test]
fn only_a_saved_chat_is_overwritten_and_nothing_else_is_left() {
    let mut terminal = Terminal::chat(chat("qwen2-awq"));
    let folder = terminal.file("chats");
    fs::create_dir(&folder).unwrap();
    let newer = r#"{"format": "halfbyte-chat", "version": 2, "messages": []}"#;
    for text in ["My thesis.", &about_france().to_string(), newer] {
        fs::write(folder.join("mine"), text).unwrap();
        assert!(terminal.enter("/save chats/mine").contains("give another name"));
        assert_eq!(fs::read_to_string(folder.join("mine")).unwrap(), text);
    }
    assert!(terminal.enter("/save chats").contains("give another name"));
    assert!(terminal.enter("/save absent/chat").contains("absent/chat: cannot be written: its folder does not exist"));

    save(&mut terminal, "chats/real");
    let mut old = fs::File::open(folder.join("real")).unwrap();
    std::os::unix::fs::symlink("real", folder.join("link")).unwrap();
    terminal.enter(FRANCE);
    save(&mut terminal, "chats/link");
    assert_eq!(said_by("user", &folder.join("real")), [FRANCE]);
    // The old file was replaced, and never written to.
    assert_eq!(serde_json::from_reader::<_, Value>(&mut old).unwrap()["messages"], json!([]));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
}
