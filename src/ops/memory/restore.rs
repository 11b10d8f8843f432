//! Imports a memory from a dump into the store.

use super::{ID_SUFFIX_DIGITS, ID_TIME_DIGITS, table};
use crate::error::Result;
use crate::model::ids::NoteId;
use crate::model::memory::{Memory, NewNote};
use crate::model::workspace::Caller;
use crate::model::{limits, text};
use crate::ops::{OpContext, tombstones};
use crate::store::Db;

/// Returns whether a memory from a dump is new to its author. If it is new and `may_add` is true,
/// this also stores the memory in `workspace`, with that author as its owner.
///
/// A memory is not new if the author already has its id or its text, if they have purged it, or if
/// it was forgotten too long ago to be restored.
pub async fn restore_from_dump(
    db: &mut Db,
    cx: &OpContext<'_>,
    workspace: &str,
    memory: Memory,
    may_add: bool,
) -> Result<bool> {
    let mut memory = validate_and_normalize(memory, workspace)?;
    let Some(id) = choose_id(db, &memory).await? else { return Ok(false) };
    memory.id = id;

    // The `table` module acts for the user and the workspace of the context that it is given. Here
    // they have to be the memory's author and workspace, which may differ from the importing
    // caller's user and workspace.
    let caller = Caller::in_workspace(workspace);
    let author_cx = OpContext { user: &memory.author, caller: &caller, ..*cx };

    if table::has_expired(&memory) {
        return Ok(false);
    }
    let was_purged = tombstones::exists(db, &memory.author, memory.id.as_str()).await?;
    if was_purged {
        return Ok(false);
    }
    let is_current = memory.forgotten_at.is_none();
    if is_current && table::find_duplicate(db, &author_cx, &memory).await?.is_some() {
        return Ok(false);
    }

    if may_add {
        super::check_pin_permission(cx, memory.pinned)?;
        table::insert(db, &author_cx, std::slice::from_ref(&memory)).await?;
    }
    Ok(true)
}

/// Validates a memory from a dump. Returns it with its text and tags normalized, and with the scope
/// that `workspace` implies.
fn validate_and_normalize(memory: Memory, workspace: &str) -> Result<Memory> {
    if let Some(agent) = &memory.agent {
        limits::LABEL_BYTES.check(agent.len())?;
    }
    super::validate_source(memory.source.as_deref().unwrap_or_default())?;
    let note = NewNote { tags: memory.tags, ..NewNote::new(memory.text) }.normalized()?;
    let scope = table::scope_for_workspace(workspace);
    Ok(Memory { text: note.text, tags: note.tags, scope, ..memory })
}

/// Returns the id under which to store a memory, or `None` if its author already has the memory.
///
/// Two users may import the same dump, and the second one then finds the memory's id taken. That
/// user's copy gets an id with another suffix. The suffix is derived from the author and the
/// original id, so a repeated import arrives at the same id and recognises the copy.
async fn choose_id(db: &mut Db, memory: &Memory) -> Result<Option<NoteId>> {
    let time_prefix = &memory.id.as_str()[..ID_TIME_DIGITS];
    let mut candidate_id = memory.id.clone();
    for attempt in 0..u8::MAX {
        let owner: Option<String> = sqlx::query_scalar("SELECT owner FROM memories WHERE id = $1")
            .bind(&candidate_id)
            .fetch_optional(&mut *db)
            .await?;
        let Some(owner) = owner else { break };
        if owner == memory.author {
            return Ok(None);
        }
        let digest =
            text::digest([memory.author.as_bytes(), memory.id.as_str().as_bytes(), &[attempt]]);
        let suffix = &digest[..ID_SUFFIX_DIGITS];
        candidate_id = format!("{time_prefix}{suffix}").parse()?;
    }
    Ok(Some(candidate_id))
}
