//! Writes a schema anew in the keywords that llguidance enforces, with nothing left for it to intersect.
//!
//! The result takes every valid value, but for what docs/schemas.md lists, and as few others as it can.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value, json};

use super::alternatives::Alternatives;
use super::shape::Shape;
use super::{numbers, strings};
use crate::chat::schema::MAX_PROPERTIES;
use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};
use crate::chat::schema::parsed::graph::{Graph, Id, Keyword};
use crate::chat::schema::parsed::value::{Types, weight};

/// Deeper definitions wait in a list, and not on the stack.
const MAX_DEPTH: usize = 24;
/// The most values that a set may choose from, for the grammar to list every order of them: 65 arrays.
const MAX_LISTED_SET: usize = 4;

/// Gives `false` if no value is valid.
pub fn rewrite(graph: &Graph, fuel: &mut Fuel, with_conditions: bool) -> Result<Value, Exhausted> {
    let mut writer = Writer {
        alternatives: Alternatives::new(graph, fuel, with_conditions),
        written: HashMap::new(),
        fragile: HashSet::new(),
        fragile_uses: 0,
        definitions: Map::new(),
        postponed: Vec::new(),
        depth: 0,
    };
    let root = writer.schema(&[graph.root])?;
    while let Some((name, schemas)) = writer.postponed.pop() {
        let definition = writer.union(&schemas)?;
        writer.definitions.insert(name, definition);
    }
    Ok(if root == false { root } else { json!({ "allOf": [root], "$defs": writer.definitions }) })
}

struct Writer<'g> {
    alternatives: Alternatives<'g>,
    /// What stands for each set of subschemas: a reference, or a schema that is small.
    written: HashMap<Vec<Id>, Value>,
    /// The sets that lead to a cycle or to key patterns. llguidance may fail to intersect those with anything.
    fragile: HashSet<Vec<Id>>,
    /// How often something fragile has been written.
    fragile_uses: usize,
    definitions: Map<String, Value>,
    postponed: Vec<(String, Vec<Id>)>,
    depth: usize,
}

