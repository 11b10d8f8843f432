//! The worker's main loop. It registers with the store, polls for assignments, and dispatches them.
//!
//! The worker has two heartbeats here: one to its manager, and its poll of the store. It is fenced
//! (locked out) when another worker registers with the same identity.

use std::convert::Infallible;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::context::{SHUTDOWN_TIMEOUT, WorkerContext};
use super::dispatch::Dispatcher;
use super::inventory::{self, AgentInventory};
use super::ipc::{self, FenceRecord, RunState, WorkerReport, WorkerRunArgs};
use super::launcher::Launcher;
use super::settings::WorkerSettings;
use crate::client::{AppContext, BackendClient, Backoff};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::workers::{
    self, MarkWorkerOffline, PollAssignments, PollResponse, RegisterWorker, ReplacementWorker,
    RestartInfo, WorkerAssignments, WorkerEpoch,
};
use crate::session::WarmPool;
use crate::sys::process::ProcessId;
use crate::sys::{self, env};

/// Runs the worker until it is told to stop, has drained (finished its turns on request), or is
/// fenced. Returns whether it was fenced. No agent is left running when this returns.
///
/// `report` sends a message to the worker's manager.
pub async fn serve(
    app: &AppContext,
    settings: WorkerSettings,
    args: WorkerRunArgs,
    report: impl Fn(&WorkerReport) -> Result<()>,
) -> Result<bool> {
    let run_state = ipc::watch_manager()?;
    let replacement = tokio::select! {
        biased;
        never = send_heartbeats(&report) => match never {},
        replacement = register_and_work(app, settings, args, &run_state, &report) => replacement?,
    };
    let Some(replacement) = replacement else { return Ok(false) };

    let fence = FenceRecord {
        process: ProcessId::current()?,
        runtime: app.env.executable()?.to_string_lossy().into_owned(),
        fenced_at: Timestamp::now(),
        active_worker: replacement.name,
        generation: replacement.generation,
    };
    let written = Launcher::new(app).and_then(|launcher| fence.write(&launcher.fence_path()));
    if let Err(error) = written {
        tracing::warn!("the fence will not outlive the manager: {}", error.message);
    }
    Ok(true)
}

/// Tells the manager at intervals that this process has not hung.
async fn send_heartbeats(report: impl Fn(&WorkerReport) -> Result<()>) -> Infallible {
    loop {
        let _ = report(&WorkerReport::Alive);
        sleep(ipc::HEARTBEAT_INTERVAL).await;
    }
}

/// Does the work of [`serve`]. Returns the worker that has replaced this one, if any.
async fn register_and_work(
    app: &AppContext,
    settings: WorkerSettings,
    args: WorkerRunArgs,
    run_state: &watch::Sender<RunState>,
    report: impl Fn(&WorkerReport) -> Result<()>,
) -> Result<Option<ReplacementWorker>> {
    let credential_vars = [env::TOKEN, env::SECRET_KEY]
        .into_iter()
        .filter_map(|name| Some((name, app.env.var_string(name)?)))
        .collect();
    let app = context_for_worker(app, &settings);
    let client = app.shared_client()?;
    let registration = RegisterWorker {
        info: settings.info.clone(),
        capabilities: inventory::detect_capabilities(&app, &args.release),
        instance: sys::new_id()?.parse()?,
        lease_seconds: settings.lease_duration.as_secs(),
        restart: Some(RestartInfo {
            manager: args.manager.parse()?,
            generation: args.previous_generation,
        }),
    };
    let backend_client = client.as_client();
    let mut state_changes = run_state.subscribe();
    let epoch = tokio::select! {
        registered = register(&backend_client, &registration) => match registered? {
            Ok(epoch) => watch::Sender::new(epoch),
            Err(replacement) => return Ok(Some(replacement)),
        },
        _ = state_changes.wait_for(|state| *state != RunState::Serve) => return Ok(None),
    };
    report(&WorkerReport::Registered { generation: epoch.borrow().generation })?;

    app.backend.spawn_housekeeping();
    let inventory = Arc::new(AgentInventory::new(&app));
    let capabilities = registration.capabilities.clone();
    tokio::spawn(inventory.clone().refresh_loop(capabilities, epoch.subscribe()));
    let assignments = watch::Sender::new(WorkerAssignments::default());
    let worker = Arc::new(WorkerContext {
        app,
        client: client.clone(),
        credential_vars,
        warm_agents: WarmPool::new(&client, settings.warm_limits),
        settings,
        inventory,
        epoch: epoch.subscribe(),
        assignments: assignments.subscribe(),
        run_state: run_state.subscribe(),
    });
    let warm_agents_closed = tokio::spawn(close_warm_agents_on_exit(worker.clone()));

    let mut dispatcher = Dispatcher::new(worker.clone());
    let replacement = tokio::select! {
        replacement = poll_assignments(&backend_client, &registration, &epoch, &assignments) => {
            Some(replacement?)
        }
        () = dispatcher.run_until_drained() => {
            // The worker is not marked offline, so sessions can still be started for its successor.
            let _ = warm_agents_closed.await;
            return Ok(None);
        }
        () = worker.wait_for_stop() => None,
    };

    run_state.send_replace(RunState::Stop);
    let mark_offline = MarkWorkerOffline { worker: epoch.borrow().clone() };
    let mark_offline = timeout(SHUTDOWN_TIMEOUT, backend_client.call(mark_offline));
    let _ = tokio::join!(mark_offline, dispatcher.join_all(), warm_agents_closed);
    Ok(replacement)
}

