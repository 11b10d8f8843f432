//! Implements the hook that stops an agent before it asks a question, enters plan mode, edits a
//! read-only path or uses a disabled skill.
//!
//! The hook only saves the agent from wasting an attempt. Read-only paths and the stage's result
//! are checked afterwards for every agent, even if the hook is off or cannot read its rules.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent::{ToolHook, ToolIntent, ToolRequest};
use crate::error::Result;
use crate::model::limits;
use crate::model::text::shell_quote;
use crate::pipeline::run_dir::{HOOK_CONFIG, ReadOnlyRules, RunDir};
use crate::sys::env::Env;
use crate::sys::fs;

/// The subcommand of `cybervisor` that an agent runs to call the hook.
pub const SUBCOMMAND: &str = "tool-hook";

/// The rules that the hook enforces. They are saved in the project, and hold no secrets.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ToolHookRules {
    /// The id of the run that wrote the rules.
    pub run_id: String,
    /// The paths that the agent may not write to.
    pub read_only: ReadOnlyRules,
    /// The names of the skills that the agent may not use.
    pub disabled_skills: Vec<String>,
}

impl ToolHookRules {
    /// Writes the rules to [`HOOK_CONFIG`], and returns the hook with which to start an agent.
    pub(super) fn install(self, run_dir: &RunDir, env: &Env) -> Result<ToolHook> {
        run_dir.write(HOOK_CONFIG, &serde_json::to_vec_pretty(&self)?)?;
        let program = shell_quote(fs::path_to_str(env.executable()?)?);
        let rules_path = run_dir.root.join(HOOK_CONFIG);
        let rules_argument = shell_quote(fs::path_to_str(&rules_path)?);
        Ok(ToolHook {
            command: format!("{program} run-as cybervisor {SUBCOMMAND} {rules_argument}"),
            is_read_only: Arc::new(move |path| self.read_only.forbids_write(path)),
        })
    }

    /// Returns the reason to give the agent if its tool call is denied, or `None` if it is allowed.
    fn denial_reason(&self, intent: ToolIntent) -> Option<String> {
        let reason = match intent {
            ToolIntent::AskUser => {
                "Nobody can answer in this run. Take the most reasonable choice, and go on."
                    .to_owned()
            }
            ToolIntent::EnterPlanMode => {
                "Nobody can approve a plan in this run. Do the work directly.".to_owned()
            }
            ToolIntent::Write(path) if self.read_only.forbids_write(&path) => {
                let path = path.display();
                format!("{path} is read-only in this stage. Do the work without changing it.")
            }
            ToolIntent::UseSkill(name) if self.disabled_skills.contains(&name) => {
                format!("The skill `{name}` is disabled in this pipeline.")
            }
            ToolIntent::Write(_) | ToolIntent::UseSkill(_) | ToolIntent::Other => return None,
        };
        Some(reason)
    }
}

/// Checks an agent's tool request against the rules in `rules_path`, and returns the JSON response
/// that the hook prints. If the rules cannot be read, empty rules are used.
pub fn handle_request(rules_path: &Path, request_json: &[u8]) -> Value {
    let rules = read_rules(rules_path).unwrap_or_default();
    let request = ToolRequest(serde_json::from_slice(request_json).unwrap_or_default());
    let denial_reason = rules.denial_reason(request.intent());
    ToolRequest::hook_response(denial_reason)
}

fn read_rules(path: &Path) -> Option<ToolHookRules> {
    let json = fs::read_if_exists(path, limits::CONFIG_FILE_BYTES).ok().flatten()?;
    serde_json::from_slice(&json).ok()
}
