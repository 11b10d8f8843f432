//! Ways to stop a driven agent before it uses a tool.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

/// The tools that [`ToolRequest::intent`] knows.
const TOOLS: &str = "^(AskUserQuestion|EnterPlanMode|Write|Edit|MultiEdit|NotebookEdit|Skill)$";

#[derive(Clone)]
pub struct Hook {
    /// A shell command that answers a [`ToolRequest`], for Claude Code.
    pub command: String,
    /// For agents that ask over ACP before they edit. Gemini runs no tool hooks in that mode.
    pub is_read_only: Arc<dyn Fn(&Path) -> bool + Send + Sync>,
}

impl Hook {
    pub fn claude_settings(&self) -> Value {
        json!({
            "hooks": {
                "PreToolUse": [
                    {"matcher": TOOLS, "hooks": [{"type": "command", "command": self.command}]}
                ]
            }
        })
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.command)
    }
}

/// What Claude Code sends to its hook.
pub struct ToolRequest(pub Value);

pub enum Intent {
    AskUser,
    Plan,
    Write(PathBuf),
    UseSkill(String),
    Other,
}

impl ToolRequest {
    pub fn intent(&self) -> Intent {
        let input = |key: &str| self.0["tool_input"][key].as_str().unwrap_or_default();
        let folder = Path::new(self.0["cwd"].as_str().unwrap_or_default());
        match self.0["tool_name"].as_str().unwrap_or_default() {
            "AskUserQuestion" => Intent::AskUser,
            "EnterPlanMode" => Intent::Plan,
            "Write" | "Edit" | "MultiEdit" => Intent::Write(folder.join(input("file_path"))),
            "NotebookEdit" => Intent::Write(folder.join(input("notebook_path"))),
            // The name of its plugin comes before that of a skill.
            "Skill" => Intent::UseSkill(input("skill").rsplit(':').take(1).collect()),
            _ => Intent::Other,
        }
    }

    /// With no objection, Claude goes on as it would without the hook.
    pub fn answer(objection: Option<String>) -> Value {
        objection.map_or(json!({}), |reason| {
            json!({
                "hookSpecificOutput": {
                    "hookEventName": "PreToolUse",
                    "permissionDecision": "deny",
                    "permissionDecisionReason": reason,
                }
            })
        })
    }
}
