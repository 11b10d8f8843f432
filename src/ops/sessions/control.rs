//! The operations with which a user starts, controls and removes a session.
//!
//! Each request is idempotent, so a client can retry a call to the store without a second effect.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::adoption::AdoptedConversation;
use super::settings_change::SettingsChange;
use super::txn::SessionTxn;
use super::{maintenance_table, table};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::budget::Budget;
use crate::model::cybo::ModelChoice;
use crate::model::event::Event;
use crate::model::ids::{SessionId, TurnId};
use crate::model::limits;
use crate::model::mask::Secrets;
use crate::model::name::Name;
use crate::model::sandbox::SandboxSettings;
use crate::model::session::{self, ApprovalPolicy, Session, SessionKind, SessionSettings};
use crate::model::worker::{self, FolderArg, Worker, WorkerInfo};
use crate::ops::{ERASE_TIMEOUT, Op, OpContext, cybos, roles, worker_table};
use crate::store::{Db, EraseMode};

/// The user's choice of where and how a turn runs. A setting that is `None` keeps its value.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TurnOverrides {
    pub agent: Option<String>,
    pub model: Option<ModelChoice>,
    /// The name or the id of the worker.
    pub worker: Option<String>,
    pub folder: Option<FolderArg>,
    /// The caps on what the whole session may spend, including its earlier turns.
    #[serde(default)]
    pub budget: Budget,
    /// The changes to the sandbox, which are added to those of the earlier turns.
    #[serde(default)]
    pub sandbox: SandboxSettings,
    /// The device that the user is on. A worker on this device is preferred.
    pub device: Option<String>,
    /// The user's current folder, which is the default folder for a worker on the user's device.
    pub cwd: Option<String>,
    /// The workspace of the repository that the user is in, if they are in one.
    pub repository: Option<String>,
}

/// Creates a session for a worker to run, and queues its first turn if there is a prompt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StartSession {
    /// The id of the new session. The caller generates it, so a retry finds the same session.
    pub id: SessionId,
    /// The first prompt. Without one, the session is idle until a prompt is sent.
    pub prompt: Option<String>,
    /// A copy of the prompt in which the sender has masked the secrets that the store cannot know.
    pub masked_prompt: Option<String>,
    pub overrides: TurnOverrides,
    pub role: Option<Name>,
    /// Whether the folder's project file defines the role, which then need not be in the store.
    #[serde(default)]
    pub is_project_role: bool,
    /// The slug of the stored cybo (saved persona) whose prompt the agent is given.
    pub cybo: Option<Name>,
    /// Whether the agent works in a Git worktree of its own.
    pub has_worktree: bool,
    pub approve: ApprovalPolicy,
    /// The agents that take over, in this order, when a usage limit is reached.
    pub fallbacks: Vec<String>,
    /// The number of tokens at which the agent's context counts as full.
    pub context_limit: Option<u64>,
    /// The session of the agent that starts this one, if an agent does.
    pub parent: Option<SessionId>,
    /// The conversation that becomes the session's first turns.
    #[serde(default)]
    pub adopted: Option<AdoptedConversation>,
}

impl Op for StartSession {
    const NAME: &'static str = "sessions/start";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Session;

