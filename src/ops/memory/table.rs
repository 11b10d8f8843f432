//! Reads and writes the `memories` table, and keeps the search index in sync with it.
//!
//! A caller reaches only their own memories in their workspace and in the `user` scope (which
//! covers all their workspaces), and the memories that other users have shared in that workspace.
//! Other users' memories are read-only.

use std::collections::HashMap;

use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::QueryAs;
use sqlx::{Any, AssertSqlSafe, FromRow};
use sqlx_macros::FromRow;

use super::ListMemories;
use crate::error::{Error, ErrorKind, Result};
use crate::model::ids::{self, NoteId};
use crate::model::memory::{Memory, MemoryScope, RESTORE_WINDOW};
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::ops::sharing::sharers;
use crate::ops::{ALL_WORKSPACES, OpContext, now_micros};
use crate::store::search::{self, Partition};
use crate::store::{Db, bulk_query, decode_json};

const ALL_SCOPES: [MemoryScope; 2] = [MemoryScope::Workspace, MemoryScope::User];

/// The length at which an unknown id is truncated when an error repeats it.
const MAX_SHOWN_ID_CHARS: usize = 40;

/// The text after the source of a note that was forgotten because its file no longer had it. Unlike
/// a note that its user has forgotten, such a note comes back if the file has it again.
pub const REMOVED_SUFFIX: &str = " (removed)";

/// A row of the `memories` table.
#[derive(FromRow)]
pub struct MemoryRow {
    id: String,
    owner: String,
    /// The id of the workspace, or [`ALL_WORKSPACES`] for a memory in the `user` scope.
    workspace: String,
    text: String,
    /// The tags, as a JSON array.
    tags: String,
    pinned: i64,
    agent: Option<String>,
    created_at: UnixMicros,
    forgotten_at: Option<UnixMicros>,
    replaced_by: Option<String>,
    source: Option<String>,
}

impl MemoryRow {
    /// Converts the row to a [`Memory`]. If the row is damaged, the error names the note and says
    /// how to remove it.
    pub fn into_memory(self) -> Result<Memory> {
        let id = self.id.clone();
        self.parse().map_err(|error| super::damaged_error(&id).with_source(error))
    }

    fn parse(self) -> Result<Memory> {
        Ok(Memory {
            id: self.id.try_into()?,
            text: self.text,
            scope: scope_for_workspace(&self.workspace),
            tags: decode_json(&self.tags, "a note's tags")?,
            pinned: self.pinned != 0,
            author: self.owner,
            agent: self.agent,
            created_at: self.created_at.to_timestamp()?,
            forgotten_at: self.forgotten_at.map(UnixMicros::to_timestamp).transpose()?,
            replaced_by: self.replaced_by.map(NoteId::try_from).transpose()?,
            source: self.source,
        })
    }
}

/// Runs a query and converts each row that it selects to a [`Memory`].
pub(super) async fn fetch_memories(
    db: &mut Db,
    query: QueryAs<'_, Any, MemoryRow, AnyArguments>,
) -> Result<Vec<Memory>> {
    let rows = query.fetch_all(db).await?;
    rows.into_iter().map(MemoryRow::into_memory).collect()
}

