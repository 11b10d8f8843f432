//! Finds the notes to add to a prompt, and keeps any from being sent twice in one conversation.
//!
//! A conversation stays on one machine, so the ids of the notes that it has had are in a file in that
//! machine's cache. No failure here is passed on, because a prompt never has to wait for its notes.

use std::path::PathBuf;
use std::time::Duration;

use crate::client::{AppContext, Backend};
use crate::error::Result;
use crate::model::{limits, text};
use crate::ops::memory::RecallForPrompt;
use crate::prompt::brief;
use crate::sys::config::Config;
use crate::sys::{self, fs};

/// How long a prompt waits for a server, and for a store on this machine.
const SERVER_TIMEOUT: Duration = Duration::from_millis(700);
const LOCAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The time after its last note at which a conversation's file is deleted.
const RETENTION_PERIOD: Duration = Duration::from_hours(90 * 24);

/// The notes for one prompt.
#[derive(Default)]
pub struct PromptNotes {
    /// The text to add, which is empty if no note matches.
    pub text: String,
    /// The ids of the notes in it, with commas between them.
    ids: String,
}

impl PromptNotes {
    /// Returns the notes that match `prompt`, but for those in `briefed_ids` and those that the
    /// conversation has had. A conversation has no id before its first prompt.
    pub async fn find(
        app: &AppContext,
        prompt: &str,
        conversation_id: Option<&str>,
        briefed_ids: &str,
    ) -> Self {
        Self::try_find(app, prompt, conversation_id, briefed_ids).await.unwrap_or_else(|error| {
            tracing::debug!("a prompt gets no notes: {error}");
            Self::default()
        })
    }

    async fn try_find(
        app: &AppContext,
        prompt: &str,
        conversation_id: Option<&str>,
        briefed_ids: &str,
    ) -> Result<Self> {
        if Config::read(&app.dirs)?.memory()?.recall_with_prompts == Some(false) {
            return Ok(Self::default());
        }
        let timeout = if matches!(*app.backend, Backend::Local { .. }) {
            LOCAL_TIMEOUT
        } else {
            SERVER_TIMEOUT
        };
        let secrets = app.env.secrets();
        let request = RecallForPrompt::new(&secrets.masked(prompt));
        let caller_app = app.clone();
        // The request gets a task of its own, so that giving up on it leaves no transaction open.
        let call = sys::run_detached(async move { caller_app.call(request).await });
        let Ok(found) = tokio::time::timeout(timeout, call).await else {
            return Ok(Self::default());
        };

        let sent_ids = conversation_id.map(|id| read_sent_ids(app, id)).unwrap_or_default();
        let mut notes = found?;
        notes.retain(|note| {
            !briefed_ids.contains(note.id.as_str()) && !sent_ids.contains(note.id.as_str())
        });
        for note in &mut notes {
            secrets.mask(&mut note.text);
        }
        let text = brief::render_prompt_notes(&notes);
        Ok(Self { ids: brief::ids_in(&text, &notes), text })
    }

    /// Notes that the conversation has had these notes.
    pub fn mark_as_sent(&self, app: &AppContext, conversation_id: &str) {
        if self.ids.is_empty() {
            return;
        }
        let path = sent_file(app, conversation_id);
        let dir = path.with_file_name("");
        if !path.exists() {
            let _ = fs::create_private_dir(&dir);
            for old_file in
                fs::list_dir(&dir).iter().filter(|file| fs::age(file) > RETENTION_PERIOD)
            {
                let _ = fs::remove(old_file);
            }
        }
        let ids = format!("{}{},", read_sent_ids(app, conversation_id), self.ids);
        let _ = fs::write_atomic(&path, ids.as_bytes());
    }
}

fn sent_file(app: &AppContext, conversation_id: &str) -> PathBuf {
    app.dirs.cache.join("sent-notes").join(text::short_digest([conversation_id]))
}

fn read_sent_ids(app: &AppContext, conversation_id: &str) -> String {
    let ids = fs::read_text_if_exists(&sent_file(app, conversation_id), limits::PROMPT_BYTES);
    ids.unwrap_or_default().unwrap_or_default()
}
