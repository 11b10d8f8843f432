//! The pool of warm agents: agents that stay running between the turns of their sessions.
//!
//! A follow-up turn then does not wait for the agent to start, and a dev server that the agent has
//! started keeps running. Each warm agent is watched by a task of its own, which notices its death.
//!
//! A tunnel exposes a local port, such as that dev server's, through the Cyborgy server. It ends
//! with the agent that opened it, so an agent is kept for as long as its session has a tunnel.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::agent::RunningAgent;
use crate::client::SharedClient;
use crate::error::Result;
use crate::model::ids::SessionId;
use crate::ops::tunnels::ListTunnels;

/// How often an agent that is kept only for its tunnels checks whether they are still open.
const TUNNEL_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long one such check is retried while the store is unavailable.
const TUNNEL_CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// How many checks a tunnel gets to connect again after the store was unavailable.
const CHECKS_AFTER_OUTAGE: u32 = 3;

/// The limits on warm agents. Neither one ends an agent whose session has an open tunnel.
#[derive(Debug, Clone, Copy)]
pub struct WarmLimits {
    /// How long an agent is kept without a turn.
    pub idle_timeout: Duration,
    /// How many agents are kept. Beyond that, the one that has been idle longest is evicted.
    pub max_agents: usize,
}

/// The warm agents of one worker, with at most one for each session.
pub struct WarmPool {
    client: SharedClient,
    limits: WarmLimits,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// The agents, starting with the one that has been idle longest.
    entries: Vec<PoolEntry>,
    /// Whether [`WarmPool::close_all`] was called. No agent is kept after that.
    is_closed: bool,
}

struct PoolEntry {
    session: SessionId,
    request: watch::Sender<Request>,
    /// The task that watches the agent. It returns the agent after a [`Request::Take`].
    task: JoinHandle<Option<RunningAgent>>,
}

/// What the pool asks of the task that watches an agent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Request {
    Keep,
    /// End the agent as soon as its session has no tunnel.
    Evict,
    /// End the agent now.
    Close,
    /// Return the agent, for a turn.
    Take,
}

impl WarmPool {
    pub fn new(client: &SharedClient, limits: WarmLimits) -> Self {
        Self { client: client.clone(), limits, state: Mutex::default() }
    }

    /// Keeps `agent` for the next turn of `session`. Closes the agent instead if the pool is
    /// closed, or if the limits disable the pool and the session has no tunnel.
    pub async fn keep(&self, session: &SessionId, agent: RunningAgent) {
        let is_disabled = self.limits.max_agents == 0 || self.limits.idle_timeout.is_zero();
        if is_disabled && !matches!(latest_tunnel_expiry(&self.client, session).await, Ok(Some(_)))
        {
            return agent.close().await;
        }
        if let Some(refused) = self.insert(session, agent) {
            refused.close().await;
        }
    }

    /// Removes the session's agent from the pool and returns it. If that agent is being ended,
    /// waits until it is gone, so that it never runs beside its successor.
    pub async fn take(&self, session: &SessionId) -> Option<RunningAgent> {
        let entry = {
            let mut state = self.lock();
            let index = state.entries.iter().position(|entry| entry.session == *session)?;
            state.entries.remove(index)
        };
        entry.request.send_replace(Request::Take);
        entry.task.await.ok()?
    }

    /// Ends every agent, with or without a tunnel, and keeps none from now on.
    pub async fn close_all(&self) {
        let requests: Vec<_> = {
            let mut state = self.lock();
            state.is_closed = true;
            state.entries.iter().map(|entry| entry.request.clone()).collect()
        };
        for request in &requests {
            request.send_replace(Request::Close);
        }
        // A task drops its receiver when its agent is gone.
        for request in &requests {
            request.closed().await;
        }
    }

    /// Adds `agent`, and evicts the longest-idle agents beyond `max_agents`. If the pool is closed,
    /// returns `agent` instead of adding it.
    fn insert(&self, session: &SessionId, agent: RunningAgent) -> Option<RunningAgent> {
        let mut state = self.lock();
        if state.is_closed {
            return Some(agent);
        }
        let (request, receiver) = watch::channel(Request::Keep);
        let watcher = watch_agent(
            agent,
            self.client.clone(),
            session.clone(),
            self.limits.idle_timeout,
            receiver,
        );
        state.entries.retain(|entry| !entry.task.is_finished());
        let task = tokio::spawn(watcher);
        state.entries.push(PoolEntry { session: session.clone(), request, task });

        let newest_first = state.entries.iter().rev();
        let kept = newest_first.filter(|entry| *entry.request.borrow() == Request::Keep);
        for entry in kept.skip(self.limits.max_agents) {
            entry.request.send_replace(Request::Evict);
        }
        None
    }

    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Watches an idle agent until a turn takes it, it dies, or it has to end. Returns the agent if a
/// turn takes it, and closes it otherwise.
async fn watch_agent(
    mut agent: RunningAgent,
    client: SharedClient,
    session: SessionId,
    idle_timeout: Duration,
    mut request: watch::Receiver<Request>,
) -> Option<RunningAgent> {
    let mut eviction = request.clone();
    let expiry = async {
        let _ =
            timeout(idle_timeout, eviction.wait_for(|request| *request == Request::Evict)).await;
        wait_until_tunnels_close(&client, &session).await;
    };
    let is_urgent = |request: &Request| matches!(request, Request::Close | Request::Take);
    let reason = tokio::select! {
        biased;
        () = agent.conversation.idle_until_exit() => "it exited",
        request = request.wait_for(is_urgent) => match request.as_deref() {
            Ok(Request::Take) => return Some(agent),
            _ => "the worker is stopping",
        },
        () = expiry => "it was idle",
    };
    tracing::info!(session = session.as_str(), "ending a warm agent, as {reason}");

    // Ending an agent blocks until all its processes are gone, which must not hold up other tasks.
    let runtime = Handle::current();
    let _ = tokio::task::spawn_blocking(move || runtime.block_on(agent.close())).await;
    None
}

/// Waits until the session has no open tunnel.
async fn wait_until_tunnels_close(client: &SharedClient, session: &SessionId) {
    // While the store is unavailable, the tunnels count as open until the last known one expires.
    let mut open_until = None;
    let mut checks_to_ignore = 0;
    loop {
        match latest_tunnel_expiry(client, session).await {
            // After an outage, a tunnel is not listed until it has connected again.
            Ok(None) if checks_to_ignore > 0 => checks_to_ignore -= 1,
            Ok(expiry) => open_until = expiry,
            Err(_) => checks_to_ignore = CHECKS_AFTER_OUTAGE,
        }
        if open_until.is_none_or(|expiry| expiry < Timestamp::now()) {
            return;
        }
        sleep(TUNNEL_CHECK_INTERVAL).await;
    }
}

/// Returns the latest expiry among the session's tunnels, or `None` if it has no tunnel.
async fn latest_tunnel_expiry(
    client: &SharedClient,
    session: &SessionId,
) -> Result<Option<Timestamp>> {
    let request = ListTunnels { session: Some(session.clone()) };
    let tunnels = client.as_client().call_with_retry(request, TUNNEL_CHECK_TIMEOUT).await?;
    Ok(tunnels.into_iter().map(|tunnel| tunnel.expires_at).max())
}
