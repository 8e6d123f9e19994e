//! The ways to fail a subschema, in keywords that a grammar enforces. They are what makes `oneOf`, `not` and `if` exact.
//!
//! Where no keyword says the opposite, as for `pattern`, a way says less, and the check of the answer does the rest.

use std::cmp::Ordering;
use std::ptr;
use std::sync::Arc;

use indexmap::IndexSet;
use serde_json::Value;

use super::shape::Shape;
use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};
use crate::chat::schema::parsed::graph::{Bound, Id, Keyword, Properties};
use crate::chat::schema::parsed::pattern::Pattern;
use crate::chat::schema::parsed::value::{Types, compare};

/// The most branches of a `oneOf` whose pairs are listed.
const MAX_PAIRED_BRANCHES: usize = 6;
/// The most text of an `enum` that a pattern avoids.
const MAX_AVOIDED_BYTES: usize = 256;

/// A value of one of these types that meets these keywords.
pub type Way = (Types, Vec<Keyword>);

/// How a value of `shape` can fail `keyword`.
pub fn ways(keyword: &Keyword, shape: &Shape, fuel: &mut Fuel) -> Result<Vec<Way>, Exhausted> {
    let all_of = |ids: Vec<Id>| (Types::ALL, vec![Keyword::AllOf(ids)]);
    let none_of = |ids: &[Id]| all_of(ids.iter().map(|&id| !id).collect());
    let at_least = |of, size: usize| (of, vec![Keyword::MinSize(of, size as u64)]);
    Ok(match keyword {
        _ if shape.each().any(|known| is_same_pattern(known, keyword)) => Vec::new(),
        &Keyword::Type(types) => vec![(!types, Vec::new())],
        Keyword::Enum(values) => other_values(values, fuel)?,
        Keyword::Bound(bound) => vec![(Types::NUMBER, vec![Keyword::Bound(bound.opposite())])],
        Keyword::MultipleOf(_) => vec![(Types::NUMBER, Vec::new())],
        Keyword::MinSize(_, 0) | Keyword::Discriminator(_) => Vec::new(),
        &Keyword::MinSize(of, min) => vec![(of, vec![Keyword::MaxSize(of, min - 1)])],
        &Keyword::MaxSize(of, max) => vec![(of, vec![Keyword::MinSize(of, max.saturating_add(1))])],
        Keyword::Pattern(_) | Keyword::Format(_) => vec![(Types::STRING, Vec::new())],
        Keyword::Items { prefix, rest } => {
            fuel.spend(prefix.len().pow(2))?;
            let wrong_item = |(at, &item): (usize, &Id)| {
                let items = Keyword::Items { prefix: [vec![Id::ANY; at], vec![!item]].concat(), rest: None };
                (Types::ARRAY, vec![Keyword::MinSize(Types::ARRAY, at as u64 + 1), items])
            };
            let wrong_rest = rest.map(|_| at_least(Types::ARRAY, prefix.len() + 1));
            prefix.iter().enumerate().map(wrong_item).chain(wrong_rest).collect()
        }
        &Keyword::Contains { item, min: 1, max: None } => {
            vec![(Types::ARRAY, vec![Keyword::Items { prefix: Vec::new(), rest: Some(!item) }])]
        }
        Keyword::Contains { .. } => vec![(Types::ARRAY, Vec::new())],
        Keyword::UniqueItems => vec![at_least(Types::ARRAY, 2)],
        Keyword::Properties(properties) => wrong_properties(properties, shape, fuel)?,
        Keyword::Required(names) => {
            let missing =
                |name: &String| fuel.spend_on(name).map(|()| (Types::OBJECT, vec![property(name, Id::NEVER)]));
            names.iter().map(missing).collect::<Result<_, _>>()?
        }
        Keyword::PropertyNames(_) => vec![at_least(Types::OBJECT, 1)],
        &Keyword::Unevaluated { of, .. } => vec![at_least(of, 1)],
        Keyword::AllOf(ids) => ids.iter().map(|&id| none_of(&[id])).collect(),
        Keyword::AnyOf(ids) => vec![none_of(ids)],
        Keyword::OneOf(ids) if ids.len() > MAX_PAIRED_BRANCHES => vec![(Types::ALL, Vec::new())],
        Keyword::OneOf(ids) => {
            let pairs = (0..ids.len()).flat_map(|last| (0..last).map(move |first| vec![ids[first], ids[last]]));
            pairs.map(all_of).chain([none_of(ids)]).collect()
        }
        &Keyword::If { condition, then, otherwise } => {
            vec![all_of(vec![condition, !then]), none_of(&[condition, otherwise])]
        }
    })
}

