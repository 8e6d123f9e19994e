//! One alternative of a schema: keywords that all hold, gathered from its `allOf`s and `$ref`s.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexSet;
use serde_json::Value;

use crate::chat::schema::parsed::evaluate::Evaluator;
use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};
use crate::chat::schema::parsed::graph::{Bound, Graph, Id, Keyword, Properties};
use crate::chat::schema::parsed::value::Types;

#[derive(Clone)]
pub struct Shape {
    pub types: Types,
    /// In the schema's order. None is a `Type` or an `AllOf`.
    pub keywords: Vec<Arc<Keyword>>,
    /// The negated subschemas that hold too.
    pub exclusions: Vec<Id>,
    /// How many of the exclusions have been dealt with.
    pub resolved: usize,
    included: HashSet<Id>,
}

impl Shape {
    pub fn new(types: Types, keywords: Vec<Arc<Keyword>>) -> Self {
        Self { types, keywords, exclusions: Vec::new(), resolved: 0, included: HashSet::new() }
    }

    /// A copy for which `more` hold too. Their keywords go before the one at `place`.
    pub fn and(&self, more: &[Arc<Keyword>], place: usize, graph: &Graph, fuel: &mut Fuel) -> Result<Self, Exhausted> {
        fuel.spend(8 + self.keywords.len() + 3 * self.included.len())?;
        let mut shape = self.clone();
        let later = shape.keywords.split_off(place);
        let mut stack = Vec::from_iter(more.iter().rev());
        while let Some(keyword) = stack.pop() {
            fuel.spend(1)?;
            match &**keyword {
                Keyword::Type(types) => shape.types = shape.types & *types,
                Keyword::AllOf(ids) => {
                    fuel.spend(4 * ids.len())?;
                    for &id in ids.iter().rev() {
                        stack.extend(shape.include(id, graph).iter().rev());
                    }
                }
                _ => shape.keywords.push(Arc::clone(keyword)),
            }
        }
        shape.keywords.extend(later);
        Ok(shape)
    }

    /// Returns the keywords that are still to be added.
    fn include<'g>(&mut self, id: Id, graph: &'g Graph) -> &'g [Arc<Keyword>] {
        if self.included.contains(&!id) || (id.negated && graph.keywords(id).is_empty()) {
            self.types = Types::NONE;
        } else if self.included.insert(id) {
            if !id.negated {
                return graph.keywords(id);
            }
            self.exclusions.push(id);
        }
        &[]
    }

    pub fn each(&self) -> impl Iterator<Item = &Keyword> {
        self.keywords.iter().map(|keyword| &**keyword)
    }

    pub fn values(&self) -> Option<&IndexSet<Value>> {
        self.each().find_map(|keyword| if let Keyword::Enum(values) = keyword { Some(values) } else { None })
    }

    /// The tightest bound that numbers must be on this `side` of.
    pub fn bound(&self, side: Ordering) -> Option<&Bound> {
        let bounds = self.each().filter_map(|keyword| match keyword {
            Keyword::Bound(bound) if bound.side == side => Some(bound),
            _ => None,
        });
        bounds.reduce(|tightest, next| if next.admits(&tightest.limit) { tightest } else { next })
    }

    /// The least and the most that a string, an array or an object may hold.
    pub fn size(&self, of: Types) -> (u64, Option<u64>) {
        self.each().fold((0, None), |(min, max), keyword| match *keyword {
            Keyword::MinSize(types, least) if types == of => (min.max(least), max),
            Keyword::Contains { min: least, .. } if of == Types::ARRAY => (min.max(least), max),
            Keyword::MaxSize(types, most) if types == of => (min, Some(most.min(max.unwrap_or(most)))),
            _ => (min, max),
        })
    }

    pub fn prefix_length(&self) -> usize {
        let lengths =
            self.each().map(|keyword| if let Keyword::Items { prefix, .. } = keyword { prefix.len() } else { 0 });
        lengths.max().unwrap_or(0)
    }

    /// The subschemas for an array's item.
    pub fn item(&self, at: usize, fuel: &mut Fuel) -> Result<Vec<Id>, Exhausted> {
        fuel.spend(self.keywords.len())?;
        Ok(Vec::from_iter(self.each().filter_map(|keyword| match keyword {
            Keyword::Items { prefix, rest } => prefix.get(at).copied().or(*rest),
            _ => None,
        })))
    }

    pub fn properties(&self) -> impl Iterator<Item = &Properties> {
        self.each().filter_map(|keyword| if let Keyword::Properties(all) = keyword { Some(all) } else { None })
    }

    pub fn required(&self) -> impl Iterator<Item = &String> {
        self.each().flat_map(|keyword| match keyword {
            Keyword::Required(names) => &names[..],
            Keyword::Discriminator(name) => std::slice::from_ref(name),
            _ => &[],
        })
    }

    /// The properties that it names, in the order that they are written in.
    pub fn names(&self, fuel: &mut Fuel) -> Result<IndexSet<&String>, Exhausted> {
        let names = self.properties().flat_map(|properties| properties.named.keys()).chain(self.required());
        names.map(|name| fuel.spend_on(name).map(|()| name)).collect()
    }

    /// The subschemas for a property's value.
    pub fn property(&self, name: &str, graph: &Graph, fuel: &mut Fuel) -> Result<Vec<Id>, Exhausted> {
        fuel.spend(self.keywords.len())?;
        let mut schemas = Vec::new();
        for keyword in self.each() {
            match keyword {
                Keyword::Properties(properties) => schemas.extend(properties.schemas(name, fuel)?),
                &Keyword::PropertyNames(names) if !Evaluator::new(graph, fuel).allows_name(names, name)? => {
                    schemas.push(Id::NEVER);
                }
                _ => {}
            }
        }
        Ok(schemas)
    }
}
