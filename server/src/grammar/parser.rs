//! The calls into llguidance that a trial and the server both make, with its errors and panics as one line each.

use std::fmt::Display;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{ParserFactory, TokenParser};

/// `slices` are regular expressions for sets of tokens that a mask may take whole.
pub fn factory(vocabulary: &TokEnv, slices: &[String]) -> Result<ParserFactory, String> {
    let mut factory = ParserFactory::new(vocabulary, Default::default(), slices).map_err(first_line)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

/// Nothing bounds its memory, time or stack.
pub fn create(factory: &ParserFactory, lark: String) -> Result<TokenParser, String> {
    let mut parser = factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(first_line)?;
    parser.start_without_prompt();
    Ok(parser)
}

/// After its first line, a fault quotes the grammar, which the client did not write, or has a backtrace.
pub fn first_line(fault: impl Display) -> String {
    fault.to_string().lines().next().unwrap_or_default().to_owned()
}
