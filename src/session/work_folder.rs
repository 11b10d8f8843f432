//! Prepares the folder in which a session's agent works, and keeps the diff of its changes current.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::diff;
use super::history::StoredSession;
use super::recorder::Recorder;
use super::worktree::Worktree;
use crate::agent::Engine;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::event::Event;
use crate::model::session::{ApprovalPolicy, Session, SessionSettings};
use crate::ops::sessions::{SaveDiff, SetWorkFolder};
use crate::sandbox::{Enforcement, Sandbox};
use crate::sys::env::Env;
use crate::sys::{self, fs};

/// The shortest time between two diffs during a turn.
const DIFF_INTERVAL: Duration = Duration::from_secs(2);
/// How long Git may take to find the base commit, or to make a diff.
const GIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The folder of a session, during one turn.
pub struct WorkFolder {
    /// The context in which the agent runs: in this folder, and with the session's role.
    pub app: AppContext,
    /// The sandbox of the turn, if it has one.
    pub sandbox: Option<Sandbox>,
    /// The environment for Git, which reads the repository's config while the agent can change it.
    git_env: Env,
    /// The session as of the start of the turn, with the base commit that applies now.
    session: Session,
    /// The reason why Git could not find the base commit, if it could not.
    base_error: Option<Error>,
    recorder: Recorder,
}

impl WorkFolder {
    /// Creates the session's worktree from `source_dir` if it needs one, and stores where the agent
    /// works and which commit its changes are compared with.
    pub async fn prepare(
        app: &AppContext,
        source_dir: &Path,
        stored: &StoredSession,
    ) -> Result<Self> {
        let StoredSession { session, recorder, previous_head_commit, .. } = stored;
        let mut path = source_dir.to_owned();
        if session.settings.has_worktree {
            let worktree = Worktree::for_session(app, &session.id);
            let setup_command = None;
            for notice in worktree.create(source_dir, setup_command).await? {
                recorder.record(Event::Notice { text: app.env.secrets().masked(&notice) }).await;
            }
            path = worktree.ensure_working_dir(source_dir)?;
        }
        let app = app.in_folder(&path, session.settings.role.clone());
        let mut sandbox = None;
        let mut sandbox_status = None;
        if is_unattended(&session.settings) {
            sandbox = Sandbox::for_session(&app, &session.settings.sandbox, source_dir)?;
            let status = sandbox.as_ref().map_or(Enforcement::Off.describe(), Sandbox::describe);
            // A notice is shown as a warning, so there is none if all is well.
            let is_enforced = sandbox.as_ref().is_some_and(Sandbox::is_enforced);
            if !is_enforced && session.sandbox_status.as_ref() != Some(&status) {
                recorder.record(Event::Notice { text: format!("Sandbox: {status}") }).await;
            }
            sandbox_status = Some(status);
        }
        let git_env =
            sandbox.as_ref().map_or(app.env.clone(), |sandbox| sandbox.restrict(&app.env));

        // If Git fails, the turn still runs, and the failure is reported with the diff.
        let previous_head_commit = previous_head_commit.as_deref();
        let choice = diff::choose_base_commit(&git_env, source_dir, session, previous_head_commit);
        let chosen = with_git_timeout(choice).await;
        let (base_commit, base_error) = match chosen {
            Ok(base_commit) => (base_commit, None),
            Err(error) => (session.base_commit.clone(), Some(error)),
        };
        let client = app.client()?;
        let request = SetWorkFolder {
            lease: recorder.lease().clone(),
            workspace: client.caller.workspace.id.clone(),
            folder: fs::path_to_str(&path)?.to_owned(),
            base_commit: base_commit.clone(),
            sandbox_status,
        };
        if request.would_change(session) {
            client.call_with_retry(request, recorder.lease_ttl()).await?;
        }
        let session = Session { base_commit, ..session.clone() };
        Ok(Self { app, sandbox, git_env, session, base_error, recorder: recorder.clone() })
    }

    /// Stores a new diff whenever `tool_finished` is notified, as a tool may have changed files.
    pub async fn keep_diff_current(&self, tool_finished: &Notify) -> Infallible {
        loop {
            tool_finished.notified().await;
            // If the failure persists, `save_final_diff` reports it at the end of the turn.
            let is_final = false;
            let _ = self.save_diff(is_final).await;
            sleep(DIFF_INTERVAL).await;
        }
    }

    /// Records what the sandbox has put back while the turn was ending.
    pub async fn record_sandbox_notices(&self) {
        for text in self.sandbox.iter().flat_map(Sandbox::take_notices) {
            self.recorder.record(Event::Notice { text }).await;
        }
    }

    /// Stores the diff at the end of a turn, or records a notice that says why there is none.
    pub async fn save_final_diff(&self) {
        let is_final = true;
        if let Err(error) = self.save_diff(is_final).await {
            let notice = format!("the session's changes cannot be shown: {}", error.message);
            let text = self.app.env.secrets().masked(&notice);
            self.recorder.record(Event::Notice { text }).await;
        }
    }

    async fn save_diff(&self, is_final: bool) -> Result<()> {
        if let Some(error) = &self.base_error {
            return Err(error.clone());
        }
        let saving = async {
            let Some(changes) = diff::since_base_commit(&self.git_env, &self.session).await? else {
                return Ok(());
            };
            let request = SaveDiff {
                lease: self.recorder.lease().clone(),
                diff: changes.patch,
                head_commit: is_final.then_some(changes.head_commit),
            };
            // The store request gets a task of its own, because this thread may block, for example
            // to end an agent, while the request has its transaction open.
            let app = self.app.clone();
            sys::run_detached(async move { app.call(request).await }).await
        };
        with_git_timeout(saving).await
    }
}

/// Returns whether a real agent may take the turn with nobody to approve its tool calls.
fn is_unattended(settings: &SessionSettings) -> bool {
    let has_real_agent = settings.agent != Engine::Mock.name() || !settings.fallbacks.is_empty();
    has_real_agent && settings.approval_policy == ApprovalPolicy::AllowAll
}

async fn with_git_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = timeout(GIT_TIMEOUT, work).await;
    result.unwrap_or_else(|_| Err(Error::failed("Git took too long")))
}
