//! Reads the keywords of drafts 4 to 2020-12 into a [`Graph`].

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use serde_json::{Number, Value};

use super::budget::Budget;
use super::formats;
use super::fuel::Fuel;
use super::graph::{Bound, Graph, Id, Keyword, Properties};
use super::pattern::Pattern;
use super::references::References;
use super::value::{Types, canonical, float, weight};
use crate::chat::schema::Schema;

/// The bytes of a schema's patterns, and the ranges of their classes.
const PATTERN_STEPS: usize = 200_000;
/// What one of those costs a request. It is kept, in about 70 bytes.
const PATTERN_STEP_PRICE: usize = 32;
/// How much of a client's text an error repeats.
const QUOTED_CHARACTERS: usize = 200;

/// A predicate of the keyword's value.
type Fault = String;

/// A keyword that makes no sense is an error in a strict schema, and is passed over in any other.
pub fn read(schema: &Schema, budget: &mut Budget) -> Result<Graph, String> {
    let document = Value::Object(schema.keywords.clone());
    budget.spend(4 * weight(&document))?;
    budget.lend(PATTERN_STEPS, PATTERN_STEP_PRICE, |fuel| read_document(&document, schema.strict, fuel))?
}

fn read_document(document: &Value, strict: bool, pattern_fuel: &mut Fuel) -> Result<Graph, String> {
    let mut reader = Reader {
        references: References::new(document),
        ref_hides_siblings: document["$schema"].as_str().is_some_and(is_before_2019),
        nodes: vec![Vec::new()],
        ids: HashMap::new(),
        unread: Vec::new(),
        patterns: HashMap::new(),
        pattern_fuel,
    };
    let root = reader.subschema(document)?;
    while let Some((id, object)) = reader.unread.pop() {
        for (name, value) in reader.keywords_in_force(object) {
            match reader.keyword(id, object, name, value) {
                Ok(keywords) => reader.nodes[id.index].extend(keywords.into_iter().map(Arc::new)),
                Err(fault) if strict => {
                    let place = pointer(document, object).unwrap_or_default();
                    return Err(format!("`{name}` at #{} {fault}", cut_short(&place)));
                }
                Err(_) => {}
            }
        }
    }
    Ok(Graph { nodes: reader.nodes, root })
}

fn is_before_2019(dialect: &str) -> bool {
    dialect.contains("json-schema.org/draft-0")
}

pub fn cut_short(text: &str) -> String {
    let start = String::from_iter(text.chars().take(QUOTED_CHARACTERS));
    if start.len() < text.len() { start + "…" } else { start }
}

/// Where `target` is in `value`.
fn pointer(value: &Value, target: &Value) -> Option<String> {
    match value {
        _ if ptr::eq(value, target) => Some(String::new()),
        Value::Object(members) => {
            members.iter().find_map(|(name, inner)| Some(format!("/{name}{}", pointer(inner, target)?)))
        }
        Value::Array(items) => {
            items.iter().zip(0..).find_map(|(inner, at)| Some(format!("/{at}{}", pointer(inner, target)?)))
        }
        _ => None,
    }
}

struct Reader<'a> {
    references: References<'a>,
    ref_hides_siblings: bool,
    nodes: Vec<Vec<Arc<Keyword>>>,
    ids: HashMap<*const Value, Id>,
    /// A chain of references may be too long to follow by recursion.
    unread: Vec<(Id, &'a Value)>,
    patterns: HashMap<&'a str, Arc<Pattern>>,
    pattern_fuel: &'a mut Fuel,
}

impl<'a> Reader<'a> {
    fn keywords_in_force(&self, object: &'a Value) -> Vec<(&'a str, &'a Value)> {
        if let Some(reference) = object.get("$ref").filter(|_| self.ref_hides_siblings) {
            return vec![("$ref", reference)];
        }
        let declared = types(&object["type"]).unwrap_or(Types::ALL);
        let all = object.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
        let mut keywords = Vec::from_iter(all.filter(|(name, _)| subject(name).overlaps(declared)));
        // llguidance orders the properties by whichever of these comes first, and a rewritten schema keeps that order.
        let place = |wanted| keywords.iter().position(|&(name, _)| name == wanted);
        if let (Some(rest), Some(named)) = (place("additionalProperties"), place("properties")) {
            keywords.swap(rest.min(named), named);
        }
        keywords
    }

