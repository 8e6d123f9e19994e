//! One request's progress: its tokens, how many of them are in the cache, and in which pages.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::draft::PromptLookup;
use super::pages::{Key, Pages, Prefix};
use super::vision::ImageSlice;
use super::{Event, FinishReason, Logprobs, Request, RequestId};
use crate::image::Tile;
use crate::random::draw;
use crate::sampling::{Penalty, RowSampling, SamplingParams, TokenMask};
use crate::step::{OutputRow, PAGE_TOKENS, PageId, RowOutput, Span, Step};
use crate::{Error, TokenId};

/// An offset that no logit makes up for, and that a few more cannot take to infinity.
const RULED_OUT: f32 = -1e30;

pub struct Sequence {
    pub id: RequestId,
    tokens: Vec<TokenId>,
    tiles: Vec<(usize, Tile)>,
    /// The length at which the answer ends.
    max_length: usize,
    sampling: SamplingParams,
    end_tokens: Vec<TokenId>,
    /// The length before which it takes no end token.
    min_length: usize,
    allowed: Option<TokenMask>,
    /// A guided sequence uses `allowed` once, and then waits for another.
    guided: bool,
    bias: Vec<(TokenId, f32)>,
    logprobs: Option<usize>,
    /// The first position whose logits are still owed, or `usize::MAX`.
    logits_from: usize,
    /// How often each token seen so far is in the answer. Empty unless a penalty needs it.
    seen: BTreeMap<TokenId, u32>,
    pages: Vec<PageId>,
    /// The tokens of the full pages.
    prefix: Prefix,
    /// How many tokens are in the cache.
    computed: usize,
    /// How many more the step in flight computes.
    scheduled: usize,
    lookup: PromptLookup,
    /// Tokens after its last that the step in flight checks.
    guesses: Vec<TokenId>,
    /// Whether any step has computed part of it.
    started: bool,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, context: usize) -> Self {
        let Request { prompt, max_tokens, sampling, end_tokens, allowed, logits_from, .. } = request;
        let seen = prompt.iter().filter(|_| sampling.penalizes()).map(|&token| (token, 0)).collect();
        Self {
            id,
            max_length: prompt.len().saturating_add(max_tokens).min(context),
            min_length: prompt.len().saturating_add(request.min_tokens),
            tokens: prompt,
            tiles: request.tiles,
            sampling,
            end_tokens,
            allowed: allowed.filter(|_| !request.guided),
            guided: request.guided,
            bias: request.bias,
            logprobs: request.logprobs,
            logits_from: logits_from.unwrap_or(usize::MAX),
            seen,
            pages: Vec::new(),
            prefix: Prefix::default(),
            computed: 0,
            scheduled: 0,
            lookup: PromptLookup::default(),
            guesses: Vec::new(),
            started: false,
        }
    }

    /// The first position that must run with a pick: the last token, or an earlier one that owes logits.
    fn first_pick(&self) -> usize {
        self.logits_from.min(self.tokens.len() - 1)
    }

    /// How many of its tokens are not in the cache.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub fn awaits_mask(&self) -> bool {
        self.guided && self.allowed.is_none()
    }

    pub fn guide(&mut self, allowed: TokenMask) {
        self.allowed = Some(allowed);
    }

    /// Starts from the longest cached prefix, and returns its length.
    pub fn share_prefix(&mut self, pages: &mut Pages) -> usize {
        for index in 0..self.first_pick() / PAGE_TOKENS {
            let Some((page, prefix)) = pages.share(&self.key(index)) else { break };
            self.pages.push(page);
            self.prefix = prefix;
            self.computed += PAGE_TOKENS;
        }
        self.computed
    }

    /// The content of the page that follows `self.prefix`.
    fn key(&self, page: usize) -> Key {
        let tiles = self
            .tiles
            .iter()
            .filter(|(first, _)| first / PAGE_TOKENS == page)
            .map(|(first, tile)| (*first, tile.digest));
        Key { before: self.prefix, tokens: self.tokens.as_chunks().0[page], tiles: tiles.collect() }
    }

    /// Takes pages for all its tokens, or none if there are too few.
    pub fn reserve(&mut self, pages: &mut Pages) -> bool {
        let missing = self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len();
        let fits = missing <= pages.available();
        if fits {
            self.pages.extend(std::iter::from_fn(|| pages.take()).take(missing));
        }
        fits
    }

    /// Gives up its pages. If it runs again, it recomputes what the prefix cache has not kept.
    pub fn release(&mut self, pages: &mut Pages) {
        pages.release(std::mem::take(&mut self.pages));
        (self.prefix, self.computed, self.scheduled) = (Prefix::default(), 0, 0);
    }

    /// Adds as much of its work to `step` as `rows` more rows and `output_rows` more picks allow.
    pub fn schedule(&mut self, step: &mut Step, image_slices: &mut Vec<ImageSlice>, rows: usize, output_rows: usize) {
        let ready = self.tokens.len() - usize::from(self.awaits_mask());
        let end = ready.min(self.computed + rows).min(self.first_pick() + output_rows);
        let positions = self.computed..end;
        self.scheduled = positions.len();
        if positions.is_empty() {
            return;
        }
        for position in self.first_pick()..end {
            let sampling = if position + 1 == self.tokens.len() { self.sampling(&[]) } else { RowSampling::default() };
            let row = step.tokens.len() + position - self.computed;
            step.output_rows.push(OutputRow { row, sampling, wants_logits: position >= self.logits_from });
        }
        for (first, tile) in &self.tiles {
            let shared = positions.start.max(*first)..end.min(first + tile.tokens);
            if !shared.is_empty() {
                let first_row = step.tokens.len() + shared.start - positions.start;
                image_slices.push(ImageSlice {
                    tile: tile.clone(),
                    rows: shared.start - first..shared.end - first,
                    first_row,
                });
            }
        }
        step.tokens.extend(&self.tokens[positions.clone()]);
        step.spans.push(Span { positions, pages: self.pages[..end.div_ceil(PAGE_TOKENS)].to_vec() });
    }

    /// If it has just scheduled one decoded token, adds up to `most` guesses at those that follow. Each gets the choice that
    /// it would get in a step of its own, and counts only if all before it were right, so the answer does not change.
    pub fn guess(&mut self, step: &mut Step, most: usize) {
        let (length, is_plain) = (self.tokens.len(), !self.guided && self.logits_from == usize::MAX);
        let Some(span) = step.spans.last_mut().filter(|_| is_plain && self.scheduled == 1 && self.pending() == 1)
        else {
            return;
        };
        // Within its pages, so that a guess never takes one from another sequence.
        let room = (self.pages.len() * PAGE_TOKENS).min(self.max_length - 1).saturating_sub(length);
        self.guesses = self.lookup.guess(&self.tokens, most.min(room));
        span.positions.end += self.guesses.len();
        for (index, &guess) in self.guesses.iter().enumerate() {
            step.output_rows.push(OutputRow {
                row: step.tokens.len(),
                sampling: self.sampling(&self.guesses[..=index]),
                wants_logits: false,
            });
            step.tokens.push(guess);
        }
    }

    /// How to choose the token that follows its own and then `guessed`.
    fn sampling(&self, guessed: &[TokenId]) -> RowSampling {
        let (mut seen, length) = (Cow::Borrowed(&self.seen), self.tokens.len() + guessed.len());
        for &token in guessed.iter().filter(|_| self.sampling.penalizes()) {
            *seen.to_mut().entry(token).or_default() += 1;
        }
        let SamplingParams { temperature, top_k, top_p, min_p, seed, .. } = self.sampling;
        let SamplingParams { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.sampling;
        let mut penalties = Vec::from_iter(seen.iter().map(|(&token, &count)| Penalty {
            token,
            repetition: repetition_penalty,
            offset: if count == 0 { 0.0 } else { -presence_penalty - frequency_penalty * count as f32 },
        }));
        let too_soon = self.end_tokens.iter().filter(|_| length < self.min_length);
        let offsets = self.bias.iter().copied().chain(too_soon.map(|&token| (token, RULED_OUT)));
        penalties.extend(offsets.map(|(token, offset)| Penalty { token, repetition: 1.0, offset }));
        // The sort is stable, so a token's repetition penalty comes first and is the one kept.
        penalties.sort_by_key(|penalty| penalty.token);
        penalties.dedup_by(|later, first| {
            first.offset += if later.token == first.token { later.offset } else { 0.0 };
            later.token == first.token
        });
        let key = draw(draw(seed, 0), length as u64);
        RowSampling { temperature, top_k, top_p, min_p, key, penalties, allowed: self.allowed.clone() }
    }

    /// Takes its share of a step's results. Returns the event that ends it, if it is over.
    pub fn advance(
        &mut self,
        row_outputs: &mut impl Iterator<Item = RowOutput>,
        pages: &mut Pages,
        mut report: impl FnMut(Event),
    ) -> Option<Event> {
        let (start, end) = (self.computed, self.computed + std::mem::take(&mut self.scheduled));
        if start < end && !std::mem::replace(&mut self.started, true) && start > 0 {
            report(Event::Reused(start));
        }
        let own: Vec<RowOutput> = row_outputs.by_ref().take(end.saturating_sub(self.first_pick())).collect();
        let mut checks = Vec::from_iter(std::mem::take(&mut self.guesses).into_iter().zip(row_outputs)).into_iter();
        let mut chosen = None;
        for RowOutput { token, logits } in own {
            let Some(token) = token else { return Some(not_finite()) };
            if let Some(logits) = logits {
                self.logits_from += 1;
                let next = self.tokens.get(self.logits_from).copied().unwrap_or(token);
                report(match self.logprobs {
                    Some(count) => Event::Logprobs(Logprobs::new(&logits, next, count)),
                    None => Event::Logits(logits),
                });
            }
            chosen = Some(token);
        }
        self.computed = end;
        let (mut chosen, mut last) = (chosen.filter(|_| end == self.tokens.len()), None);
        while let Some(token) = chosen.take() {
            last = self.append(token, &mut report);
            if let Some((_, next)) = checks.next().filter(|(guess, _)| *guess == token && last.is_none()) {
                self.computed += 1;
                (chosen, last) = (next.token, next.token.is_none().then(not_finite));
            }
        }
        for page in start / PAGE_TOKENS..self.computed / PAGE_TOKENS {
            self.prefix = pages.publish(self.pages[page], self.key(page));
        }
        last
    }

    /// Returns the event that ends it, if this token does.
    fn append(&mut self, token: TokenId, report: &mut impl FnMut(Event)) -> Option<Event> {
        if self.tokens.len() < self.max_length {
            if self.end_tokens.contains(&token) {
                return Some(Event::Finished(FinishReason::Stop));
            }
            self.tokens.push(token);
            self.allowed.take_if(|_| self.guided);
            if self.sampling.penalizes() {
                *self.seen.entry(token).or_default() += 1;
            }
            report(Event::Token(token));
        }
        (self.tokens.len() == self.max_length).then_some(Event::Finished(FinishReason::Length))
    }
}

fn not_finite() -> Event {
    Event::Failed(Error::Backend(
        "the model produced NaN or infinite logits; its weights are damaged or overflow".into(),
    ))
}
