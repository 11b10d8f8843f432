//! Finds the notes to add to a prompt, and keeps any from being sent twice in one conversation.
//!
//! A conversation stays on one machine, so the ids of the notes that it has had are in a file in that
//! machine's cache. No failure here is passed on, because a prompt never has to wait for its notes.

use std::path::PathBuf;
use std::time::Duration;

use crate::client::{AppContext, Backend};
use crate::error::Result;
use crate::model::known_notes::KnownNotes;
use crate::model::{limits, text};
use crate::ops::memory::RecallForPrompt;
use crate::project::Project;
use crate::prompt::brief;
use crate::sys::config::Config;
use crate::sys::{self, fs};

/// The most notes that are added to one prompt.
const MAX_NOTES: usize = 3;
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
    /// The notes in it.
    pub notes: KnownNotes,
}

impl PromptNotes {
    /// Returns the notes that match `prompt`, but for the `briefed` ones and those that the
    /// conversation has had. A conversation has no id before its first prompt.
    pub async fn find(
        app: &AppContext,
        prompt: &str,
        conversation_id: Option<&str>,
        briefed: KnownNotes,
    ) -> Self {
        Self::try_find(app, prompt, conversation_id, briefed).await.unwrap_or_else(|error| {
            tracing::debug!("a prompt gets no notes: {error}");
            Self::default()
        })
    }

    async fn try_find(
        app: &AppContext,
        prompt: &str,
        conversation_id: Option<&str>,
        briefed: KnownNotes,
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
        let query = request.prompt.clone();
        let caller_app = app.clone();
        // The request gets a task of its own, so that giving up on it leaves no transaction open.
        let call = sys::run_detached(async move { caller_app.call(request).await });
        let Ok(found) = tokio::time::timeout(timeout, call).await else {
            return Ok(Self::default());
        };

        let mut notes = found?;
        // A project file that cannot be read has been reported at the launch.
        if let Ok(project) = Project::find(app, app.env.cwd()?) {
            notes = project.add_notes_for_prompt(notes, &query)?;
        }
        let sent = conversation_id.map(|id| read_sent_notes(app, id)).unwrap_or_default();
        notes.retain(|note| !briefed.contains(note) && !sent.contains(note));
        notes.truncate(MAX_NOTES);
        for note in &mut notes {
            secrets.mask(&mut note.text);
        }
        let text = brief::render_prompt_notes(&notes);
        Ok(Self { notes: brief::notes_in(&text, &notes), text })
    }

    /// Notes that the conversation has had these notes.
    pub fn mark_as_sent(&self, app: &AppContext, conversation_id: &str) {
        if self.text.is_empty() {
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
        let mut sent = read_sent_notes(app, conversation_id);
        sent.extend(&self.notes);
        let _ = fs::write_atomic(&path, sent.to_string().as_bytes());
    }
}

fn sent_file(app: &AppContext, conversation_id: &str) -> PathBuf {
    app.dirs.cache.join("sent-notes").join(text::short_digest([conversation_id]))
}

fn read_sent_notes(app: &AppContext, conversation_id: &str) -> KnownNotes {
    let text = fs::read_text_if_exists(&sent_file(app, conversation_id), limits::PROMPT_BYTES);
    KnownNotes::parse(&text.unwrap_or_default().unwrap_or_default())
}