    fn node(&mut self, keywords: Vec<Keyword>) -> Id {
        self.nodes.push(keywords.into_iter().map(Arc::new).collect());
        Id { index: self.nodes.len() - 1, negated: false }
    }

    fn subschema(&mut self, value: &'a Value) -> Result<Id, Fault> {
        match value {
            Value::Bool(true) => Ok(Id::ANY),
            Value::Bool(false) => Ok(Id::NEVER),
            Value::Object(_) => Ok(self.ids.get(&ptr::from_ref(value)).copied().unwrap_or_else(|| {
                let id = self.node(Vec::new());
                self.ids.insert(value, id);
                self.unread.push((id, value));
                id
            })),
            _ => Err("must have an object or a boolean for each schema".into()),
        }
    }

    fn optional(&mut self, value: Option<&'a Value>) -> Result<Option<Id>, Fault> {
        value.map(|value| self.subschema(value)).transpose()
    }

    fn subschemas(&mut self, list: &'a Value) -> Result<Vec<Id>, Fault> {
        list.as_array().ok_or("must be a list of schemas")?.iter().map(|value| self.subschema(value)).collect()
    }

    fn pattern(&mut self, source: &'a str) -> Result<Arc<Pattern>, Fault> {
        if !self.patterns.contains_key(source) {
            self.patterns.insert(source, Arc::new(Pattern::parse(source, self.pattern_fuel)?));
        }
        Ok(Arc::clone(&self.patterns[source]))
    }

    /// Keywords that work together are read with the first of them that `object` has. Annotations give nothing.
    fn keyword(&mut self, id: Id, object: &'a Value, name: &str, value: &'a Value) -> Result<Vec<Keyword>, Fault> {
        let leads = |group: &[&str]| group.iter().find(|&&member| object.get(member).is_some()) == Some(&name);
        Ok(vec![match name {
            "type" => Keyword::Type(types(value)?),
            "const" => Keyword::Enum([canonical(value.clone())].into()),
            "enum" => Keyword::Enum(value.as_array().ok_or("must be a list")?.iter().cloned().map(canonical).collect()),
            "minimum" => bound(value, Ordering::Greater, object["exclusiveMinimum"] == true)?,
            "maximum" => bound(value, Ordering::Less, object["exclusiveMaximum"] == true)?,
            "exclusiveMinimum" if !value.is_boolean() => bound(value, Ordering::Greater, true)?,
            "exclusiveMaximum" if !value.is_boolean() => bound(value, Ordering::Less, true)?,
            "multipleOf" => {
                Keyword::MultipleOf(number(value).ok().filter(|step| float(step) > 0.0).ok_or("must be above 0")?)
            }
            "minLength" | "minItems" | "minProperties" => Keyword::MinSize(subject(name), count(value)?),
            "maxLength" | "maxItems" | "maxProperties" => Keyword::MaxSize(subject(name), count(value)?),
            "pattern" => Keyword::Pattern(self.pattern(text(value)?)?),
            "format" => match formats::find(text(value)?) {
                Some(format) if format.standard || object.get("pattern").is_none() => Keyword::Format(&format.pattern),
                _ => return Ok(Vec::new()),
            },
            _ if leads(&["prefixItems", "items"]) => {
                let [prefix, rest] =
                    if object["items"].is_array() { ["items", "additionalItems"] } else { ["prefixItems", "items"] };
                let prefix = object.get(prefix).map_or(Ok(Vec::new()), |list| self.subschemas(list))?;
                Keyword::Items { prefix, rest: self.optional(object.get(rest))? }
            }
            "contains" => Keyword::Contains {
                item: self.subschema(value)?,
                min: object.get("minContains").map_or(Ok(1), count)?,
                max: object.get("maxContains").map(count).transpose()?,
            },
            "uniqueItems" if value.as_bool().ok_or("must be true or false")? => Keyword::UniqueItems,
            _ if leads(&["properties", "patternProperties", "additionalProperties"]) => self.properties(object)?,
            "required" => Keyword::Required(names(value)?),
            "propertyNames" => Keyword::PropertyNames(self.subschema(value)?),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                return members(Some(value))?.map(|(name, consequence)| self.dependency(name, consequence)).collect();
            }
            "unevaluatedItems" | "unevaluatedProperties" => {
                Keyword::Unevaluated { of: subject(name), beside: id, rest: self.subschema(value)? }
            }
            "discriminator" if object.get("oneOf").is_some() && value["mapping"].is_object() => {
                Keyword::Discriminator(text(&value["propertyName"])?.into())
            }
            "allOf" => Keyword::AllOf(self.subschemas(value)?),
            "anyOf" => Keyword::AnyOf(self.subschemas(value)?),
            "oneOf" => Keyword::OneOf(self.subschemas(value)?),
            "not" => Keyword::AllOf(vec![!self.subschema(value)?]),
            "if" => Keyword::If {
                condition: self.subschema(value)?,
                then: self.optional(object.get("then"))?.unwrap_or(Id::ANY),
                otherwise: self.optional(object.get("else"))?.unwrap_or(Id::ANY),
            },
            "$dynamicRef" | "$recursiveRef" if self.references.has_inner_resources() => {
                return Err("is not followed in a schema whose parts have an `$id`; use `$ref`".into());
            }
            "$ref" | "$dynamicRef" | "$recursiveRef" => {
                let target = self.references.resolve(text(value)?, object);
                let target = target.ok_or("names no part of this schema, and nothing is fetched; put it in `$defs`")?;
                Keyword::AllOf(vec![self.subschema(target)?])
            }
            _ => return Ok(Vec::new()),
        }])
    }

    fn properties(&mut self, object: &'a Value) -> Result<Keyword, Fault> {
        let mut properties = Properties::default();
        for (name, schema) in members(object.get("properties"))? {
            properties.named.insert(name.clone(), self.subschema(schema)?);
        }
        for (source, schema) in members(object.get("patternProperties"))? {
            let blame = |fault| format!("has the key pattern {:?}, which {fault}", cut_short(source));
            properties.patterns.push((self.pattern(source).map_err(blame)?, self.subschema(schema)?));
        }
        let blame = |_| "has an `additionalProperties` that is neither an object nor a boolean";
        properties.rest = self.optional(object.get("additionalProperties")).map_err(blame)?;
        Ok(Keyword::Properties(properties))
    }

    fn dependency(&mut self, name: &str, consequence: &'a Value) -> Result<Keyword, Fault> {
        let then = match consequence {
            Value::Array(_) => self.node(vec![Keyword::Required(names(consequence)?)]),
            _ => self.subschema(consequence)?,
        };
        let condition = self.node(vec![Keyword::Type(Types::OBJECT), Keyword::Required(vec![name.into()])]);
        Ok(Keyword::If { condition, then, otherwise: Id::ANY })
    }
}