/// Returns the memory with this id for the caller to change. Fails if the caller cannot see such a
/// memory, or is not its author.
///
/// The id may be as a user typed it: its start is enough, and its case and any surrounding
/// whitespace are ignored.
pub async fn get_owned(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<Memory> {
    let Some(memory) = find(db, cx, id).await? else {
        let shown_id = text::truncate(id, MAX_SHOWN_ID_CHARS);
        return Err(Error::not_found(format!("no note here has the id `{shown_id}`"))
            .hint("search for the note, and give four or more characters of its id")
            .hint("to change one of the team's notes, edit its file"));
    };
    if memory.author != cx.user {
        let message =
            format!("note {} is {}'s, and only they can change it", memory.id, memory.author);
        return Err(Error::new(ErrorKind::Forbidden, message)
            .hint("add a note of your own that corrects it"));
    }
    Ok(memory)
}

/// Returns the memory whose id starts with `id`, if the caller can see it.
///
/// Callers see their own memories, including forgotten ones that can still be restored. Of another
/// user's memories they see only the current ones, and only if that user shares the workspace.
pub async fn find(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<Option<Memory>> {
    let rows: Vec<MemoryRow> = select_by_prefix(db, cx, "*", id).await?;
    ids::only_match(rows, "notes", |row| row.id.clone())?.map(MemoryRow::into_memory).transpose()
}

/// Returns the memories with these ids, which a search of the caller's partitions has found.
pub async fn load_found(db: &mut Db, ids: &[&str]) -> Result<HashMap<String, Memory>> {
    let sql = "SELECT * FROM memories WHERE id IN (VALUES (?))";
    let mut memories = HashMap::new();
    for row in bulk_query(db, sql, ids, |query, id| query.bind(*id)).await? {
        let memory = MemoryRow::from_row(&row)?.into_memory()?;
        memories.insert(memory.id.to_string(), memory);
    }
    Ok(memories)
}

/// Returns the whole id of the memory that [`find`] would return, even if that is damaged.
pub async fn resolve_id(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<Option<String>> {
    let rows: Vec<(String,)> = select_by_prefix(db, cx, "id", id).await?;
    ids::only_match(rows.into_iter().map(|(id,)| id).collect(), "notes", String::clone)
}

/// Returns `columns` of the first few memories that the caller can see and whose id starts with `id`.
async fn select_by_prefix<R>(
    db: &mut Db,
    cx: &OpContext<'_>,
    columns: &'static str,
    id: &str,
) -> Result<Vec<R>>
where
    R: for<'r> FromRow<'r, AnyRow> + Send + Unpin,
{
    let Some((first_id, end_id)) = ids::prefix_range(id) else { return Ok(Vec::new()) };
    let sql = format!(
        "SELECT {columns} FROM memories WHERE id >= $1 AND id < $6 AND CASE
             WHEN owner = $2
             THEN workspace IN ($3, $5) AND (forgotten_at IS NULL OR forgotten_at >= $4)
             ELSE workspace = $3 AND forgotten_at IS NULL
                 AND owner IN (SELECT owner FROM shared_workspaces WHERE workspace = $3)
         END ORDER BY id LIMIT 5"
    );
    let query = sqlx::query_as(AssertSqlSafe(sql))
        .bind(first_id)
        .bind(cx.user)
        .bind(cx.workspace())
        .bind(restore_cutoff())
        .bind(readable_workspace(cx, MemoryScope::User))
        .bind(end_id);
    Ok(query.fetch_all(db).await?)
}

/// Returns the search partitions that the caller may search: their own for each scope, and one for
/// each other user who shares the workspace.
pub async fn searchable_partitions(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Partition>> {
    let mut partitions = Vec::new();
    for scope in ALL_SCOPES {
        partitions.push(search_partition(cx.user, readable_workspace(cx, scope)));
    }
    for sharer in sharers(db, cx).await? {
        if sharer != cx.user {
            partitions.push(search_partition(&sharer, cx.workspace()));
        }
    }
    Ok(partitions)
}

/// Returns another current memory of the user that has the same text and scope, if there is one.
pub async fn find_duplicate(
    db: &mut Db,
    cx: &OpContext<'_>,
    memory: &Memory,
) -> Result<Option<Memory>> {
    let query = sqlx::query_as(
        "SELECT * FROM memories
         WHERE owner = $1 AND workspace = $2 AND digest = $3 AND forgotten_at IS NULL AND id <> $4",
    )
    .bind(cx.user)
    .bind(workspace_for_scope(cx, memory.scope))
    .bind(text_digest(memory))
    .bind(&memory.id);
    Ok(fetch_memories(db, query).await?.pop())
}

/// Adds the tags and the pin of `memory` to its duplicate, and returns that duplicate. Returns
/// `None` if the memory has no duplicate.
///
/// Tags beyond the limit for one note are dropped.
pub async fn merge_into_duplicate(
    db: &mut Db,
    cx: &OpContext<'_>,
    memory: &Memory,
) -> Result<Option<Memory>> {
    let Some(duplicate) = find_duplicate(db, cx, memory).await? else { return Ok(None) };
    // An agent may not change a pinned note, not even by adding tags to it.
    if duplicate.pinned && cx.is_agent() {
        return Ok(Some(duplicate));
    }

    let mut merged = duplicate.clone();
    merged.pinned |= memory.pinned;
    merged.source = merged.source.or_else(|| memory.source.clone());
    let free_tag_count = limits::TAGS_PER_NOTE.max.saturating_sub(duplicate.tags.len());
    let new_tags = memory.tags.difference(&duplicate.tags);
    merged.tags.extend(new_tags.take(free_tag_count).cloned());
    if merged != duplicate {
        save(db, cx, &merged).await?;
    }
    Ok(Some(merged))
}

/// Returns the memories that the caller can see and that match `filter`. The pinned ones come
/// first, and each group is newest first.
///
/// This runs one query for each author. The index then supplies the order, so that each query reads
/// no more rows than the limit.
pub async fn list(db: &mut Db, cx: &OpContext<'_>, filter: &ListMemories) -> Result<Vec<Memory>> {
    let scopes = match filter.scope {
        Some(scope) => [scope, scope],
        None => ALL_SCOPES,
    };
    let own_workspaces = scopes.map(|scope| readable_workspace(cx, scope));
    let mut memories = list_for_owner(db, cx.user, own_workspaces, filter).await?;

    // Other users share only their current memories, and only those of this workspace.
    // `ALL_SCOPES` starts with the workspace scope, so only the first entry has to be checked.
    let includes_workspace = own_workspaces[0] == cx.workspace();
    if filter.forgotten || !includes_workspace {
        return Ok(memories);
    }
    for sharer in sharers(db, cx).await? {
        if sharer != cx.user {
            let shared = list_for_owner(db, &sharer, [cx.workspace(); 2], filter).await?;
            memories.extend(shared);
        }
    }
    // This is the same descending order as in each query.
    memories.sort_by(|left, right| (right.pinned, &right.id).cmp(&(left.pinned, &left.id)));
    if let Some(limit) = filter.limit {
        memories.truncate(limit as usize);
    }
    Ok(memories)
}

/// Returns one user's memories that match `filter` and are in either of two workspaces. To list a
/// single workspace, give it twice.
async fn list_for_owner(
    db: &mut Db,
    owner: &str,
    workspaces: [&str; 2],
    filter: &ListMemories,
) -> Result<Vec<Memory>> {
    let limit = filter.limit.map_or(i64::MAX, i64::from);
    // The `pinned` column is 0 or 1, so every memory sorts before (2, ""), and every unpinned one
    // before (1, "").
    let start = (if filter.unpinned { 1 } else { 2 }, "");
    let (after_pinned, after_id) = match &filter.after {
        Some((is_pinned, id)) => start.min((i64::from(*is_pinned), id.as_str())),
        None => start,
    };
    // The two databases share no function that takes a list, so each source is a line of one text.
    let excluded_lines = format!("\n{}\n", filter.excluded_sources.join("\n"));
    text::reject_nul(&excluded_lines)?;
    let query = sqlx::query_as(
        "SELECT * FROM memories WHERE owner = $1 AND workspace IN ($2, $3) AND (pinned, id) < ($7, $9)
         AND CASE WHEN $4 = 0 THEN forgotten_at IS NULL ELSE forgotten_at >= $5 END
         AND (source IS NULL OR pinned = 1 OR replace($8, '\n' || source || '\n', '') = $8)
         ORDER BY pinned DESC, id DESC LIMIT $6",
    )
    .bind(owner)
    .bind(workspaces[0])
    .bind(workspaces[1])
    .bind(i64::from(filter.forgotten))
    .bind(restore_cutoff())
    .bind(limit)
    .bind(after_pinned)
    .bind(excluded_lines)
    .bind(after_id);
    fetch_memories(db, query).await
}

/// Inserts memories in bulk, and adds those that are not forgotten to the search index.
pub async fn insert(db: &mut Db, cx: &OpContext<'_>, memories: &[Memory]) -> Result<()> {
    let mut pending_documents = Vec::new();
    for scope in ALL_SCOPES {
        let documents: Vec<_> = memories
            .iter()
            .filter(|memory| memory.scope == scope && memory.forgotten_at.is_none())
            .map(|memory| (memory.id.to_string(), searchable_text(memory)))
            .collect();
        if !documents.is_empty() {
            let partition = search_partition(cx.user, workspace_for_scope(cx, scope));
            pending_documents.push(search::begin_add(db, partition, documents).await?);
        }
    }

    let sql = "INSERT INTO memories (id, owner, workspace, text, digest, tags, pinned, agent,
               created_at, forgotten_at, replaced_by, source)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    bulk_query(db, sql, memories, |query, memory| {
        query
            .bind(&memory.id)
            .bind(&memory.author)
            .bind(workspace_for_scope(cx, memory.scope))
            .bind(&memory.text)
            .bind(text_digest(memory))
            .bind(serde_json::json!(memory.tags).to_string())
            .bind(i64::from(memory.pinned))
            .bind(&memory.agent)
            .bind(UnixMicros::from(memory.created_at))
            .bind(memory.forgotten_at.map(UnixMicros::from))
            .bind(&memory.replaced_by)
            .bind(&memory.source)
    })
    .await?;

    for pending in pending_documents {
        pending.finish(db).await?;
    }
    Ok(())
}

/// Returns the text under which a memory is indexed, which is its own text followed by its tags.
fn searchable_text(memory: &Memory) -> String {
    let mut text = memory.text.clone();
    for tag in &memory.tags {
        text.push(' ');
        text.push_str(tag);
    }
    text
}

/// Replaces the stored memory that has the same id, even if the stored memory is in another scope
/// or workspace.
pub async fn save(db: &mut Db, cx: &OpContext<'_>, memory: &Memory) -> Result<()> {
    delete(db, cx, memory.id.as_str()).await?;
    insert(db, cx, std::slice::from_ref(memory)).await
}

/// Deletes a memory from the table and from the search index. Fails if the user does not own a
/// memory with this id.
pub async fn delete(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<()> {
    let workspace: String =
        sqlx::query_scalar("DELETE FROM memories WHERE id = $1 AND owner = $2 RETURNING workspace")
            .bind(id)
            .bind(cx.user)
            .fetch_one(&mut *db)
            .await?;
    search::remove(db, search_partition(cx.user, &workspace), id).await
}

/// Moves the user's memories from `source_workspace` into the caller's workspace.
///
/// If the caller's workspace already has a memory with the same text, the moved memory is merged
/// into that one and is marked as replaced by it.
pub async fn move_workspace(db: &mut Db, cx: &OpContext<'_>, source_workspace: &str) -> Result<()> {
    let duplicates_query = sqlx::query_as(
        "SELECT * FROM memories
         WHERE owner = $1 AND workspace = $2 AND forgotten_at IS NULL AND digest IN (
             SELECT digest FROM memories
             WHERE owner = $1 AND workspace = $3 AND forgotten_at IS NULL
         )",
    )
    .bind(cx.user)
    .bind(source_workspace)
    .bind(cx.workspace());
    for mut memory in fetch_memories(db, duplicates_query).await? {
        let merged = merge_into_duplicate(db, cx, &memory).await?;
        memory.replaced_by = merged.map(|merged| merged.id);
        memory.forgotten_at = Some(now_micros().to_timestamp()?);
        save(db, cx, &memory).await?;
    }

    sqlx::query("UPDATE memories SET workspace = $3 WHERE owner = $1 AND workspace = $2")
        .bind(cx.user)
        .bind(source_workspace)
        .bind(cx.workspace())
        .execute(&mut *db)
        .await?;
    let source_partition = search_partition(cx.user, source_workspace);
    let target_partition = search_partition(cx.user, cx.workspace());
    search::merge(db, source_partition, target_partition).await
}

/// Deletes the forgotten memories of all users that can no longer be restored.
pub async fn purge_expired(db: &mut Db) -> Result<()> {
    sqlx::query("DELETE FROM memories WHERE forgotten_at < $1")
        .bind(restore_cutoff())
        .execute(db)
        .await?;
    Ok(())
}

/// Returns the search partition that holds one user's memories in one workspace.
fn search_partition(owner: &str, workspace: &str) -> Partition {
    Partition::from_key_parts(&["memories", owner, workspace])
}

/// Returns the value of the `workspace` column for the caller's memories in this scope.
pub(super) fn workspace_for_scope<'a>(cx: &'a OpContext<'_>, scope: MemoryScope) -> &'a str {
    match scope {
        MemoryScope::Workspace => cx.workspace(),
        MemoryScope::User => ALL_WORKSPACES,
    }
}

/// Returns the scope of a memory that has this value in its `workspace` column.
pub fn scope_for_workspace(workspace: &str) -> MemoryScope {
    if workspace == ALL_WORKSPACES { MemoryScope::User } else { MemoryScope::Workspace }
}

/// Returns the value of the `workspace` column to select when the caller reads this scope.
///
/// A token that is limited to a workspace or a role may not see the `user` scope, which reaches
/// beyond that limit. For such a token this returns the caller's workspace, whatever the scope.
fn readable_workspace<'a>(cx: &'a OpContext<'_>, scope: MemoryScope) -> &'a str {
    if cx.principal.grant.can_access_user_memory() {
        workspace_for_scope(cx, scope)
    } else {
        cx.workspace()
    }
}

/// Returns the value of the `digest` column, by which memories with the same text are found.
pub(super) fn text_digest(memory: &Memory) -> String {
    text::short_digest([&memory.text])
}

/// Returns whether a memory was forgotten too long ago to be restored.
pub fn has_expired(memory: &Memory) -> bool {
    memory.forgotten_at.is_some_and(|time| UnixMicros::from(time) < restore_cutoff())
}

/// Returns the start of the restore window. A memory that was forgotten before this time can no
/// longer be restored.
pub(super) fn restore_cutoff() -> UnixMicros {
    now_micros() - RESTORE_WINDOW
}
