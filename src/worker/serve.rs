//! The worker's life: it registers, follows its orders, and starts a thread for each turn.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::inventory::{self, AgentInventory};
use super::ipc::{self, FenceRecord, RunState, WorkerReport, WorkerRunArgs};
use super::session_task::{self, WorkerContext};
use super::{Launcher, WorkerSettings};
use crate::client::{AppContext, BackendClient, Backoff};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::workers::{
    self, Assignment, MarkWorkerOffline, PollAssignments, PollResponse, RegisterWorker,
    ReplacementWorker, RestartInfo, WorkerEpoch,
};
use crate::sys::process::ProcessId;
use crate::sys::{self, env};

/// How long the store has for our last words.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

/// Serves until it is told otherwise, and answers whether it was fenced. No agent is left when it returns.
pub async fn serve(
    site: &AppContext,
    settings: WorkerSettings,
    brief: WorkerRunArgs,
    report: impl Fn(&WorkerReport) -> Result<()>,
) -> Result<bool> {
    let duty = ipc::watch_manager()?;
    let successor = tokio::select! {
        biased;
        never = pulse(&report) => match never {},
        successor = work(site, settings, brief, &duty, &report) => successor?,
    };
    let Some(ReplacementWorker { name: active_worker, generation }) = successor else {
        return Ok(false);
    };
    let (process, runtime) =
        (ProcessId::current()?, site.env.executable()?.to_string_lossy().into_owned());
    let fence =
        FenceRecord { process, runtime, fenced_at: Timestamp::now(), active_worker, generation };
    if let Err(error) = Launcher::new(site).and_then(|launcher| fence.write(&launcher.fence_path()))
    {
        tracing::warn!("the fence will not outlive the manager: {}", error.message);
    }
    Ok(true)
}

async fn pulse(report: impl Fn(&WorkerReport) -> Result<()>) -> Infallible {
    loop {
        let _ = report(&WorkerReport::Alive);
        tokio::time::sleep(ipc::HEARTBEAT_INTERVAL).await;
    }
}

async fn work(
    site: &AppContext,
    settings: WorkerSettings,
    brief: WorkerRunArgs,
    duty: &watch::Sender<RunState>,
    report: impl Fn(&WorkerReport) -> Result<()>,
) -> Result<Option<ReplacementWorker>> {
    let mut told = duty.subscribe();
    // Whoever has started us may have been an agent. Each session has its own of these.
    let mut site = site.in_folder(settings.info.root.as_ref(), None);
    [env::ROLE, env::AGENT, env::SESSION, env::STALE_CACHE, env::DATABASE_URL]
        .iter()
        .for_each(|name| site.env.unset(name));
    // Our token stays with the backend: no agent, probe or Git hook is given it.
    site.env.add_secrets(env::TOKEN, site.env.var_string(env::TOKEN));
    site.env.unset(env::TOKEN);
    // Only an agent whose MCP server opens the store itself needs the key to its credentials.
    if site.backend.remote().is_some() {
        site.env.unset(env::SECRET_KEY);
    }
    let client = site.client()?;
    let registration = RegisterWorker {
        info: settings.info.clone(),
        capabilities: inventory::detect_capabilities(&site, &brief.release),
        instance: sys::new_id()?,
        lease_seconds: settings.lease_duration.as_secs(),
        restart: Some(RestartInfo { manager: brief.manager, generation: brief.after }),
    };
    let badge = tokio::select! {
        registered = register(&client, &registration) => match registered? {
            Ok(badge) => watch::Sender::new(badge),
            Err(successor) => return Ok(Some(successor)),
        },
        _ = told.wait_for(|duty| *duty > RunState::Serve) => return Ok(None),
    };
    report(&WorkerReport::Registered { generation: badge.borrow().generation })?;

    let (orders, stock) = (watch::Sender::new(Vec::new()), Arc::new(AgentInventory::new(&site)));
    tokio::spawn(stock.clone().refresh_loop(registration.capabilities.clone(), badge.subscribe()));
    let crew = Arc::new(WorkerContext {
        caller: client.caller.clone(),
        app: site.clone(),
        settings,
        inventory: stock,
        epoch: badge.subscribe(),
        assignments: orders.subscribe(),
        run_state: duty.subscribe(),
    });
    let mut turns = JoinSet::new();
    let fence = tokio::select! {
        fence = follow_orders(&client, &registration, &badge, &orders) => fence.map(Some),
        // It does not sign off, so that sessions can still be started, for its successor.
        () = dispatch(&crew, &mut turns) => return Ok(None),
        _ = told.wait_for(|duty| *duty == RunState::Stop) => Ok(None),
    };

    duty.send_replace(RunState::Stop);
    let sign_off = MarkWorkerOffline { worker: badge.borrow().clone() };
    let _ = tokio::join!(timeout(SHUTDOWN_TIMEOUT, client.call(sign_off)), turns.join_all());
    fence
}

