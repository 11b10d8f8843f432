//! Remembering, recalling and forgetting.

mod restore;
mod table;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::restore::restore;
pub(super) use self::table::{MemoryRow, has_expired, list, move_workspace};
use self::table::{find, find_duplicate, get_owned, save};
use super::{ERASE_TIMEOUT, Op, OpContext, tombstones};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::limits;
use crate::model::mask::Secrets;
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::store::{Db, EraseMode, search};
use crate::sys;

/// Stores a note. If its text is already there, that memory gains the note's tags and pin.
#[derive(Debug, Serialize, Deserialize)]
pub struct Remember {
    pub note: NewNote,
    /// A memory to forget in favour of this one, which inherits its pin, scope and tags.
    pub replaces: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RememberOutcome {
    pub memory: Memory,
    pub is_new: bool,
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
        let note = prepared(self.note, cx)?;
        let mut db = cx.store.write().await?;
        table::purge_expired(&mut db).await?;
        let remembered = match self.replaces {
            Some(id) => replace(&mut db, cx, &id, note).await?,
            None => add(&mut db, cx, memory_of(note, cx, super::now_micros())?).await?,
        };
        db.commit().await?;
        Ok(remembered)
    }
}

/// Returns the error for a note that cannot be read.
pub(super) fn damaged_error(id: &str) -> Error {
    let hint = format!("in its workspace, run `cyborgy memory forget {id} --purge`");
    Error::new(ErrorKind::Damaged, format!("note {id} is damaged")).hint(hint)
}

/// Checks a note that a caller gives, and hides the keys of well-known formats in it.
fn prepared(note: NewNote, cx: &OpContext<'_>) -> Result<NewNote> {
    check_pin_permission(cx, note.pinned)?;
    limits::NOTE_BYTES.check(note.text.len())?;
    note.masked(&Secrets::default()).normalized()
}

/// Refuses an agent's call that sets a pin or changes a pinned note. Every launch gets those first.
fn check_pin_permission(cx: &OpContext<'_>, is_pinned: bool) -> Result<()> {
    if is_pinned && cx.is_agent() {
        let message = "an agent cannot pin a note, nor change, replace or forget a pinned one";
        return Err(Error::new(ErrorKind::Forbidden, message).hint("ask the user to do it"));
    }
    Ok(())
}

fn memory_of(note: NewNote, cx: &OpContext<'_>, now: i64) -> Result<Memory> {
    Ok(Memory {
        // Ids sort by age, so that the newer of two equal matches ranks first.
        id: format!("{now:013x}{:03x}", sys::random_u32()? % 0x1000),
        text: note.text,
        scope: note.scope.unwrap_or_default(),
        tags: note.tags,
        pinned: note.pinned,
        author: cx.user.to_owned(),
        agent: cx.caller.agent.clone(),
        created_at: super::timestamp_from_micros(now)?,
        forgotten_at: None,
        replaced_by: None,
    })
}

async fn add(db: &mut Db, cx: &OpContext<'_>, memory: Memory) -> Result<RememberOutcome> {
    if let Some(memory) = table::merge_into_duplicate(db, cx, &memory).await? {
        return Ok(RememberOutcome { memory, is_new: false });
    }
    table::insert(db, cx, std::slice::from_ref(&memory)).await?;
    Ok(RememberOutcome { memory, is_new: true })
}

async fn replace(
    db: &mut Db,
    cx: &OpContext<'_>,
    id: &str,
    note: NewNote,
) -> Result<RememberOutcome> {
    let old = get_owned(db, cx, id).await?;
    check_pin_permission(cx, old.pinned)?;
    let note = NewNote {
        scope: note.scope.or(Some(old.scope)),
        tags: if note.tags.is_empty() { old.tags.clone() } else { note.tags },
        pinned: note.pinned || old.pinned,
        text: note.text,
    };
    let new = add(db, cx, memory_of(note, cx, super::now_micros())?).await?;

    // Two agents must not each correct one note and leave both corrections standing.
    if let Some(successor) = old.replaced_by.as_ref().filter(|id| **id != new.memory.id) {
        return Err(Error::conflict(format!("memory {id} was already replaced by {successor}"))
            .hint(format!("replace {successor} instead")));
    }
    if new.memory.id != old.id {
        let forgotten_at = old.forgotten_at.or(Some(jiff::Timestamp::now()));
        save(db, cx, &Memory { forgotten_at, replaced_by: Some(new.memory.id.clone()), ..old })
            .await?;
    }
    Ok(new)
}

/// Stores many notes in one transaction, and answers how many were new. It does not bring back
/// what was forgotten or corrected since an earlier import.
#[derive(Debug, Serialize, Deserialize)]
pub struct RememberAll {
    pub notes: Vec<NewNote>,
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
        let mut db = cx.store.write().await?;
        let notes = self.notes.into_iter().zip(super::now_micros()..);
        let memories = notes.map(|(note, time)| memory_of(prepared(note, cx)?, cx, time));
        let (fresh, known) =
            table::split_new_and_known(&mut db, cx, memories.collect::<Result<_>>()?).await?;
        table::insert(&mut db, cx, &fresh).await?;
        let mut new = fresh.len();
        for memory in known {
            if !table::was_forgotten(&mut db, cx, &memory).await? {
                new += usize::from(add(&mut db, cx, memory).await?.is_new);
            }
        }
        db.commit().await?;
        Ok(new)
    }
}

