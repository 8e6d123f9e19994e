//! One request's rules for its next token.

use super::request::Request;
use crate::TokenId;
use crate::random::draw;
use crate::sampling::{Penalties, RowSampling, SamplingParams, TokenMask};

/// Logit bias that bans a token. Finite, because an infinite logit fails the request.
const BANNED_LOGIT_BIAS: f32 = -1e30;

pub struct Sampler {
    params: SamplingParams,
    /// They count every token that the host has read.
    penalties: Penalties,
    end_tokens: Vec<TokenId>,
    /// The length before which end tokens are banned.
    min_length: usize,
    allowed: Option<TokenMask>,
    /// A guided request uses `allowed` for one token, and then waits for another mask.
    guided: bool,
}

impl Sampler {
    pub fn new(request: &Request) -> Self {
        Self {
            params: request.sampling,
            penalties: Penalties::new(&request.sampling, &request.prompt, &request.bias),
            end_tokens: request.end_tokens.clone(),
            min_length: request.prompt.len().saturating_add(request.min_tokens),
            allowed: if request.guided { None } else { request.allowed.clone() },
            guided: request.guided,
        }
    }

    pub fn is_guided(&self) -> bool {
        self.guided
    }

    pub fn awaits_mask(&self) -> bool {
        self.guided && self.allowed.is_none()
    }

    pub fn guide(&mut self, allowed: TokenMask) {
        self.allowed = Some(allowed);
    }

    pub fn counts_tokens(&self) -> bool {
        self.penalties.counts_tokens()
    }

    pub fn is_end(&self, token: TokenId) -> bool {
        self.end_tokens.contains(&token)
    }

    /// Adds a token to the answer.
    pub fn accept(&mut self, token: TokenId) {
        self.penalties.count(token);
        if self.guided {
            self.allowed = None;
        }
    }

    /// How to sample the token at `position`, where the tokens before it end in `draft`. The draw depends on the seed and
    /// the position alone, so batching, preemption and speculation cannot change an answer.
    pub fn for_position(&self, position: usize, draft: &[TokenId]) -> RowSampling {
        let mut penalties = self.penalties.clone();
        for &token in draft {
            penalties.count(token);
        }
        if position < self.min_length {
            for &token in &self.end_tokens {
                penalties.add_bias(token, BANNED_LOGIT_BIAS);
            }
        }
        let SamplingParams { temperature, top_k, top_p, min_p, seed, .. } = self.params;
        let key = draw(draw(seed, 0), position as u64);
        RowSampling { temperature, top_k, top_p, min_p, key, penalties, allowed: self.allowed.clone() }
    }
}
