//! Answers each line of stdin with exactly TOKENS tokens, all at once, and prints the tokens a second:
//! `cargo run --release -p halfbyte --example batch -- MODEL THREADS TOKENS < prompts.txt`.

use std::time::Instant;

use halfbyte::{Backend, ChatRequest, LoadOptions, Message, Model};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, threads, tokens] = arguments.as_slice() else { return Err("usage: batch MODEL THREADS TOKENS".into()) };
    let prompts: Vec<String> = std::io::stdin().lines().collect::<Result<_, _>>()?;
    let mut options = LoadOptions::default();
    options.backend = Backend::Cpu;
    options.threads = Some(threads.parse()?);
    let model = Model::load(model, &options)?;

    let start = Instant::now();
    // An answer runs from the moment that it is asked for, so these are batched.
    let mut replies = Vec::new();
    for prompt in prompts {
        let mut request = ChatRequest::new(vec![Message::user(prompt)]);
        request.options.max_tokens = Some(tokens.parse()?);
        request.options.ignore_eos = true;
        replies.push(model.chat(&request)?);
    }
    let mut written = 0;
    for mut reply in replies {
        let _answer: Message = reply.by_ref().collect::<Result<_, _>>()?;
        written += reply.token_ids().len();
    }
    println!("{}", written as f64 / start.elapsed().as_secs_f64());
    Ok(())
}
