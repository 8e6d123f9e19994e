//! Streams a model's answer: `cargo run --release -p halfbyte --example ask -- MODEL "QUESTION"`.

use std::io::Write;

use halfbyte::{GenerateOptions, LoadOptions, Message, Model};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let (model, question) = arguments.next().zip(arguments.next()).ok_or("usage: ask MODEL QUESTION")?;

    let model = Model::load(model, &LoadOptions::default())?;
    let prompt = model.chat_prompt(&[Message::user(question)])?;
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(200);
    for piece in model.generate(&prompt, &options)? {
        print!("{}", piece?);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
