//! Defines the operations that store, search, edit, forget and restore memories (stored notes).
//!
//! A memory's scope is either one workspace or `user`, which covers all of the user's workspaces.

mod import;
mod import_table;
mod recall;
mod restore;
mod table;

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::import::{ForgetRemovedNotes, RememberAll};
pub use self::recall::{Recall, RecallForPrompt};
pub(super) use self::restore::restore_from_dump;
pub(super) use self::table::{MemoryRow, has_expired, list, move_workspace, purge_expired};
use super::{ERASE_TIMEOUT, Op, OpContext, now_micros, tombstones};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::NoteId;
use crate::model::mask::Secrets;
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::store::{Db, EraseMode};
use crate::sys;

/// The number of hex digits at the start of a memory's id, which hold its creation time.
const ID_TIME_DIGITS: usize = 13;
/// The number of hex digits at the end of a memory's id, which tell apart the memories that were
/// created in the same microsecond.
const ID_SUFFIX_DIGITS: usize = 3;

/// An operation that stores a note.
///
/// If a memory with the same text already exists, that memory gains the note's tags and its pin,
/// and no second memory is created.
#[derive(Debug, Serialize, Deserialize)]
pub struct Remember {
    pub note: NewNote,
    /// The id of a memory to forget in favour of this note. The note inherits that memory's pin,
    /// and also that memory's scope and tags unless the note has its own.
    pub replaces: Option<String>,
}

/// The result of storing a note.
#[derive(Debug, Serialize, Deserialize)]
pub struct RememberOutcome {
    pub memory: Memory,
    /// Whether the memory was created. It is `false` if a memory with the same text already
    /// existed.
    pub is_new: bool,
    /// Another memory that says nearly the same, and that this one may be meant to replace.
    pub similar: Option<Memory>,
}

impl Op for Remember {
    const NAME: &'static str = "memory/remember";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = RememberOutcome;

