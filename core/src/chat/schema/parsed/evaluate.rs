//! Whether a value meets a schema, within a bound on the work and on the stack.
//!
//! The validators on crates.io have no such bound, and a kilobyte of nested `anyOf` keeps them busy for years.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::Value;

use super::fuel::{Exhausted, Fuel};
use super::graph::{Graph, Id, Keyword};
use super::value::{Decimal, Types, weight};

/// How many subschemas may be open at once. That is within a thread's default stack.
const MAX_DEPTH: usize = 512;
const MAX_REMEMBERED: usize = 100_000;

pub enum Fault<'a> {
    /// The keyword that the value at `path` fails, or none if a `not` or `false` rules it out. The path is reversed.
    Mismatch {
        keyword: Option<&'a Keyword>,
        path: Vec<Step<'a>>,
    },
    Exhausted,
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Item(usize),
    Property(&'a str),
}

impl From<Exhausted> for Fault<'_> {
    fn from(_: Exhausted) -> Self {
        Self::Exhausted
    }
}

/// Its values must be [canonical](super::value::canonical).
pub struct Evaluator<'a, 'f> {
    graph: &'a Graph,
    fuel: &'f mut Fuel,
    depth: usize,
    /// Without this, a recursive union takes time exponential in the depth of the value.
    remembered: HashMap<(Id, *const Value), bool>,
}

impl<'a, 'f> Evaluator<'a, 'f> {
    pub fn new(graph: &'a Graph, fuel: &'f mut Fuel) -> Self {
        Self { graph, fuel, depth: 0, remembered: HashMap::new() }
    }

    pub fn check(&mut self, mut id: Id, value: &'a Value) -> Result<(), Fault<'a>> {
        while let Some(target) = self.graph.link(id) {
            self.fuel.spend(1)?;
            id = target;
        }
        self.descend(|this| {
            if !id.negated {
                this.graph.keywords(id).iter().try_for_each(|keyword| this.check_keyword(keyword, value))
            } else if this.passes(!id, value)? {
                Err(Fault::Mismatch { keyword: None, path: Vec::new() })
            } else {
                Ok(())
            }
        })
    }

    pub fn passes(&mut self, id: Id, value: &'a Value) -> Result<bool, Exhausted> {
        self.fuel.spend(1)?;
        let key = (id, ptr::from_ref(value));
        if let Some(&known) = self.remembered.get(&key) {
            return Ok(known);
        }
        let passes = verdict(self.check(id, value))?;
        if Types::of(value).overlaps(Types::ARRAY | Types::OBJECT) && self.remembered.len() < MAX_REMEMBERED {
            self.remembered.insert(key, passes);
        }
        Ok(passes)
    }

    pub fn meets(&mut self, keyword: &'a Keyword, value: &'a Value) -> Result<bool, Exhausted> {
        verdict(self.check_keyword(keyword, value))
    }

    fn descend<E: From<Exhausted>>(&mut self, work: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        self.fuel.spend(1)?;
        if self.depth == MAX_DEPTH {
            return Err(Exhausted.into());
        }
        self.depth += 1;
        let outcome = work(self);
        self.depth -= 1;
        outcome
    }

    fn check_member(&mut self, id: Id, step: Step<'a>, member: &'a Value) -> Result<(), Fault<'a>> {
        self.check(id, member).map_err(|mut fault| {
            if let Fault::Mismatch { path, .. } = &mut fault {
                path.push(step);
            }
            fault
        })
    }

