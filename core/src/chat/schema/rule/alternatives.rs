//! Turns subschemas that must all hold into a union of [`Shape`]s: their disjunctive normal form, one level deep.
//!
//! Shapes that no value can have are dropped. That is how the branches of a discriminated union are found not to
//! overlap, and it keeps the product of several unions small.

use std::cmp::Ordering;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use indexmap::IndexSet;
use serde_json::Value;

use super::complement::ways;
use super::shape::Shape;
use crate::chat::schema::parsed::evaluate::Evaluator;
use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};
use crate::chat::schema::parsed::graph::{Graph, Id, Keyword};
use crate::chat::schema::parsed::value::{Types, float, weight};

/// How far into required properties and items a contradiction is looked for.
const MAX_DEPTH: usize = 12;
/// The most shapes that conditions may cut one into.
const MAX_CASES: usize = 32;
/// The same for the properties of all those shapes, since the parser follows every one that is still possible.
const MAX_CASE_PROPERTIES: usize = 512;

pub struct Alternatives<'g> {
    pub graph: &'g Graph,
    pub fuel: &'g mut Fuel,
    /// Whether `if`, `not` and the "only" of `oneOf` are worked into the shapes.
    with_conditions: bool,
    known: HashMap<Vec<Id>, Rc<[Shape]>>,
    in_progress: Vec<Vec<Id>>,
}

impl<'g> Alternatives<'g> {
    pub fn new(graph: &'g Graph, fuel: &'g mut Fuel, with_conditions: bool) -> Self {
        Self { graph, fuel, with_conditions, known: HashMap::new(), in_progress: Vec::new() }
    }

    /// One spelling for subschemas that differ only by references, repeats and empty ones.
    pub fn simplify(&mut self, schemas: &[Id]) -> Result<Vec<Id>, Exhausted> {
        let mut targets = IndexSet::new();
        for &(mut id) in schemas {
            self.fuel.spend(1)?;
            while let Some(target) = self.graph.link(id) {
                self.fuel.spend(1)?;
                id = target;
            }
            if id.negated || !self.graph.keywords(id).is_empty() {
                targets.insert(id);
            }
        }
        Ok(Vec::from_iter(targets))
    }

    /// `schemas` are [simplified](Self::simplify).
    pub fn of(&mut self, schemas: &[Id]) -> Result<Rc<[Shape]>, Exhausted> {
        if let Some(known) = self.known.get(schemas) {
            return Ok(Rc::clone(known));
        }
        self.in_progress.push(schemas.into());
        let mut shapes = self.split(&Shape::new(Types::ALL, Vec::new()), vec![Keyword::AllOf(schemas.into())])?;
        if self.with_conditions {
            let share = MAX_CASE_PROPERTIES / shapes.len().max(1);
            for shape in std::mem::take(&mut shapes) {
                let most = share / shape.names(self.fuel)?.len().max(1);
                shapes.extend(self.cases(shape, most.clamp(1, MAX_CASES))?);
            }
        }
        self.in_progress.pop();
        let shapes = Rc::from(shapes);
        self.known.insert(schemas.into(), Rc::clone(&shapes));
        Ok(shapes)
    }

    /// What is possible of `shape` and `more`, with a shape for each branch of their `anyOf`s and `oneOf`s.
    fn split(&mut self, shape: &Shape, more: Vec<Keyword>) -> Result<Vec<Shape>, Exhausted> {
        let more = Vec::from_iter(more.into_iter().map(Arc::new));
        let mut stack = vec![shape.and(&more, shape.keywords.len(), self.graph, self.fuel)?];
        let mut shapes = Vec::new();
        while let Some(shape) = stack.pop() {
            let Some(mut shape) = self.narrow(shape)? else { continue };
            let is_union = |keyword: &Keyword| matches!(keyword, Keyword::AnyOf(_) | Keyword::OneOf(_));
            let Some(place) = shape.each().position(is_union) else {
                shapes.push(shape);
                continue;
            };
            let union = shape.keywords.remove(place);
            let (Keyword::AnyOf(branches) | Keyword::OneOf(branches)) = &*union else { continue };
            let is_exclusive = self.with_conditions && matches!(*union, Keyword::OneOf(_));
            let rivals = if is_exclusive { &branches[..] } else { &[] };
            for (at, &branch) in branches.iter().enumerate().rev() {
                let others = rivals.iter().enumerate().filter(|&(other, _)| other != at).map(|(_, &rival)| !rival);
                let chosen = Keyword::AllOf([branch].into_iter().chain(others).collect());
                stack.push(shape.and(&[Arc::new(chosen)], place, self.graph, self.fuel)?);
            }
        }
        Ok(shapes)
    }

    /// Cuts `shape` by each of its conditions, but for those that would make more than `most` shapes.
    fn cases(&mut self, shape: Shape, most: usize) -> Result<Vec<Shape>, Exhausted> {
        let mut done = Vec::new();
        let mut queue = VecDeque::from([shape]);
        while let Some(mut shape) = queue.pop_front() {
            match self.take_condition(&mut shape)? {
                None => done.push(shape),
                Some(cases) if done.len() + queue.len() + cases.len() <= most => queue.extend(cases),
                Some(_) => queue.push_front(shape),
            }
        }
        Ok(done)
    }

