//! The text side of a model: messages become an engine's requests, and its events become answers.

mod answer;
mod chatml;
mod images;
mod options;
mod schema;

pub use answer::Answer;
pub use images::{Content, ImageProcessor};
pub use options::GenerateOptions;
pub use schema::Schema;

use std::sync::Arc;

use crate::checkpoint::{Document, Documents};
use crate::engine::{Prompt, Request};
use crate::image::Tile;
use crate::load::Summary;
use crate::models::Checkpoint;
use crate::sampling::{SamplingParams, TokenMask};
use crate::text::{Chat, ChatTemplate, TextStream, Tokenizer};
use crate::{Error, Result, TokenId};

/// All that stands between a caller's text and a model's engine.
pub struct Prompter {
    tokenizer: Arc<Tokenizer>,
    /// A template that is broken only matters to those who chat.
    template: Result<Option<ChatTemplate>>,
    sampling: SamplingParams,
    end_tokens: Vec<TokenId>,
    /// The tokens that may be sampled, if the head is padded with rows that no token has.
    real_tokens: Option<TokenMask>,
    pictures: Option<ImageProcessor>,
}

impl Prompter {
    /// `documents` are the folder's [`crate::text::FILES`]. `template` is one that the user gave in place of the
    /// model's.
    pub fn new(mut documents: Documents, checkpoint: &Checkpoint, template: Option<Document>) -> Result<Self> {
        let Checkpoint { config, generation, .. } = checkpoint;
        let tokenizer = Tokenizer::new(&documents)?;
        let family_format = if generation.is_raw { None } else { config.chat };
        let builtin_format =
            family_format.filter(|chat| chat.overrules_folder || matches!(ChatTemplate::new(&documents), Ok(None)));
        let adds_bos = !tokenizer.encode_raw_prompt("")?.is_empty();
        let is_users_template = template.is_some();
        if let Some(template) = template {
            documents.replace("chat_template.jinja", template);
        } else if let Some(format) = builtin_format {
            documents.replace("chat_template.jinja", chatml::template(format, adds_bos)?);
        }
        let template = ChatTemplate::new(&documents);
        let mut end_tokens = generation.end_tokens.clone();
        end_tokens.extend(tokenizer.end_token());
        if family_format.is_some() {
            end_tokens.extend(chatml::TURN_TOKENS.iter().filter_map(|text| tokenizer.token_id(text)));
        }
        let pictures = config.vision.as_deref().map(|vision| ImageProcessor::new(vision, &tokenizer));
        let is_head_padded = tokenizer.vocabulary() < config.vocabulary;
        Ok(Self {
            template: if is_users_template { Ok(template?) } else { template },
            sampling: generation.sampling,
            end_tokens,
            pictures: pictures.transpose().map_err(|problem| documents.error(problem))?,
            real_tokens: is_head_padded.then(|| (0..tokenizer.vocabulary() as u32).map(TokenId).collect()),
            tokenizer: Arc::new(tokenizer),
        })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Whether the model has a chat template.
    pub fn can_chat(&self) -> bool {
        !matches!(self.template, Ok(None))
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// How the model takes images, if it does.
    pub fn pictures(&self) -> Result<&ImageProcessor> {
        let problem = "the model takes only text; leave out the images, or use a vision model such as InternVL2";
        self.pictures.as_ref().ok_or_else(|| Error::Request(problem.into()))
    }

    /// A message's parts as the `content` that [`Self::render`] takes.
    pub fn content(&self, parts: &[Content]) -> String {
        images::join(self.pictures.as_ref(), parts)
    }

    /// The prompt for a rendered chat, with the tiles of each of its images.
    pub fn encode(&self, text: &str, images: Vec<Vec<Tile>>) -> Result<Prompt> {
        if images.is_empty() {
            return self.tokenizer.encode(text).map(Prompt::from);
        }
        self.pictures()?.encode(&self.tokenizer, text, images)
    }

    /// A conversation in the model's chat format, ready for the assistant's turn.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let template = self.template.as_ref().map_err(Error::clone)?.as_ref().ok_or_else(|| {
            Error::Request("the model has no chat template; use its instruct version, or continue raw text".into())
        })?;
        template.render(chat)
    }

    /// A request for the engine that `model` describes, and the answer that its events go to.
    pub fn start(&self, prompt: Prompt, options: &GenerateOptions, model: &Summary) -> Result<(Request, Answer)> {
        model.check_generates()?;
        let request = Request {
            prompt: prompt.tokens,
            tiles: prompt.tiles,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            sampling: options.sampling(self.sampling),
            end_tokens: if options.ignore_eos { Vec::new() } else { self.end_tokens.clone() },
            allowed: self.real_tokens.clone(),
            ..Request::default()
        };
        request.check(model.context, model.vocabulary).map_err(Error::Request)?;
        let text = TextStream::new(Arc::clone(&self.tokenizer), &options.stop);
        Ok((request, Answer::new(text.showing(options.show_special_tokens, options.show_stop_string))))
    }
}