/// Finds the workspace's and the user's memories that best match a query.
#[derive(Debug, Serialize, Deserialize)]
pub struct Recall {
    pub query: String,
    pub limit: u32,
}

impl Op for Recall {
    const NAME: &'static str = "memory/recall";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Memory>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Memory>> {
        limits::SEARCH_RESULTS.check(self.limit as usize)?;
        let mut db = cx.store.read().await?;
        let shelves = table::searchable_partitions(&mut db, cx).await?;
        let mut memories = Vec::new();
        for id in search::rank(&mut db, &shelves, &self.query, self.limit).await? {
            memories.extend(find(&mut db, cx, &id).await?);
        }
        Ok(memories)
    }
}

/// Lists memories: the pinned first, then the newest.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListMemories {
    pub scope: Option<MemoryScope>,
    /// List those that can be restored, in place of the current ones.
    pub forgotten: bool,
    /// Leave out the pinned ones.
    pub unpinned: bool,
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
        table::list(&mut *cx.store.read().await?, cx, &self).await
    }
}

/// Changes the given parts of a memory.
#[derive(Debug, Serialize, Deserialize)]
pub struct EditMemory {
    pub id: String,
    pub text: Option<String>,
    pub scope: Option<MemoryScope>,
    pub tags: Option<BTreeSet<String>>,
    pub pinned: Option<bool>,
    /// The [`Memory::digest`] of what was edited, which has to be the stored one still.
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
        let old = get_owned(&mut db, cx, &self.id).await?;
        if old.forgotten_at.is_some() {
            return Err(Error::conflict(format!("memory {} is forgotten", old.id))
                .hint(format!("run `cyborgy memory restore {}` first", old.id)));
        }
        super::check_base_digest(self.base_digest.as_deref(), &old.digest())?;
        check_pin_permission(cx, old.pinned || self.pinned == Some(true))?;
        let note = NewNote {
            tags: self.tags.unwrap_or(old.tags),
            ..NewNote::new(self.text.unwrap_or(old.text))
        };
        let NewNote { text, tags, .. } = prepared(note, cx)?;
        let scope = self.scope.unwrap_or(old.scope);
        let edited = Memory { text, tags, scope, pinned: self.pinned.unwrap_or(old.pinned), ..old };
        refuse_twin(&mut db, cx, &edited).await?;
        save(&mut db, cx, &edited).await?;
        db.commit().await?;
        Ok(edited)
    }
}

/// Hides a memory from searches and launches. It can be restored for 30 days.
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
        let mut memory = get_owned(&mut db, cx, &self.id).await?;
        check_pin_permission(cx, memory.pinned)?;
        memory.forgotten_at.get_or_insert_with(jiff::Timestamp::now);
        save(&mut db, cx, &memory).await?;
        db.commit().await?;
        Ok(memory)
    }
}

/// Erases a memory for good, also one that was forgotten.
#[derive(Debug, Serialize, Deserialize)]
pub struct PurgeMemory {
    pub id: String,
}

impl Op for PurgeMemory {
    const NAME: &'static str = "memory/purge";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ();

    fn max_wait(&self) -> Duration {
        ERASE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        if cx.is_agent() {
            let message = "an agent cannot erase a note for good";
            return Err(Error::new(ErrorKind::Forbidden, message)
                .hint("forget it, or ask the user to purge it"));
        }
        let mut db = cx.store.write().await?;
        let id = match get_owned(&mut db, cx, &self.id).await {
            // Only a note that the caller can see is found damaged, and `delete` checks its owner.
            Err(error) if error.kind == ErrorKind::Damaged => self.id.trim().to_lowercase(),
            memory => memory?.id,
        };
        // The notes that it replaced are its earlier versions, and are likely to say the same.
        let mut versions = vec![id];
        while let Some(id) = versions.pop() {
            table::delete(&mut db, cx, &id).await?;
            tombstones::add(&mut db, cx.user, &id).await?;
            let replaced = sqlx::query_scalar::<_, String>(
                "SELECT id FROM memories WHERE owner = $1 AND replaced_by = $2 AND forgotten_at IS NOT NULL",
            );
            versions.extend(replaced.bind(cx.user).bind(&id).fetch_all(&mut *db).await?);
        }
        db.commit().await?;
        cx.store.erase_deleted(EraseMode::Thorough).await
    }
}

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
        let memory = Memory {
            forgotten_at: None,
            replaced_by: None,
            ..get_owned(&mut db, cx, &self.id).await?
        };
        check_pin_permission(cx, memory.pinned)?;
        refuse_twin(&mut db, cx, &memory).await?;
        save(&mut db, cx, &memory).await?;
        db.commit().await?;
        Ok(memory)
    }
}

async fn refuse_twin(db: &mut Db, cx: &OpContext<'_>, memory: &Memory) -> Result<()> {
    match find_duplicate(db, cx, memory).await? {
        Some(twin) => Err(Error::conflict(format!("memory {} already has this text", twin.id))
            .hint(format!("keep that one, or run `cyborgy memory forget {}` first", twin.id))),
        None => Ok(()),
    }
}