    async fn run(self, cx: &OpContext<'_>) -> Result<Session> {
        let Self {
            id,
            prompt,
            masked_prompt,
            overrides,
            role,
            cybo,
            has_worktree,
            approve,
            fallbacks,
            context_limit,
            parent,
            adopted,
            is_project_role,
        } = self;
        if let Some(prompt) = &prompt {
            validate_prompt(prompt)?;
        }
        limits::FALLBACKS_PER_SESSION.check(fallbacks.len())?;

        let mut db = cx.store.write().await?;
        if let Some((existing_session, _)) = table::find(&mut db, cx.user, &id).await? {
            return Ok(existing_session);
        }
        if let Some(role) = &role
            && !is_project_role
        {
            // This fails if the role does not exist.
            roles::get(&mut db, role).await?;
        }
        let stored_cybo = match &cybo {
            Some(slug) => {
                let found = cybos::find(&mut db, slug).await?;
                Some(found.ok_or_else(|| cybos::not_found_error(slug))?)
            }
            None => None,
        };
        let mut settings = SessionSettings {
            role,
            cybo,
            has_worktree,
            approval_policy: approve,
            fallbacks,
            context_limit,
            ..SessionSettings::default()
        };
        let change = overrides.resolve(&mut db, cx, &settings).await?;
        change.apply(&mut settings);

        let cybo_name = stored_cybo.as_ref().map(|cybo| cybo.name.as_str());
        let title_source = adopted.as_ref().and_then(AdoptedConversation::first_prompt);
        let title_source =
            title_source.or(masked_prompt.as_deref()).or(prompt.as_deref()).or(cybo_name);
        let masked_title = Secrets::default().masked(title_source.unwrap_or_default());
        let title = session::title_from_prompt(&masked_title);

        let kind = SessionKind::Worker;
        let mut txn = SessionTxn::create(&mut db, cx, id.clone(), kind, title, settings).await?;
        txn.session.parent = parent;
        if let Some(cybo) = stored_cybo {
            table::set_persona(&mut db, &id, cybo.prompt()).await?;
        }
        if let Some(adopted) = adopted {
            adopted.add_to(&mut txn)?;
        }
        if let Some(prompt) = prompt {
            let turn_id = TurnId::first_of(&id);
            txn.enqueue_turn(&mut db, &turn_id, prompt, masked_prompt, SettingsChange::default())
                .await?;
        }
        txn.commit(db, cx.store).await
    }
}

/// Queues a turn in a session, and returns the turn's number.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendTurn {
    pub session: SessionId,
    /// The idempotency key of the turn. The sender generates it, so a retry queues no second turn.
    pub id: TurnId,
    pub prompt: String,
    /// A copy of the prompt in which the sender has masked the secrets that the store cannot know.
    pub masked_prompt: Option<String>,
    pub overrides: TurnOverrides,
}

impl Op for SendTurn {
    const NAME: &'static str = "sessions/send";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = u32;

    async fn run(self, cx: &OpContext<'_>) -> Result<u32> {
        validate_prompt(&self.prompt)?;
        let mut db = cx.store.write().await?;
        let mut txn = open_worker_session(&mut db, cx, &self.session).await?;
        let existing_turn: Option<i64> =
            sqlx::query_scalar("SELECT number FROM turns WHERE session = $1 AND id = $2")
                .bind(&self.session)
                .bind(&self.id)
                .fetch_optional(&mut *db)
                .await?;
        if let Some(turn) = existing_turn {
            return Ok(turn as u32);
        }

        let settings = txn.settings_after_queued_turns(&mut db).await?;
        let change = self.overrides.resolve(&mut db, cx, &settings).await?;
        let turn =
            txn.enqueue_turn(&mut db, &self.id, self.prompt, self.masked_prompt, change).await?;
        txn.commit(db, cx.store).await?;
        Ok(turn)
    }
}

/// Unpauses a session's queue, so that its held turns run, and returns how many were held. Turns
/// are held (paused) when the turn before them did not complete. This does not release a lease.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReleaseHeldTurns {
    pub session: SessionId,
}

impl Op for ReleaseHeldTurns {
    const NAME: &'static str = "sessions/release";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = u32;

    async fn run(self, cx: &OpContext<'_>) -> Result<u32> {
        let mut db = cx.store.write().await?;
        let mut txn = open_worker_session(&mut db, cx, &self.session).await?;
        let held_count = txn.turns.paused_count();
        txn.turns.unpause();
        // The status changes without a new event, so the commit would not wake readers by itself.
        txn.wake_topics.push(self.session.into());
        txn.commit(db, cx.store).await?;
        Ok(held_count)
    }
}

/// Cancels the running turn and all queued turns of a session, closes its tunnels, and asks the
/// worker to end the session's warm agent (the process kept running between turns). The session
/// still accepts new turns afterwards. A pipeline run is interrupted when it next writes to the store.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StopSession {
    pub session: SessionId,
}

