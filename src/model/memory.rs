//! A memory: a short note with tags, an author and a time.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::mask::Secrets;
use super::{limits, text};
use crate::error::{Error, Result};

/// How long a forgotten memory can be restored.
pub const RESTORE_WINDOW: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub id: String,
    pub text: String,
    pub scope: MemoryScope,
    pub tags: BTreeSet<String>,
    pub pinned: bool,
    pub author: String,
    /// The agent that wrote it, if a person did not.
    pub agent: Option<String>,
    pub created_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forgotten_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced_by: Option<String>,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum MemoryScope {
    #[default]
    Workspace,
    User,
}

/// What a caller gives to have a memory stored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewNote {
    pub text: String,
    pub scope: Option<MemoryScope>,
    pub tags: BTreeSet<String>,
    pub pinned: bool,
}

impl Memory {
    /// Returns a digest of all that an edit can overwrite, by which it notices another edit.
    pub fn digest(&self) -> String {
        text::short_digest([&self.text].into_iter().chain(&self.tags))
    }
}

impl NewNote {
    /// Hides the secrets in its text and tags. Every agent of a workspace is given its notes.
    pub fn masked(self, secrets: &Secrets) -> Self {
        let tags = self.tags.iter().map(|tag| secrets.masked(tag)).collect();
        Self { text: secrets.masked(&self.text), tags, ..self }
    }

    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Checks the limits, and settles the spellings in which equal notes may differ.
    pub fn normalized(self) -> Result<Self> {
        limits::NOTE_BYTES.check(self.text.len())?;
        text::reject_nul(&self.text)?;
        let text: String = text::unix_newlines(self.text.trim()).nfc().collect();
        if text.is_empty() {
            return Err(Error::invalid("the note is empty").hint("give the text to remember"));
        }

        let mut tags = BTreeSet::new();
        for tag in self.tags.iter().filter(|tag| !tag.trim().is_empty()) {
            text::reject_nul(tag)?;
            limits::TAG_CHARS.check(tag.chars().count())?;
            tags.insert(text::one_line(tag).to_lowercase().nfc().collect());
        }
        limits::TAGS_PER_NOTE.check(tags.len())?;
        Ok(Self { text, tags, ..self })
    }
}
