//! The part of JSON Schema that we keep and check. What is left out allows anything, and is the API's to judge.

use serde_json::{Map, Value, json};

use super::SHOWN_BYTES;
use crate::model::text;

pub const MAX_DEPTH: usize = 6;
/// References can multiply a small document, so each schema is cut to the depth at which it has this few parts.
const PARTS: usize = 400;
const CHOICES: usize = 100;
const DESCRIPTION_CHARS: usize = 120;
const HOPS: usize = 16;
const COMBINATIONS: [&str; 2] = ["allOf", "anyOf"];

/// What a reference within the document leads to, or else the value itself. `None` if it leads nowhere.
pub fn resolve_ref<'a>(document: &'a Value, mut value: &'a Value) -> Option<&'a Value> {
    for _ in 0..HOPS {
        let Some(reference) = value["$ref"].as_str() else { return Some(value) };
        value = document.pointer(
            &percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy(),
        )?;
    }
    None
}

pub fn compact(document: &Value, schema: &Value) -> Value {
    let at = |depth| {
        Compactor { document, parts_left: PARTS, described: 0, trail: Vec::new() }
            .schema(schema, depth)
    };
    [MAX_DEPTH, 3, 2, 1, 0].into_iter().find_map(at).unwrap_or(json!({}))
}

struct Compactor<'a> {
    document: &'a Value,
    parts_left: usize,
    /// The bytes of the descriptions so far.
    described: usize,
    trail: Vec<&'a Value>,
}

impl<'a> Compactor<'a> {
    /// `None` if it has too many parts.
    fn schema(&mut self, schema: &'a Value, depth: usize) -> Option<Value> {
        self.parts_left = self.parts_left.checked_sub(1)?;
        let is_nullable = says(self.document, schema, "nullable");
        let Some(schema) = resolve_ref(self.document, schema).filter(|schema| schema.is_object())
        else {
            return Some(json!({}));
        };
        let mut kept = Map::new();
        match (&schema["type"], is_nullable) {
            (Value::String(kind), true) => {
                _ = kept.insert("type".to_owned(), json!([kind, "null"]))
            }
            (kind @ (Value::String(_) | Value::Array(_)), _) => {
                _ = kept.insert("type".to_owned(), kind.clone())
            }
            (_, true) => _ = kept.insert("nullable".to_owned(), true.into()),
            _ => {}
        }
        let is_small = |value: &Value| {
            !value.is_null()
                && !value.is_object()
                && !value.is_array()
                && value.as_str().is_none_or(|text| text.len() < 200)
        };
        kept.extend(
            ["format", "default", "minimum", "maximum"]
                .into_iter()
                .filter(|key| is_small(&schema[key]))
                .map(|key| (key.to_owned(), schema[key].clone())),
        );
        let choices = schema["enum"].as_array().filter(|all| {
            all.len() <= CHOICES && all.iter().all(|one| one.is_null() || is_small(one))
        });
        kept.extend(
            choices
                .cloned()
                .or(is_small(&schema["const"]).then(|| vec![schema["const"].clone()]))
                .map(|all| ("enum".to_owned(), all.into())),
        );
        // Deep ones are only worth keeping while a search could still show them.
        if let Some(text) = schema["description"].as_str()
            && (self.trail.len() < 2 || self.described < SHOWN_BYTES)
        {
            let description = short_description(text);
            self.described += description.len();
            kept.insert("description".to_owned(), description.into());
        }

        // A schema that holds itself is told once.
        if depth > 0 && !self.trail.iter().any(|outer| std::ptr::eq(*outer, schema)) {
            self.trail.push(schema);
            self.inner_parts(schema, depth - 1, &mut kept)?;
            self.trail.pop();
        }
        Some(kept.into())
    }

    fn inner_parts(
        &mut self,
        schema: &'a Value,
        depth: usize,
        kept: &mut Map<String, Value>,
    ) -> Option<()> {
        let document = self.document;
        if let Some(properties) = schema["properties"].as_object() {
            let writable =
                properties.iter().filter(|(_, property)| !says(document, property, "readOnly"));
            let properties = writable
                .map(|(name, property)| Some((name.clone(), self.schema(property, depth)?)))
                .collect::<Option<Map<_, _>>>()?;
            // One that is described elsewhere may be read-only there.
            let required = schema["required"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|name| name.as_str().is_some_and(|name| properties.contains_key(name)));
            kept.extend(
                Some(Vec::from_iter(required.cloned()))
                    .filter(|names| !names.is_empty())
                    .map(|names| ("required".to_owned(), names.into())),
            );
            kept.insert("properties".to_owned(), properties.into());
        }
        if schema["items"].is_object() {
            kept.insert("items".to_owned(), self.schema(&schema["items"], depth)?);
        }
        // Real documents' `oneOf` choices overlap, so we ask only that one fits.
        for (theirs, ours) in [("allOf", "allOf"), ("anyOf", "anyOf"), ("oneOf", "anyOf")] {
            if let Some(parts) = schema[theirs].as_array().filter(|parts| !parts.is_empty()) {
                kept.insert(
                    ours.to_owned(),
                    parts.iter().map(|part| self.schema(part, depth)).collect::<Option<_>>()?,
                );
            }
        }
        Some(())
    }
}

