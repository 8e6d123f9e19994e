//! The Rust API.

use halfbyte::{Error, FinishReason, GenerateOptions, Generation, LoadOptions, Message, Model};
use halfbyte_test_kit::{Expected, FRANCE, PARIS, checkpoint};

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
