//! Puts a memory from a dump into the store.

use super::table;
use crate::error::{Error, Result};
use crate::model::memory::{Memory, MemoryScope, NewNote};
use crate::model::workspace::Caller;
use crate::model::{limits, text};
use crate::ops::{ALL_WORKSPACES, OpContext, tombstones};
use crate::store::Db;

/// Answers whether it is new to its author, and if it is and `may_add`, stores it for them.
pub async fn restore(
    db: &mut Db,
    cx: &OpContext<'_>,
    workspace: &str,
    memory: Memory,
    may_add: bool,
) -> Result<bool> {
    let is_id = |id: &String| {
        id.len() == 16 && id.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
    };
    if !is_id(&memory.id) || !memory.replaced_by.iter().all(is_id) {
        return Err(Error::invalid("its id is not one of ours"));
    }
    memory.agent.iter().try_for_each(|agent| limits::LABEL_BYTES.check(agent.len()))?;
    let NewNote { text, tags, .. } =
        NewNote { tags: memory.tags, ..NewNote::new(memory.text) }.normalized()?;
    let scope =
        if workspace == ALL_WORKSPACES { MemoryScope::User } else { MemoryScope::Workspace };
    let mut memory = Memory { text, tags, scope, ..memory };

    // Two users may bring the same dump. The second gets another id, and the same one each time.
    let (time, original) = (memory.id[..13].to_owned(), memory.id.clone());
    for copy in 0..u8::MAX {
        let holder: Option<String> = sqlx::query_scalar("SELECT owner FROM memories WHERE id = $1")
            .bind(&memory.id)
            .fetch_optional(&mut *db)
            .await?;
        match holder {
            Some(holder) if holder == memory.author => return Ok(false),
            Some(_) => {
                memory.id = format!(
                    "{time}{:.3}",
                    text::digest([memory.author.as_bytes(), original.as_bytes(), &[copy]])
                )
            }
            None => break,
        }
    }

    let caller = Caller::in_workspace(workspace);
    let importer = cx;
    let cx = OpContext { user: &memory.author, caller: &caller, ..*cx };
    if table::has_expired(&memory)
        || tombstones::exists(db, &memory.author, &memory.id).await?
        || (memory.forgotten_at.is_none()
            && table::find_duplicate(db, &cx, &memory).await?.is_some())
    {
        return Ok(false);
    }
    if may_add {
        super::check_pin_permission(importer, memory.pinned)?;
        table::insert(db, &cx, std::slice::from_ref(&memory)).await?;
    }
    Ok(true)
}
