//! The operations that ask a session's worker to merge or to remove the session's worktree.

use serde::{Deserialize, Serialize};

use super::maintenance_table::{self, MaintenanceTask};
use super::txn::SessionTxn;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::SessionId;
use crate::model::session::{self, Session};
use crate::model::{limits, text};
use crate::ops::{Op, OpContext};
use crate::store::Db;

/// The result of merging a session's work into the branch `into`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum MergeOutcome {
    /// The branch now has the work, and is at `commit`.
    Merged { into: String, commit: String },
    /// The branch had all of the work already. That work ends at `commit`.
    NothingToMerge { into: String, commit: String },
    /// Both sides have changed `files`. The branch and its work tree are as they were.
    Conflict { into: String, files: Vec<String> },
}

impl MergeOutcome {
    /// Tells the user what has happened. For a conflict, this is the message of an error.
    pub fn describe(&self) -> String {
        match self {
            Self::Merged { into, commit } => {
                format!("Merged into {into}, which is now at {commit:.8}.")
            }
            Self::NothingToMerge { into, .. } => {
                format!("There is nothing to merge: the branch has nothing that {into} lacks.")
            }
            Self::Conflict { into, files } => {
                format!(
                    "nothing was merged, as the work conflicts with {into} in {}",
                    text::format_paths(files)
                )
            }
        }
    }

    /// Returns the prompt that asks the agent to resolve a conflict with the branch `into`.
    pub fn resolution_prompt(into: &str) -> String {
        format!(
            "Your work conflicts with the branch `{into}`. Merge that branch into yours, resolve \
             the conflicts so that the intent of both sides is kept, and check that the tests pass."
        )
    }
}

/// Asks a session's worker to merge the session's worktree. [`super::AwaitMaintenance`] returns the result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MergeWorktree {
    pub session: SessionId,
    /// The message for the commit of what is not committed yet. The default is the session's title.
    pub message: Option<String>,
    /// The number of turns whose work the user has reviewed. If it is given, the work of any later
    /// turn is not merged unseen.
    pub reviewed_turns: Option<u32>,
}

impl Op for MergeWorktree {
    const NAME: &'static str = "sessions/merge";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        limits::REPLY_BYTES.check(self.message.as_ref().map_or(0, String::len))?;
        request_worktree_task(cx, &self.session, |session| {
            if self.reviewed_turns.is_some_and(|count| count < session.turn_count) {
                return Err(Error::conflict("nothing was merged, as the agent has worked since")
                    .hint("look at the changes again, and then merge"));
            }
            let message = self.message.filter(|text| !text.trim().is_empty());
            Ok(MaintenanceTask::Merge {
                base_commit: session.base_commit.clone(),
                source_folder: session.settings.folder.clone(),
                message: message.unwrap_or(session.title.clone()),
            })
        })
        .await
    }
}

/// Offers the task that `make_task` returns to the worker of an idle session that has a worktree.
async fn request_worktree_task(
    cx: &OpContext<'_>,
    id: &SessionId,
    make_task: impl FnOnce(&Session) -> Result<MaintenanceTask>,
) -> Result<()> {
    let mut db = cx.store.write().await?;
    let mut txn = SessionTxn::open(&mut db, cx, id).await?;
    let settings = &txn.session.settings;
    let Some(worker_id) = settings.worker_id().filter(|_| settings.has_worktree) else {
        return Err(Error::conflict(
            "the session has no worktree, so its work is in its folder already",
        ));
    };
    txn.ensure_not_busy()?;
    let task = make_task(&txn.session)?;
    maintenance_table::request(&mut db, cx.user, id, worker_id, &task, txn.now).await?;
    txn.wake_topics.push(worker_id.to_string());
    txn.commit(db, cx.store).await?;
    Ok(())
}

/// Asks a session's worker to remove the session's worktree. [`super::AwaitMaintenance`] returns the
/// result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RemoveWorktree {
    pub session: SessionId,
    /// Whether to discard uncommitted work.
    pub force: bool,
}

impl Op for RemoveWorktree {
    const NAME: &'static str = "sessions/remove-worktree";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        request_worktree_task(cx, &self.session, |session| {
            let source_folder = session.settings.folder.clone();
            Ok(MaintenanceTask::RemoveWorktree { source_folder, force: self.force })
        })
        .await
    }
}

/// Makes `commit` the base of a session's diff, which is then empty.
pub(super) async fn start_diff_from(
    db: &mut Db,
    cx: &OpContext<'_>,
    id: &SessionId,
    commit: &str,
) -> Result<()> {
    session::validate_commit(Some(commit))?;
    let sql = "UPDATE sessions SET base_commit = $3, revision = revision + 1 WHERE owner = $1 AND id = $2";
    let updated = sqlx::query(sql).bind(cx.user).bind(id).bind(commit).execute(&mut *db).await?;
    if updated.rows_affected() > 0 {
        sqlx::query("UPDATE diffs SET diff = '' WHERE session = $1").bind(id).execute(db).await?;
    }
    Ok(())
}