fn is_same_pattern(left: &Keyword, right: &Keyword) -> bool {
    match (left, right) {
        (Keyword::Pattern(left), Keyword::Pattern(right)) => Arc::ptr_eq(left, right),
        (Keyword::Format(left), Keyword::Format(right)) => ptr::eq(*left, *right),
        _ => false,
    }
}

fn property(name: &str, schema: Id) -> Keyword {
    Keyword::Properties(Properties { named: [(name.into(), schema)].into(), ..Properties::default() })
}

fn wrong_properties(properties: &Properties, shape: &Shape, fuel: &mut Fuel) -> Result<Vec<Way>, Exhausted> {
    let mut names = shape.names(fuel)?;
    let names_its_own = names.iter().any(|&name| !properties.named.contains_key(name));
    names.extend(properties.named.keys());
    let mut ways = Vec::new();
    for name in names {
        for schema in properties.schemas(name, fuel)? {
            ways.push((Types::OBJECT, vec![Keyword::Required(vec![name.clone()]), property(name, !schema)]));
        }
    }
    // A shape with properties of its own is told apart by those, and not by a key that nobody has named.
    let is_closed = |own: &Properties| own.rest == Some(Id::NEVER) && own.patterns.is_empty();
    let is_record = |own: &Properties| own.rest.is_some_and(|rest| rest.index != 0) || !own.patterns.is_empty();
    let has_other_keys = !shape.properties().any(is_closed) && (!names_its_own || shape.properties().any(is_record));
    if has_other_keys && (properties.rest.is_some_and(|rest| rest != Id::ANY) || !properties.patterns.is_empty()) {
        ways.push((Types::OBJECT, vec![Keyword::MinSize(Types::OBJECT, 1)]));
    }
    Ok(ways)
}

fn other_values(values: &IndexSet<Value>, fuel: &mut Fuel) -> Result<Vec<Way>, Exhausted> {
    fuel.spend(8 * values.len())?;
    let booleans = IndexSet::from_iter([true, false].map(Value::from).into_iter().filter(|it| !values.contains(it)));
    let mut ways = vec![(Types::BOOLEAN, vec![Keyword::Enum(booleans)])];
    let mut whole_types = Types::ARRAY | Types::OBJECT;
    if !values.contains(&Value::Null) {
        whole_types = whole_types | Types::NULL;
    }

    let words = Vec::from_iter(values.iter().filter_map(Value::as_str));
    let bytes: usize = words.iter().map(|word| word.len() + 1).sum();
    if (1..=MAX_AVOIDED_BYTES).contains(&bytes) {
        fuel.spend(bytes * bytes)?;
        ways.push((Types::STRING, vec![Keyword::Pattern(Arc::new(Pattern::none_of(&words)))]));
    } else {
        whole_types = whole_types | Types::STRING;
    }

    let mut numbers = Vec::from_iter(values.iter().filter_map(Value::as_number));
    numbers.sort_by(|left, right| compare(left, right));
    let beyond = |at: Option<usize>, side| {
        numbers.get(at?).map(|&limit| Keyword::Bound(Bound { limit: limit.clone(), side, exclusive: true }))
    };
    ways.extend((0..=numbers.len()).map(|gap| {
        let ends = [beyond(gap.checked_sub(1), Ordering::Greater), beyond(Some(gap), Ordering::Less)];
        (Types::NUMBER, ends.into_iter().flatten().collect())
    }));
    ways.push((whole_types, Vec::new()));
    Ok(ways)
}
