//! Tracks the notes that a conversation has had, so that none is sent to it again.

use std::collections::BTreeSet;
use std::fmt;

use super::memory::Memory;
use super::text;

/// The ids of some notes, and a digest of the name of each file whose notes all count.
#[derive(Debug, Default, Clone)]
pub struct KnownNotes(BTreeSet<String>);

impl KnownNotes {
    /// Reads what [`fmt::Display`] has written.
    pub fn parse(text: &str) -> Self {
        Self(text.split(',').filter(|key| !key.is_empty()).map(str::to_owned).collect())
    }

    pub fn add(&mut self, note: &Memory) {
        self.0.insert(note.id.to_string());
    }

    pub fn add_file(&mut self, source: &str) {
        self.0.insert(text::short_digest([source]));
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    pub fn contains(&self, note: &Memory) -> bool {
        let has_file = |source: &str| self.0.contains(&text::short_digest([source]));
        self.0.contains(note.id.as_str()) || note.source.as_deref().is_some_and(has_file)
    }
}

impl fmt::Display for KnownNotes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(String::as_str)).join(","))
    }
}
