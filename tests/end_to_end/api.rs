//! The Rust API.

use halfbyte::{
    ChatRequest, Delta, Effort, Error, Finish, FinishReason, GenerateOptions, Generation, LoadOptions, Message, Model,
    Tool, ToolChoice,
};
use halfbyte_test_kit::{Expected, FRANCE, PARIS, checkpoint};
use serde_json::{Value, json};

fn model() -> Model {
    Model::load(checkpoint("qwen2-awq"), &LoadOptions::default()).unwrap()
}

fn ask(model: &Model, question: &str, ignore_eos: bool) -> Generation {
    let mut options = GenerateOptions::default();
    options.ignore_eos = ignore_eos;
    model.generate(&model.chat_prompt(&[Message::user(question)]).unwrap(), &options).unwrap()
}

fn text(answer: Generation) -> String {
    answer.map(Result::unwrap).collect()
}

#[test]
fn threads_that_share_a_model_each_get_the_answer_they_would_get_alone() {
    let model = model();
    let chats = Expected::of("qwen2-awq").chats;
    std::thread::scope(|scope| {
        for chat in chats[..4].iter().cycle().take(24) {
            scope.spawn(|| {
                assert_eq!(text(ask(&model, chat.messages[0]["content"].as_str().unwrap(), false)), chat.text)
            });
        }
    });
}

#[test]
fn a_cancelled_or_dropped_answer_leaves_the_model_usable() {
    let model = model();
    drop(ask(&model, FRANCE, true));
    let mut answer = ask(&model, FRANCE, true);
    answer.canceller().cancel();
    for piece in &mut answer {
        piece.unwrap();
    }
    assert_eq!(answer.finish_reason(), None);
    assert_eq!(text(ask(&model, FRANCE, false)), PARIS);
}

#[test]
fn an_answer_outlives_its_model() {
    let mut answer = ask(&model(), FRANCE, false);
    assert_eq!(answer.by_ref().map(Result::unwrap).collect::<String>(), PARIS);
    assert_eq!(answer.finish_reason(), Some(FinishReason::Stop));
}

#[test]
fn an_option_out_of_range_is_refused_before_any_work() {
    let model = model();
    let mut options = GenerateOptions::default();
    options.top_p = Some(2.0);
    assert!(matches!(model.generate(&model.raw_prompt("x").unwrap(), &options), Err(Error::Request(_))));
}

fn turn(model: &Model, request: &ChatRequest) -> (Message, Option<Delta>) {
    let deltas = Vec::from_iter(model.chat(request).unwrap().map(Result::unwrap));
    (Message::from_iter(deltas.clone()), deltas.into_iter().last())
}

#[test]
fn a_chat_tells_thinking_from_text_while_generate_keeps_all_of_it() {
    let model = Model::load(checkpoint("qwen3-awq"), &LoadOptions::default()).unwrap();
    let mut request = ChatRequest::new(vec![Message::user(FRANCE)]);
    request.options.stop = vec!["Paris".into()];
    let (message, last) = turn(&model, &request);
    assert_eq!(
        (message.reasoning.as_deref(), &message.content[..]),
        (Some("That is Paris."), "The capital of France is ")
    );
    assert_eq!(last, Some(Delta::Done(Finish::StopString("Paris".into()))));
    request.effort = Some(Effort::None);
    assert_eq!(turn(&model, &request).0.reasoning, None);
    assert_eq!(text(ask(&model, FRANCE, false)), Expected::of("qwen3-awq").chats[0].text);
}

#[test]
fn a_schema_or_a_forced_call_holds_a_model_that_knows_neither() {
    let model = Model::load(checkpoint("llama3-bf16"), &LoadOptions::default()).unwrap();
    let schema = json!({ "properties": { "side": { "const": "heads" } }, "required": ["side"], "additionalProperties": false, "type": "object" });
    let schema = schema.as_object().unwrap();
    let parsed = |json: &str| serde_json::from_str::<Value>(json).unwrap();
    let mut request = ChatRequest::new(vec![Message::user(FRANCE)]);
    request.schema = Some(schema.clone());
    assert_eq!(parsed(&turn(&model, &request).0.content), json!({ "side": "heads" }));

    request.schema = None;
    request.tools.offered.push(Tool::new("flip", "Flips a coin.", schema.clone()));
    let Err(Error::Request(refusal)) = model.chat(&request) else { panic!("the model has no syntax of its own") };
    assert!(refusal.ends_with("require a call"), "{refusal}");
    request.tools.choice = ToolChoice::Required;
    let (message, last) = turn(&model, &request);
    assert_eq!(parsed(&message.tool_calls[0].arguments), json!({ "side": "heads" }));
    assert_eq!(last, Some(Delta::Done(Finish::ToolCalls)));
}