impl Writer<'_> {
    fn fuel(&mut self) -> &mut Fuel {
        self.alternatives.fuel
    }

    /// The values that meet all of `schemas`.
    fn schema(&mut self, schemas: &[Id]) -> Result<Value, Exhausted> {
        let schemas = self.alternatives.simplify(schemas)?;
        let written = match self.written.get(&schemas) {
            Some(written) => written.clone(),
            None if schemas.is_empty() => true.into(),
            None => self.define(&schemas)?,
        };
        self.fuel().spend(4 * weight(&written))?;
        self.fragile_uses += usize::from(self.fragile.contains(&schemas));
        self.written.insert(schemas, written.clone());
        Ok(written)
    }

    fn define(&mut self, schemas: &[Id]) -> Result<Value, Exhausted> {
        // llguidance passes over an impossible string or number where it stands, but not behind a reference.
        let is_scalar = |shape: &Shape| shape.values().is_none() && !shape.types.overlaps(Types::ARRAY | Types::OBJECT);
        if self.alternatives.of(schemas)?.iter().all(is_scalar) {
            return self.union(schemas);
        }
        let name = self.written.len().to_string();
        let reference = json!({ "$ref": format!("#/$defs/{name}") });
        self.written.insert(schemas.into(), reference.clone());
        self.fragile.insert(schemas.into());
        if self.depth == MAX_DEPTH {
            self.postponed.push((name, schemas.into()));
            return Ok(reference);
        }
        let fragile_uses = self.fragile_uses;
        self.depth += 1;
        let definition = self.union(schemas)?;
        self.depth -= 1;
        if self.fragile_uses == fragile_uses {
            self.fragile.remove(schemas);
        }
        let written = if definition == false { false.into() } else { reference };
        self.definitions.insert(name, definition);
        Ok(written)
    }

    fn union(&mut self, schemas: &[Id]) -> Result<Value, Exhausted> {
        let mut branches = Vec::new();
        for shape in self.alternatives.of(schemas)?.iter() {
            if let Some(values) = shape.values() {
                branches.push(json!({ "enum": Vec::from_iter(values) }));
                continue;
            }
            let has = |types| shape.types.overlaps(types);
            branches.extend(has(Types::NULL).then(|| json!({ "type": "null" })));
            branches.extend(has(Types::BOOLEAN).then(|| json!({ "type": "boolean" })));
            branches.extend(has(Types::NUMBER).then(|| numbers::write(shape)));
            if has(Types::STRING) {
                branches.extend(strings::write(shape, self.fuel())?);
            }
            if has(Types::ARRAY) {
                branches.extend(self.array(shape)?);
            }
            if has(Types::OBJECT) {
                branches.extend(self.object(shape)?);
            }
        }
        self.fuel().spend(branches.iter().map(weight).sum())?;
        Ok(any_of(branches))
    }

    /// The values that meet all of `schemas`, if they are listed.
    fn listed(&mut self, schemas: &[Id]) -> Result<Option<IndexSet<Value>>, Exhausted> {
        let schemas = self.alternatives.simplify(schemas)?;
        let shapes = self.alternatives.of(&schemas)?;
        self.fuel().spend(shapes.len())?;
        let Some(lists) = shapes.iter().map(Shape::values).collect::<Option<Vec<_>>>() else { return Ok(None) };
        let values = lists.into_iter().flatten().map(|value| self.fuel().spend(weight(value)).map(|()| value.clone()));
        values.collect::<Result<_, _>>().map(Some)
    }

    fn array(&mut self, shape: &Shape) -> Result<Option<Value>, Exhausted> {
        let (min, mut max) = shape.size(Types::ARRAY);
        let mut prefix = Vec::new();
        for at in 0..shape.prefix_length() {
            let item = shape.item(at, self.fuel())?;
            prefix.push(self.schema(&item)?);
        }
        let mut rest = shape.item(prefix.len(), self.fuel())?;
        if rest.is_empty() && !shape.each().any(|keyword| matches!(keyword, Keyword::Contains { .. })) {
            rest.extend(unevaluated(shape, Types::ARRAY));
        }
        let is_set = prefix.is_empty() && shape.each().any(|keyword| matches!(keyword, Keyword::UniqueItems));
        if is_set && let Some(values) = self.listed(&rest)? {
            let most = max.unwrap_or(u64::MAX).min(values.len() as u64);
            if values.len() <= MAX_LISTED_SET {
                let arrays = arrangements(&values, min as usize, most as usize, self.fuel())?;
                return Ok((!arrays.is_empty()).then(|| json!({ "enum": arrays })));
            }
            max = Some(most);
        }
        let rest = self.schema(&rest)?;
        let first_impossible = prefix.iter().chain([&rest]).position(|item| *item == false);
        let max = max.into_iter().chain(first_impossible.map(|at| at as u64)).min();
        let mut schema = json!({ "type": "array", "prefixItems": prefix, "items": rest, "minItems": min });
        if let Some(max) = max {
            schema["maxItems"] = max.into();
        }
        Ok(max.is_none_or(|max| min <= max).then_some(schema))
    }

    fn object(&mut self, shape: &Shape) -> Result<Option<Value>, Exhausted> {
        let key_schemas = Vec::from_iter(shape.each().filter_map(|keyword| match *keyword {
            Keyword::PropertyNames(schema) => Some(schema),
            _ => None,
        }));
        let listed_keys = self.listed(&key_schemas)?.filter(|keys| keys.len() <= MAX_PROPERTIES);
        let required = HashSet::<&String>::from_iter(shape.required());
        let (min, max) = shape.size(Types::OBJECT);
        let is_full = max.is_some_and(|max| max <= required.len() as u64);

        let mut names = IndexSet::<&str>::from_iter(shape.names(self.fuel())?.into_iter().map(String::as_str));
        names.extend(listed_keys.iter().flatten().filter_map(Value::as_str));
        let fragile_uses = self.fragile_uses;
        let mut properties = Map::new();
        for name in names.into_iter().map(String::from).filter(|name| !is_full || required.contains(name)) {
            let property = shape.property(&name, self.alternatives.graph, self.fuel())?;
            properties.insert(name, self.schema(&property)?);
        }
        let (mut patterns, rest) = match listed_keys {
            None if !is_full => self.other_properties(shape, &key_schemas)?,
            _ => (Map::new(), false.into()),
        };
        // llguidance intersects a named property with the pattern that its name matches, which is done already.
        for (pattern, schema) in patterns.iter_mut().filter(|(_, schema)| schema.is_object()) {
            if self.fragile_uses > fragile_uses && strings::may_match(pattern, &properties, self.fuel())? {
                *schema = true.into();
            }
        }
        self.fragile_uses += patterns.len();

        let is_closed = rest == false && patterns.values().all(|schema| *schema == false);
        let possible = properties.values().filter(|&schema| *schema != false).count() as u64;
        let needed = required.len() as u64;
        let lacks_required = required.iter().any(|&name| properties[name] == false);
        if lacks_required || max.is_some_and(|max| max < needed) || (is_closed && possible < min) {
            return Ok(None);
        }
        // llguidance counts optional properties only as far as one, and only in a closed object.
        let counts_to = |size: u64| possible == needed || (rest == false && patterns.is_empty() && size == needed + 1);
        let min = Some(min).filter(|&min| min > needed && counts_to(min));
        let max = max.filter(|&max| counts_to(max));
        let mut schema = json!({
            "type": "object",
            "properties": properties,
            "required": Vec::from_iter(shape.required()),
            "patternProperties": patterns,
            "additionalProperties": rest,
        });
        for (keyword, size) in [("minProperties", min), ("maxProperties", max)] {
            if let Some(size) = size {
                schema[keyword] = size.into();
            }
        }
        Ok(Some(schema))
    }

    /// `patternProperties` and `additionalProperties`.
    fn other_properties(
        &mut self,
        shape: &Shape,
        key_schemas: &[Id],
    ) -> Result<(Map<String, Value>, Value), Exhausted> {
        let mut rest = Vec::from_iter(shape.properties().filter_map(|properties| properties.rest));
        if rest.is_empty() {
            rest.extend(unevaluated(shape, Types::OBJECT));
        }
        let rest = self.schema(&rest)?;
        let patterns = self.pattern_properties(shape)?;
        if !patterns.is_empty() || rest == false {
            return Ok((patterns, rest));
        }
        let key_schemas = self.alternatives.simplify(key_schemas)?;
        let keys = self.alternatives.of(&key_schemas)?;
        let has_text = |key: &&Shape| key.values().is_none_or(|values| values.iter().any(Value::is_string));
        let keys = Vec::from_iter(keys.iter().filter(|key| key.types.overlaps(Types::STRING)).filter(has_text));
        if keys.iter().any(|key| key.keywords.is_empty()) {
            return Ok((patterns, rest));
        }
        let each = keys.into_iter().map(strings::key_pattern).map(|key| self.fuel().spend_on(&key).map(|()| key));
        let each = each.collect::<Result<Vec<_>, _>>()?;
        Ok((Map::from_iter((!each.is_empty()).then(|| (each.join("|"), rest))), false.into()))
    }

    fn pattern_properties(&mut self, shape: &Shape) -> Result<Map<String, Value>, Exhausted> {
        // A key that matches a pattern is one of the rest to every keyword that has no patterns.
        let unpatterned = shape.properties().filter(|properties| properties.patterns.is_empty());
        let rest = Vec::from_iter(unpatterned.filter_map(|properties| properties.rest));
        let mut by_source = IndexMap::new();
        for (pattern, schema) in shape.properties().flat_map(|properties| &properties.patterns) {
            self.fuel().spend(rest.len() + pattern.relaxed[0].len() / 4)?;
            by_source.entry(&pattern.source).or_insert_with(|| (&**pattern, rest.clone())).1.push(*schema);
        }
        let (patterns, schemas): (Vec<_>, Vec<_>) = by_source.into_values().unzip();
        let values = schemas.iter().map(|schemas| self.schema(schemas)).collect::<Result<Vec<_>, _>>()?;
        let keys = patterns.iter().map(|pattern| pattern.relaxed[0].clone());
        if strings::may_overlap(&patterns, self.fuel())? {
            return Ok(Map::from_iter([(Vec::from_iter(keys).join("|"), any_of(values))]));
        }
        Ok(keys.zip(values).collect())
    }
}

