//! Finds what a `$ref` refers to, within the schema itself. Nothing is ever fetched.

use std::collections::HashMap;
use std::ptr;

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// Keywords whose values are data, in which an `$id` names nothing.
const DATA: [&str; 4] = ["const", "default", "enum", "examples"];

pub struct References<'a> {
    root: &'a Value,
    /// The root and the subschemas that have an `$id`, by that as it is written.
    resources: HashMap<&'a str, &'a Value>,
    /// The innermost resource around each object.
    scopes: HashMap<*const Value, &'a Value>,
    /// By resource and name.
    anchors: HashMap<(*const Value, &'a str), &'a Value>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        let mut references = Self { root, resources: HashMap::new(), scopes: HashMap::new(), anchors: HashMap::new() };
        references.index(root, root);
        references
    }

    fn index(&mut self, value: &'a Value, mut resource: &'a Value) {
        let text = |keyword| value.get(keyword).and_then(Value::as_str);
        let (address, fragment) = split(text("$id").or(text("id")).unwrap_or_default());
        if !address.is_empty() {
            resource = value;
            self.resources.insert(address, value);
        }
        for anchor in [Some(fragment), text("$anchor"), text("$dynamicAnchor")].into_iter().flatten() {
            self.anchors.insert((resource, anchor), value);
        }
        self.scopes.insert(value, resource);
        let members = value.as_object().into_iter().flatten().filter(|(name, _)| !DATA.contains(&name.as_str()));
        for inner in members.map(|(_, inner)| inner).chain(value.as_array().into_iter().flatten()) {
            self.index(inner, resource);
        }
    }

    /// With one resource, a dynamic reference is an ordinary one.
    pub fn has_inner_resources(&self) -> bool {
        self.resources.values().any(|&resource| !ptr::eq(resource, self.root))
    }

    /// What `reference` refers to, where it stands in `from`.
    pub fn resolve(&self, reference: &str, from: &Value) -> Option<&'a Value> {
        let (address, fragment) = split(reference);
        let fragment = percent_decode_str(fragment).decode_utf8().ok()?;
        let within = |resource: &'a Value| match &*fragment {
            "" => Some(resource),
            pointer if pointer.starts_with('/') => resource.pointer(pointer).or((pointer == "/").then_some(resource)),
            anchor => self.anchors.get(&(ptr::from_ref(resource), anchor)).copied(),
        };
        if !address.is_empty() {
            return within(self.resources.get(address)?);
        }
        // Many schemas give subschemas an `id` for a label, and still mean the root by `#`.
        self.scopes.get(&ptr::from_ref(from)).and_then(|scope| within(scope)).or_else(|| within(self.root))
    }
}

fn split(uri: &str) -> (&str, &str) {
    uri.split_once('#').unwrap_or((uri, ""))
}
