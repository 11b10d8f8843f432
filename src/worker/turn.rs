//! Runs one turn that the worker is assigned: claims it, hands it to a session runner, and ends it.
//!
//! Claiming a turn gives this worker its lease: the exclusive right to run the turn.

use std::collections::BTreeSet;
use std::future::pending;
use std::path::Path;

use tokio::sync::{Notify, watch};

use super::context::WorkerContext;
use crate::error::{Error, Result};
use crate::model::approval::{Decision, PendingApproval};
use crate::model::event::{Event, TurnOutcome};
use crate::model::ids::SessionId;
use crate::ops::sessions::ClaimedTurn;
use crate::ops::workers::{Assignment, WorkerAssignments};
use crate::session::{Recorder, Runner, StoredSession, TurnCommand, TurnObserver, WorkFolder};

/// Runs turn number `turn` of `session`, unless the store no longer offers it to this worker.
pub async fn run(worker: &WorkerContext, session: &SessionId, turn: u32) {
    match claim_and_run(worker, session, turn).await {
        Ok(Some(outcome)) => {
            // The outcome's reason may quote the agent, so it is in the session and not in the log.
            let is_completed = outcome == TurnOutcome::Completed;
            tracing::info!(%session, turn, is_completed, "a turn has ended");
        }
        Ok(None) => {}
        Err(error) => tracing::warn!(%session, turn, "gave up a turn: {}", error.message),
    }
}

/// Returns the turn's outcome once it is stored, or `None` if the turn could not be claimed.
async fn claim_and_run(
    worker: &WorkerContext,
    session_id: &SessionId,
    turn: u32,
) -> Result<Option<TurnOutcome>> {
    let epoch = worker.epoch.borrow().clone();
    let lease_ttl = worker.settings.lease_duration;
    let claim = Recorder::claim(&worker.client, epoch, session_id.clone(), turn, lease_ttl);
    let claimed = tokio::select! {
        claimed = claim => claimed?,
        () = worker.wait_for_stop() => None,
    };
    let Some((recorder, claimed)) = claimed else { return Ok(None) };
    let ClaimedTurn { session, prompt, persona, previous_head_commit } = claimed;
    tracing::info!(session = %session.id, turn, agent = session.settings.agent, "a turn has begun");

    let stored = StoredSession {
        session,
        turn,
        previous_head_commit,
        persona: persona.unwrap_or_default(),
        recorder: recorder.clone(),
        rollover_percent: worker.settings.rollover_percent,
    };
    // If either of the first two branches finishes, `run_prompt` is dropped, which ends the agent.
    let outcome = tokio::select! {
        biased;
        error = recorder.wait_until_lease_lost() => return Err(error),
        () = worker.wait_for_stop() => TurnOutcome::Interrupted,
        result = run_prompt(worker, stored, &prompt) => match result {
            Ok(outcome) => outcome,
            Err(error) => TurnOutcome::failed(worker.app.env.secrets().masked(&error.to_string())),
        },
    };
    tokio::select! {
        stored = recorder.finish(outcome.clone()) => stored?,
        () = worker.wait_for_shutdown_timeout() => {
            return Err(Error::failed("the store did not accept the turn's last events in time"));
        }
    }
    Ok(Some(outcome))
}

/// Runs the prompt on the session's agent. When this returns, the agent has either exited or is in
/// the pool of warm agents, which stay running between turns.
async fn run_prompt(
    worker: &WorkerContext,
    stored: StoredSession,
    prompt: &str,
) -> Result<TurnOutcome> {
    let session_id = stored.session.id.clone();
    let tool_finished = Notify::new();
    let mut observer = StoreObserver::new(worker, &stored, &tool_finished);
    let warm_agent = worker.warm_agents.take(&session_id).await;
    let folder = tokio::select! {
        biased;
        () = observer.wait_until_stopped() => return Ok(TurnOutcome::Cancelled),
        folder = prepare_folder(worker, &stored) => folder?,
    };

    let sandbox = folder.sandbox.clone();
    let mut runner = Runner::for_stored_session(&folder.app, stored, sandbox, warm_agent)?;
    let result = tokio::select! {
        result = runner.run_turn(prompt, &mut observer) => result,
        never = folder.keep_diff_current(&tool_finished) => match never {},
    };
    if let Some(agent) = runner.into_warm_agent().await {
        worker.warm_agents.keep(&session_id, agent).await;
    }
    folder.record_sandbox_notices().await;
    folder.save_final_diff().await;
    Ok(result?.outcome)
}

