//! What Claude Code and Gemini send to a hook before they use a tool, and what they take back.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

/// The tools that [`ToolRequest::intent`] knows. No name is both agents'.
const TOOLS: &str = "^(AskUserQuestion|EnterPlanMode|Write|Edit|MultiEdit|NotebookEdit|Skill|ask_user|enter_plan_mode|write_file|replace|activate_skill)$";

pub enum Intent {
    AskUser,
    Plan,
    Write(PathBuf),
    UseSkill(String),
    Other,
}

pub struct ToolRequest(pub Value);

/// The settings that run the shell command `hook` on the agent's `event`.
pub fn settings(event: &str, hook: &str) -> Value {
    json!({"hooks": {event: [{"matcher": TOOLS, "hooks": [{"type": "command", "command": hook}]}]}})
}

impl ToolRequest {
    pub fn intent(&self) -> Intent {
        let input = |keys: [&str; 2]| {
            keys.iter().find_map(|key| self.0["tool_input"][key].as_str()).unwrap_or_default()
        };
        match self.0["tool_name"].as_str().unwrap_or_default() {
            "AskUserQuestion" | "ask_user" => Intent::AskUser,
            "EnterPlanMode" | "enter_plan_mode" => Intent::Plan,
            "Write" | "Edit" | "MultiEdit" | "NotebookEdit" | "write_file" | "replace" => {
                let folder = Path::new(self.0["cwd"].as_str().unwrap_or_default());
                Intent::Write(folder.join(input(["file_path", "notebook_path"])))
            }
            // Claude puts the name of its plugin before that of a skill.
            "Skill" | "activate_skill" => {
                Intent::UseSkill(input(["skill", "name"]).rsplit(':').take(1).collect())
            }
            _ => Intent::Other,
        }
    }

    /// With no objection, the agent goes on as it would without the hook.
    pub fn answer(&self, objection: Option<String>) -> Value {
        match (objection, &self.0["hook_event_name"]) {
            (None, _) => json!({}),
            (Some(reason), event) if event == "PreToolUse" => {
                json!({"hookSpecificOutput": {"hookEventName": event, "permissionDecision": "deny", "permissionDecisionReason": reason}})
            }
            (Some(reason), _) => json!({"decision": "deny", "reason": reason}),
        }
    }
}
