//! Defines the change that a turn makes to its session's settings.

use serde::{Deserialize, Serialize};

use crate::model::budget::Budget;
use crate::model::cybo::ModelChoice;
use crate::model::sandbox::SandboxSettings;
use crate::model::session::SessionSettings;
use crate::model::worker::WorkerInfo;

/// The change that a turn makes to its session's settings. It also applies to all later turns.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SettingsChange {
    pub agent: Option<String>,
    /// The agent that the model was chosen for, and the model. The model is ignored if a fallback
    /// agent has taken over by the time that the turn begins.
    pub model: Option<(String, ModelChoice)>,
    pub worker: Option<WorkerInfo>,
    pub folder: Option<String>,
    #[serde(default)]
    pub budget: Budget,
    /// What the turn adds to the session's changes to the sandbox.
    #[serde(default)]
    pub sandbox: SandboxSettings,
}

impl SettingsChange {
    /// Overwrites the settings that this change has a value for.
    pub fn apply(self, settings: &mut SessionSettings) {
        if let Some(agent) = &self.agent {
            settings.switch_agent(agent);
        }
        if let Some((intended_agent, model)) = self.model
            && intended_agent == settings.agent
        {
            settings.model = model;
        }
        settings.budget = self.budget.or(settings.budget);
        settings.sandbox.merge(&self.sandbox);
        if let Some(folder) = self.folder {
            settings.folder = folder;
        }
        if let Some(worker) = self.worker {
            settings.worker = Some(worker);
        }
    }
}