/// Checks that the session may work in its folder on this machine, and prepares that folder.
async fn prepare_folder(worker: &WorkerContext, stored: &StoredSession) -> Result<WorkFolder> {
    let source_dir =
        worker.settings.resolve_allowed_dir(Path::new(&stored.session.settings.folder))?;
    WorkFolder::prepare(&worker.app_for(&source_dir), &source_dir, stored).await
}

/// Records a turn's events in the store, and gets the user's commands from the worker's assignments.
struct StoreObserver<'a> {
    worker: &'a WorkerContext,
    recorder: Recorder,
    turn: u32,
    assignments: watch::Receiver<WorkerAssignments>,
    tool_finished: &'a Notify,
    /// The approval requests whose decisions have been passed on.
    decided_requests: BTreeSet<String>,
    has_cancelled: bool,
}

impl<'a> StoreObserver<'a> {
    fn new(worker: &'a WorkerContext, stored: &StoredSession, tool_finished: &'a Notify) -> Self {
        Self {
            worker,
            recorder: stored.recorder.clone(),
            turn: stored.turn,
            assignments: worker.assignments.clone(),
            tool_finished,
            decided_requests: BTreeSet::new(),
            has_cancelled: false,
        }
    }

    /// Waits until the user has stopped the turn.
    async fn wait_until_stopped(&self) {
        let is_stopped = |assignments: &WorkerAssignments| {
            self.find_own_assignment(assignments).is_some_and(|assignment| assignment.is_stopped)
        };
        // If the channel has closed, no stop can arrive any more, so this waits forever.
        if self.assignments.clone().wait_for(is_stopped).await.is_err() {
            pending().await
        }
    }

    /// Returns a command that the user has given, and that has not been passed on yet.
    fn new_command(&self) -> Option<TurnCommand> {
        let assignments = self.assignments.borrow();
        let assignment = self.find_own_assignment(&assignments)?;
        if assignment.is_stopped {
            return (!self.has_cancelled).then_some(TurnCommand::Cancel);
        }
        let mut decisions = assignment.decisions.iter();
        let (id, is_allowed) = decisions.find(|(id, _)| !self.decided_requests.contains(*id))?;
        let reply = assignment.replies.get(id).cloned().unwrap_or_default();
        let decision = Decision { is_allowed: *is_allowed, reply };
        Some(TurnCommand::Decide { request_id: id.clone(), decision })
    }

    fn find_own_assignment<'b>(
        &self,
        assignments: &'b WorkerAssignments,
    ) -> Option<&'b Assignment> {
        let session = &self.recorder.lease().session;
        let mut turns = assignments.turns.iter();
        turns.find(|assignment| assignment.session == *session && assignment.turn == self.turn)
    }
}

impl TurnObserver for StoreObserver<'_> {
    async fn on_event(&mut self, event: &Event) -> Result<()> {
        if let Event::ToolResult { .. } = event {
            self.tool_finished.notify_one();
        }
        // Recording the end of the turn releases the lease, so `claim_and_run` does that later,
        // after the last diff is stored.
        if !matches!(event, Event::TurnEnded { .. }) {
            self.recorder.record(event.clone()).await;
        }
        Ok(())
    }

    /// Returns no decision, because the user's decision arrives later, through `next_command`.
    async fn on_approval_request(&mut self, _request: PendingApproval) -> Option<TurnCommand> {
        None
    }

    async fn next_command(&mut self) -> TurnCommand {
        loop {
            if let Some(command) = self.new_command() {
                match &command {
                    TurnCommand::Cancel => self.has_cancelled = true,
                    TurnCommand::Decide { request_id, .. } => {
                        self.decided_requests.insert(request_id.clone());
                    }
                }
                return command;
            }
            if self.assignments.changed().await.is_err() {
                return pending().await;
            }
        }
    }

    async fn before_launch(&mut self, agent_name: &str) {
        tokio::select! {
            () = self.wait_until_stopped() => {}
            () = self.worker.inventory.ensure_initialized(agent_name) => {}
        }
    }
}
