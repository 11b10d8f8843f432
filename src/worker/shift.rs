//! A thread's work for one session: it claims a turn, and holds its lease to its last event.
//!
//! An agent is gone before its turn ends, unless its session has a tunnel. Then the shift goes on,
//! and takes the session's next turns too, until the last tunnel is closed.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::Settings;
use super::link::Duty;
use super::offers::Stock;
use super::serve::FAREWELL;
use super::turn::{Standby, Turn};
use crate::backend::{Client, Recorder, Site};
use crate::error::{Error, Result};
use crate::model::event::{Event, Outcome};
use crate::model::session::{Lease, Session};
use crate::model::workspace::Caller;
use crate::ops::sessions::{ClaimTurn, Job, SaveDiff};
use crate::ops::tunnels::ListTunnels;
use crate::ops::workers::{Badge, Order};
use crate::sys;

const TUNNEL_CHECKS: Duration = Duration::from_secs(2);

/// What all the turns of a worker share.
pub struct Crew {
    pub site: Site,
    pub caller: Caller,
    pub settings: Settings,
    pub stock: Arc<Stock>,
    pub badge: watch::Receiver<Badge>,
    pub orders: watch::Receiver<Vec<Order>>,
    pub duty: watch::Receiver<Duty>,
}

pub async fn run(crew: &Crew, session: &str, mut turn: u32) {
    let mut standby = Standby::default();
    loop {
        log(session, turn, claim_and_run(crew, session, turn, &mut standby).await);
        let next = if standby.has_agent() { next_turn(crew, session, turn).await } else { None };
        let Some(next) = next else { return standby.dismiss().await };
        turn = next;
    }
}

/// `None` once the session has no tunnel, or the worker is to stop.
async fn next_turn(crew: &Crew, session: &str, last: u32) -> Option<u32> {
    let (mut orders, mut duty) = (crew.orders.clone(), crew.duty.clone());
    let next = |orders: &Vec<Order>| {
        orders
            .iter()
            .find(|order| order.session == session && order.turn > last)
            .map(|order| order.turn)
    };
    let tunnels_end = async {
        // While the store is away, they may be open until the last that we knew of expires.
        let (mut until, mut doubts) = (None, 0);
        loop {
            match crew.tunnels_expire(session).await {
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
        _ = duty.wait_for(|duty| *duty == Duty::Stop) => None,
        orders = orders.wait_for(|orders| next(orders).is_some()) => next(&*orders.ok()?),
        none = tunnels_end => none,
    }
}

fn log(session: &str, turn: u32, ending: Result<Option<Outcome>>) {
    match ending {
        // Its reason may quote the agent, so it is in the session and not in the log.
        Ok(Some(outcome)) => tracing::info!(
            session,
            turn,
            is_completed = outcome == Outcome::Completed,
            "a turn has ended"
        ),
        Ok(None) => {}
        Err(error) => tracing::warn!(session, turn, "gave up a turn: {}", error.message),
    }
}

async fn claim_and_run(
    crew: &Crew,
    session: &str,
    turn: u32,
    standby: &mut Standby,
) -> Result<Option<Outcome>> {
    let lease = Lease { session: session.to_owned(), epoch: turn, key: sys::new_id()? };
    let (claim, length) = (
        ClaimTurn { worker: crew.badge.borrow().clone(), lease: lease.clone() },
        crew.settings.lease,
    );
    let (client, mut duty, asked_at) = (crew.client(), crew.duty.clone(), Instant::now());
    let job = tokio::select! {
        job = client.insist(claim, length / 2) => job?,
        _ = duty.wait_for(|duty| *duty == Duty::Stop) => None,
    };
    let Some(Job { session, task, persona }) = job else { return Ok(None) };
    tracing::info!(session = session.id, turn, agent = session.plan.agent, "a turn has begun");

    let recorder =
        Recorder::start(crew.site.backend.clone(), crew.caller.clone(), lease, length, asked_at);
    let turn = Turn {
        crew,
        recorder: &recorder,
        session,
        persona: persona.unwrap_or_default(),
        has_acted: &Notify::new(),
        standby,
    };
    // Dropping the turn ends its agent.
    let outcome = tokio::select! {
        biased;
        loss = recorder.lost() => return Err(loss),
        _ = duty.wait_for(|duty| *duty == Duty::Stop) => Outcome::Interrupted,
        outcome = turn.perform(task) => outcome.unwrap_or_else(|error| crew.failure(&error)),
    };
    let ending = async {
        recorder.record(Event::TurnEnded { outcome: outcome.clone() }).await;
        recorder.flush().await
    };
    let leaving = async {
        let _ = duty.wait_for(|duty| *duty == Duty::Stop).await;
        sleep(FAREWELL).await
    };
    tokio::select! {
        stored = ending => stored.map(|()| Some(outcome)),
        _ = leaving => Err(Error::failed("the store did not take its last events in time")),
    }
}

impl Crew {
    pub fn client(&self) -> Client<'_> {
        Client { backend: &self.site.backend, caller: self.caller.clone() }
    }

    /// When the last of a session's tunnels does, if it has any.
    pub async fn tunnels_expire(&self, session: &str) -> Result<Option<Timestamp>> {
        let list = ListTunnels { session: Some(session.to_owned()) };
        let tunnels = self.client().insist(list, 5 * TUNNEL_CHECKS).await?;
        Ok(tunnels.into_iter().map(|tunnel| tunnel.expires_at).max())
    }

    pub async fn save_diff(&self, site: &Site, session: &Session, lease: &Lease) -> Result<()> {
        let Some(diff) = super::git::diff(&site.env, session).await? else { return Ok(()) };
        // A task of its own, as this thread may block while the op has its transaction.
        let (site, save) = (self.site.clone(), SaveDiff { lease: lease.clone(), diff });
        sys::detached(async move { site.call(save).await }).await
    }

    fn failure(&self, error: &Error) -> Outcome {
        let mut reason = error.to_string();
        self.site.env.secrets().hide(&mut reason);
        Outcome::failed(reason)
    }
}