/// What a later login or the server's return can cure is no fault of this runtime, so it waits.
async fn register(
    client: &BackendClient<'_>,
    registration: &RegisterWorker,
) -> Result<Result<WorkerEpoch, ReplacementWorker>> {
    let mut backoff = Backoff::default();
    loop {
        match client.call(registration.clone()).await {
            Err(error)
                if matches!(
                    error.kind,
                    ErrorKind::Unavailable | ErrorKind::Unauthenticated | ErrorKind::Forbidden
                ) =>
            {
                wait_out(&error, &mut backoff).await
            }
            Ok(Ok(badge)) => {
                tracing::info!(
                    "registered as `{}`, generation {}",
                    registration.info.name,
                    badge.generation
                );
                return Ok(Ok(badge));
            }
            refused => return refused,
        }
    }
}

/// Only a fence ends this. A refused token does not, as a new login takes effect at once.
async fn follow_orders(
    client: &BackendClient<'_>,
    registration: &RegisterWorker,
    badge: &watch::Sender<WorkerEpoch>,
    orders: &watch::Sender<Vec<Assignment>>,
) -> Result<ReplacementWorker> {
    let mut backoff = Backoff::default();
    loop {
        // After a failure, an answer is wanted at once.
        let known = if backoff.has_failed() {
            String::new()
        } else {
            workers::assignments_digest(&orders.borrow())?
        };
        let worker = badge.borrow().clone();
        let heard = match client.call(PollAssignments { worker, known_digest: known }).await {
            Ok(PollResponse::Assignments(latest)) => Ok(_ = orders.send(latest)),
            Ok(PollResponse::Fenced(successor)) => return Ok(successor),
            Ok(PollResponse::Unknown) => {
                // The store has gone back in time, so no registration in it is newer than ours.
                let lineage = registration
                    .restart
                    .clone()
                    .map(|lineage| RestartInfo { generation: None, ..lineage });
                register(client, &RegisterWorker { restart: lineage, ..registration.clone() })
                    .await
                    .map(|new| new.into_iter().for_each(|new| _ = badge.send(new)))
            }
            Err(error) => Err(error),
        };
        match heard {
            Ok(()) if std::mem::take(&mut backoff).has_failed() => {
                tracing::info!("the store is back")
            }
            Ok(()) => {}
            Err(error) => wait_out(&error, &mut backoff).await,
        }
    }
}

async fn wait_out(error: &Error, backoff: &mut Backoff) {
    if !backoff.has_failed() {
        tracing::warn!("{}; trying again until it works", error.message);
    }
    backoff.sleep().await;
}

/// Starts each turn that waits, as soon as there is room and its session's last agent is gone.
///
/// It returns when it is to drain and no turn runs. New turns are held back for that, but only for
/// the length of a lease: one that waits for its user all night must not keep the others waiting.
async fn dispatch(crew: &Arc<WorkerContext>, turns: &mut JoinSet<String>) {
    let (mut orders, mut busy, mut tried) =
        (crew.assignments.clone(), BTreeSet::new(), BTreeSet::new());
    let (mut duty, mut held_until) = (crew.run_state.clone(), None);
    while held_until.is_none() || !busy.is_empty() {
        let hold = held_until.filter(|until| Instant::now() < *until);
        for Assignment { session, turn, .. } in
            orders.borrow_and_update().iter().filter(|order| hold.is_none() && !order.is_claimed)
        {
            if busy.len() < crew.settings.max_turns
                && !busy.contains(session)
                && tried.insert((session.clone(), *turn))
            {
                busy.insert(session.clone());
                // A thread of its own: ending an agent blocks, and its guard dies with the thread that started it.
                let (crew, session, turn, runtime) =
                    (crew.clone(), session.clone(), *turn, Handle::current());
                turns.spawn_blocking(move || {
                    runtime.block_on(session_task::run(&crew, &session, turn));
                    session
                });
            }
        }
        tokio::select! {
            // Orders that have not caught up with a turn still show it as waiting.
            _ = orders.changed() => tried.clear(),
            _ = duty.wait_for(|duty| *duty == RunState::Drain), if held_until.is_none() => {
                held_until = Some(Instant::now() + crew.settings.lease_duration);
            }
            () = sleep_until(hold.unwrap_or_else(Instant::now)), if hold.is_some() => {}
            Some(Ok(session)) = turns.join_next() => {
                busy.remove(&session);
                crew.inventory.session_finished.notify_one();
            }
        }
    }
}
