//! The calls into llguidance, with its errors and panics as one line each.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, TokenParser};

use super::lark::{MAX_TAGS, tag_rules};
use crate::chat::constraints::Vocabulary;
use crate::chat::problem::{Problem, Subject};
use crate::sampling::TokenMask;
use crate::{Error, TokenId};

/// Compiles grammars for one vocabulary.
pub struct GrammarCompiler {
    factory: ParserFactory,
    tag_rules: String,
}

impl GrammarCompiler {
    /// For a large vocabulary this takes a fraction of a second.
    pub fn new(Vocabulary { words, end_tokens, tags }: Vocabulary) -> Result<Self, Problem> {
        let refuse = |cause: &str| Problem::field(Subject::Format, format!("cannot be enforced: {cause}"));
        let ends = Vec::from_iter(end_tokens.iter().map(|token| token.0));
        let first_end = *ends.first().ok_or_else(|| refuse("the model has no end token"))?;
        let marked = |id: usize| [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat();
        let words = Vec::from_iter(words.into_iter().enumerate().map(|(id, word)| word.unwrap_or_else(|| marked(id))));
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        Self::over(&vocabulary, &SlicedBiasComputer::general_slices(), tag_rules(tags)).map_err(|cause| refuse(&cause))
    }

    /// One whose tokens are single bytes, to learn what a grammar costs. The work that depends on the vocabulary has
    /// llguidance's own limits.
    pub fn over_bytes() -> Result<Self, String> {
        let special_tokens = (256..260).map(TokenId).cycle().take(MAX_TAGS);
        Self::over(&ApproximateTokEnv::single_byte_env(), &[], tag_rules(special_tokens))
    }

    /// `slices` are regular expressions for sets of tokens that a mask may take whole.
    fn over(vocabulary: &TokEnv, slices: &[String], tag_rules: String) -> Result<Self, String> {
        let mut factory = ParserFactory::new(vocabulary, Default::default(), slices).map_err(first_line)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, tag_rules })
    }

    /// Nothing bounds its memory, time or stack.
    pub fn compile(&self, lark: &str) -> Result<Matcher, String> {
        let grammar = TopLevelGrammar::from_lark([lark, "\n", &self.tag_rules].concat());
        let mut parser = self.factory.create_parser(grammar).map_err(first_line)?;
        parser.start_without_prompt();
        Ok(Matcher(parser))
    }
}

/// One answer's place in its grammar. A clone shares the lexer, which computes one mask at a time.
#[derive(Clone)]
pub struct Matcher(TokenParser);

impl Matcher {
    /// A clone with a lexer of its own.
    pub fn deep_clone(&self) -> Self {
        Self(self.0.deep_clone())
    }

    /// The lexer's size, by llguidance's estimate.
    pub fn lexer_bytes(&self) -> usize {
        self.0.parser.lexer_stats().num_bytes
    }

    /// Moves past `token`. Returns the tokens that may follow, and how many Earley items the parser made to take it.
    pub fn next_mask(&mut self, token: Option<TokenId>) -> Result<(TokenMask, usize), String> {
        let parser = &mut self.0;
        let step = || {
            let items_before = parser.parser_stats().all_items;
            if let Some(TokenId(id)) = token {
                parser.consume_token(id)?;
                parser.check_stop()?;
            }
            let kept_items = parser.parser_stats().all_items - items_before;
            let mask =
                if parser.stopped() { parser.token_env.tok_trie().eos_token_set() } else { parser.compute_mask()? };
            Ok((TokenMask::from_words(mask.as_slice()), kept_items))
        };
        catch_unwind(AssertUnwindSafe(step)).map_err(first_line)
    }
}

/// The error of a grammar that compiled, but cannot be followed.
pub fn too_complex(cause: String) -> Error {
    Error::Request(format!("the schema is too complex to enforce ({cause}); simplify it"))
}

/// After its first line, a fault quotes the grammar, which the caller did not write, or has a backtrace.
fn first_line(fault: impl Display) -> String {
    fault.to_string().lines().next().unwrap_or_default().to_owned()
}
