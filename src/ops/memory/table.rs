//! The `memories` table, kept in step with the search index.
//!
//! Every query here is confined to the caller's own workspace and user memories, and to what others
//! have shared of that workspace, which can only be read.

use std::collections::HashSet;

use sqlx::any::AnyArguments;
use sqlx::query::QueryAs;
use sqlx::{Any, FromRow};

use super::ListMemories;
use crate::error::{Error, ErrorKind, Result};
use crate::model::memory::{Memory, MemoryScope, RESTORE_WINDOW};
use crate::model::{limits, text};
use crate::ops::workspace::sharers;
use crate::ops::{ALL_WORKSPACES, OpContext, now_micros, timestamp_from_micros};
use crate::store::search::{self, Partition};
use crate::store::{Db, bulk_query};

#[derive(FromRow)]
pub struct MemoryRow {
    id: String,
    owner: String,
    workspace: String,
    text: String,
    tags: String,
    pinned: i64,
    agent: Option<String>,
    created_at: i64,
    forgotten_at: Option<i64>,
    replaced_by: Option<String>,
}

impl MemoryRow {
    pub fn into_memory(self) -> Result<Memory> {
        let id = self.id.clone();
        self.parse().map_err(|_| super::damaged_error(&id))
    }

    fn parse(self) -> Result<Memory> {
        Ok(Memory {
            id: self.id,
            text: self.text,
            scope: if self.workspace == ALL_WORKSPACES {
                MemoryScope::User
            } else {
                MemoryScope::Workspace
            },
            tags: serde_json::from_str(&self.tags)?,
            pinned: self.pinned != 0,
            author: self.owner,
            agent: self.agent,
            created_at: timestamp_from_micros(self.created_at)?,
            forgotten_at: self.forgotten_at.map(timestamp_from_micros).transpose()?,
            replaced_by: self.replaced_by,
        })
    }
}

async fn fetch(
    db: &mut Db,
    query: QueryAs<'_, Any, MemoryRow, AnyArguments>,
) -> Result<Vec<Memory>> {
    query.fetch_all(db).await?.into_iter().map(MemoryRow::into_memory).collect()
}

