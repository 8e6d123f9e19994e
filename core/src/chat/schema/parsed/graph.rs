//! A schema once it is read: every draft's keywords in one spelling, and every reference resolved.

use std::cmp::Ordering;
use std::ops::Not;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Number, Value};

use super::fuel::{Exhausted, Fuel};
use super::pattern::Pattern;
use super::value::{Types, compare};

/// A subschema, or its negation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id {
    pub index: usize,
    pub negated: bool,
}

impl Id {
    pub const ANY: Self = Self { index: 0, negated: false };
    pub const NEVER: Self = Self { index: 0, negated: true };
}

impl Not for Id {
    type Output = Self;

    fn not(self) -> Self {
        Self { negated: !self.negated, ..self }
    }
}

pub struct Graph {
    /// Each subschema's keywords, in the order that they were written in. The first is [`Id::ANY`].
    pub nodes: Vec<Vec<Arc<Keyword>>>,
    pub root: Id,
}

impl Graph {
    pub fn keywords(&self, id: Id) -> &[Arc<Keyword>] {
        &self.nodes[id.index]
    }

    /// What `id` stands for, if it is only a reference.
    pub fn link(&self, id: Id) -> Option<Id> {
        let [only] = self.keywords(id) else { return None };
        let (Keyword::AllOf(targets) | Keyword::AnyOf(targets)) = &**only else { return None };
        let &[target] = &targets[..] else { return None };
        Some(if id.negated { !target } else { target })
    }
}

pub enum Keyword {
    Type(Types),
    /// Also `const`.
    Enum(IndexSet<Value>),
    Bound(Bound),
    MultipleOf(Number),
    /// The least length of a string, an array or an object.
    MinSize(Types, u64),
    MaxSize(Types, u64),
    Pattern(Arc<Pattern>),
    Format(&'static Pattern),
    Items {
        prefix: Vec<Id>,
        rest: Option<Id>,
    },
    Contains {
        item: Id,
        min: u64,
        max: Option<u64>,
    },
    UniqueItems,
    Properties(Properties),
    Required(Vec<String>),
    PropertyNames(Id),
    /// OpenAPI's `discriminator`. pydantic cannot read a union without this property, even if it has a default.
    /// The grammar requires it, but it makes no value invalid.
    Discriminator(String),
    /// `rest` holds for the items or properties that no other keyword of `beside` has evaluated.
    Unevaluated {
        of: Types,
        beside: Id,
        rest: Id,
    },
    /// Also `$ref`, and `not` by a negated member.
    AllOf(Vec<Id>),
    AnyOf(Vec<Id>),
    OneOf(Vec<Id>),
    /// Also each entry of `dependencies`, `dependentRequired` and `dependentSchemas`.
    If {
        condition: Id,
        then: Id,
        otherwise: Id,
    },
}

/// `minimum`, `maximum` or an exclusive one.
#[derive(Clone)]
pub struct Bound {
    pub limit: Number,
    /// How a number within the bound compares with the limit.
    pub side: Ordering,
    pub exclusive: bool,
}

impl Bound {
    pub fn admits(&self, number: &Number) -> bool {
        let side = compare(number, &self.limit);
        side == self.side || (side.is_eq() && !self.exclusive)
    }

    pub fn opposite(&self) -> Self {
        Self { limit: self.limit.clone(), side: self.side.reverse(), exclusive: !self.exclusive }
    }

    pub fn keyword(&self) -> &'static str {
        match (self.side.is_gt(), self.exclusive) {
            (true, false) => "minimum",
            (true, true) => "exclusiveMinimum",
            (false, false) => "maximum",
            (false, true) => "exclusiveMaximum",
        }
    }
}

/// `properties`, `patternProperties` and `additionalProperties`.
#[derive(Default)]
pub struct Properties {
    pub named: IndexMap<String, Id>,
    pub patterns: Vec<(Arc<Pattern>, Id)>,
    pub rest: Option<Id>,
}

impl Properties {
    /// The subschemas for the property `name`.
    pub fn schemas(&self, name: &str, fuel: &mut Fuel) -> Result<Vec<Id>, Exhausted> {
        fuel.spend_on(name)?;
        let mut schemas = Vec::from_iter(self.named.get(name).copied());
        for (pattern, schema) in &self.patterns {
            if pattern.is_found_in(name, fuel)? {
                schemas.push(*schema);
            }
        }
        if schemas.is_empty() {
            schemas.extend(self.rest);
        }
        Ok(schemas)
    }
}
