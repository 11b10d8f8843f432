//! Defines the hooks that can block a tool call before it is made. They apply to driven agents,
//! which our driver controls without a terminal.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

/// A regular expression that matches the tools that [`ToolRequest::intent`] recognises.
const HOOKED_TOOLS_PATTERN: &str =
    "^(AskUserQuestion|EnterPlanMode|Write|Edit|MultiEdit|NotebookEdit|Skill)$";

/// A check that runs before a tool call, in one form for Claude Code and one for ACP agents.
#[derive(Clone)]
pub struct ToolHook {
    /// The shell command that Claude Code runs as its hook. It reads a [`ToolRequest`] and prints
    /// a [`ToolRequest::hook_response`].
    pub command: String,
    /// Returns whether the agent must not write to a path. This check is for agents that ask
    /// for permission over the Agent Client Protocol (ACP) before they edit. Gemini runs no tool
    /// hooks when it speaks ACP, so `command` would not work there.
    pub is_read_only: Arc<dyn Fn(&Path) -> bool + Send + Sync>,
}

impl ToolHook {
    /// Returns the Claude Code settings that install the command as a `PreToolUse` hook.
    pub fn claude_settings(&self) -> Value {
        let hook = json!({"type": "command", "command": self.command});
        json!({"hooks": {"PreToolUse": [{"matcher": HOOKED_TOOLS_PATTERN, "hooks": [hook]}]}})
    }
}

impl fmt::Debug for ToolHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.command)
    }
}

/// The JSON that Claude Code sends to its hook to describe a tool call.
pub struct ToolRequest(pub Value);

/// The action that a tool call would perform.
pub enum ToolIntent {
    /// Ask the user a question.
    AskUser,
    /// Switch to plan mode.
    EnterPlanMode,
    /// Create or edit the file at this path.
    Write(PathBuf),
    /// Load the skill of this name.
    UseSkill(String),
    /// Do something that the hook does not check.
    Other,
}

impl ToolRequest {
    /// Returns the action that the requested tool call would perform.
    pub fn intent(&self) -> ToolIntent {
        let input_field = |key: &str| self.0["tool_input"][key].as_str().unwrap_or_default();
        let cwd = Path::new(self.0["cwd"].as_str().unwrap_or_default());
        match self.0["tool_name"].as_str().unwrap_or_default() {
            "AskUserQuestion" => ToolIntent::AskUser,
            "EnterPlanMode" => ToolIntent::EnterPlanMode,
            "Write" | "Edit" | "MultiEdit" => ToolIntent::Write(cwd.join(input_field("file_path"))),
            "NotebookEdit" => ToolIntent::Write(cwd.join(input_field("notebook_path"))),
            "Skill" => {
                // A skill that comes from a plugin is named `plugin:skill`.
                let skill_name = input_field("skill").rsplit(':').next().unwrap_or_default();
                ToolIntent::UseSkill(skill_name.to_owned())
            }
            _ => ToolIntent::Other,
        }
    }

    /// Returns the hook's reply to Claude Code, which denies the call if there is a
    /// `denial_reason`. Without one, Claude Code carries on as it would without the hook.
    pub fn hook_response(denial_reason: Option<String>) -> Value {
        let Some(reason) = denial_reason else { return json!({}) };
        json!({
            "hookSpecificOutput": {
                "hookEventName": "PreToolUse",
                "permissionDecision": "deny",
                "permissionDecisionReason": reason,
            }
        })
    }
}
