//! Tool calls as models write them: each family's syntax is a row of data, and one parser reads them all.

mod cursor;
mod json;
mod parameter;
mod parser;
mod syntax;
#[cfg(test)]
mod tests;

#[cfg(feature = "grammar")]
pub(super) use parameter::Types;
pub(super) use parser::{CallParser, CallRules};
#[cfg(feature = "grammar")]
pub(super) use syntax::{Body, xml};
pub(super) use syntax::{Offer, PLAIN_JSON, SYNTAXES, Syntax, spaced};