    /// Takes an exclusion or an `if` from `shape`, and returns the shapes that meet it.
    fn take_condition(&mut self, shape: &mut Shape) -> Result<Option<Vec<Shape>>, Exhausted> {
        while let Some(&exclusion) = shape.exclusions.get(shape.resolved) {
            shape.resolved += 1;
            let bare = Shape::new(shape.types, shape.keywords.clone());
            if !self.split(&bare, vec![Keyword::AllOf(vec![!exclusion])])?.is_empty() {
                return self.failing(shape, !exclusion).map(Some);
            }
        }
        let Some((place, branches)) = shape.each().enumerate().find_map(|(place, keyword)| match *keyword {
            Keyword::If { condition, then, otherwise } => Some((place, [[condition, then], [!condition, otherwise]])),
            _ => None,
        }) else {
            return Ok(None);
        };
        shape.keywords.remove(place);
        let [then, otherwise] = branches.map(|branch| self.split(shape, vec![Keyword::AllOf(branch.into())]));
        Ok(Some([then?, otherwise?].into_iter().flatten().collect()))
    }

    /// The shapes within `shape` that fail `schema`.
    fn failing(&mut self, shape: &Shape, schema: Id) -> Result<Vec<Shape>, Exhausted> {
        let mut all_ways = Vec::new();
        for keyword in self.graph.keywords(schema) {
            self.fuel.spend(shape.keywords.len())?;
            all_ways.extend(ways(keyword, shape, self.fuel)?);
        }
        // A way that takes a whole type covers every other way of that type.
        let (whole, partial): (Vec<_>, Vec<_>) = all_ways.into_iter().partition(|(_, keywords)| keywords.is_empty());
        let covered = whole.iter().fold(Types::NONE, |covered, (types, _)| covered | *types);
        let mut shapes = self.split(shape, vec![Keyword::Type(covered)])?;
        for (types, mut keywords) in partial {
            self.fuel.spend(1)?;
            if shape.types.overlaps(types & !covered) {
                keywords.push(Keyword::Type(types & !covered));
                shapes.extend(self.split(shape, keywords)?);
            }
        }
        Ok(shapes)
    }

    /// Takes out the types and listed values that contradict another keyword. Nothing may be left.
    fn narrow(&mut self, mut shape: Shape) -> Result<Option<Shape>, Exhausted> {
        if let Some(values) = shape.values() {
            let kept = self.possible_values(values, &shape)?;
            return Ok((!kept.is_empty()).then(|| Shape::new(shape.types, vec![Arc::new(Keyword::Enum(kept))])));
        }
        for types in [Types::INTEGER, Types::FRACTION, Types::STRING, Types::ARRAY, Types::OBJECT] {
            if shape.types.overlaps(types) && self.rules_out(&shape, types)? {
                shape.types = shape.types & !types;
            }
        }
        Ok((shape.types != Types::NONE).then_some(shape))
    }

    fn possible_values(&mut self, values: &IndexSet<Value>, shape: &Shape) -> Result<IndexSet<Value>, Exhausted> {
        self.fuel.spend(values.iter().map(|value| 4 * weight(value)).sum())?;
        let mut evaluator = Evaluator::new(self.graph, self.fuel);
        let mut kept = IndexSet::new();
        for value in values.iter().filter(|value| shape.types.overlaps(Types::of(value))) {
            let meets = shape.each().try_fold(true, |all, keyword| Ok(all && evaluator.meets(keyword, value)?))?;
            if shape.exclusions.iter().try_fold(meets, |all, &id| Ok(all && evaluator.passes(id, value)?))? {
                kept.insert(value.clone());
            }
        }
        Ok(kept)
    }

    /// Whether `shape` is known to have no value of the one type `of`.
    fn rules_out(&mut self, shape: &Shape, of: Types) -> Result<bool, Exhausted> {
        let (min, max) = shape.size(of);
        if max.is_some_and(|max| max < min) {
            return Ok(true);
        }
        match of {
            Types::INTEGER | Types::FRACTION => return Ok(has_no_number(shape, of)),
            Types::ARRAY => {
                for at in (0..=shape.prefix_length()).take_while(|&at| (at as u64) < min) {
                    let item = shape.item(at, self.fuel)?;
                    if self.is_impossible(&item)? {
                        return Ok(true);
                    }
                }
            }
            Types::OBJECT => {
                for name in shape.required() {
                    let property = shape.property(name, self.graph, self.fuel)?;
                    if self.is_impossible(&property)? {
                        return Ok(true);
                    }
                }
            }
            _ => {}
        }
        Ok(false)
    }

    fn is_impossible(&mut self, schemas: &[Id]) -> Result<bool, Exhausted> {
        let schemas = self.simplify(schemas)?;
        let is_undecided = self.in_progress.len() > MAX_DEPTH || self.in_progress.contains(&schemas);
        Ok(schemas.contains(&Id::NEVER) || (!is_undecided && self.of(&schemas)?.is_empty()))
    }
}

fn has_no_number(shape: &Shape, of: Types) -> bool {
    let (Some(low), Some(high)) = (shape.bound(Ordering::Greater), shape.bound(Ordering::Less)) else { return false };
    let [least, most] = [low, high].map(|bound| float(&bound.limit));
    let first_integer = if low.exclusive { least.floor() + 1.0 } else { least.ceil() };
    let last_integer = if high.exclusive { most.ceil() - 1.0 } else { most.floor() };
    !low.admits(&high.limit) || !high.admits(&low.limit) || (of == Types::INTEGER && first_integer > last_integer)
}
