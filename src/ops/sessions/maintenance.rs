//! Maintenance tasks: work that a worker does for a session outside its turns.
//!
//! A task is not part of the conversation. It has no turn number and no events, and its result goes
//! only to whoever waits for it. A session has at most one task of each kind on each worker.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::maintenance_table::{AWAITED_TASK_TTL, MaintenanceJob, MaintenanceKind};
use super::worktree::{self, MergeOutcome};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::folder_task::TrustSummary;
use crate::model::ids::{SessionId, WorkerId};
use crate::model::limits;
use crate::model::session::Session;
use crate::model::time::UnixMicros;
use crate::ops::{Op, OpContext};
use crate::store::decode_json;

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
    /// The folder that a task in a folder was about.
    #[serde(default)]
    pub folder: String,
    /// The session that the task has started.
    #[serde(default)]
    pub new_session: Option<SessionId>,
    /// All that needs trust in the folder, if the task was about trust.
    #[serde(default)]
    pub trust_items: Vec<TrustSummary>,
}

impl MaintenanceReport {
    /// Returns the result of a task that was to merge.
    pub fn into_merge_outcome(self) -> Result<MergeOutcome> {
        self.merge.ok_or_else(|| Error::failed("the worker has reported no merge"))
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
    /// The worker is not live. Unless it was to end an agent, the request is withdrawn.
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

        // Any other task stays requested only while someone waits, and its worker is live.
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
    /// Returns the report of a task that has finished, and otherwise says why there is none.
    pub fn into_report(self, worker_name: &str) -> Result<MaintenanceReport> {
        match self {
            Self::Finished(result) => result,
            Self::WorkerOffline => {
                Err(Error::conflict(format!("the worker `{worker_name}` is not running"))
                    .hint("run `cyborgy worker start` on its machine"))
            }
            Self::Pending | Self::NotRequested => {
                Err(Error::conflict("the request was withdrawn, as the session has a new prompt"))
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
        Self { session: session.id.clone(), kind, worker: worker.clone() }.repeat(call).await
    }

    /// Runs this operation with `call`, again and again while the task is pending.
    pub async fn repeat<F: Future<Output = Result<MaintenanceState>>>(
        self,
        call: impl Fn(Self) -> F,
    ) -> Result<MaintenanceState> {
        loop {
            match call(self.clone()).await? {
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
        let merge = self.result.as_ref().ok().and_then(|report| report.merge.as_ref());
        if let Some(
            MergeOutcome::Merged { commit, .. } | MergeOutcome::NothingToMerge { commit, .. },
        ) = merge
        {
            worktree::start_diff_from(&mut db, cx, &self.job.session, commit).await?;
        }
        cx.store.commit_and_wake(db, &[self.job.session.into(), self.worker.into()]).await
    }
}
