//! What stops an agent before it asks a question, plans, or edits a read-only path.
//!
//! It only saves an agent a wasted attempt. What holds on every agent is checked after the turn, so
//! a hook that is switched off, or cannot read its rules, lets nothing pass.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::run_dir::{HOOK_CONFIG, ReadOnlyRules, RunDir};
use super::shell_quote;
use crate::agent::{ToolHook, ToolIntent, ToolRequest};
use crate::error::Result;
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::fs;

/// The subcommand of `cybervisor` that serves it.
pub const SUBCOMMAND: &str = "tool-hook";

/// It holds no secret.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ToolHookRules {
    pub run_id: String,
    pub read_only: ReadOnlyRules,
    pub disabled_skills: Vec<String>,
}

impl ToolHookRules {
    pub(super) fn install(self, bench: &RunDir, env: &Env) -> Result<ToolHook> {
        bench.write(HOOK_CONFIG, &serde_json::to_vec_pretty(&self)?)?;
        let (program, rules) = (fs::path_to_str(env.executable()?)?, bench.root.join(HOOK_CONFIG));
        let command = format!(
            "{} run-as cybervisor {SUBCOMMAND} {}",
            shell_quote(program),
            shell_quote(fs::path_to_str(&rules)?)
        );
        Ok(ToolHook {
            command,
            is_read_only: Arc::new(move |path| self.read_only.forbids_write(path)),
        })
    }

    fn objection(&self, intent: ToolIntent) -> Option<String> {
        match intent {
            ToolIntent::AskUser => Some(
                "Nobody can answer in this run. Take the most reasonable choice, and go on."
                    .to_owned(),
            ),
            ToolIntent::EnterPlanMode => {
                Some("Nobody can approve a plan in this run. Do the work directly.".to_owned())
            }
            ToolIntent::Write(path) if self.read_only.forbids_write(&path) => Some(format!(
                "{} is read-only in this stage. Do the work without changing it.",
                path.display()
            )),
            ToolIntent::UseSkill(name) if self.disabled_skills.contains(&name) => {
                Some(format!("The skill `{name}` is disabled in this pipeline."))
            }
            ToolIntent::Write(_) | ToolIntent::UseSkill(_) | ToolIntent::Other => None,
        }
    }
}

/// What to print for an agent's `request`, under the rules in `file`.
pub fn handle_request(file: &Path, request: &[u8]) -> Value {
    let rules = fs::read_if_exists(file, limits::CONFIG_FILE_BYTES).ok().flatten();
    let rules: ToolHookRules =
        rules.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let request = ToolRequest(serde_json::from_slice(request).unwrap_or_default());
    ToolRequest::hook_response(rules.objection(request.intent()))
}
