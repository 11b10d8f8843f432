//! Finds what the `memories` table already has of the notes that are being imported.

use std::collections::HashMap;

use sqlx::FromRow;

use super::table::{
    MemoryRow, REMOVED_SUFFIX, fetch_memories, restore_cutoff, text_digest, workspace_for_scope,
};
use crate::error::Result;
use crate::model::memory::{Memory, MemoryScope};
use crate::ops::OpContext;
use crate::store::{Db, bulk_query};

/// The notes of an import, by what has to be done with them.
#[derive(Default)]
pub struct SortedNotes {
    /// The notes whose text the user has never stored.
    pub new: Vec<Memory>,
    /// The notes with a known text, which may add to the stored note or may have been forgotten.
    pub to_check: Vec<Memory>,
}

/// Compares `memories` with the user's current and forgotten ones, and drops those that add nothing.
pub async fn sort(db: &mut Db, cx: &OpContext<'_>, memories: Vec<Memory>) -> Result<SortedNotes> {
    // Current and forgotten memories are selected separately, because each kind has its own partial
    // index.
    let sql = "WITH wanted (wanted_owner, wanted_workspace, wanted_digest) AS (VALUES (?, ?, ?))
               SELECT memories.* FROM wanted CROSS JOIN memories
               WHERE owner = wanted_owner AND workspace = wanted_workspace
                   AND digest = wanted_digest AND forgotten_at IS NOT NULL
               UNION ALL SELECT memories.* FROM wanted CROSS JOIN memories
               WHERE owner = wanted_owner AND workspace = wanted_workspace
                   AND digest = wanted_digest AND forgotten_at IS NULL";
    let rows = bulk_query(db, sql, &memories, |query, memory| {
        query.bind(cx.user).bind(workspace_for_scope(cx, memory.scope)).bind(text_digest(memory))
    });
    // Each text maps to its current note, or to `None` if all notes with it were forgotten.
    let mut known_texts: HashMap<String, Option<Memory>> = HashMap::new();
    for row in rows.await? {
        let stored = MemoryRow::from_row(&row)?.into_memory()?;
        let current = known_texts.entry(stored.text.clone()).or_default();
        if stored.forgotten_at.is_none() {
            *current = Some(stored);
        }
    }

    let mut sorted = SortedNotes::default();
    for memory in memories {
        match known_texts.get(&memory.text) {
            Some(Some(stored)) if has_all_of(stored, &memory) => {}
            Some(_) => sorted.to_check.push(memory),
            None => {
                known_texts.insert(memory.text.clone(), None);
                sorted.new.push(memory);
            }
        }
    }
    Ok(sorted)
}

/// Returns whether merging `imported` into `stored`, which has the same text, would change nothing.
fn has_all_of(stored: &Memory, imported: &Memory) -> bool {
    stored.scope == imported.scope
        && stored.tags.is_superset(&imported.tags)
        && (stored.pinned || !imported.pinned)
        && (stored.source.is_some() || imported.source.is_none())
}

/// Returns the user's current memories in `scope` that were imported from the file `source`.
pub async fn list_from_source(
    db: &mut Db,
    cx: &OpContext<'_>,
    scope: MemoryScope,
    source: &str,
) -> Result<Vec<Memory>> {
    let query = sqlx::query_as(
        "SELECT * FROM memories
         WHERE owner = $1 AND workspace = $2 AND source = $3 AND forgotten_at IS NULL",
    )
    .bind(cx.user)
    .bind(workspace_for_scope(cx, scope))
    .bind(source);
    fetch_memories(db, query).await
}

/// Returns whether the user has forgotten or replaced a memory with the same text and scope, and
/// can still restore it.
pub async fn was_forgotten(db: &mut Db, cx: &OpContext<'_>, memory: &Memory) -> Result<bool> {
    let row = sqlx::query(
        "SELECT id FROM memories
         WHERE owner = $1 AND workspace = $2 AND digest = $3 AND forgotten_at >= $4
             AND (source IS NULL OR source NOT LIKE '%' || $5)",
    )
    .bind(cx.user)
    .bind(workspace_for_scope(cx, memory.scope))
    .bind(text_digest(memory))
    .bind(restore_cutoff())
    .bind(REMOVED_SUFFIX)
    .fetch_optional(db)
    .await?;
    Ok(row.is_some())
}
