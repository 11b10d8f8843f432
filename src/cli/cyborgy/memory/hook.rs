//! Implements `cyborgy memory hook`, which an agent in a terminal runs with each prompt.

use std::io;
use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use crate::cli::ui::Ui;
use crate::client::AppContext;
use crate::error::Result;
use crate::model::known_notes::KnownNotes;
use crate::model::limits;
use crate::session::PromptNotes;
use crate::sys::{env, fs};

#[derive(Deserialize)]
struct HookRequest {
    prompt: String,
    #[serde(alias = "sessionId")]
    session_id: String,
    /// The name that Claude Code, Codex and Gemini want back. The other agents send none.
    hook_event_name: Option<String>,
    /// What Copilot is about to send, which its hook has to give back whole.
    #[serde(rename = "transformedPrompt")]
    transformed_prompt: Option<String>,
}

/// Prints the notes to add, if there are any. It never fails, as an agent might then block the prompt.
pub async fn run(app: &AppContext, ui: &Ui) -> Result<()> {
    let input = fs::read_limited(io::stdin(), Path::new("stdin"), limits::AGENT_OUTPUT_BYTES);
    let Ok(request) = serde_json::from_slice::<HookRequest>(&input.unwrap_or_default()) else {
        return Ok(());
    };
    let launch_dir = app.env.var_path(env::LAUNCH_DIR);
    let app = &launch_dir.map_or_else(|| app.clone(), |dir| app.in_folder(&dir, app.role.clone()));
    let briefed = KnownNotes::parse(&app.env.var_string(env::BRIEFED_NOTES).unwrap_or_default());
    let notes = PromptNotes::find(app, &request.prompt, Some(&request.session_id), briefed).await;
    if notes.text.is_empty() {
        return Ok(());
    }
    notes.mark_as_sent(app, &request.session_id);
    if let Some(prompt) = request.transformed_prompt {
        return ui.json_line(
            &json!({"modifiedTransformedPrompt": format!("{prompt}\n\n{}", notes.text)}),
        );
    }
    match request.hook_event_name {
        Some(event) => ui.json_line(&json!({"hookSpecificOutput": {"hookEventName": event, "additionalContext": notes.text}})),
        None => ui.json_line(&json!({"additionalContext": notes.text})),
    }
}
