//! Keeps the fields of earlier stages' artifacts (their YAML result files), under the names that
//! placeholders use for those fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::pipeline::config::contract::Artifact;
use crate::pipeline::config::field_names::{
    LATEST_STATUS_PLACEHOLDER, LATEST_YAML_PLACEHOLDER, field_key, latest_placeholder,
    placeholder_prefix,
};

/// The data that earlier stages of a run pass to later ones.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RoutedContext {
    /// The values by placeholder name. Each is kept until a later artifact replaces it.
    pub values: BTreeMap<String, String>,
    /// The fields that the previous stage passes to the next one, if there are any.
    pub handoff: Option<Handoff>,
}

/// The artifact fields that a route injects into the next stage's prompt.
///
/// `serde(rename)` keeps the older JSON key, so that saved runs still load.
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
