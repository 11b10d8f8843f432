//! Makes up inputs for an API's operation from the schema that an agent is shown.

use fastrand::Rng;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use rig::McpClient;
use serde_json::{Map, Value, json};

/// One optional field in this many is filled in.
const OPTIONAL_FIELD_ODDS: u8 = 4;
/// The number of levels in which optional fields are filled in: the inputs, and the body's fields.
const OPTIONAL_LEVELS: usize = 2;
/// The file that is sent wherever one is needed.
pub const UPLOADED_FILE: &str = "upload.txt";

/// Makes up the inputs for one operation.
pub struct InputGenerator<'a> {
    pub mcp: &'a mut McpClient,
    pub api: &'a str,
    pub operation: &'a str,
    pub rng: &'a mut Rng,
}

impl InputGenerator<'_> {
    pub fn generate(&mut self) -> Value {
        let schema = self.fetch_schema(&[]);
        let mut inputs = self.value_for(&schema, &[]);
        // The body's shape is meant to choose its type.
        inputs.as_object_mut().unwrap().remove("content_type");
        inputs
    }

    fn fetch_schema(&mut self, path: &[&str]) -> Value {
        let arguments =
            json!({"api": self.api, "operation": self.operation, "field": path.join(".")});
        self.mcp.call("search_apis", arguments)["operations"][0]["inputs"].take()
    }

    /// Returns a value for the field at `path`.
    fn value_for(&mut self, schema: &Value, path: &[&str]) -> Value {
        let schema = self.merge_combinations(schema);
        if let Some(choices) = schema["enum"].as_array() {
            let usable = choices.iter().filter(|choice| !choice.is_null() && *choice != "");
            return self.rng.choice(Vec::from_iter(usable)).unwrap_or(&choices[0]).clone();
        }
        let types = schema["type"].as_array().map_or(&schema["type"], |types| &types[0]);
        let default_type = if schema["properties"].is_object() { "object" } else { "string" };
        match types.as_str().unwrap_or(default_type) {
            "object" => self.object_for(&schema, path),
            "array" => {
                // The validator does not take a single value in a query or a form for a list.
                let count = schema["minItems"].as_u64().unwrap_or(0).max(2);
                let count = count.min(schema["maxItems"].as_u64().unwrap_or(count));
                (0..count).map(|_| self.value_for(&schema["items"], path)).collect()
            }
            "boolean" => self.rng.bool().into(),
            "integer" | "number" => {
                let minimum = schema["minimum"].as_f64().unwrap_or(0.0) as i64;
                let maximum = schema["maximum"].as_f64().unwrap_or(f64::MAX) as i64;
                (minimum + self.rng.i64(1..9)).min(maximum).into()
            }
            _ => self.string_for(&schema),
        }
    }

    /// Returns `schema` merged with all of its `allOf`, and with the first of its alternatives.
    fn merge_combinations(&mut self, schema: &Value) -> Value {
        let mut merged = if schema.is_object() { schema.clone() } else { json!({}) };
        let all = schema["allOf"].as_array().into_iter().flatten();
        // In a path, a number would also match the alternative that is a string.
        let mut one_of = schema["oneOf"].as_array().into_iter().flatten();
        let text_alternative = one_of.find(|one| *one == &json!({"type": "string"}));
        let alternatives = [text_alternative.unwrap_or(&schema["oneOf"][0]), &schema["anyOf"][0]];
        for part in all.chain(alternatives) {
            let Value::Object(part) = self.merge_combinations_if_any(part) else { continue };
            for (keyword, value) in part {
                match (&mut merged[&keyword], value) {
                    (Value::Object(own), Value::Object(more)) if keyword == "properties" => {
                        own.extend(more)
                    }
                    (Value::Array(own), Value::Array(more)) if keyword == "required" => {
                        own.extend(more)
                    }
                    (own, value) => *own = value,
                }
            }
        }
        merged["has_alternatives"] = schema["oneOf"].is_array().into();
        merged
    }

    fn merge_combinations_if_any(&mut self, schema: &Value) -> Value {
        if schema.is_null() { Value::Null } else { self.merge_combinations(schema) }
    }

    fn object_for(&mut self, schema: &Value, path: &[&str]) -> Value {
        let required = schema["required"].as_array().cloned().unwrap_or_default();
        let minimum_count = schema["minProperties"].as_u64().unwrap_or(0) as usize;
        // An optional field could make the object match a second one of its alternatives.
        let may_add_optional = path.len() < OPTIONAL_LEVELS && schema["has_alternatives"] != true;
        let mut object = Map::new();
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let is_needed = required.contains(&json!(name)) || object.len() < minimum_count;
            let is_chosen = may_add_optional && self.rng.u8(..OPTIONAL_FIELD_ODDS) == 0;
            let is_body = path.is_empty() && name == "body";
            if !(is_needed || is_chosen || is_body) {
                continue;
            }
            let path = [path, &[name]].concat();
            let is_cut = field.to_string().contains(r#""cut":true"#);
            let field = if is_cut { &self.fetch_schema(&path) } else { field };
            object.insert(name.clone(), self.value_for(field, &path));
        }
        for name in required.iter().filter_map(Value::as_str) {
            object.entry(name).or_insert("text".into());
        }
        object.into()
    }

    fn string_for(&mut self, schema: &Value) -> Value {
        let format = schema["format"].as_str().unwrap_or_default();
        if format.starts_with("binary") {
            return json!({"$file": UPLOADED_FILE});
        }
        let pattern = schema["pattern"].as_str().map(|pattern| pattern.trim_matches(['^', '$']));
        let ascii_pattern =
            pattern.map(|pattern| pattern.replace(r"\d", "[0-9]").replace(r"\w", "[a-z]"));
        if let Some(Ok(strategy)) = ascii_pattern.as_deref().map(proptest::string::string_regex) {
            let seed: Vec<u8> = (0..32).map(|_| self.rng.u8(..)).collect();
            let rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
            let mut runner = TestRunner::new_with_rng(Config::default(), rng);
            return strategy.new_tree(&mut runner).unwrap().current().into();
        }
        match format {
            "date-time" => "2026-01-02T03:04:05Z".into(),
            "date" => "2026-01-02".into(),
            "email" => "a@example.com".into(),
            "uri" | "url" => "https://example.com/a?b=c".into(),
            "uuid" => "123e4567-e89b-12d3-a456-426614174000".into(),
            "byte" => "dGV4dA==".into(),
            _ => {
                let minimum = schema["minLength"].as_u64().unwrap_or(0);
                let maximum = schema["maxLength"].as_u64().unwrap_or(u64::MAX);
                let length = self.rng.u64(3..9).max(minimum).min(maximum);
                // These characters have to be escaped in a path, a query or a form.
                let characters: Vec<_> = "abcxyz&=+?#".chars().collect();
                (0..length)
                    .map(|_| *self.rng.choice(&characters).unwrap())
                    .collect::<String>()
                    .into()
            }
        }
    }
}