impl Op for StopSession {
    const NAME: &'static str = "sessions/stop";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Session;

    async fn run(self, cx: &OpContext<'_>) -> Result<Session> {
        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &self.session).await?;
        if txn.session.kind == SessionKind::Launch {
            return Err(read_only_error());
        }
        let is_running_pipeline =
            txn.session.kind == SessionKind::Pipeline && txn.turns.is_leased();
        if is_running_pipeline && !txn.turns.is_stopped() {
            let text = "the run is told to stop, which can take a few seconds".to_owned();
            txn.record_event(&Event::Notice { text })?;
        }
        txn.turns.stop();
        txn.wake_topics = delete_tunnels(&mut db, &self.session).await?;
        txn.end_warm_agent(&mut db).await?;
        txn.end_abandoned_turns()?;
        txn.commit(db, cx.store).await
    }
}

/// Stops every worker session of `owner` that has a running or queued turn.
///
/// This is part of resetting an account: someone else who had access may have sent those turns.
pub async fn stop_all(cx: &OpContext<'_>, owner: &str) -> Result<()> {
    let owner_cx = OpContext { user: owner, ..*cx };
    let ids: Vec<SessionId> =
        sqlx::query_scalar("SELECT id FROM sessions WHERE owner = $1 AND busy_worker IS NOT NULL")
            .bind(owner)
            .fetch_all(cx.store.read_pool())
            .await?;
    for session in ids {
        match (StopSession { session }).run(&owner_cx).await {
            // A damaged session cannot run, and must not keep the others from being stopped.
            Err(error) if error.kind != ErrorKind::Damaged => return Err(error),
            Ok(_) | Err(_) => {}
        }
    }
    Ok(())
}

/// Erases a session from the store, even if its record is damaged.
///
/// This does not remove the session's worktree. Send [`super::RemoveWorktree`] for that first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RemoveSession {
    /// The session's id, or a unique prefix of it.
    pub session: String,
}

impl Op for RemoveSession {
    const NAME: &'static str = "sessions/remove";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    fn max_wait(&self) -> Duration {
        ERASE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        let id = table::resolve_id_prefix(&mut db, cx.user, &self.session).await?;
        let mut wake_topics = delete_tunnels(&mut db, &id).await?;
        match SessionTxn::open(&mut db, cx, &id).await {
            Ok(mut txn) => {
                txn.ensure_not_busy()?;
                txn.end_warm_agent(&mut db).await?;
                wake_topics.append(&mut txn.wake_topics);
            }
            Err(error) if error.kind == ErrorKind::Damaged => {}
            Err(error) => return Err(error),
        }

        maintenance_table::withdraw_awaited_tasks(&mut db, &id).await?;
        sqlx::query("DELETE FROM sessions WHERE id = $1").bind(&id).execute(&mut *db).await?;
        wake_topics.push(id.into());
        cx.store.commit_and_wake(db, &wake_topics).await?;
        cx.store.erase_deleted(EraseMode::Quick).await
    }
}

