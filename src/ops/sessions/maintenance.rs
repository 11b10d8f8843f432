//! Maintenance tasks: work that a worker does for a session outside its turns.
//!
//! A task is not part of the conversation. It has no turn number and no events, and its result goes
//! only to whoever waits for it. A session has at most one task of each kind on each worker.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::maintenance_table::{
    self, AWAITED_TASK_TTL, MaintenanceJob, MaintenanceKind, MaintenanceTask,
};
use super::txn::SessionTxn;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::{SessionId, WorkerId};
use crate::model::session::{self, Session};
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::ops::{Op, OpContext};
use crate::store::{Db, decode_json};

/// How long [`AwaitMaintenance`] waits before it checks again that the worker is live.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(2);

/// What a worker reports about a task that has succeeded.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MaintenanceReport {
    /// Whether the session had a warm agent (a process kept running between turns), which has now
    /// been ended.
    pub has_ended_agent: bool,
    /// What the user should know, such as where commits were saved.
    pub notices: Vec<String>,
    /// The result, if the task was to merge.
    #[serde(default)]
    pub merge: Option<MergeOutcome>,
}

/// The result of merging a session's work into the branch `into`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum MergeOutcome {
    /// The branch now has the work, and is at `commit`.
    Merged { into: String, commit: String },
    /// The branch had all of the work already.
    NothingToMerge { into: String },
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
            Self::NothingToMerge { into } => {
                format!("{into} already has all of this session's work.")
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

/// Asks a session's worker to merge the session's worktree. [`AwaitMaintenance`] returns the result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MergeWorktree {
    pub session: SessionId,
    /// The message for the commit of what is not committed yet. The default is the session's title.
    pub message: Option<String>,
}

impl Op for MergeWorktree {
    const NAME: &'static str = "sessions/merge";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        limits::REPLY_BYTES.check(self.message.as_ref().map_or(0, String::len))?;
        request_worktree_task(cx, &self.session, |session| MaintenanceTask::Merge {
            base_commit: session.base_commit.clone(),
            source_folder: session.settings.folder.clone(),
            message: self
                .message
                .filter(|text| !text.trim().is_empty())
                .unwrap_or(session.title.clone()),
        })
        .await
    }
}

/// Offers the task that `make_task` returns to the worker of an idle session that has a worktree.
async fn request_worktree_task(
    cx: &OpContext<'_>,
    id: &SessionId,
    make_task: impl FnOnce(&Session) -> MaintenanceTask,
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
    maintenance_table::request(&mut db, id, worker_id, &make_task(&txn.session), txn.now).await?;
    txn.wake_topics.push(worker_id.to_string());
    txn.commit(db, cx.store).await?;
    Ok(())
}

/// Asks a session's worker to remove the session's worktree. [`AwaitMaintenance`] returns the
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
        request_worktree_task(cx, &self.session, |session| MaintenanceTask::RemoveWorktree {
            source_folder: session.settings.folder.clone(),
            force: self.force,
        })
        .await
    }
}

/// Waits a short while for the result of a session's task of this kind. The session itself may have
/// been removed already.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitMaintenance {
    pub session: SessionId,
    pub kind: MaintenanceKind,
    /// The id of the worker that has the task.
    pub worker: WorkerId,
}

/// The result of [`AwaitMaintenance`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaintenanceState {
    /// The worker is live, and has not finished yet. Ask again.
    Pending,
    Finished(Result<MaintenanceReport>),
    /// The worker is not live. If it was to remove a worktree, that request is withdrawn.
    WorkerOffline,
    /// There is no such task. A removal is withdrawn when the session gets another prompt.
    NotRequested,
}

impl Op for AwaitMaintenance {
    const NAME: &'static str = "sessions/await-maintenance";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = MaintenanceState;

    fn max_wait(&self) -> Duration {
        LONG_POLL_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<MaintenanceState> {
        let mut listener = cx.store.listen(self.session.as_str()).await?;
        let deadline = Instant::now() + LONG_POLL_TIMEOUT;
        let mut state = self.read_state(cx).await?;
        while matches!(state, MaintenanceState::Pending) {
            if !listener.wait_with_jitter(deadline).await {
                break;
            }
            state = self.read_state(cx).await?;
        }

        // A removal or a merge stays requested only while someone waits, and its worker is live.
        if self.kind != MaintenanceKind::EndAgent {
            match state {
                MaintenanceState::Pending => self.set_time_to_live(cx, AWAITED_TASK_TTL).await?,
                MaintenanceState::WorkerOffline => {
                    self.set_time_to_live(cx, Duration::ZERO).await?;
                }
                MaintenanceState::Finished(_) | MaintenanceState::NotRequested => {}
            }
        }
        Ok(state)
    }
}

impl MaintenanceState {
    /// Returns the result of a merge that has finished, and otherwise says why there is none.
    pub fn into_merge_outcome(self, session: &Session) -> Result<MergeOutcome> {
        self.into_report(session)?
            .merge
            .ok_or_else(|| Error::failed("the worker has reported no merge"))
    }

