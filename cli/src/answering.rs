//! One answer, from its prompt to the screen, for both `run` and `chat`.

use std::io::{IsTerminal, stdout};

use anyhow::Result;
use halfbyte::{Canceller, ChatRequest, Delta, Error, Finish, Message, Model, Prompt, Reply};

use crate::console;

/// A model, with what the flags ask of each answer.
pub struct Answerer {
    pub model: Model,
    /// It has no messages.
    pub request: ChatRequest,
    /// Whether prompts go through the chat template.
    pub is_templated: bool,
    pub shows_stats: bool,
}

/// An answer that is over.
pub struct Answer {
    pub message: Message,
    pub token_ids: Vec<u32>,
    /// `None` if it was cancelled.
    pub finish: Option<Finish>,
}

impl Answerer {
    pub fn prompt(&self, messages: Vec<Message>) -> Result<Prompt, Error> {
        if !self.is_templated {
            return self.model.raw_prompt(&String::from_iter(messages.into_iter().map(|message| message.content)));
        }
        let mut request = self.request.clone();
        request.messages = messages;
        self.model.request_prompt(&request).map_err(console::explain)
    }

    /// Writes the answer as it comes. `on_start` is given the means to stop it.
    pub fn stream(&self, prompt: Prompt, on_start: impl FnOnce(Canceller)) -> Result<Answer> {
        self.answer(prompt, Some(Screen::new(self.request.verbatim)), on_start)
    }

    /// Waits for the answer, and writes none of it.
    pub fn collect(&self, prompt: Prompt) -> Result<Answer> {
        self.answer(prompt, None, drop)
    }

    fn answer(&self, prompt: Prompt, mut screen: Option<Screen>, on_start: impl FnOnce(Canceller)) -> Result<Answer> {
        let prompt_tokens = prompt.token_ids().len();
        let mut reply = self.model.reply(prompt, &self.request).map_err(console::explain)?;
        on_start(reply.canceller());
        let mut deltas = Vec::new();
        let mut finish = None;
        for delta in reply.by_ref() {
            if let Some(screen) = &mut screen {
                screen.show(&delta)?;
            }
            match delta? {
                Delta::Done(reason) => finish = Some(reason),
                Delta::Reasoning(text) if self.request.verbatim => Delta::Text(text).append_to(&mut deltas),
                delta => delta.append_to(&mut deltas),
            }
        }
        if screen.is_some() {
            console::emit("\n")?;
        }
        if finish == Some(Finish::Length) {
            console::notice(self.describe_cut(prompt_tokens, reply.token_ids().len()));
        }
        if self.shows_stats {
            console::tell(stats(prompt_tokens, &reply));
        }
        Ok(Answer { message: Message::from_iter(deltas), token_ids: reply.token_ids().to_vec(), finish })
    }

    fn describe_cut(&self, prompt_tokens: usize, answer_tokens: usize) -> String {
        let context = self.model.session_len();
        if self.request.options.max_tokens == Some(answer_tokens) {
            format!("the answer was cut at --max-tokens {answer_tokens}")
        } else if prompt_tokens + answer_tokens >= context {
            format!("the answer was cut at the end of the context, {context} tokens")
        } else {
            "the answer was cut by --stop before its JSON was whole".into()
        }
    }
}

/// As in `bench`, the prompt lasts until the first token, and what the prefix cache serves of it does not count.
fn stats(prompt_tokens: usize, reply: &Reply) -> String {
    let (prefill_seconds, decode_seconds) = reply.prefill_and_decode_seconds().unwrap_or_default();
    let rate = |tokens: usize, seconds: f64| match seconds > 0.0 {
        true => format!(", {:.1} tokens/s", tokens as f64 / seconds),
        false => String::new(),
    };
    let cached = reply.cached_tokens();
    let answer_tokens = reply.token_ids().len();
    format!(
        "prompt: {prompt_tokens} tokens ({cached} cached){}; decode: {answer_tokens} tokens{}",
        rate(prompt_tokens.saturating_sub(cached), prefill_seconds),
        rate(answer_tokens.saturating_sub(1), decode_seconds)
    )
}

/// Standard output, during one answer.
struct Screen {
    is_terminal: bool,
    /// Whether thinking comes with its tags. Under a schema it does not, and a pipe gets the JSON alone.
    is_verbatim: bool,
    /// Whether thinking is on the screen with no tag or gap to end it.
    needs_gap: bool,
}

impl Screen {
    fn new(is_verbatim: bool) -> Self {
        Self { is_terminal: stdout().is_terminal(), is_verbatim, needs_gap: false }
    }

    fn show(&mut self, delta: &Result<Delta, Error>) -> Result<()> {
        match delta {
            // The error is to start a line, and in a chat the next answer is too.
            Err(_) if self.is_terminal || !self.is_verbatim => console::emit("\n"),
            Ok(Delta::Reasoning(thought)) if self.is_terminal => {
                self.needs_gap = !self.is_verbatim;
                console::emit(dimmed(thought))
            }
            Ok(Delta::Reasoning(thought)) if self.is_verbatim => console::emit(thought),
            Ok(Delta::Text(text)) if std::mem::take(&mut self.needs_gap) => console::emit(format_args!("\n\n{text}")),
            Ok(Delta::Text(text)) => console::emit(text),
            _ => Ok(()),
        }
    }
}

/// Output goes out by lines, and each ends its own style. So whenever the program dies, the terminal is not left dim.
fn dimmed(text: &str) -> String {
    let dim = |line: &str| if line.is_empty() { String::new() } else { ::console::style(line).dim().to_string() };
    Vec::from_iter(text.split('\n').map(dim)).join("\n")
}