    fn access(&self) -> AccessLevel {
        if self.note.scope == Some(MemoryScope::User) {
            AccessLevel::UserMemory
        } else {
            Self::ACCESS
        }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<RememberOutcome> {
        let note = prepare_note(self.note, cx)?;
        let mut db = cx.store.write().await?;
        table::purge_expired(&mut db).await?;
        let is_replacement = self.replaces.is_some();
        let mut outcome = match self.replaces {
            Some(old_id) => replace(&mut db, cx, &old_id, note).await?,
            None => {
                let memory = new_memory(note, cx, now_micros())?;
                insert_or_merge(&mut db, cx, memory).await?
            }
        };
        db.commit().await?;
        if outcome.is_new && !is_replacement {
            // The note is stored, so a failure here must not be reported as a failure of that.
            outcome.similar = recall::find_similar(cx, &outcome.memory).await.unwrap_or_default();
        }
        Ok(outcome)
    }
}

/// Returns the error for a note that cannot be read.
pub(super) fn damaged_error(id: &str) -> Error {
    let hint = format!("in its workspace, run `cyborgy memory forget {id} --purge`");
    Error::new(ErrorKind::Damaged, format!("note {id} is damaged")).hint(hint)
}

/// Validates and normalizes a note from a caller, and masks any keys of well-known formats in it.
fn prepare_note(note: NewNote, cx: &OpContext<'_>) -> Result<NewNote> {
    check_pin_permission(cx, note.pinned)?;
    limits::NOTE_BYTES.check(note.text.len())?;
    note.masked(&Secrets::default()).normalized()
}

/// Fails if the caller is an agent and the note is pinned, or is about to be.
///
/// Pinned notes are the first ones that every agent is given at launch, so only a user may set a
/// pin or change a pinned note.
fn check_pin_permission(cx: &OpContext<'_>, is_pinned: bool) -> Result<()> {
    if is_pinned && cx.is_agent() {
        let message = "an agent cannot pin a note, nor change, replace or forget a pinned one";
        return Err(Error::new(ErrorKind::Forbidden, message).hint("ask the user to do it"));
    }
    Ok(())
}

/// Turns a note into a memory that has a new id and the caller as its author.
fn new_memory(note: NewNote, cx: &OpContext<'_>, created_at: UnixMicros) -> Result<Memory> {
    Ok(Memory {
        id: generate_id(created_at)?,
        text: note.text,
        scope: note.scope.unwrap_or_default(),
        tags: note.tags,
        pinned: note.pinned,
        author: cx.user.to_owned(),
        agent: cx.caller.agent.clone(),
        created_at: created_at.to_timestamp()?,
        forgotten_at: None,
        replaced_by: None,
        source: None,
    })
}

/// Fails if `source` cannot be the name of a file.
fn validate_source(source: &str) -> Result<()> {
    limits::PATH_BYTES.check(source.len())?;
    text::reject_nul(source)
}

/// Generates the id of a memory, which is its creation time followed by a random suffix, in hex.
///
/// Ids therefore sort by age, which lets a search rank the newer of two equal matches first.
fn generate_id(created_at: UnixMicros) -> Result<NoteId> {
    let suffix_count = 16_u32.pow(ID_SUFFIX_DIGITS as u32);
    let suffix = sys::random_u32()? % suffix_count;
    let micros = created_at.as_i64();
    format!("{micros:0ID_TIME_DIGITS$x}{suffix:0ID_SUFFIX_DIGITS$x}").parse()
}

/// Inserts a memory, or merges it into an existing memory that has the same text and scope.
async fn insert_or_merge(
    db: &mut Db,
    cx: &OpContext<'_>,
    memory: Memory,
) -> Result<RememberOutcome> {
    if let Some(merged) = table::merge_into_duplicate(db, cx, &memory).await? {
        return Ok(RememberOutcome { memory: merged, is_new: false, similar: None });
    }
    table::insert(db, cx, std::slice::from_ref(&memory)).await?;
    Ok(RememberOutcome { memory, is_new: true, similar: None })
}

/// Stores `note` as the replacement of the memory `old_id`, and forgets that memory.
async fn replace(
    db: &mut Db,
    cx: &OpContext<'_>,
    old_id: &str,
    note: NewNote,
) -> Result<RememberOutcome> {
    let mut old = table::get_owned(db, cx, old_id).await?;
    check_pin_permission(cx, old.pinned)?;
    let note = NewNote {
        scope: note.scope.or(Some(old.scope)),
        tags: if note.tags.is_empty() { old.tags.clone() } else { note.tags },
        pinned: note.pinned || old.pinned,
        text: note.text,
    };
    let replacement = new_memory(note, cx, now_micros())?;
    let outcome = insert_or_merge(db, cx, replacement).await?;
    let new_id = &outcome.memory.id;

    // If two agents each correct the same note, the two corrections must not both be kept.
    if let Some(successor) = &old.replaced_by
        && successor != new_id
    {
        let message = format!("note {old_id} was already replaced by {successor}");
        return Err(Error::conflict(message).hint(format!("replace {successor} instead")));
    }
    // If the text is unchanged, the note was merged into the old memory, which must then stay.
    if *new_id != old.id {
        old.forgotten_at.get_or_insert_with(Timestamp::now);
        old.replaced_by = Some(new_id.clone());
        table::save(db, cx, &old).await?;
    }
    Ok(outcome)
}

/// An operation that lists memories. The pinned ones come first, and each group is newest first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListMemories {
    /// The scope to list, or `None` for both scopes.
    pub scope: Option<MemoryScope>,
    /// Whether to list the forgotten memories that can still be restored, instead of the current
    /// ones.
    pub forgotten: bool,
    /// Whether to leave out the pinned memories.
    pub unpinned: bool,
    /// The files whose notes are left out, unless they are pinned.
    #[serde(default)]
    pub excluded_sources: Vec<String>,
    /// Whether the last memory of the previous page is pinned, and its id.
    pub after: Option<(bool, NoteId)>,
    pub limit: Option<u32>,
}

impl Op for ListMemories {
    const NAME: &'static str = "memory/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Memory>;

    fn access(&self) -> AccessLevel {
        if self.scope == Some(MemoryScope::User) { AccessLevel::UserMemory } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Memory>> {
        let mut db = cx.store.read().await?;
        table::list(&mut db, cx, &self).await
    }
}

/// An operation that changes a memory in place. A field that is `None` keeps its stored value.
#[derive(Debug, Serialize, Deserialize)]
pub struct EditMemory {
    pub id: String,
    pub text: Option<String>,
    pub scope: Option<MemoryScope>,
    pub tags: Option<BTreeSet<String>>,
    pub pinned: Option<bool>,
    /// The [`Memory::digest`] of the version that was edited. If it is given, the operation fails
    /// if the stored memory has changed since then.
    pub base_digest: Option<String>,
}

impl Op for EditMemory {
    const NAME: &'static str = "memory/edit";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Memory;

    fn access(&self) -> AccessLevel {
        if self.scope == Some(MemoryScope::User) { AccessLevel::UserMemory } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Memory> {
        let mut db = cx.store.write().await?;
        let old = table::get_owned(&mut db, cx, &self.id).await?;
        if old.forgotten_at.is_some() {
            return Err(Error::conflict(format!("note {} is forgotten", old.id))
                .hint(format!("run `cyborgy memory restore {}` first", old.id)));
        }
        super::check_base_digest(self.base_digest.as_deref(), &old.digest())?;
        check_pin_permission(cx, old.pinned || self.pinned == Some(true))?;

        // A note that its user has rewritten is no longer the file's.
        let source = old.source.filter(|_| self.text.as_ref().is_none_or(|text| *text == old.text));
        let text = self.text.unwrap_or(old.text);
        let tags = self.tags.unwrap_or(old.tags);
        let note = prepare_note(NewNote { tags, ..NewNote::new(text) }, cx)?;
        let edited = Memory {
            text: note.text,
            tags: note.tags,
            scope: self.scope.unwrap_or(old.scope),
            pinned: self.pinned.unwrap_or(old.pinned),
            source,
            ..old
        };
        check_no_duplicate(&mut db, cx, &edited).await?;
        table::save(&mut db, cx, &edited).await?;
        db.commit().await?;
        Ok(edited)
    }
}

/// An operation that hides a memory from searches and launches. The memory can be restored for 30
/// days.
#[derive(Debug, Serialize, Deserialize)]
pub struct ForgetMemory {
    pub id: String,
}

impl Op for ForgetMemory {
    const NAME: &'static str = "memory/forget";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Memory;

