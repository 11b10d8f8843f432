//! Handles the JSON Schemas of an API's inputs.
//!
//! `collect` reduces a document's schemas to the keywords that matter for a request. A schema that
//! is referred to, or is large, becomes a definition, which is stored once for the whole API. `show`
//! fills in the references for a reader, and `validate` checks a value.

mod collect;
mod show;
mod validate;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

pub use self::collect::SchemaCollector;
pub use self::validate::Notation;

/// The maximum number of steps in a chain of references. It stops a cycle of references.
pub const MAX_REF_HOPS: usize = 16;
/// The keywords that combine several subschemas.
const COMBINATORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// The number of schemas that are searched for a field, among those that one schema combines.
const MAX_COMBINED_SCHEMAS: usize = 500;
/// The name of the only field of an object that stands for a file.
pub const FILE_FIELD: &str = "$file";

/// All definitions of an API by name, each as JSON text.
pub type StoredDefinitions = BTreeMap<String, String>;

/// The definitions of an API that have been loaded. One that is missing allows any value.
#[derive(Default)]
pub struct Definitions(BTreeMap<String, Value>);

impl Definitions {
    /// Adds a stored definition, and returns it. Text that does not parse allows any value.
    pub fn insert(&mut self, name: String, json: &str) -> &Value {
        self.0.entry(name).or_insert_with(|| serde_json::from_str(json).unwrap_or_default())
    }

    /// Adds the names of the definitions that `schema` refers to directly to `names`.
    pub fn add_references(schema: &Value, names: &mut BTreeSet<String>) {
        names.extend(schema["$ref"].as_str().map(str::to_owned));
        let properties = schema["properties"].as_object().into_iter().flat_map(|map| map.values());
        let single = ["items", "additionalProperties"].iter().filter_map(|name| schema.get(name));
        for subschema in properties.chain(single).chain(combined_schemas(schema)) {
            Self::add_references(subschema, names);
        }
    }

    /// Returns the schema of the field `name` of an object, or of the objects in a list. If several
    /// of the schemas that `schema` combines have that field, the result is a choice among them.
    pub fn field_schema(&self, schema: &Value, name: &str) -> Option<Value> {
        let mut found = Vec::new();
        let mut pending = vec![schema];
        for _ in 0..MAX_COMBINED_SCHEMAS {
            let Some(schema) = pending.pop() else { break };
            let schema = self.resolve(schema);
            if let Some(field) = schema["properties"].get(name)
                && !found.contains(field)
            {
                found.push(field.clone());
            }
            pending.extend(combined_schemas(schema).chain(schema.get("items")));
        }
        if found.len() > 1 { Some(serde_json::json!({"anyOf": found})) } else { found.pop() }
    }

    /// Returns whether `schema` describes a file, or a list of files.
    pub fn is_file(&self, schema: &Value) -> bool {
        let schema = self.resolve(schema);
        schema["format"] == "binary" || self.resolve(&schema["items"])["format"] == "binary"
    }

    /// Returns whether `schema` describes a string.
    pub fn is_string(&self, schema: &Value) -> bool {
        self.resolve(schema)["type"] == "string"
    }

    /// Follows `$ref` from `schema`. Returns null if a definition is missing.
    fn resolve<'a>(&'a self, mut schema: &'a Value) -> &'a Value {
        for _ in 0..MAX_REF_HOPS {
            let Some(name) = schema["$ref"].as_str() else { return schema };
            schema = self.0.get(name).unwrap_or(&Value::Null);
        }
        &Value::Null
    }

    /// Returns whether a boolean keyword such as `readOnly` is true for `schema` or for a member of
    /// its `allOf`. The keyword may be next to a `$ref`, or in the schema that the `$ref` names.
    fn has_flag(&self, schema: &Value, flag: &str) -> bool {
        let sets_flag =
            |candidate: &Value| candidate[flag] == true || self.resolve(candidate)[flag] == true;
        let is_set = array_items(&schema["allOf"]).iter().any(sets_flag) || sets_flag(schema);
        is_set && schema[flag] != false
    }
}

/// Returns the items of `value`, or no items if it is not an array.
pub fn array_items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        _ => &[],
    }
}

/// Returns the path in `{"$file": PATH}`, or `None` for any other value.
pub fn file_path(value: &Value) -> Option<&str> {
    value.as_object().filter(|fields| fields.len() == 1)?.get(FILE_FIELD)?.as_str()
}

fn combined_schemas(schema: &Value) -> impl Iterator<Item = &Value> {
    COMBINATORS.iter().flat_map(|keyword| array_items(&schema[keyword]))
}
