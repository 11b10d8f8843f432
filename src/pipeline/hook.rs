//! What stops an agent before it asks a question, plans, or edits a read-only path.
//!
//! It only saves an agent a wasted attempt. What holds on every agent is checked after the turn, so
//! a hook that is switched off, or cannot read its rules, lets nothing pass.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::quoted;
use super::workbench::{HOOK_CONFIG, ReadOnly, Workbench};
use crate::agent::{Hook, Intent, ToolRequest};
use crate::error::Result;
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::fs;

/// The subcommand of `cybervisor` that serves it.
pub const COMMAND: &str = "tool-hook";

/// It holds no secret.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Rules {
    pub run_id: String,
    pub read_only: ReadOnly,
    pub disabled_skills: Vec<String>,
}

impl Rules {
    pub(super) fn install(self, bench: &Workbench, env: &Env) -> Result<Hook> {
        bench.write(HOOK_CONFIG, &serde_json::to_vec_pretty(&self)?)?;
        let (program, rules) = (fs::utf8(env.executable()?)?, bench.root.join(HOOK_CONFIG));
        let command = format!(
            "{} run-as cybervisor {COMMAND} {}",
            quoted(program),
            quoted(fs::utf8(&rules)?)
        );
        Ok(Hook { command, is_read_only: Arc::new(move |path| self.read_only.forbids(path)) })
    }

    fn objection(&self, intent: Intent) -> Option<String> {
        match intent {
            Intent::AskUser => Some(
                "Nobody can answer in this run. Take the most reasonable choice, and go on."
                    .to_owned(),
            ),
            Intent::Plan => {
                Some("Nobody can approve a plan in this run. Do the work directly.".to_owned())
            }
            Intent::Write(path) if self.read_only.forbids(&path) => Some(format!(
                "{} is read-only in this stage. Do the work without changing it.",
                path.display()
            )),
            Intent::UseSkill(name) if self.disabled_skills.contains(&name) => {
                Some(format!("The skill `{name}` is disabled in this pipeline."))
            }
            Intent::Write(_) | Intent::UseSkill(_) | Intent::Other => None,
        }
    }
}

/// What to print for an agent's `request`, under the rules in `file`.
pub fn answer(file: &Path, request: &[u8]) -> Value {
    let rules = fs::read_if_exists(file, limits::CONFIG).ok().flatten();
    let rules: Rules =
        rules.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let request = ToolRequest(serde_json::from_slice(request).unwrap_or_default());
    ToolRequest::answer(rules.objection(request.intent()))
}