    async fn run(self, cx: &OpContext<'_>) -> Result<Memory> {
        let mut db = cx.store.write().await?;
        table::purge_expired(&mut db).await?;
        let mut memory = table::get_owned(&mut db, cx, &self.id).await?;
        check_pin_permission(cx, memory.pinned)?;
        // Forgetting a memory again does not extend the time in which it can be restored.
        memory.forgotten_at.get_or_insert_with(Timestamp::now);
        table::save(&mut db, cx, &memory).await?;
        db.commit().await?;
        Ok(memory)
    }
}

/// An operation that permanently erases a memory, whether or not it has been forgotten, together
/// with the memories that it replaced. It returns the memory's whole id.
#[derive(Debug, Serialize, Deserialize)]
pub struct PurgeMemory {
    pub id: String,
}

impl Op for PurgeMemory {
    const NAME: &'static str = "memory/purge";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = String;

    fn max_wait(&self) -> Duration {
        ERASE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<String> {
        if cx.is_agent() {
            let message = "an agent cannot erase a note permanently";
            return Err(Error::new(ErrorKind::Forbidden, message)
                .hint("forget it, or ask the user to purge it"));
        }
        let mut db = cx.store.write().await?;
        let id: String = match table::get_owned(&mut db, cx, &self.id).await {
            Ok(memory) => memory.id.into(),
            // Purging is the way to remove a damaged note. It is safe to continue, because this
            // error occurs only for a note that the caller can see, and `table::delete` checks that
            // the caller owns it.
            Err(error) if error.kind == ErrorKind::Damaged => {
                table::resolve_id(&mut db, cx, &self.id).await?.ok_or(error)?
            }
            Err(error) => return Err(error),
        };
        delete_with_earlier_versions(&mut db, cx, id.clone()).await?;
        db.commit().await?;
        cx.store.erase_deleted(EraseMode::Thorough).await?;
        Ok(id)
    }
}

/// Deletes a memory and all the memories that it replaced, directly or indirectly. Those are its
/// earlier versions, so they are likely to hold the same information.
///
/// Each memory leaves a tombstone, so that importing an older dump does not bring it back.
async fn delete_with_earlier_versions(db: &mut Db, cx: &OpContext<'_>, id: String) -> Result<()> {
    let mut pending_ids = vec![id];
    while let Some(id) = pending_ids.pop() {
        table::delete(db, cx, &id).await?;
        tombstones::add(db, cx.user, &id).await?;
        let replaced_ids: Vec<String> = sqlx::query_scalar(
            "SELECT id FROM memories
             WHERE owner = $1 AND replaced_by = $2 AND forgotten_at IS NOT NULL",
        )
        .bind(cx.user)
        .bind(&id)
        .fetch_all(&mut *db)
        .await?;
        pending_ids.extend(replaced_ids);
    }
    Ok(())
}

/// An operation that makes a forgotten or replaced memory current again.
#[derive(Debug, Serialize, Deserialize)]
pub struct RestoreMemory {
    pub id: String,
}

impl Op for RestoreMemory {
    const NAME: &'static str = "memory/restore";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Memory;

    async fn run(self, cx: &OpContext<'_>) -> Result<Memory> {
        let mut db = cx.store.write().await?;
        let mut memory = table::get_owned(&mut db, cx, &self.id).await?;
        memory.forgotten_at = None;
        memory.replaced_by = None;
        memory.source.take_if(|source| source.ends_with(table::REMOVED_SUFFIX));
        check_pin_permission(cx, memory.pinned)?;
        check_no_duplicate(&mut db, cx, &memory).await?;
        table::save(&mut db, cx, &memory).await?;
        db.commit().await?;
        Ok(memory)
    }
}

/// Fails if the user has another current memory with the same text and scope.
async fn check_no_duplicate(db: &mut Db, cx: &OpContext<'_>, memory: &Memory) -> Result<()> {
    if let Some(duplicate) = table::find_duplicate(db, cx, memory).await? {
        let id = duplicate.id;
        return Err(Error::conflict(format!("note {id} already has this text"))
            .hint(format!("keep that one, or run `cyborgy memory forget {id}` first")));
    }
    Ok(())
}