/// The types that a keyword says something about.
fn subject(keyword: &str) -> Types {
    match keyword {
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => Types::NUMBER,
        "minLength" | "maxLength" | "pattern" | "format" => Types::STRING,
        "items" | "contains" => Types::ARRAY,
        "properties" | "required" | "propertyNames" => Types::OBJECT,
        _ if keyword.ends_with("Items") => Types::ARRAY,
        _ if keyword.ends_with("Properties") => Types::OBJECT,
        _ => Types::ALL,
    }
}

fn types(value: &Value) -> Result<Types, Fault> {
    let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let types = names.iter().try_fold(Types::NONE, |types, name| Some(types | Types::named(name.as_str()?)?));
    Ok(types.ok_or("must be null, boolean, integer, number, string, array or object, in quotes, or a list of those")?)
}

fn bound(limit: &Value, side: Ordering, exclusive: bool) -> Result<Keyword, Fault> {
    Ok(Keyword::Bound(Bound { limit: number(limit)?, side, exclusive }))
}

fn number(value: &Value) -> Result<Number, Fault> {
    Ok(canonical(value.clone()).as_number().ok_or("must be a number")?.clone())
}

fn count(value: &Value) -> Result<u64, Fault> {
    Ok(number(value)?.as_u64().ok_or("must be a whole number, 0 or more")?)
}

fn text(value: &Value) -> Result<&str, Fault> {
    Ok(value.as_str().ok_or("must be a string")?)
}

fn names(value: &Value) -> Result<Vec<String>, Fault> {
    serde_json::from_value(value.clone()).map_err(|_| "must be a list of property names".into())
}

fn members(value: Option<&Value>) -> Result<impl Iterator<Item = (&String, &Value)>, Fault> {
    Ok(value.map(|value| value.as_object().ok_or("must be an object")).transpose()?.into_iter().flatten())
}
