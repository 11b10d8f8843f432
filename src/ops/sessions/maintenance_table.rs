//! Defines maintenance tasks, and reads and writes the `maintenance` table that holds them.

use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::folder_task::{FolderTask, RunOptions};
use crate::model::ids::{JobId, SessionId, WorkerId};
use crate::model::run_handle::RunBranch;
use crate::model::time::UnixMicros;
use crate::store::{Db, decode_json};
use crate::sys;

/// How long a task stays requested after the client last asked for the result. One that
/// nobody waits for any more must not surprise the user hours later.
pub const AWAITED_TASK_TTL: Duration = Duration::from_secs(60);
/// How long a request to end an agent stays valid. No warm agent (a process kept running between
/// turns) is kept for longer.
const END_AGENT_TTL: Duration = Duration::from_secs(24 * 60 * 60);

/// What a worker is to do for a session.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaintenanceTask {
    /// End the session's warm agent, if it has one.
    EndAgent,
    /// End the warm agent, and remove the worktree that was made from `source_folder`.
    RemoveWorktree { source_folder: String, force: bool },
    /// End the warm agent, commit the worktree's changes with `message`, and merge them into the
    /// branch that is checked out in `source_folder`.
    Merge { source_folder: String, base_commit: Option<String>, message: String },
    /// Do `task` in `folder`. The session need not exist.
    InFolder { folder: String, task: FolderTask },
    /// Act on the pipeline run `run_id`, which was started in `folder` on the worker's machine.
    ControlRun { folder: String, run_id: String, action: RunAction },
}

/// What a worker is to do with a run that has stopped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunAction {
    Resume {
        answer: String,
        options: Box<RunOptions>,
    },
    /// Merge the run's branch into the one that is checked out where the run was started.
    Merge {
        branch: RunBranch,
        message: String,
    },
    /// Take the run's changes back if `is_undone`, and otherwise bring them back.
    Undo {
        is_undone: bool,
    },
}

/// The kinds of [`MaintenanceTask`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MaintenanceKind {
    EndAgent,
    RemoveWorktree,
    Merge,
    InFolder,
    ControlRun,
}

/// A task as it is offered to a worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MaintenanceJob {
    /// An id that is new each time the task is requested.
    pub id: JobId,
    pub session: SessionId,
    pub task: MaintenanceTask,
}

/// Offers `task` to a worker, in place of any earlier task of its kind for this session. The caller
/// has to wake the worker after the commit.
pub async fn request(
    db: &mut Db,
    owner: &str,
    session_id: &SessionId,
    worker_id: &WorkerId,
    task: &MaintenanceTask,
    now: UnixMicros,
) -> Result<()> {
    let kind = match task {
        MaintenanceTask::EndAgent => MaintenanceKind::EndAgent,
        MaintenanceTask::RemoveWorktree { .. } => MaintenanceKind::RemoveWorktree,
        MaintenanceTask::Merge { .. } => MaintenanceKind::Merge,
        MaintenanceTask::InFolder { .. } => MaintenanceKind::InFolder,
        MaintenanceTask::ControlRun { .. } => MaintenanceKind::ControlRun,
    };
    let ttl = if kind == MaintenanceKind::EndAgent { END_AGENT_TTL } else { AWAITED_TASK_TTL };
    let job_id: JobId = sys::new_id()?.parse()?;
    sqlx::query(
        "INSERT INTO maintenance (owner, worker, session, kind, id, task, expires_at)
         VALUES ($7, $2, $1, $3, $4, $5, $6)
         ON CONFLICT (owner, worker, session, kind)
         DO UPDATE SET id = $4, task = $5, expires_at = $6, result = NULL",
    )
    .bind(session_id)
    .bind(worker_id)
    .bind(<&str>::from(kind))
    .bind(job_id)
    .bind(serde_json::to_string(task)?)
    .bind(now + ttl)
    .bind(owner)
    .execute(db)
    .await?;
    Ok(())
}

/// Returns whether a worker may be doing a task of this kind for the session.
pub async fn is_pending(
    db: &mut Db,
    session_id: &SessionId,
    kind: MaintenanceKind,
    now: UnixMicros,
) -> Result<bool> {
    let sql = "SELECT id FROM maintenance
               WHERE session = $1 AND kind = $2 AND result IS NULL AND expires_at > $3";
    let query = sqlx::query(sql).bind(session_id).bind(<&str>::from(kind)).bind(now);
    Ok(query.fetch_optional(db).await?.is_some())
}

/// Returns whether a task of this kind has been requested for the session lately, and has not failed.
pub async fn is_pending_or_done(
    db: &mut Db,
    owner: &str,
    session_id: &SessionId,
    kind: MaintenanceKind,
    now: UnixMicros,
) -> Result<bool> {
    let sql = "SELECT result FROM maintenance
               WHERE owner = $1 AND session = $2 AND kind = $3 AND expires_at > $4";
    let query =
        sqlx::query_scalar(sql).bind(owner).bind(session_id).bind(<&str>::from(kind)).bind(now);
    let row: Option<Option<String>> = query.fetch_optional(db).await?;
    let Some(result) = row else { return Ok(false) };
    let Some(json) = result else { return Ok(true) };
    let result: Result<IgnoredAny> = decode_json(&json, "a maintenance job's result")?;
    Ok(result.is_ok())
}

/// Withdraws each of a session's tasks but that to end its agent, and deletes their results.
pub async fn withdraw_awaited_tasks(db: &mut Db, session_id: &SessionId) -> Result<()> {
    sqlx::query("DELETE FROM maintenance WHERE session = $1 AND kind <> $2")
        .bind(session_id)
        .bind(<&str>::from(MaintenanceKind::EndAgent))
        .execute(db)
        .await?;
    Ok(())
}

/// Returns the unfinished tasks of a worker. A task that this release does not know is left out.
pub async fn list_for_worker(
    db: &mut Db,
    owner: &str,
    worker_id: &WorkerId,
    now: UnixMicros,
) -> Result<Vec<MaintenanceJob>> {
    let rows: Vec<(JobId, SessionId, String)> = sqlx::query_as(
        "SELECT id, session, task FROM maintenance
         WHERE owner = $1 AND worker = $2 AND result IS NULL AND expires_at > $3
         ORDER BY session, kind",
    )
    .bind(owner)
    .bind(worker_id)
    .bind(now)
    .fetch_all(db)
    .await?;
    let jobs = rows.into_iter().filter_map(|(id, session, task)| {
        Some(MaintenanceJob { id, session, task: serde_json::from_str(&task).ok()? })
    });
    Ok(jobs.collect())
}