    /// The keywords that leave the blame with a subschema.
    fn check_keyword(&mut self, keyword: &'a Keyword, value: &'a Value) -> Result<(), Fault<'a>> {
        self.fuel.spend(1)?;
        match (keyword, value) {
            (Keyword::AllOf(all), _) => all.iter().try_for_each(|&id| self.check(id, value)),
            (&Keyword::If { condition, then, otherwise }, _) => {
                let consequence = if self.passes(condition, value)? { then } else { otherwise };
                self.check(consequence, value)
            }
            (Keyword::Items { prefix, rest }, Value::Array(_)) => {
                let schemas = prefix.iter().chain(rest.iter().cycle());
                members(value).zip(schemas).try_for_each(|((step, item), &id)| self.check_member(id, step, item))
            }
            (Keyword::Properties(properties), Value::Object(members)) => {
                members.iter().try_for_each(|(name, member)| {
                    let schemas = properties.schemas(name, self.fuel)?;
                    schemas.into_iter().try_for_each(|id| self.check_member(id, Step::Property(name), member))
                })
            }
            (&Keyword::Unevaluated { of, beside, rest }, _) if of == Types::of(value) => {
                let mut evaluated = HashSet::new();
                self.fuel.spend(size(value))?;
                self.mark_evaluated(beside, value, Some(keyword), &mut evaluated)?;
                let mut others = members(value).filter(|&(_, member)| !evaluated.contains(&ptr::from_ref(member)));
                others.try_for_each(|(step, member)| self.check_member(rest, step, member))
            }
            _ if self.holds(keyword, value)? => Ok(()),
            _ => Err(Fault::Mismatch { keyword: Some(keyword), path: Vec::new() }),
        }
    }

    /// The keywords that take the blame themselves. Each holds for the types that it is not about.
    fn holds(&mut self, keyword: &'a Keyword, value: &'a Value) -> Result<bool, Exhausted> {
        Ok(match (keyword, value) {
            (Keyword::Type(types), _) => types.overlaps(Types::of(value)),
            (Keyword::Enum(values), _) => {
                self.fuel.spend(weight(value))?;
                values.contains(value)
            }
            (Keyword::Bound(bound), Value::Number(number)) => bound.admits(number),
            (Keyword::MultipleOf(step), Value::Number(number)) => {
                let [number, step] = [number, step].map(Decimal::new);
                self.fuel.spend(8 + number.exponent.abs_diff(step.exponent) as usize)?;
                number.is_multiple_of(step)
            }
            (&Keyword::MinSize(of, min), _) if of == Types::of(value) => self.size(value)? >= min,
            (&Keyword::MaxSize(of, max), _) if of == Types::of(value) => self.size(value)? <= max,
            (Keyword::Pattern(pattern), Value::String(text)) => pattern.is_found_in(text, self.fuel)?,
            (Keyword::Format(pattern), Value::String(text)) => pattern.is_found_in(text, self.fuel)?,
            (&Keyword::Contains { item, min, max }, Value::Array(items)) => {
                let found = self.count(items.iter().map(|value| (item, value)), usize::MAX)? as u64;
                (min..=max.unwrap_or(u64::MAX)).contains(&found)
            }
            (Keyword::UniqueItems, Value::Array(items)) => {
                self.fuel.spend(weight(value))?;
                HashSet::<&Value>::from_iter(items).len() == items.len()
            }
            (Keyword::Required(names), Value::Object(members)) => {
                names.iter().try_for_each(|name| self.fuel.spend_on(name))?;
                names.iter().all(|name| members.contains_key(name))
            }
            (&Keyword::PropertyNames(schema), Value::Object(members)) => {
                members.keys().try_fold(true, |all, name| Ok(all && self.allows_name(schema, name)?))?
            }
            (Keyword::AnyOf(branches), _) => self.count(branches.iter().map(|&id| (id, value)), 1)? == 1,
            (Keyword::OneOf(branches), _) => self.count(branches.iter().map(|&id| (id, value)), 2)? == 1,
            _ => true,
        })
    }

    pub fn allows_name(&mut self, schema: Id, name: &str) -> Result<bool, Exhausted> {
        self.fuel.spend_on(name)?;
        Evaluator { depth: self.depth, ..Evaluator::new(self.graph, self.fuel) }.passes(schema, &name.into())
    }

    fn size(&mut self, value: &Value) -> Result<u64, Exhausted> {
        self.fuel.spend_on(value.as_str().unwrap_or_default())?;
        Ok(size(value) as u64)
    }

    /// How many of `pairs` pass, up to `enough`.
    fn count(&mut self, pairs: impl Iterator<Item = (Id, &'a Value)>, enough: usize) -> Result<usize, Exhausted> {
        let mut passed = 0;
        for (id, value) in pairs {
            passed += usize::from(self.passes(id, value)?);
            if passed == enough {
                break;
            }
        }
        Ok(passed)
    }

    /// Adds the members of `value` that a keyword of `id` other than `asker` evaluates.
    fn mark_evaluated(
        &mut self,
        id: Id,
        value: &'a Value,
        asker: Option<&Keyword>,
        evaluated: &mut HashSet<*const Value>,
    ) -> Result<(), Exhausted> {
        let keywords = if id.negated { &[] } else { self.graph.keywords(id) };
        for keyword in keywords.iter().filter(|&keyword| !asker.is_some_and(|asker| ptr::eq(asker, &**keyword))) {
            self.fuel.spend(1 + size(value))?;
            for (step, member) in members(value) {
                let evaluates = match (&**keyword, step) {
                    (Keyword::Items { prefix, rest }, Step::Item(at)) => at < prefix.len() || rest.is_some(),
                    (&Keyword::Contains { item, .. }, Step::Item(_)) => self.passes(item, member)?,
                    (Keyword::Properties(all), Step::Property(name)) => !all.schemas(name, self.fuel)?.is_empty(),
                    (&Keyword::Unevaluated { of, .. }, _) => of == Types::of(value),
                    _ => false,
                };
                evaluated.extend(evaluates.then_some(ptr::from_ref(member)));
            }
            let applied = match **keyword {
                Keyword::AllOf(ref ids) | Keyword::AnyOf(ref ids) | Keyword::OneOf(ref ids) => ids.clone(),
                Keyword::If { condition, then, .. } if self.passes(condition, value)? => vec![condition, then],
                Keyword::If { otherwise, .. } => vec![otherwise],
                _ => Vec::new(),
            };
            for inner in applied {
                // A failed `allOf` fails the value anyway, and has the better explanation.
                if !matches!(**keyword, Keyword::AnyOf(_) | Keyword::OneOf(_)) || self.passes(inner, value)? {
                    self.descend(|this| this.mark_evaluated(inner, value, None, evaluated))?;
                }
            }
        }
        Ok(())
    }
}

fn verdict(outcome: Result<(), Fault>) -> Result<bool, Exhausted> {
    match outcome {
        Err(Fault::Exhausted) => Err(Exhausted),
        other => Ok(other.is_ok()),
    }
}

fn members(value: &Value) -> impl Iterator<Item = (Step<'_>, &Value)> {
    let items = value.as_array().into_iter().flatten().enumerate().map(|(at, item)| (Step::Item(at), item));
    items.chain(value.as_object().into_iter().flatten().map(|(name, member)| (Step::Property(name), member)))
}

fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.chars().count(),
        Value::Array(items) => items.len(),
        Value::Object(members) => members.len(),
        _ => 0,
    }
}
