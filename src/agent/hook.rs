//! Ways to stop a driven agent before it uses a tool.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

/// The tools that [`ToolRequest::intent`] knows.
const TOOLS: &str = "^(AskUserQuestion|EnterPlanMode|Write|Edit|MultiEdit|NotebookEdit|Skill)$";

#[derive(Clone)]
pub struct ToolHook {
    /// A shell command that answers a [`ToolRequest`], for Claude Code.
    pub command: String,
    /// For agents that ask over ACP before they edit. Gemini runs no tool hooks in that mode.
    pub is_read_only: Arc<dyn Fn(&Path) -> bool + Send + Sync>,
}

impl ToolHook {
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

impl fmt::Debug for ToolHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.command)
    }
}

/// What Claude Code sends to its hook.
pub struct ToolRequest(pub Value);

pub enum ToolIntent {
    AskUser,
    EnterPlanMode,
    Write(PathBuf),
    UseSkill(String),
    Other,
}

impl ToolRequest {
    pub fn intent(&self) -> ToolIntent {
        let input = |key: &str| self.0["tool_input"][key].as_str().unwrap_or_default();
        let folder = Path::new(self.0["cwd"].as_str().unwrap_or_default());
        match self.0["tool_name"].as_str().unwrap_or_default() {
            "AskUserQuestion" => ToolIntent::AskUser,
            "EnterPlanMode" => ToolIntent::EnterPlanMode,
            "Write" | "Edit" | "MultiEdit" => ToolIntent::Write(folder.join(input("file_path"))),
            "NotebookEdit" => ToolIntent::Write(folder.join(input("notebook_path"))),
            // The name of its plugin comes before that of a skill.
            "Skill" => ToolIntent::UseSkill(input("skill").rsplit(':').take(1).collect()),
            _ => ToolIntent::Other,
        }
    }

    /// With no objection, Claude goes on as it would without the hook.
    pub fn hook_response(objection: Option<String>) -> Value {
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