/// Whether a schema has the flag: beside its reference, behind it, or in one of its `allOf`.
fn says(document: &Value, schema: &Value, flag: &str) -> bool {
    let parts = schema["allOf"].as_array().into_iter().flatten();
    parts.chain([schema]).any(|part| {
        part[flag] == true || resolve_ref(document, part).is_some_and(|part| part[flag] == true)
    })
}

pub fn has_field(schema: &Value, field: &str) -> bool {
    let mut parts = COMBINATIONS.iter().filter_map(|key| schema[key].as_array()).flatten();
    schema["properties"].get(field).is_some() || parts.any(|part| has_field(part, field))
}

pub fn short_description(text: &str) -> String {
    text::one_line(&text::truncate(text.trim(), DESCRIPTION_CHARS))
}

/// A compact schema, cut to fewer levels.
pub fn pruned(schema: &Value, depth: usize) -> Value {
    let below = |part: &Value| pruned(part, depth - 1);
    let field = |(key, value): (&String, &Value)| {
        let value = match &**key {
            "properties" | "items" | "allOf" | "anyOf" | "required" | "description"
                if depth == 0 =>
            {
                return None;
            }
            "properties" => {
                value.as_object()?.iter().map(|(name, part)| (name.clone(), below(part))).collect()
            }
            "items" => below(value),
            key if COMBINATIONS.contains(&key) => value.as_array()?.iter().map(below).collect(),
            _ => value.clone(),
        };
        Some((key.clone(), value))
    };
    Value::Object(schema.as_object().into_iter().flatten().filter_map(field).collect())
}

/// Says what is wrong with `value`, which is called `name`.
pub fn validate(schema: &Value, value: &Value, name: &str) -> Result<(), String> {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let kinds = Vec::from_iter(list("type").chain([&schema["type"]]).filter_map(Value::as_str));
    if value.is_null() && (schema["nullable"] == true || kinds.contains(&"null")) {
        return Ok(());
    }
    let is_kind = |kind: &&str| match *kind {
        "string" => value.is_string(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "number" => value.is_number(),
        "boolean" => value.is_boolean(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        other => other != "null",
    };
    if !kinds.is_empty() && !kinds.iter().any(is_kind) {
        return Err(format!("`{name}` has to be of type {}", kinds.join(" or ")));
    }
    // In YAML, a choice that is meant as text is often written as a number.
    let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
    let is_chosen = |choice: &Value| {
        choice == value
            || value.as_str() == Some(&choice.to_string())
            || number(choice).is_some_and(|chosen| number(value) == Some(chosen))
    };
    if list("enum").next().is_some() && !list("enum").any(is_chosen) {
        return Err(format!("`{name}` has to be one of {}", schema["enum"]));
    }
    let beyond = |key: &str, is_beyond: fn(&f64, &f64) -> bool| {
        value.as_f64().zip(schema[key].as_f64()).filter(|(number, limit)| is_beyond(number, limit))
    };
    if let Some((_, limit)) = beyond("minimum", f64::lt).or(beyond("maximum", f64::gt)) {
        return Err(format!("`{name}` cannot go past {limit}"));
    }
    if let Some(fields) = value.as_object() {
        if let Some(missing) =
            list("required").filter_map(Value::as_str).find(|field| !fields.contains_key(*field))
        {
            return Err(format!("`{name}.{missing}` is missing"));
        }
        fields.iter().try_for_each(|(field, value)| {
            validate(&schema["properties"][field], value, &format!("{name}.{field}"))
        })?;
    }
    let mut items = value.as_array().into_iter().flatten().enumerate();
    items.try_for_each(|(at, item)| validate(&schema["items"], item, &format!("{name}[{at}]")))?;
    list("allOf").try_for_each(|part| validate(part, value, name))?;
    list("anyOf")
        .map(|part| validate(part, value, name))
        .reduce(|one, other| other.or(one))
        .unwrap_or(Ok(()))
}
