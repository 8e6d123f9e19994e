//! The text side of one model: its tokenizer, its template, and what they have been found to do.

use std::sync::{Arc, OnceLock};

use chrono::NaiveDateTime;
use serde_json::{Map, Value, json};

use super::answer::Answer;
use super::calls::SYNTAXES;
use super::dialect::{Dialect, probe_efforts};
use super::images::{self, Content, ImageProcessor};
use super::message::Message;
use super::options::GenerateOptions;
use super::problem::{Hint, Problem, Subject};
use super::request::{ChatRequest, Ending};
use super::thinking::{EFFORT_VARIABLE, Effort, ThinkTags, set_switches};
use super::tools::ToolChoice;
use super::{chatml, history};
use crate::checkpoint::{Document, Documents};
use crate::engine::{Prompt, Request};
use crate::image::{Tile, check_count};
use crate::load::Summary;
use crate::models::Checkpoint;
use crate::sampling::{SamplingParams, TokenMask};
use crate::text::{Chat, ChatTemplate, TextStream, Tokenizer};
use crate::{Error, Result, TokenId};

/// Marks where a message that is to be continued ends. Its space shows whether the template trims messages.
const OPEN_END: &str = "<|halfbyte continues|> ";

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
    /// The name of the syntax that the user wants calls in.
    wanted_syntax: Option<String>,
    /// Template variables for the requests that do not set them.
    default_variables: Map<String, Value>,
    /// These two are found when first needed, since most chats need neither.
    dialect: OnceLock<Dialect>,
    efforts: OnceLock<Vec<Effort>>,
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
        let pictures = config.vision.as_ref().map(|vision| ImageProcessor::new(vision, &tokenizer));
        let is_head_padded = tokenizer.vocabulary() < config.vocabulary;
        Ok(Self {
            template: if is_users_template { Ok(template?) } else { template },
            sampling: generation.sampling,
            end_tokens,
            pictures: pictures.transpose().map_err(|problem| documents.error(problem))?,
            real_tokens: is_head_padded.then(|| (0..tokenizer.vocabulary() as u32).map(TokenId).collect()),
            tokenizer: Arc::new(tokenizer),
            wanted_syntax: None,
            default_variables: Map::new(),
            dialect: OnceLock::new(),
            efforts: OnceLock::new(),
        })
    }

    /// Cuts images within the limits that `model` was loaded with.
    pub fn follow(&mut self, model: &Summary) {
        match (&mut self.pictures, model.tiling) {
            (Some(pictures), Some(tiling)) => pictures.tiling = tiling,
            _ => self.pictures = None,
        }
    }

    /// Overrules the syntax of tool calls that the template shows. Returns whether any syntax has this name.
    pub fn use_call_syntax(&mut self, name: &str) -> bool {
        let name = name.to_ascii_lowercase().replace('-', "_");
        let is_known = SYNTAXES.iter().any(|syntax| syntax.names.contains(&name.as_str()));
        self.wanted_syntax = is_known.then_some(name);
        self.dialect.take();
        is_known
    }

    /// Sets template variables that a request's own, and its wishes about thinking, overrule.
    pub fn set_default_variables(&mut self, mut variables: Map<String, Value>) {
        set_switches(&mut variables, None);
        self.default_variables = variables;
    }

    /// The name of the syntax that the model's own calls are read in, if they can be.
    pub fn call_syntax(&self) -> Option<&'static str> {
        self.dialect().syntax.map(|syntax| syntax.names[0])
    }

    pub(super) fn dialect(&self) -> &Dialect {
        let probe = |template| Dialect::probe(template, &self.tokenizer, self.wanted_syntax.as_deref());
        self.dialect.get_or_init(|| self.template().map(probe).unwrap_or_default())
    }

    pub(super) fn think_tags(&self) -> Option<ThinkTags> {
        ThinkTags::find(&self.tokenizer)
    }

    /// The model's chat template, for messages that are already in the form that it takes.
    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(Error::clone)?.as_ref().ok_or_else(|| {
            Error::Request("the model has no chat template; use its instruct version, or continue raw text".into())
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

    /// Whether [`ChatRequest::thinking`] makes any difference to a prompt.
    pub fn has_thinking_switch(&self) -> bool {
        let [on, off] = [true, false].map(|thinks| {
            let request = ChatRequest { thinking: Some(thinks), ..ChatRequest::new(vec![Message::user("Hello.")]) };
            self.render(&request, NaiveDateTime::default()).ok()
        });
        on != off
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// How the model takes images, if it does.
    pub fn pictures(&self) -> Result<&ImageProcessor> {
        let problem = "the model takes only text; leave out the images, or use a vision model such as Qwen2.5-VL";
        self.pictures.as_ref().ok_or_else(|| Error::Request(problem.into()))
    }

    /// A message's parts as its `content`, for a caller that loads images itself and gives [`Self::encode`] their tiles.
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

    /// The tiles of the images that `messages` hold, for [`Self::encode`].
    pub fn tiles(&self, messages: &[Message]) -> Result<Vec<Vec<Tile>>> {
        let images = Vec::from_iter(messages.iter().flat_map(|message| &message.images));
        check_count(images.len())?;
        images.into_iter().map(|image| self.pictures()?.tiling.cut(image)).collect()
    }

    /// A conversation in the model's chat format. `now` is the local time.
    pub fn render(&self, request: &ChatRequest, now: NaiveDateTime) -> Result<String, Problem> {
        let template = self.template()?;
        request.tools.check()?;
        let tools = request.tools.shown();
        let needs_dialect = !tools.is_empty() || history::needs_dialect(&request.messages);
        let dialect = if needs_dialect { *self.dialect() } else { Dialect::default() };
        if !tools.is_empty() && dialect.syntax.is_none() && request.tools.choice != ToolChoice::Required {
            let fault = "cannot be left to this model: its template shows no syntax of calls that halfbyte reads; \
                         require a call";
            return Err(Problem::Field(Subject::Tools, fault.into(), Some(Hint::NameCallSyntax)));
        }

        let mut messages = Vec::from_iter(request.messages.iter().map(|message| self.with_images_marked(message)));
        if let Some(last) = messages.last_mut().filter(|_| request.ending == Ending::Open) {
            last.content.push_str(OPEN_END);
        }
        let definitions = Vec::from_iter(tools.iter().map(|tool| tool.definition.clone()));
        let mut messages = history::for_template(messages, tools, &dialect);
        if let Some(pictures) = &self.pictures {
            pictures.split_into_parts(template, &mut messages);
        }
        let text = template.render(&Chat {
            messages: &messages,
            tools: (!tools.is_empty()).then_some(&definitions),
            variables: Some(&self.variables(request, template)),
            now,
        })?;
        if request.ending != Ending::Open {
            return Ok(text);
        }
        let lost =
            || Problem::field(Subject::Prompt, "cannot be continued: the template leaves out the last one's text");
        let (begun, rest) = text.rsplit_once(OPEN_END.trim_end()).ok_or_else(lost)?;
        Ok(if rest.starts_with(' ') { begun } else { begun.trim_end() }.to_owned())
    }

    fn with_images_marked(&self, message: &Message) -> Message {
        let mut marked = message.clone();
        if !message.images.is_empty() {
            let images = marked.images.drain(..).map(|_| Content::Image);
            marked.content = self.content(&Vec::from_iter(images.chain([Content::Text(&message.content)])));
        }
        marked
    }

    fn variables(&self, request: &ChatRequest, template: &ChatTemplate) -> Map<String, Value> {
        let mut variables = request.template_variables.clone();
        set_switches(&mut variables, request.thinking.or(request.effort.map(|effort| effort != Effort::None)));
        let nearest = |effort: Effort| effort.nearest(self.efforts.get_or_init(|| probe_efforts(template)));
        if let Some(effort) =
            request.effort.or((request.thinking == Some(false)).then_some(Effort::None)).and_then(nearest)
        {
            variables.entry(EFFORT_VARIABLE).or_insert(json!(effort));
        }
        variables.entry("add_generation_prompt").or_insert((request.ending == Ending::NewTurn).into());
        for (name, value) in &self.default_variables {
            variables.entry(name).or_insert_with(|| value.clone());
        }
        variables
    }

    /// A request for the engine that `model` describes, and the answer that its events go to.
    pub fn start(
        &self,
        prompt: Prompt,
        options: &GenerateOptions,
        model: &Summary,
    ) -> Result<(Request, Answer), Problem> {
        model.check_generates()?;
        let max_tokens = options.max_tokens.unwrap_or(usize::MAX);
        let length = prompt.tokens.len();
        if length + max_tokens.min(1) > model.context {
            let need = if max_tokens > 0 { " and needs one more to answer" } else { "" };
            return Err(Problem::ContextFull { tokens: format!("{length} tokens{need}"), context: model.context });
        }
        if let Some(id) = options.stop_token_ids.iter().find(|&&id| id as usize >= model.vocabulary) {
            let fault = format!("has {id}, which is outside the model's vocabulary of {}", model.vocabulary);
            return Err(Problem::field(Subject::Option("stop_token_ids"), fault));
        }
        let adapter = options.adapter.as_deref().map(|name| {
            let fault = || format!("is `{name}`, but the model was loaded with the adapters {:?}", model.adapters);
            model.adapter(name).ok_or_else(|| Problem::field(Subject::Option("adapter"), fault()))
        });
        let own_ends = if options.ignore_eos { &[] } else { &self.end_tokens[..] };
        let first_scored = if options.prompt_logprobs { 0 } else { length.saturating_sub(1) };
        let request = Request {
            prompt: prompt.tokens,
            tiles: prompt.tiles,
            max_tokens,
            sampling: options.sampling(self.sampling),
            end_tokens: own_ends.iter().copied().chain(options.stop_token_ids.iter().copied().map(TokenId)).collect(),
            allowed: self.real_tokens.clone(),
            logits_from: options.top_logprobs.map(|_| first_scored),
            logprobs: options.top_logprobs,
            bias: options.bias.clone(),
            min_tokens: options.min_tokens,
            adapter: adapter.transpose()?,
            ..Request::default()
        };
        request.check(model.context, model.vocabulary).map_err(Error::Request)?;
        let text = TextStream::new(Arc::clone(&self.tokenizer), &options.stop)
            .showing(options.show_special_tokens, options.show_stop_string)
            .spacing(options.space_special_tokens);
        let answer = Answer::new(text, &request);
        Ok((request, answer))
    }
}
