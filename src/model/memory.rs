//! Defines a memory, which is a short stored note with tags, an author and a creation time. The
//! words "memory" and "note" are used interchangeably.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::ids::NoteId;
use super::mask::Secrets;
use super::{limits, text};
use crate::error::{Error, Result};

/// The length of time for which a forgotten memory can still be restored.
pub const RESTORE_WINDOW: Duration = Duration::from_hours(30 * 24);

/// A note that has been stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub id: NoteId,
    pub text: String,
    pub scope: MemoryScope,
    pub tags: BTreeSet<String>,
    /// Whether a user has pinned the note. Pinned notes are listed first, and agents cannot change
    /// them.
    pub pinned: bool,
    pub author: String,
    /// The agent that wrote the note, or `None` if a person wrote it.
    pub agent: Option<String>,
    pub created_at: Timestamp,
    /// The time at which the note was forgotten, or `None` if it is still in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forgotten_at: Option<Timestamp>,
    /// The id of the note that replaced this one, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced_by: Option<NoteId>,
    /// The name of the Markdown file that the note is from, if it is from one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

// Whether a note belongs to one workspace or to a user. This is not a doc comment, because clap and
// schemars would show a doc comment to users and agents.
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

/// A note that a caller submits to be stored as a [`Memory`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewNote {
    pub text: String,
    pub scope: Option<MemoryScope>,
    pub tags: BTreeSet<String>,
    pub pinned: bool,
}

impl Memory {
    /// Returns a digest of the text and tags, which are what an edit can overwrite. An edit
    /// compares digests to detect that someone else has changed the note in the meantime.
    pub fn digest(&self) -> String {
        text::short_digest([&self.text].into_iter().chain(&self.tags))
    }
}

impl NewNote {
    /// Returns the note with the secrets in its text and tags masked. This matters because every
    /// agent in a workspace is given that workspace's notes.
    pub fn masked(mut self, secrets: &Secrets) -> Self {
        secrets.mask(&mut self.text);
        self.tags = self.tags.iter().map(|tag| secrets.masked(tag)).collect();
        self
    }

    /// Creates an unpinned note with no tags and no explicit scope.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Checks the note against the input limits and returns it in canonical form.
    ///
    /// Line endings, surrounding whitespace, Unicode composition and the case of tags are
    /// normalized, so that notes which differ only in those respects compare as equal.
    pub fn normalized(self) -> Result<Self> {
        limits::NOTE_BYTES.check(self.text.len())?;
        text::reject_nul(&self.text)?;
        let mut text = text::unix_newlines(self.text.trim());
        if !is_nfc(&text) {
            text = text.nfc().collect();
        }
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
