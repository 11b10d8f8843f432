//! Keeps the fields of earlier stages' artifacts, under the names that placeholders use for them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::pipeline::config::contract::Artifact;

/// The placeholder for the status of the most recent artifact.
pub const LATEST_STATUS_PLACEHOLDER: &str = "latest_contract_status";
/// The placeholder for the whole text of the most recent artifact.
pub const LATEST_YAML_PLACEHOLDER: &str = "latest_contract_yaml";

/// The data that earlier stages of a run pass to later ones.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RoutedContext {
    /// The values by placeholder name. Each is kept until a later artifact replaces it.
    pub values: BTreeMap<String, String>,
    /// The fields that the previous stage passes to the next one, if there are any.
    pub handoff: Option<Handoff>,
}

/// The artifact fields that a route injects into the next stage's prompt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Handoff {
    /// The name of the stage that wrote the artifact.
    #[serde(rename = "from")]
    pub from_stage: String,
    /// The artifact's status.
    pub status: String,
    /// The name and the text of each field, in the order of the route's `injections`.
    pub fields: Vec<(String, String)>,
}

impl RoutedContext {
    /// Makes the fields, the status and the whole text of an artifact available to placeholders.
    pub fn record_artifact(&mut self, stage: &str, artifact: &Artifact<'_>) {
        let prefix = placeholder_prefix(stage);
        for (key, value) in &artifact.fields {
            self.values.insert(format!("{prefix}{key}"), value.clone());
        }
        let status = &artifact.route.status;
        self.values.insert(format!("{prefix}status"), status.clone());
        self.values.insert(format!("{prefix}yaml"), artifact.source.clone());
        self.values.insert(LATEST_STATUS_PLACEHOLDER.to_owned(), status.clone());
        self.values.insert(LATEST_YAML_PLACEHOLDER.to_owned(), artifact.source.clone());
    }

    /// Passes the fields that the artifact's route injects to the next stage, both as the handoff
    /// and as `latest_contract_*` placeholders.
    pub fn set_handoff(&mut self, stage: &str, artifact: &Artifact<'_>) {
        let mut fields = Vec::new();
        for name in &artifact.route.injected_fields {
            if let Some(value) = artifact.fields.get(&field_key(name)) {
                self.values.insert(latest_placeholder(name), value.clone());
                fields.push((name.clone(), value.clone()));
            }
        }
        if fields.is_empty() {
            self.handoff = None;
            return;
        }
        let status = artifact.route.status.clone();
        self.handoff = Some(Handoff { from_stage: stage.to_owned(), status, fields });
    }
}

/// Returns the normalized form of a field's name, as placeholders spell it. Names with the same
/// key, such as `Next Steps` and `next_steps`, refer to the same field.
pub fn field_key(field: &str) -> String {
    let is_separator = |c: char| c.is_whitespace() || (c.is_ascii() && !c.is_alphanumeric());
    let lowercase = field.to_lowercase();
    let words: Vec<_> = lowercase.split(is_separator).filter(|word| !word.is_empty()).collect();
    if words.is_empty() {
        return "field".to_owned();
    }
    words.join("_")
}

/// Returns the prefix of the placeholders for a stage's artifact, such as `code_review_contract_`.
pub fn placeholder_prefix(stage: &str) -> String {
    format!("{}_contract_", stage.to_lowercase().replace(' ', "_"))
}

/// Returns the name of the placeholder for the most recently injected value of `field`.
pub fn latest_placeholder(field: &str) -> String {
    format!("latest_contract_{}", field_key(field))
}
