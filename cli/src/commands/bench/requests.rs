//! The requests that `bench` times: random prompts, or a real one as `run` would send it.

use anyhow::Result;
use halfbyte::internal::{Folder, Summary, encode_chat};
use halfbyte::{GenerateOptions, Message};
use halfbyte_core::TokenId;
use halfbyte_core::chat::Prompter;
use halfbyte_core::engine::{Prompt, Request};
use halfbyte_core::random::Random;
use halfbyte_core::sampling::SamplingParams;

use crate::console;

/// A user's message, ready for one model.
pub struct RealPrompt {
    prompter: Prompter,
    prompt: Prompt,
}

impl RealPrompt {
    pub fn new(folder: &Folder, text: &str) -> Result<Self> {
        let prompter = folder.prompter()?;
        let prompt = if prompter.can_chat() {
            encode_chat(&prompter, &[Message::user(text)])?
        } else {
            console::notice("the model has no chat template, so it continues the raw text");
            prompter.tokenizer().encode_raw_prompt(text)?.into()
        };
        Ok(Self { prompter, prompt })
    }

    pub fn tokens(&self) -> usize {
        self.prompt.tokens.len()
    }
}

/// Makes each run's requests. They have consecutive seeds, and no end token stops them.
pub struct Requests {
    /// Its prompt is empty if prompts are random.
    pattern: Request,
    batch: usize,
    vocabulary: usize,
    random: Random,
}

impl Requests {
    /// With no real prompt, what `options` leave open is greedy.
    pub fn new(real: Option<RealPrompt>, mut options: GenerateOptions, batch: usize, model: &Summary) -> Result<Self> {
        options.ignore_eos = true;
        let pattern = match real {
            Some(RealPrompt { prompter, prompt }) => {
                prompter.start(prompt, &options, model).map_err(console::explain)?.0
            }
            None => Request { sampling: options.sampling(SamplingParams::default()), ..Request::default() },
        };
        let pattern = Request { adapter: model.first_adapter(), ..pattern };
        Ok(Self { pattern, batch, vocabulary: model.vocabulary, random: Random::new(1) })
    }

    /// The next request's settings.
    pub fn sampling(&self) -> SamplingParams {
        self.pattern.sampling
    }

    /// A short run on random prompts, which leaves a real one out of the prefix cache.
    pub fn warm_up(&mut self, prompt_tokens: usize, new_tokens: usize) -> Vec<Request> {
        (0..self.batch)
            .map(|_| Request { prompt: self.random_prompt(prompt_tokens), ..self.request(new_tokens) })
            .collect()
    }

    /// A timed run. `prompt_tokens` is the length of random prompts.
    pub fn run(&mut self, prompt_tokens: usize, new_tokens: usize) -> Vec<Request> {
        let batch = self.batch;
        let next = |_| {
            let mut request = self.request(new_tokens);
            if request.prompt.is_empty() {
                request.prompt = self.random_prompt(prompt_tokens);
            }
            self.pattern.sampling.seed = self.pattern.sampling.seed.wrapping_add(1);
            request
        };
        (0..batch).map(next).collect()
    }

    fn request(&self, new_tokens: usize) -> Request {
        Request { max_tokens: new_tokens + 1, ..self.pattern.clone() }
    }

    fn random_prompt(&mut self, tokens: usize) -> Vec<TokenId> {
        (0..tokens).map(|_| TokenId(self.random.below(self.vocabulary) as u32)).collect()
    }
}