/// Returns the context in which the worker, and everything that it starts, runs.
fn context_for_worker(app: &AppContext, settings: &WorkerSettings) -> AppContext {
    let mut app = app.in_folder(settings.info.root.as_ref(), None);
    // An agent may have started this worker, and its variables must not reach other sessions.
    for name in [env::ROLE, env::AGENT, env::SESSION, env::SOCKET, env::STALE_CACHE] {
        app.env.unset(name);
    }
    // The backend has already read the credentials. No agent, probe or Git hook is given them.
    for name in [env::TOKEN, env::SECRET_KEY] {
        app.env.add_secrets(name, app.env.var_string(name));
        app.env.unset(name);
    }
    app.env.unset(env::DATABASE_URL);
    app
}

/// Ends the warm agents as soon as the worker is told to drain or to stop, so that they do not
/// delay an update.
async fn close_warm_agents_on_exit(worker: Arc<WorkerContext>) {
    let _ = worker.run_state.clone().wait_for(|state| *state != RunState::Serve).await;
    worker.warm_agents.close_all().await;
}

/// Registers the worker. The inner error is the newer worker that has fenced this one.
///
/// An error that a later login or the server's return can fix is retried indefinitely. If the
/// worker exited instead, the manager would wrongly blame this release and quarantine it.
async fn register(
    client: &BackendClient<'_>,
    registration: &RegisterWorker,
) -> Result<Result<WorkerEpoch, ReplacementWorker>> {
    const RETRYABLE: [ErrorKind; 3] =
        [ErrorKind::Unavailable, ErrorKind::Unauthenticated, ErrorKind::Forbidden];
    let mut backoff = Backoff::default();
    loop {
        match client.call(registration.clone()).await {
            Err(error) if RETRYABLE.contains(&error.kind) => back_off(&error, &mut backoff).await,
            Ok(Ok(epoch)) => {
                let name = &registration.info.name;
                tracing::info!("registered as `{name}`, generation {}", epoch.generation);
                return Ok(Ok(epoch));
            }
            refused => return refused,
        }
    }
}

/// Keeps `assignments` current by long polling, which is also the worker's heartbeat to the store.
///
/// This returns only when the worker is fenced. A refused token is retried like any other error,
/// because a new login takes effect at once.
async fn poll_assignments(
    client: &BackendClient<'_>,
    registration: &RegisterWorker,
    epoch: &watch::Sender<WorkerEpoch>,
    assignments: &watch::Sender<WorkerAssignments>,
) -> Result<ReplacementWorker> {
    let mut backoff = Backoff::default();
    loop {
        // After a failure, a digest that matches nothing makes the store respond at once.
        let known_digest = if backoff.has_failed() {
            String::new()
        } else {
            workers::assignments_digest(&assignments.borrow())?
        };
        let worker = epoch.borrow().clone();
        let result = match client.call(PollAssignments { worker, known_digest }).await {
            Ok(PollResponse::Assignments(latest)) => {
                assignments.send_replace(latest);
                Ok(())
            }
            Ok(PollResponse::Fenced(replacement)) => return Ok(replacement),
            Ok(PollResponse::Unknown) => register_again(client, registration, epoch).await,
            Err(error) => Err(error),
        };

        if let Err(error) = result {
            back_off(&error, &mut backoff).await;
        } else if backoff.has_failed() {
            tracing::info!("the store is back");
            backoff = Backoff::default();
        }
    }
}

/// Registers again with a store that has forgotten this worker, as after a restore from a backup.
async fn register_again(
    client: &BackendClient<'_>,
    registration: &RegisterWorker,
    epoch: &watch::Sender<WorkerEpoch>,
) -> Result<()> {
    let mut registration = registration.clone();
    // The store has gone back in time, so no registration in it can be newer than this one.
    if let Some(restart) = &mut registration.restart {
        restart.generation = None;
    }
    if let Ok(new_epoch) = register(client, &registration).await? {
        epoch.send_replace(new_epoch);
    }
    Ok(())
}

/// Logs the first error of an outage, and sleeps before the next retry.
async fn back_off(error: &Error, backoff: &mut Backoff) {
    if !backoff.has_failed() {
        tracing::warn!("{}; trying again until it works", error.message);
    }
    backoff.sleep().await;
}
