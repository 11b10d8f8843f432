//! What earlier stages have said, under the names that placeholders use.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::contract::Artifact;

pub const LATEST_STATUS_PLACEHOLDER: &str = "latest_contract_status";
pub const LATEST_YAML_PLACEHOLDER: &str = "latest_contract_yaml";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RoutedContext {
    /// A value stays until a later artifact replaces it.
    pub values: BTreeMap<String, String>,
    /// What the next stage is handed.
    pub handoff: Option<Handoff>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Handoff {
    #[serde(rename = "from")]
    pub from_stage: String,
    pub status: String,
    pub fields: Vec<(String, String)>,
}

impl RoutedContext {
    pub fn record_artifact(&mut self, stage: &str, artifact: &Artifact<'_>) {
        let (status, source) = (&artifact.route.status, &artifact.source);
        let fields = artifact.fields.iter().map(|(key, value)| (key.as_str(), value));
        let fields = fields.chain([("status", status), ("yaml", source)]);
        let named = fields.map(|(key, value)| (placeholder_prefix(stage) + key, value));
        let named = named.chain([
            (LATEST_STATUS_PLACEHOLDER.to_owned(), status),
            (LATEST_YAML_PLACEHOLDER.to_owned(), source),
        ]);
        self.values.extend(named.map(|(name, value)| (name, value.clone())));
    }

    /// Hands the fields of the artifact's route to the next stage.
    pub fn set_handoff(&mut self, stage: &str, artifact: &Artifact<'_>) {
        let value =
            |name: &String| Some((name.clone(), artifact.fields.get(&field_key(name))?.clone()));
        let fields: Vec<_> = artifact.route.injected_fields.iter().filter_map(value).collect();
        self.values
            .extend(fields.iter().map(|(name, value)| (latest_placeholder(name), value.clone())));
        let (from, status) = (stage.to_owned(), artifact.route.status.clone());
        self.handoff = Some(Handoff { from_stage: from, status, fields })
            .filter(|handoff| !handoff.fields.is_empty());
    }
}

/// A field's name in a placeholder. Fields with one key are one field: `Next Steps`, `next_steps`.
pub fn field_key(field: &str) -> String {
    let field = field.to_lowercase();
    let words = field.split(|c: char| c.is_whitespace() || (c.is_ascii() && !c.is_alphanumeric()));
    let key = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    if key.is_empty() { "field".to_owned() } else { key }
}

pub fn placeholder_prefix(stage: &str) -> String {
    format!("{}_contract_", stage.to_lowercase().replace(' ', "_"))
}

pub fn latest_placeholder(field: &str) -> String {
    format!("latest_contract_{}", field_key(field))
}
