//! Chats to prompts.

use chrono::NaiveDate;
use halfbyte_core::chat::Message;
use halfbyte_core::checkpoint::Documents;
use halfbyte_core::text::{Chat, ChatTemplate, Tokenizer};
use halfbyte_core::{Error, Result};
use serde_json::{Value, json};

use crate::folders::{CHECKPOINTS, cases, checkpoint, expected, folder};

fn render(documents: &Documents, chat: &Value, variables: &Value) -> Result<String> {
    ChatTemplate::new(documents)?.unwrap().render(&Chat {
        messages: chat["messages"].as_array().map_or(&[], Vec::as_slice),
        tools: chat["tools"].as_array().map(Vec::as_slice),
        variables: variables.as_object(),
        now: NaiveDate::from_ymd_opt(2025, 3, 7).unwrap().and_hms_micro_opt(14, 5, 9, 1200).unwrap(),
    })
}

fn render_files(files: Value) -> Result<String> {
    render(&folder(&json!({"files": files})), &Value::Null, &Value::Null)
}

#[test]
fn checkpoints_render_as_upstream() {
    for name in CHECKPOINTS {
        for chat in expected(name, "chats") {
            assert_eq!(
                render(&checkpoint(name), &chat, &chat["chat_template_kwargs"]).unwrap(),
                chat["prompt"],
                "{name}"
            );
        }
    }
}

#[test]
fn python_features_and_template_sources_render_as_upstream() {
    for case in cases("templates.json") {
        match render(&folder(&case), &case, &case["variables"]) {
            Ok(prompt) => assert_eq!(prompt, case["prompt"], "{}", case["name"]),
            Err(Error::Request(message)) => assert_eq!(message, case["refusal"], "{}", case["name"]),
            Err(error) => panic!("{}: {error}", case["name"]),
        }
    }
}

#[test]
fn jinja_file_overrules_json_file_which_overrules_the_config() {
    let mut files = json!({"tokenizer_config.json": {"chat_template": "config"}});
    files["chat_template.json"] = json!({"chat_template": "json"});
    assert_eq!(render_files(files.clone()).unwrap(), "json");
    files["chat_template.jinja"] = "jinja".into();
    assert_eq!(render_files(files).unwrap(), "jinja");
}

#[test]
fn base_model_has_no_template() {
    for files in [json!({}), json!({"tokenizer_config.json": {"chat_template": null}})] {
        assert!(ChatTemplate::new(&folder(&json!({"files": files}))).unwrap().is_none());
    }
}

#[test]
fn unusable_templates_are_refused_with_the_cause() {
    let config = |template| json!({"tokenizer_config.json": {"chat_template": template}});
    let table = [
        (
            json!({"chat_template.jinja": "\n{% if 'é\\"}),
            "chat_template.jinja: has a chat template that cannot be read",
        ),
        (config(json!(3)), "tokenizer_config.json: has a bad `chat_template`"),
        (config(json!([{"name": "rag", "template": ""}])), "named `default`"),
        (config(json!("{{ messages[0].role }}")), "the chat template failed"),
        (config(json!("{{ strftime_now('%Q') }}")), "does not know the format"),
    ];
    for (files, cause) in table {
        let error = render_files(files).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn runaway_template_ends_in_an_error() {
    let repeat = |times, body: &str| format!("{{% for _ in range({times}) %}}{body}{{% endfor %}}");
    let start = "{% set n = namespace(x='x' * 1000000) %}".to_owned();
    let table = [
        // Reading a long text on each turn only makes the limit come sooner.
        (start.clone() + &repeat(99_999, &repeat(99_999, "{{ n.x.startswith('y') }}")), "steps"),
        (start.clone() + &repeat(60, "{% set n.x = n.x * 99999 %}"), "chat template"),
        (start + "{% set n.x = n %}{{ n | tojson }}", "nested"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".to_owned(), "recursion"),
    ];
    for (template, cause) in table {
        let error = render_files(json!({"chat_template.jinja": template})).unwrap_err();
        assert!(matches!(&error, Error::Request(message) if message.contains(cause)), "{error}");
    }
}

#[test]
fn messages_serialize_as_templates_expect() {
    let messages = json!([Message::system("a"), Message::user("b"), Message::assistant("c")]);
    let turn = |role, content| json!({"role": role, "content": content});
    assert_eq!(messages, json!([turn("system", "a"), turn("user", "b"), turn("assistant", "c")]));
}

#[test]
fn threads_can_share_a_template_and_a_tokenizer() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(ChatTemplate, Tokenizer)>();
}
