//! Defines the unit of work of a sync.

use super::listing::AgentTranscript;
use crate::agent::transcript::{Cursor, Transcript, TranscriptFormat};

/// A transcript that is to be read.
pub(super) struct Job {
    /// The id of its conversation.
    pub id: String,
    pub agent: &'static str,
    pub format: &'static TranscriptFormat,
    pub transcript: Transcript,
    pub cursor: Cursor,
    /// The folder in which the conversation began, if an earlier sync has found it.
    pub folder: Option<String>,
}

impl Job {
    /// Returns the job of reading a transcript from its start.
    pub fn new(id: String, found: &AgentTranscript) -> Self {
        Self {
            id,
            agent: found.agent,
            format: found.format,
            transcript: found.transcript.clone(),
            cursor: Cursor::default(),
            folder: None,
        }
    }

    pub fn unread_bytes(&self) -> u64 {
        self.transcript.size.saturating_sub(self.cursor.offset)
    }
}
