//! The check of a finished answer.

use serde_json::Value;

use super::Schema;
use super::parsed::budget::Budget;
use super::parsed::evaluate::{Evaluator, Fault, Step};
use super::parsed::fuel::Fuel;
use super::parsed::graph::{Graph, Keyword};
use super::parsed::read::{cut_short, read};
use super::parsed::value::{Types, canonical};

const BASE_STEPS: usize = 1_000_000;
const STEPS_PER_BYTE: usize = 200;

pub(crate) struct Validator {
    graph: Graph,
}

impl Schema {
    /// The error says which keyword makes no sense, where, and the fix.
    pub(crate) fn validator(&self, budget: &mut Budget) -> Result<Validator, String> {
        Ok(Validator { graph: read(self, budget)? })
    }
}

impl Validator {
    /// Says where and why `json` fails the schema.
    pub(crate) fn check(&self, json: &str) -> Result<(), String> {
        let value: Value = serde_json::from_str(json).map_err(|cause| format!("it cannot be read as JSON: {cause}"))?;
        let value = canonical(value);
        let mut fuel = Fuel(BASE_STEPS + STEPS_PER_BYTE * json.len());
        Evaluator::new(&self.graph, &mut fuel).check(self.graph.root, &value).map_err(|fault| match fault {
            Fault::Mismatch { keyword, path } => {
                let predicate = keyword.map_or("is ruled out by `not` or `false`".into(), predicate);
                format!("{} {}", subject(&path), cut_short(&predicate))
            }
            Fault::Exhausted => {
                "checking it takes too many steps; nest fewer alternatives, and let no `$ref` lead to itself".into()
            }
        })
    }
}

fn subject(reversed_path: &[Step]) -> String {
    let pointer = String::from_iter(reversed_path.iter().rev().map(|step| match step {
        Step::Item(at) => format!("/{at}"),
        Step::Property(name) => format!("/{name}"),
    }));
    if pointer.is_empty() { "the value".into() } else { format!("the value at {}", cut_short(&pointer)) }
}

/// What is wrong with a value that fails `keyword`.
fn predicate(keyword: &Keyword) -> String {
    let size = |of| match of {
        Types::STRING => "Length",
        Types::ARRAY => "Items",
        _ => "Properties",
    };
    match keyword {
        Keyword::Type(_) => "is not of its `type`".into(),
        Keyword::Enum(_) => "is not in its `enum` or `const`".into(),
        Keyword::Bound(bound) => format!("is beyond its `{}` of {}", bound.keyword(), bound.limit),
        Keyword::MultipleOf(step) => format!("is not a `multipleOf` {step}"),
        Keyword::MinSize(of, min) => format!("is below its `min{}` of {min}", size(*of)),
        Keyword::MaxSize(of, max) => format!("is above its `max{}` of {max}", size(*of)),
        Keyword::Pattern(pattern) => format!("does not match its `pattern` {}", pattern.source),
        Keyword::Format(pattern) => format!("does not have the `format` {}", pattern.source),
        Keyword::Contains { .. } => "has too few or too many items that match `contains`".into(),
        Keyword::UniqueItems => "repeats an item, against `uniqueItems`".into(),
        Keyword::Required(names) => format!("lacks one of the `required` properties {names:?}"),
        Keyword::PropertyNames(_) => "has a key that fails `propertyNames`".into(),
        Keyword::AnyOf(_) => "matches no branch of `anyOf`".into(),
        Keyword::OneOf(_) => "does not match exactly one branch of `oneOf`".into(),
        Keyword::Items { .. }
        | Keyword::Properties(_)
        | Keyword::Discriminator(_)
        | Keyword::Unevaluated { .. }
        | Keyword::AllOf(_)
        | Keyword::If { .. } => "fails a subschema".into(),
    }
}