impl TurnOverrides {
    /// Checks the overrides against the user's workers, and returns the change that they make to
    /// `settings`. For a new session, `settings.worker` is still `None`.
    async fn resolve(
        self,
        db: &mut Db,
        cx: &OpContext<'_>,
        settings: &SessionSettings,
    ) -> Result<SettingsChange> {
        let next_agent = self.agent.as_deref().unwrap_or(&settings.agent);
        let worker = self.choose_worker(db, cx, settings, next_agent).await?;
        worker.require_agent(next_agent)?;
        let is_new_session = settings.worker.is_none();
        if is_new_session {
            for fallback in &settings.fallbacks {
                worker.require_agent(fallback)?;
            }
        }

        let info = worker.info;
        let is_on_users_device = self.device.as_ref() == Some(&info.device);
        let folder = if let Some(requested_folder) = &self.folder {
            info.resolve_folder(requested_folder)
        } else if let Some(previous_worker) = &settings.worker {
            info.translate_folder(previous_worker, &settings.folder)?
        } else if is_on_users_device && let Some(cwd) = self.cwd {
            cwd
        } else {
            info.root_for(self.repository.as_deref())?
        };
        limits::PATH_BYTES.check(folder.len())?;
        let model_label_bytes = self.model.as_ref().map_or(0, |model| model.label().len());
        limits::LABEL_BYTES.check(model_label_bytes)?;
        ensure_worktree_stays(settings, &info, &folder)?;
        if settings.approval_policy == ApprovalPolicy::Ask {
            self.sandbox.ensure_unset()?;
        }
        let mut merged_sandbox = settings.sandbox.clone();
        merged_sandbox.merge(&self.sandbox);
        merged_sandbox.validate()?;

        let model = self.model.map(|model| (next_agent.to_owned(), model));
        Ok(SettingsChange {
            agent: self.agent,
            model,
            worker: Some(info),
            folder: Some(folder),
            budget: self.budget,
            sandbox: self.sandbox,
        })
    }

    /// Returns the worker for the turn. A session keeps its worker unless the user names another.
    async fn choose_worker(
        &self,
        db: &mut Db,
        cx: &OpContext<'_>,
        settings: &SessionSettings,
        agent: &str,
    ) -> Result<Worker> {
        if self.worker.is_none()
            && let Some(current_worker) = &settings.worker
        {
            // The worker need not be live, because the turn waits for it to come back.
            let found = worker_table::find(db, cx, &current_worker.id).await?;
            return found.ok_or_else(|| {
                let name = &current_worker.name;
                Error::not_found(format!("this store does not know the session's worker, `{name}`"))
                    .hint("name one with `--worker`; `cyborgy worker list` shows yours")
            });
        }
        let candidates = worker_table::list(db, cx).await?;
        worker::select_worker(candidates, self.worker.as_deref(), agent, self.device.as_deref())
    }
}

/// Fails if the session has a worktree, and the next turn would run on another device or in
/// another folder.
fn ensure_worktree_stays(
    settings: &SessionSettings,
    next_worker: &WorkerInfo,
    next_folder: &str,
) -> Result<()> {
    let Some(previous_worker) = &settings.worker else { return Ok(()) };
    let is_moving = previous_worker.device != next_worker.device || next_folder != settings.folder;
    if settings.has_worktree && is_moving {
        let name = &previous_worker.name;
        let message =
            format!("the session's work is in a worktree on `{name}`, and would be left behind");
        return Err(Error::conflict(message)
            .hint("push the session's branch, and start a new session in the other place"));
    }
    Ok(())
}

/// Opens a session that a worker runs. Fails for the other kinds, which a user can only read.
pub(super) async fn open_worker_session(
    db: &mut Db,
    cx: &OpContext<'_>,
    id: &SessionId,
) -> Result<SessionTxn> {
    let txn = SessionTxn::open(db, cx, id).await?;
    match txn.session.kind {
        SessionKind::Worker => Ok(txn),
        SessionKind::Launch | SessionKind::Pipeline => Err(read_only_error()),
    }
}

fn read_only_error() -> Error {
    Error::conflict("no worker runs this session, so it can only be read")
        .hint("control the session from where it was started")
}

fn validate_prompt(prompt: &str) -> Result<()> {
    if prompt.trim().is_empty() {
        return Err(Error::usage("the prompt is empty").hint("say what the agent is to do"));
    }
    limits::PROMPT_BYTES.check(prompt.len())
}

/// Deletes all the tunnels of a session, and returns their ids. The caller must wake those topics
/// when it commits, so that the server cuts the tunnels' connections.
async fn delete_tunnels(db: &mut Db, session: &SessionId) -> Result<Vec<String>> {
    let sql = "DELETE FROM tunnels WHERE session = $1 RETURNING id";
    let tunnel_ids = sqlx::query_scalar(sql).bind(session).fetch_all(db).await?;
    Ok(tunnel_ids)
}
