//! What has been said, and how much of it fits the context.

use anyhow::{Result, ensure};
use halfbyte::{Error, Message, Prompt};
use halfbyte_core::image::MAX_IMAGES;

use crate::answering::Answerer;
use crate::console;
use crate::input::Picture;

/// A message, with the file of each of its images.
pub struct Entry {
    pub message: Message,
    pub image_files: Vec<Vec<u8>>,
}

impl Entry {
    pub fn new(mut message: Message, pictures: Vec<Picture>) -> Self {
        let image_files;
        (message.images, image_files) = pictures.into_iter().map(|picture| (picture.image, picture.file)).unzip();
        Self { message, image_files }
    }
}

pub struct Conversation {
    pub system: Option<String>,
    /// Each question with all that answers it.
    turns: Vec<Vec<Entry>>,
}

impl Conversation {
    pub fn new(system: Option<String>) -> Self {
        Self { system, turns: Vec::new() }
    }

    pub fn push(&mut self, entry: Entry) {
        match self.turns.last_mut() {
            Some(turn) if entry.message.role != "user" => turn.push(entry),
            _ => self.turns.push(vec![entry]),
        }
    }

    /// All but the system message.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.turns.iter().flatten()
    }

    fn messages(&self, first_turn: usize, question: &Message) -> Vec<Message> {
        let said = self.turns[first_turn..].iter().flatten().map(|entry| &entry.message).chain([question]);
        self.system.iter().map(Message::system).chain(said.cloned()).collect()
    }

    /// Refuses a conversation that this model could not go on with.
    pub fn check(&self, answerer: &Answerer) -> Result<()> {
        let is_plain = self.system.is_none() && self.entries().all(|entry| entry.image_files.is_empty());
        ensure!(
            answerer.is_templated || is_plain,
            "has a system message or images, and raw text has no place for them"
        );
        answerer.prompt(self.messages(0, &Message::user("Go on.")))?;
        Ok(())
    }

    /// The prompt for `question`, after dropping the fewest old turns that leave the answer a quarter of the context.
    pub fn fit(&mut self, answerer: &Answerer, question: &Entry) -> Result<Prompt, Error> {
        let context = answerer.model.session_len();
        let reserve = (context / 4).min(answerer.request.options.max_tokens.unwrap_or(usize::MAX)).max(1);
        let too_long = |&first_turn: &usize| {
            let messages = self.messages(first_turn, &question.message);
            let images: usize = messages.iter().map(|message| message.images.len()).sum();
            let overflows = |prompt: Prompt| prompt.token_ids().len() + reserve > context;
            images > MAX_IMAGES || answerer.prompt(messages).is_ok_and(overflows)
        };
        let dropped = Vec::from_iter(0..self.turns.len()).partition_point(too_long);
        let prompt = answerer.prompt(self.messages(dropped, &question.message))?;
        let length = prompt.token_ids().len();
        if length >= context {
            let problem = format!("this message makes {length} tokens, but the context holds {context}; shorten it");
            return Err(Error::Request(problem));
        }
        if dropped > 0 {
            self.turns.drain(..dropped);
            console::notice(format_args!("dropped the oldest {dropped} of the turns to fit {context} tokens"));
        }
        Ok(prompt)
    }
}