fn any_of(mut branches: Vec<Value>) -> Value {
    branches.retain(|branch| *branch != false);
    if branches.len() > 1 { json!({ "anyOf": branches }) } else { branches.pop().unwrap_or(false.into()) }
}

/// The subschema for what `shape` does not evaluate. Of two, the inner one may have evaluated everything.
fn unevaluated(shape: &Shape, types: Types) -> Option<Id> {
    let mut all = shape.each().filter_map(|keyword| match *keyword {
        Keyword::Unevaluated { of, rest, .. } if of == types => Some(rest),
        _ => None,
    });
    all.next().filter(|&first| all.all(|other| other == first))
}

/// Every array of `min` to `max` different `values`.
fn arrangements(values: &IndexSet<Value>, min: usize, max: usize, fuel: &mut Fuel) -> Result<Vec<Value>, Exhausted> {
    let mut arrays = vec![Vec::new()];
    let mut extended = 0;
    while let Some(array) = arrays.get(extended).filter(|array| array.len() < max).cloned() {
        fuel.spend(values.len() * values.iter().map(weight).sum::<usize>())?;
        let unused = values.iter().filter(|value| !array.contains(value));
        arrays.extend(unused.map(|value| [&array[..], &[value]].concat()));
        extended += 1;
    }
    Ok(arrays.into_iter().filter(|array| array.len() >= min).map(|array| json!(array)).collect())
}
