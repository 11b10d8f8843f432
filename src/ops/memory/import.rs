//! Defines the operations with which a file's notes are imported, and replaced when it has changed.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{import_table, insert_or_merge, new_memory, prepare_note, table, validate_source};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::model::text;
use crate::ops::{Op, OpContext, now_micros};

/// The most notes that one transaction checks one at a time, so that other writers hardly wait.
const MAX_CHECKED_NOTES: usize = 250;

/// An operation that stores many notes, and returns how many of them were new.
///
/// It skips the notes that were forgotten or replaced since an earlier import, so that repeating an
/// import does not bring them back.
#[derive(Debug, Serialize, Deserialize)]
pub struct RememberAll {
    pub notes: Vec<NewNote>,
    /// The name of the Markdown file that the notes are from.
    #[serde(default)]
    pub source: Option<String>,
}

impl Op for RememberAll {
    const NAME: &'static str = "memory/remember-all";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = usize;

    fn access(&self) -> AccessLevel {
        if self.notes.iter().any(|note| note.scope == Some(MemoryScope::User)) {
            AccessLevel::UserMemory
        } else {
            Self::ACCESS
        }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<usize> {
        validate_source(self.source.as_deref().unwrap_or_default())?;
        let mut db = cx.store.write().await?;

        // Each note is dated one microsecond after the previous one, so that the ids are distinct
        // and sort in the order of the notes.
        let mut memories = Vec::with_capacity(self.notes.len());
        let mut created_at = now_micros();
        for note in self.notes {
            let note = prepare_note(note, cx)?;
            memories
                .push(Memory { source: self.source.clone(), ..new_memory(note, cx, created_at)? });
            created_at = created_at + Duration::from_micros(1);
        }

        let notes = import_table::sort(&mut db, cx, memories).await?;
        table::insert(&mut db, cx, &notes.new).await?;
        db.commit().await?;

        let mut new_count = notes.new.len();
        for batch in notes.to_check.chunks(MAX_CHECKED_NOTES) {
            let mut db = cx.store.write().await?;
            for memory in batch {
                if import_table::was_forgotten(&mut db, cx, memory).await? {
                    continue;
                }
                if insert_or_merge(&mut db, cx, memory.clone()).await?.is_new {
                    new_count += 1;
                }
            }
            db.commit().await?;
        }
        Ok(new_count)
    }
}

/// An operation that forgets the notes which were imported from a file and are no longer in it.
/// Returns their number.
#[derive(Debug, Serialize, Deserialize)]
pub struct ForgetRemovedNotes {
    /// The name of the file.
    pub source: String,
    pub scope: MemoryScope,
    /// The short digests of the texts that the file has now.
    pub current_digests: BTreeSet<String>,
}

impl Op for ForgetRemovedNotes {
    const NAME: &'static str = "memory/forget-removed";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = usize;

    fn access(&self) -> AccessLevel {
        if self.scope == MemoryScope::User { AccessLevel::UserMemory } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<usize> {
        validate_source(&self.source)?;
        let mut db = cx.store.write().await?;
        let mut memories =
            import_table::list_from_source(&mut db, cx, self.scope, &self.source).await?;
        memories
            .retain(|memory| !self.current_digests.contains(&text::short_digest([&memory.text])));
        // An agent may not forget a pinned note.
        memories.retain(|memory| !(memory.pinned && cx.is_agent()));
        for memory in &mut memories {
            memory.forgotten_at = Some(Timestamp::now());
            memory.source = Some(format!("{}{}", self.source, table::REMOVED_SUFFIX));
            table::save(&mut db, cx, memory).await?;
        }
        db.commit().await?;
        Ok(memories.len())
    }
}