/// A memory that the caller may change.
pub async fn get_owned(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<Memory> {
    let memory =
        find(db, cx, &id.trim().to_lowercase().replace('\0', " ")).await?.ok_or_else(|| {
            Error::not_found(format!("no memory here has the id `{}`", text::truncate(id, 40)))
                .hint("search for the note to get its id")
        })?;
    if memory.author != cx.user {
        return Err(Error::new(
            ErrorKind::Forbidden,
            format!("memory {} is {}'s, and only they can change it", memory.id, memory.author),
        )
        .hint("add a note of your own that corrects it"));
    }
    Ok(memory)
}

pub async fn find(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<Option<Memory>> {
    let query = sqlx::query_as(
        "SELECT * FROM memories WHERE id = $1 AND CASE WHEN owner = $2
         THEN workspace IN ($3, $5) AND (forgotten_at IS NULL OR forgotten_at >= $4)
         ELSE workspace = $3 AND forgotten_at IS NULL AND owner IN (SELECT owner
         FROM shared_workspaces WHERE workspace = $3) END",
    );
    Ok(fetch(
        db,
        query
            .bind(id)
            .bind(cx.user)
            .bind(cx.workspace())
            .bind(expiry())
            .bind(readable(cx, MemoryScope::User)),
    )
    .await?
    .pop())
}

/// The shelves that the caller may search.
pub async fn searchable_partitions(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Partition>> {
    let sharers = sharers(db, cx).await?;
    let shared = sharers
        .iter()
        .filter(|owner| *owner != cx.user)
        .map(|owner| shelf_of(owner, cx.workspace()));
    Ok([MemoryScope::Workspace, MemoryScope::User]
        .map(|scope| shelf_of(cx.user, readable(cx, scope)))
        .into_iter()
        .chain(shared)
        .collect())
}

/// Another current memory with the same text and scope.
pub async fn find_duplicate(
    db: &mut Db,
    cx: &OpContext<'_>,
    memory: &Memory,
) -> Result<Option<Memory>> {
    let query = sqlx::query_as(
        "SELECT * FROM memories
         WHERE owner = $1 AND workspace = $2 AND digest = $3 AND forgotten_at IS NULL AND id <> $4",
    );
    let query =
        query.bind(cx.user).bind(workspace(cx, memory.scope)).bind(digest(memory)).bind(&memory.id);
    Ok(fetch(db, query).await?.pop())
}

/// Gives the memory's twin, if it has one, its tags and pin.
pub async fn merge_into_duplicate(
    db: &mut Db,
    cx: &OpContext<'_>,
    memory: &Memory,
) -> Result<Option<Memory>> {
    let Some(twin) = find_duplicate(db, cx, memory).await? else { return Ok(None) };
    if twin.pinned && cx.is_agent() {
        return Ok(Some(twin));
    }
    let mut merged = twin.clone();
    merged.pinned |= memory.pinned;
    let room = limits::TAGS_PER_NOTE.max.saturating_sub(twin.tags.len());
    merged.tags.extend(memory.tags.difference(&twin.tags).take(room).cloned());
    if merged != twin {
        save(db, cx, &merged).await?;
    }
    Ok(Some(merged))
}

/// One query for each author, since the index then gives the order, and only a limit's worth is read.
pub async fn list(db: &mut Db, cx: &OpContext<'_>, filter: &ListMemories) -> Result<Vec<Memory>> {
    let scopes =
        filter.scope.map_or([MemoryScope::Workspace, MemoryScope::User], |scope| [scope; 2]);
    let own = scopes.map(|scope| readable(cx, scope));
    let mut memories = list_of(db, cx.user, own, filter).await?;
    if !filter.forgotten && own[0] == cx.workspace() {
        for sharer in sharers(db, cx).await?.iter().filter(|sharer| *sharer != cx.user) {
            memories.extend(list_of(db, sharer, [cx.workspace(); 2], filter).await?);
        }
        memories.sort_by(|a, b| (b.pinned, &b.id).cmp(&(a.pinned, &a.id)));
        memories.truncate(filter.limit.map_or(usize::MAX, |limit| limit as usize));
    }
    Ok(memories)
}

async fn list_of(
    db: &mut Db,
    owner: &str,
    [first, second]: [&str; 2],
    filter: &ListMemories,
) -> Result<Vec<Memory>> {
    let query = sqlx::query_as(
        "SELECT * FROM memories WHERE owner = $1 AND workspace IN ($2, $3) AND pinned <= $7
         AND CASE WHEN $4 = 0 THEN forgotten_at IS NULL ELSE forgotten_at >= $5 END
         ORDER BY pinned DESC, id DESC LIMIT $6",
    )
    .bind(owner)
    .bind(first)
    .bind(second)
    .bind(i64::from(filter.forgotten))
    .bind(expiry())
    .bind(filter.limit.map_or(i64::MAX, i64::from))
    .bind(i64::from(!filter.unpinned));
    fetch(db, query).await
}

pub async fn insert(db: &mut Db, cx: &OpContext<'_>, memories: &[Memory]) -> Result<()> {
    let sql = "INSERT INTO memories (id, owner, workspace, text, digest, tags, pinned, agent,
               created_at, forgotten_at, replaced_by) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    bulk_query(db, sql, memories, |query, memory| {
        query
            .bind(&memory.id)
            .bind(&memory.author)
            .bind(workspace(cx, memory.scope))
            .bind(&memory.text)
            .bind(digest(memory))
            .bind(serde_json::json!(memory.tags).to_string())
            .bind(i64::from(memory.pinned))
            .bind(&memory.agent)
            .bind(memory.created_at.as_microsecond())
            .bind(memory.forgotten_at.map(|time| time.as_microsecond()))
            .bind(&memory.replaced_by)
    })
    .await?;

    let searchable = |memory: &Memory| {
        let text = memory.tags.iter().fold(memory.text.clone(), |text, tag| text + " " + tag);
        (memory.id.clone(), text)
    };
    for scope in [MemoryScope::Workspace, MemoryScope::User] {
        let current =
            memories.iter().filter(|memory| memory.scope == scope && memory.forgotten_at.is_none());
        search::add(db, shelf(cx, scope), current.map(searchable).collect()).await?;
    }
    Ok(())
}

/// Parts them into those whose text is new, and those whose text the user has, or has had, or has twice here.
pub async fn split_new_and_known(
    db: &mut Db,
    cx: &OpContext<'_>,
    memories: Vec<Memory>,
) -> Result<(Vec<Memory>, Vec<Memory>)> {
    let sql = "WITH w (owner, workspace, digest) AS (VALUES (?, ?, ?)) SELECT digest FROM w
               WHERE EXISTS (
                   SELECT 1 FROM memories m WHERE m.owner = w.owner AND m.workspace = w.workspace
                   AND m.digest = w.digest AND forgotten_at IS NULL
                   UNION ALL SELECT 1 FROM memories m
                   WHERE m.owner = w.owner AND m.workspace = w.workspace
                   AND m.digest = w.digest AND forgotten_at IS NOT NULL
               )";
    let rows = bulk_query(db, sql, &memories, |query, memory| {
        query.bind(cx.user).bind(workspace(cx, memory.scope)).bind(digest(memory))
    });
    let known = rows.await?.into_iter().map(|row| sqlx::Row::try_get(&row, 0));
    let mut known = known.collect::<Result<HashSet<String>, _>>()?;
    Ok(memories.into_iter().partition(|memory| known.insert(digest(memory))))
}

/// Replaces the stored memory that has this one's id, wherever it was.
pub async fn save(db: &mut Db, cx: &OpContext<'_>, memory: &Memory) -> Result<()> {
    delete(db, cx, &memory.id).await?;
    insert(db, cx, std::slice::from_ref(memory)).await
}

pub async fn delete(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<()> {
    let query =
        sqlx::query_scalar("DELETE FROM memories WHERE id = $1 AND owner = $2 RETURNING workspace");
    let workspace: String = query.bind(id).bind(cx.user).fetch_one(&mut *db).await?;
    search::remove(db, shelf_of(cx.user, &workspace), id).await
}

/// Moves the user's memories from workspace `from` into the caller's.
pub async fn move_workspace(db: &mut Db, cx: &OpContext<'_>, from: &str) -> Result<()> {
    let twins = sqlx::query_as(
        "SELECT * FROM memories
         WHERE owner = $1 AND workspace = $2 AND forgotten_at IS NULL AND digest IN
         (SELECT digest FROM memories
         WHERE owner = $1 AND workspace = $3 AND forgotten_at IS NULL)",
    );
    for memory in fetch(db, twins.bind(cx.user).bind(from).bind(cx.workspace())).await? {
        let replaced_by = merge_into_duplicate(db, cx, &memory).await?.map(|twin| twin.id);
        save(
            db,
            cx,
            &Memory {
                forgotten_at: Some(timestamp_from_micros(now_micros())?),
                replaced_by,
                ..memory
            },
        )
        .await?;
    }
    sqlx::query("UPDATE memories SET workspace = $3 WHERE owner = $1 AND workspace = $2")
        .bind(cx.user)
        .bind(from)
        .bind(cx.workspace())
        .execute(&mut *db)
        .await?;
    search::merge(db, shelf_of(cx.user, from), shelf(cx, MemoryScope::Workspace)).await
}

/// Whether this text was forgotten or replaced, and can still be restored.
pub async fn was_forgotten(db: &mut Db, cx: &OpContext<'_>, memory: &Memory) -> Result<bool> {
    let query = sqlx::query(
        "SELECT id FROM memories
         WHERE owner = $1 AND workspace = $2 AND digest = $3 AND forgotten_at >= $4",
    );
    let query =
        query.bind(cx.user).bind(workspace(cx, memory.scope)).bind(digest(memory)).bind(expiry());
    Ok(query.fetch_optional(db).await?.is_some())
}

pub async fn purge_expired(db: &mut Db) -> Result<()> {
    sqlx::query("DELETE FROM memories WHERE forgotten_at < $1").bind(expiry()).execute(db).await?;
    Ok(())
}

fn shelf(cx: &OpContext<'_>, scope: MemoryScope) -> Partition {
    shelf_of(cx.user, workspace(cx, scope))
}

fn shelf_of(owner: &str, workspace: &str) -> Partition {
    Partition::from_key_parts(&["memories", owner, workspace])
}

fn workspace<'a>(cx: &'a OpContext<'_>, scope: MemoryScope) -> &'a str {
    match scope {
        MemoryScope::Workspace => cx.workspace(),
        MemoryScope::User => ALL_WORKSPACES,
    }
}

/// A token that is limited sees no `user` memory, which reaches beyond its limit.
fn readable<'a>(cx: &'a OpContext<'_>, scope: MemoryScope) -> &'a str {
    workspace(
        cx,
        if cx.principal.grant.can_access_user_memory() { scope } else { MemoryScope::Workspace },
    )
}

fn digest(memory: &Memory) -> String {
    text::digest([&memory.text])
}

pub fn has_expired(memory: &Memory) -> bool {
    memory.forgotten_at.is_some_and(|time| time.as_microsecond() < expiry())
}

/// What was forgotten before this time is gone for good.
fn expiry() -> i64 {
    now_micros() - RESTORE_WINDOW.as_micros() as i64
}
