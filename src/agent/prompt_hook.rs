//! Describes the command that an agent runs with each prompt, to be given the notes that match it.

use serde_json::{Value, json};

use crate::model::skill::SkillFiles;
use crate::model::text;

/// The time after which an agent gives up on the hook. The hook itself gives up much sooner.
pub const TIMEOUT_SECONDS: u64 = 10;
/// The path at which a plugin or an extension has its hooks.
pub const HOOKS_FILE: &str = "hooks/hooks.json";

/// The program and its arguments.
pub struct PromptHook(pub Vec<String>);

impl PromptHook {
    pub fn shell_command(&self) -> String {
        Vec::from_iter(self.0.iter().map(|word| text::shell_quote(word))).join(" ")
    }

    /// Returns the hook for `event`, in the format that Claude Code and Gemini share. They differ in
    /// the unit of `timeout`.
    pub fn config(&self, event: &str, timeout: u64) -> Value {
        let hook = json!({"type": "command", "command": self.shell_command(), "timeout": timeout});
        json!({"hooks": {event: [{"hooks": [hook]}]}})
    }
}

/// Adds the files that make an overlay a plugin with these `hooks`.
pub fn add_plugin(files: SkillFiles, hooks: &Value) -> SkillFiles {
    let manifest =
        json!({"name": "cyborgy-notes", "description": "Adds the notes that match a prompt"});
    files
        .with_file(".claude-plugin/plugin.json", manifest.to_string())
        .with_file(HOOKS_FILE, hooks.to_string())
}