    /// Returns the report of a task that has finished, and otherwise says why there is none.
    pub fn into_report(self, session: &Session) -> Result<MaintenanceReport> {
        match self {
            Self::Finished(result) => result,
            Self::WorkerOffline => {
                let worker = session.settings.worker.as_ref().map_or("", |worker| &worker.name);
                Err(Error::conflict(format!(
                    "the worker `{worker}`, which has the worktree, is not running"
                ))
                .hint("run `cyborgy worker start` there"))
            }
            Self::Pending | Self::NotRequested => {
                Err(Error::failed("the request was withdrawn, as the session has a new prompt"))
            }
        }
    }
}

impl AwaitMaintenance {
    /// Waits while the worker has a task of this kind pending for `session`, and returns its last
    /// state. `call` runs this operation once.
    pub async fn until_settled<F: Future<Output = Result<MaintenanceState>>>(
        session: &Session,
        kind: MaintenanceKind,
        call: impl Fn(Self) -> F,
    ) -> Result<MaintenanceState> {
        let Some(worker) = session.settings.worker_id() else {
            return Ok(MaintenanceState::NotRequested);
        };
        loop {
            match call(Self { session: session.id.clone(), kind, worker: worker.clone() }).await? {
                MaintenanceState::Pending => {}
                state => return Ok(state),
            }
        }
    }

    async fn read_state(&self, cx: &OpContext<'_>) -> Result<MaintenanceState> {
        let mut db = cx.store.read_pool().acquire().await?;
        let now = cx.store.now_micros(&mut db).await?;
        let row: Option<(Option<String>, Option<UnixMicros>)> = sqlx::query_as(
            "SELECT result, live_until FROM maintenance AS task
             LEFT JOIN workers ON workers.owner = task.owner AND workers.id = task.worker
             WHERE task.owner = $1 AND worker = $2 AND session = $3 AND kind = $4",
        )
        .bind(cx.user)
        .bind(&self.worker)
        .bind(&self.session)
        .bind(<&str>::from(self.kind))
        .fetch_optional(&mut *db)
        .await?;
        Ok(match row {
            None => MaintenanceState::NotRequested,
            Some((Some(result), _)) => {
                MaintenanceState::Finished(decode_json(&result, "a maintenance job's result")?)
            }
            Some((None, Some(live_until))) if live_until > now => MaintenanceState::Pending,
            Some((None, _)) => MaintenanceState::WorkerOffline,
        })
    }

    /// Sets the task to expire after `ttl` from now.
    async fn set_time_to_live(&self, cx: &OpContext<'_>, ttl: Duration) -> Result<()> {
        let mut db = cx.store.write().await?;
        let now = cx.store.now_micros(&mut db).await?;
        sqlx::query(
            "UPDATE maintenance SET expires_at = $5
             WHERE owner = $1 AND worker = $2 AND session = $3 AND kind = $4",
        )
        .bind(cx.user)
        .bind(&self.worker)
        .bind(&self.session)
        .bind(<&str>::from(self.kind))
        .bind(now + ttl)
        .execute(&mut *db)
        .await?;
        Ok(db.commit().await?)
    }
}

/// Stores the result of a task. It has no effect if the task has been requested again since.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FinishMaintenance {
    /// The id of the worker that did the task.
    pub worker: WorkerId,
    pub job: MaintenanceJob,
    pub result: Result<MaintenanceReport>,
}

impl Op for FinishMaintenance {
    const NAME: &'static str = "sessions/finish-maintenance";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let result = serde_json::to_string(&self.result)?;
        limits::EVENT_BYTES.check(result.len())?;

        let mut db = cx.store.write().await?;
        sqlx::query(
            "UPDATE maintenance SET result = $5
             WHERE owner = $1 AND worker = $2 AND session = $3 AND id = $4",
        )
        .bind(cx.user)
        .bind(&self.worker)
        .bind(&self.job.session)
        .bind(&self.job.id)
        .bind(result)
        .execute(&mut *db)
        .await?;
        if let Ok(MaintenanceReport { merge: Some(MergeOutcome::Merged { commit, .. }), .. }) =
            &self.result
        {
            start_diff_from(&mut db, cx, &self.job.session, commit).await?;
        }
        cx.store.commit_and_wake(db, &[self.job.session.into(), self.worker.into()]).await
    }
}

/// Makes `commit` the base of a session's diff, which is then empty.
async fn start_diff_from(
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
