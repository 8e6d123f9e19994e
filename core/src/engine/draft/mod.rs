//! Where drafts come from: an earlier passage of the text, or a drafter, which is a smaller model or an MTP head.

mod cost;
mod drafting;
mod lookup;

pub use cost::{DraftCosts, Prices};
pub use drafting::{Drafting, StepRows};
pub use lookup::PromptLookup;
