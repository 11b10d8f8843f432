//! A thread's work for one session: it claims a turn, and holds its lease to its last event.
//!
//! An agent is gone before its turn ends, unless its session has a tunnel. Then the shift goes on,
//! and takes the session's next turns too, until the last tunnel is closed.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::WorkerSettings;
use super::inventory::AgentInventory;
use super::ipc::RunState;
use super::serve::SHUTDOWN_TIMEOUT;
use super::turn::{TurnRunner, WarmAgent};
use crate::client::{AppContext, BackendClient, EventRecorder};
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::session::{Lease, Session};
use crate::model::workspace::Caller;
use crate::ops::sessions::{ClaimTurn, ClaimedTurn, SaveDiff};
use crate::ops::tunnels::ListTunnels;
use crate::ops::workers::{Assignment, WorkerEpoch};
use crate::sys;

const TUNNEL_CHECKS: Duration = Duration::from_secs(2);

/// What all the turns of a worker share.
pub struct WorkerContext {
    pub app: AppContext,
    pub caller: Caller,
    pub settings: WorkerSettings,
    pub inventory: Arc<AgentInventory>,
    pub epoch: watch::Receiver<WorkerEpoch>,
    pub assignments: watch::Receiver<Vec<Assignment>>,
    pub run_state: watch::Receiver<RunState>,
}

pub async fn run(crew: &WorkerContext, session: &str, mut turn: u32) {
    let mut standby = WarmAgent::default();
    loop {
        log(session, turn, claim_and_run(crew, session, turn, &mut standby).await);
        let next = if standby.has_agent() { next_turn(crew, session, turn).await } else { None };
        let Some(next) = next else { return standby.close().await };
        turn = next;
    }
}

/// `None` once the session has no tunnel, or the worker is to stop.
async fn next_turn(crew: &WorkerContext, session: &str, last: u32) -> Option<u32> {
    let (mut orders, mut duty) = (crew.assignments.clone(), crew.run_state.clone());
    let next = |orders: &Vec<Assignment>| {
        orders
            .iter()
            .find(|order| order.session == session && order.turn > last)
            .map(|order| order.turn)
    };
    let tunnels_end = async {
        // While the store is away, they may be open until the last that we knew of expires.
        let (mut until, mut doubts) = (None, 0);
        loop {
            match crew.latest_tunnel_expiry(session).await {
                // After an outage, a tunnel is off the list until it has connected again.
                Ok(None) if doubts > 0 => doubts -= 1,
                Ok(latest) => until = latest,
                Err(_) => doubts = 3,
            }
            if until.is_none_or(|until| until < Timestamp::now()) {
                return None;
            }
            sleep(TUNNEL_CHECKS).await;
        }
    };
    tokio::select! {
        biased;
        _ = duty.wait_for(|duty| *duty == RunState::Stop) => None,
        orders = orders.wait_for(|orders| next(orders).is_some()) => next(&*orders.ok()?),
        none = tunnels_end => none,
    }
}

fn log(session: &str, turn: u32, ending: Result<Option<TurnOutcome>>) {
    match ending {
        // Its reason may quote the agent, so it is in the session and not in the log.
        Ok(Some(outcome)) => tracing::info!(
            session,
            turn,
            is_completed = outcome == TurnOutcome::Completed,
            "a turn has ended"
        ),
        Ok(None) => {}
        Err(error) => tracing::warn!(session, turn, "gave up a turn: {}", error.message),
    }
}

async fn claim_and_run(
    crew: &WorkerContext,
    session: &str,
    turn: u32,
    standby: &mut WarmAgent,
) -> Result<Option<TurnOutcome>> {
    let lease = Lease { session: session.to_owned(), epoch: turn, key: sys::new_id()? };
    let (claim, length) = (
        ClaimTurn { worker: crew.epoch.borrow().clone(), lease: lease.clone() },
        crew.settings.lease_duration,
    );
    let (client, mut duty, asked_at) = (crew.client(), crew.run_state.clone(), Instant::now());
    let job = tokio::select! {
        job = client.call_with_retry(claim, length / 2) => job?,
        _ = duty.wait_for(|duty| *duty == RunState::Stop) => None,
    };
    let Some(ClaimedTurn { session, task, persona }) = job else { return Ok(None) };
    tracing::info!(session = session.id, turn, agent = session.settings.agent, "a turn has begun");

    let recorder = EventRecorder::start(
        crew.app.backend.clone(),
        crew.caller.clone(),
        lease,
        length,
        asked_at,
    );
    let turn = TurnRunner {
        worker: crew,
        recorder: &recorder,
        session,
        persona: persona.unwrap_or_default(),
        tool_finished: &Notify::new(),
        warm_agent: standby,
    };
    // Dropping the turn ends its agent.
    let outcome = tokio::select! {
        biased;
        loss = recorder.wait_lease_lost() => return Err(loss),
        _ = duty.wait_for(|duty| *duty == RunState::Stop) => TurnOutcome::Interrupted,
        outcome = turn.run(task) => outcome.unwrap_or_else(|error| crew.failure(&error)),
    };
    let ending = async {
        recorder.record(Event::TurnEnded { outcome: outcome.clone() }).await;
        recorder.flush().await
    };
    let leaving = async {
        let _ = duty.wait_for(|duty| *duty == RunState::Stop).await;
        sleep(SHUTDOWN_TIMEOUT).await
    };
    tokio::select! {
        stored = ending => stored.map(|()| Some(outcome)),
        _ = leaving => Err(Error::failed("the store did not take its last events in time")),
    }
}

impl WorkerContext {
    pub fn client(&self) -> BackendClient<'_> {
        BackendClient { backend: &self.app.backend, caller: self.caller.clone() }
    }

    /// When the last of a session's tunnels does, if it has any.
    pub async fn latest_tunnel_expiry(&self, session: &str) -> Result<Option<Timestamp>> {
        let list = ListTunnels { session: Some(session.to_owned()) };
        let tunnels = self.client().call_with_retry(list, 5 * TUNNEL_CHECKS).await?;
        Ok(tunnels.into_iter().map(|tunnel| tunnel.expires_at).max())
    }

    pub async fn save_diff(
        &self,
        site: &AppContext,
        session: &Session,
        lease: &Lease,
    ) -> Result<()> {
        let Some(diff) = crate::session::diff::diff(&site.env, session).await? else {
            return Ok(());
        };
        // A task of its own, as this thread may block while the op has its transaction.
        let (site, save) = (self.app.clone(), SaveDiff { lease: lease.clone(), diff });
        sys::run_detached(async move { site.call(save).await }).await
    }

    fn failure(&self, error: &Error) -> TurnOutcome {
        let mut reason = error.to_string();
        self.app.env.secrets().mask(&mut reason);
        TurnOutcome::failed(reason)
    }
}
