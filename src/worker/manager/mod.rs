//! The manager, which keeps one worker alive and moves it to the release that the server
//! advertises.
//!
//! [`state_machine`] makes the decisions, and [`runtimes`] manages the installed releases. This
//! file passes events to the state machine and performs the actions that it returns.
//!
//! A runtime is a version of the program that a worker can run: the manager's own binary or an
//! installed release. The worker sends heartbeats to the manager on its stdout.

mod runtimes;
mod state_machine;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::runtimes::RuntimeStore;
pub use self::state_machine::ManagerOutcome;
use self::state_machine::{ManagerAction, ManagerEvent, StateMachine, WorkerExit};
use super::WorkerSettings;
use super::ipc::{self, WorkerReport, WorkerRunArgs};
use super::launcher::{Launcher, ManagerLock, RunningWorker};
use super::manager_state::{ManagerState, Runtime};
use crate::client::{AppContext, Backoff};
use crate::error::{Error, IoContext, Result};
use crate::model::ids::InstanceId;
use crate::model::release_target::ReleaseTarget;
use crate::model::text;
use crate::ops::release::AwaitRelease;
use crate::release::{self, TrustedKeys};
use crate::sys::config::Config;
use crate::sys::env::{self, Env};
use crate::sys::process::{self, ProcessId, Signal};
use crate::sys::{self, guard, signals};

const OWN_VERSION: &str = env!("CARGO_PKG_VERSION");
/// The longest time between two steps of the state machine, which checks deadlines at each step.
const TICK_INTERVAL: Duration = Duration::from_millis(500);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A message to the manager's main loop, usually from one of its background threads or tasks.
enum Message {
    StopRequested,
    /// The server advertises this release, or none.
    ReleaseTarget(Option<Box<ReleaseTarget>>),
    /// A worker has printed a report. The pid says which worker, because a report may be read after
    /// the next worker has started.
    Report {
        pid: u32,
        report: WorkerReport,
    },
    Exited(WorkerExit),
}

/// The part of the manager that does I/O on behalf of the state machine.
struct Manager<'a> {
    app: &'a AppContext,
    settings: &'a WorkerSettings,
    launcher: &'a Launcher<'a>,
    /// The manager's lock, together with its record file, which names the running worker.
    lock: ManagerLock,
    runtimes: Arc<RuntimeStore>,
    sender: UnboundedSender<Message>,
    /// The state that is on disk.
    saved_state: ManagerState,
    /// A newer state that could not be written to disk yet.
    unsaved_state: Option<ManagerState>,
    /// The task that installs and checks a runtime. Replacing the set cancels the task.
    prepare_task: JoinSet<Result<()>>,
    /// The id of this manager process, which its workers pass to the store.
    id: InstanceId,
    /// The generation (registration number) of the last worker that registered under this manager.
    last_generation: Option<u64>,
    /// The release that the server advertises.
    release_target: Option<Box<ReleaseTarget>>,
    worker: Option<WorkerProcess>,
}

/// The worker process that is running.
struct WorkerProcess {
    process: ProcessId,
    /// The pipe for commands. Closing it tells the worker to stop.
    stdin: Option<ChildStdin>,
}

/// Runs the manager until it is told to stop, no worker can be started, or its worker is fenced
/// (locked out by another worker that has registered with the same identity).
pub async fn run_manager(
    app: &AppContext,
    settings: &WorkerSettings,
    launcher: &Launcher<'_>,
    lock: ManagerLock,
) -> Result<ManagerOutcome> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let signal_sender = sender.clone();
    signals::on_shutdown(move || {
        let _ = signal_sender.send(Message::StopRequested);
    })?;

    let trusted_keys = TrustedKeys::new(&Config::read_for_releases(&app.env)?)?;
    let runtimes = Arc::new(RuntimeStore::new(app, &launcher.scope, trusted_keys));
    let no_update_reason = no_update_reason(app, &runtimes.trusted_keys)?;
    if no_update_reason.is_none() {
        let role = None;
        let app_in_worker_root = app.in_folder(settings.info.root.as_ref(), role);
        tokio::spawn(poll_release_target(app_in_worker_root, sender.clone()));
    }

    // Saved times have to be wall-clock times. The wall clock is read only once, and time is then
    // measured with the monotonic clock, so that a change to the wall clock moves no deadline.
    let started_at = Timestamp::now();
    let started = Instant::now();
    let saved_state = launcher.read_state()?;
    let own_version =
        OWN_VERSION.parse().map_err(|_| Error::failed("this build has no version"))?;
    let mut machine =
        StateMachine::new(saved_state.clone(), own_version, no_update_reason, started_at);
    let mut manager = Manager {
        app,
        settings,
        launcher,
        lock,
        runtimes,
        sender,
        saved_state,
        unsaved_state: None,
        prepare_task: JoinSet::new(),
        id: sys::new_id()?.parse()?,
        last_generation: None,
        release_target: None,
        worker: None,
    };

    let mut event = ManagerEvent::Tick;
    loop {
        let now = started_at + started.elapsed();
        for action in machine.step(event, now) {
            if let Some(outcome) = manager.perform(action) {
                return Ok(outcome);
            }
        }
        // Retry a failed save. The first failure has already been logged.
        if let Some(state) = manager.unsaved_state.take() {
            let _ = manager.save_state(state);
        }
        event = tokio::select! {
            Some(message) = receiver.recv() => manager.handle_message(message),
            Some(Ok(result)) = manager.prepare_task.join_next() => {
                ManagerEvent::Prepared(result.map_err(|error| error.message))
            }
            () = tokio::time::sleep(TICK_INTERVAL) => ManagerEvent::Tick,
        };
    }
}

/// Returns the reason why only the manager's own binary may run, or `None` if updates are allowed.
fn no_update_reason(app: &AppContext, trusted_keys: &TrustedKeys) -> Result<Option<String>> {
    if release::pinned_digest(&app.env)?.is_some() {
        return Ok(Some(format!("{} is set", env::PIN_SHA256)));
    }
    if app.backend.server_address()?.is_none() {
        return Ok(Some("no server is used".to_owned()));
    }
    if !trusted_keys.has_key() {
        return Ok(Some("this machine trusts no signing key".to_owned()));
    }
    Ok(None)
}

/// Long-polls the server for the release that it advertises. Sends the first response, and then
/// each change.
///
/// The manager does this itself, and not through its worker, so that a broken worker can still be
/// replaced.
async fn poll_release_target(app: AppContext, sender: UnboundedSender<Message>) {
    let mut request = AwaitRelease { known: None, waits: false };
    let mut backoff = Backoff::default();
    loop {
        match app.call(request.clone()).await {
            Ok(target) => {
                let is_first_response = !request.waits;
                if is_first_response || target != request.known {
                    let _ = sender.send(Message::ReleaseTarget(target.clone().map(Box::new)));
                }
                request = AwaitRelease { known: target, waits: true };
                backoff = Backoff::default();
            }
            Err(error) => {
                if !backoff.has_failed() {
                    tracing::warn!("cannot ask for the advertised release: {}", error.message);
                }
                backoff.sleep().await;
            }
        }
    }
}

/// Spawns the threads that send a worker's reports and its exit to the main loop.
///
/// The exit is watched separately from the output, because a process that the worker has started
/// may keep the output open after the worker is gone.
fn watch_worker(mut worker: Child, sender: &UnboundedSender<Message>) {
    let pid = worker.id();
    if let Some(stdout) = worker.stdout.take() {
        let report_sender = sender.clone();
        std::thread::spawn(move || forward_reports(pid, stdout, &report_sender));
    }
    let exit_sender = sender.clone();
    std::thread::spawn(move || {
        let exit = wait_for_exit(worker);
        let _ = exit_sender.send(Message::Exited(exit));
    });
}

/// Sends a report for each line of a worker's stdout. A line that cannot be parsed counts as a
/// heartbeat.
fn forward_reports(pid: u32, stdout: ChildStdout, sender: &UnboundedSender<Message>) {
    for line in BufReader::new(stdout).split(b'\n').map_while(Result::ok) {
        let report = serde_json::from_slice(&line).unwrap_or(WorkerReport::Alive);
        let _ = sender.send(Message::Report { pid, report });
    }
}

/// Blocks until the worker exits, sends SIGTERM to the rest of its process group, and returns how
/// the worker ended.
fn wait_for_exit(mut worker: Child) -> WorkerExit {
    process::terminate_group_after_exit(&worker);

    let status = worker.wait();
    let is_fenced =
        status.as_ref().is_ok_and(|status| status.code() == Some(ipc::FENCED_EXIT_CODE.into()));
    let cause = match status {
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    tracing::info!("the worker has gone: {cause}");
    if is_fenced { WorkerExit::Fenced } else { WorkerExit::Ended(cause) }
}

/// Kills this process if `CYBORGY_TEST_KILL_AT` is set to `step`.
///
/// Tests use this to interrupt an update at each of its steps. It does nothing in a release build.
fn fail_point(env: &Env, step: &str) {
    if cfg!(debug_assertions)
        && env.var("CYBORGY_TEST_KILL_AT").is_some_and(|kill_step| kill_step == step)
    {
        process::kill_self();
    }
}

impl Manager<'_> {
    /// Records what `message` says, and returns the matching event for the state machine.
    fn handle_message(&mut self, message: Message) -> ManagerEvent {
        match message {
            Message::StopRequested => ManagerEvent::StopRequested,
            Message::ReleaseTarget(target) => self.on_release_target(target),
            Message::Report { pid, report } => self.on_report(pid, report),
            Message::Exited(exit) => self.on_worker_exit(exit),
        }
    }

    fn on_release_target(&mut self, target: Option<Box<ReleaseTarget>>) -> ManagerEvent {
        let json = serde_json::to_string(&target).unwrap_or_default();
        let digest = text::short_digest([json]);
        self.release_target = target.clone();
        // This cancels the preparation of an earlier target.
        self.prepare_task = JoinSet::new();
        ManagerEvent::ReleaseTargetChanged(target.map(|target| target.release), digest)
    }

    fn on_report(&mut self, pid: u32, report: WorkerReport) -> ManagerEvent {
        let is_from_current_worker =
            self.worker.as_ref().is_some_and(|worker| worker.process.pid == pid);
        if !is_from_current_worker {
            return ManagerEvent::Tick;
        }
        match report {
            WorkerReport::Alive => ManagerEvent::Heartbeat,
            WorkerReport::Registered { generation } => {
                self.fail_point_during_update("registered");
                self.last_generation = Some(generation);
                log_failure(self.lock.update(|record| record.generation = Some(generation)));
                ManagerEvent::Registered
            }
        }
    }

    fn on_worker_exit(&mut self, exit: WorkerExit) -> ManagerEvent {
        self.worker = None;
        log_failure(self.lock.update(|record| {
            record.worker = None;
            record.generation = None;
        }));
        fail_point(&self.app.env, "worker_exited");

        // A worker writes this file when another worker has registered in its place. It must then
        // stay stopped, however it exited.
        if self.launcher.fence_path().exists() {
            return ManagerEvent::Exited(WorkerExit::Fenced);
        }
        // The settings are read again, so that a runtime is not blamed for a config file that has
        // become invalid.
        let info = &self.settings.info;
        let current_settings =
            WorkerSettings::read(self.app, Some(info.name.clone()), Some(info.root.as_ref()));
        if matches!(exit, WorkerExit::Ended(_))
            && let Err(error) = current_settings
        {
            return ManagerEvent::Exited(WorkerExit::InvalidSettings(error.message));
        }
        ManagerEvent::Exited(exit)
    }

    /// Performs an action of the state machine. Returns an outcome if the manager has to exit.
    fn perform(&mut self, action: ManagerAction) -> Option<ManagerOutcome> {
        match action {
            ManagerAction::Save(state) => {
                self.log_state_changes(&state);
                log_failure(self.save_state(*state));
            }
            ManagerAction::Prepare(runtime) => self.spawn_prepare_task(runtime),
            ManagerAction::Start(runtime) => {
                if let Err(error) = self.start_worker(runtime) {
                    tracing::warn!("cannot start a worker: {}", error.message);
                    let exit = WorkerExit::LaunchFailed(error.message);
                    let _ = self.sender.send(Message::Exited(exit));
                }
            }
            ManagerAction::Drain => {
                tracing::info!("letting the worker finish its turns");
                if let Some(worker) = &mut self.worker
                    && let Some(stdin) = &mut worker.stdin
                {
                    let _ = writeln!(stdin, "{}", ipc::DRAIN_COMMAND);
                }
                fail_point(&self.app.env, "draining");
            }
            ManagerAction::Stop => {
                if let Some(worker) = &mut self.worker {
                    // Closing the pipe tells the worker to stop.
                    worker.stdin = None;
                }
            }
            ManagerAction::Kill => {
                if let Some(worker) = &self.worker {
                    log_failure(worker.process.signal(Signal::KILL));
                }
            }
            ManagerAction::PruneRuntimes(mut keep) => {
                // If a save has failed, the state on disk can refer to runtimes that are not in
                // `keep`. Those have to stay too.
                keep.push(self.saved_state.active.clone());
                keep.push(self.saved_state.previous.clone());
                log_failure(self.runtimes.prune(&keep));
            }
            ManagerAction::Exit(outcome) => return Some(outcome),
        }
        None
    }

    /// Logs how `new_state` differs from the saved state in its wanted and quarantined runtimes.
    fn log_state_changes(&self, new_state: &ManagerState) {
        let old_state = &self.saved_state;
        if new_state.wanted_reason != old_state.wanted_reason
            || new_state.wanted != old_state.wanted
        {
            tracing::info!("wanting {}: {}", new_state.wanted, new_state.wanted_reason);
        }
        for entry in &new_state.quarantine {
            let is_known_failure = old_state
                .quarantine
                .iter()
                .any(|old| old.runtime == entry.runtime && old.failures == entry.failures);
            if !is_known_failure {
                tracing::warn!("{} is in quarantine: {}", entry.runtime, entry.reason);
            }
        }
    }

    /// Writes `state` to disk. If that fails, keeps it in `unsaved_state` for a retry, because a
    /// full disk must not stop a worker that is serving.
    fn save_state(&mut self, state: ManagerState) -> Result<()> {
        if let Err(error) = self.launcher.save_state(&state) {
            self.unsaved_state = Some(state);
            return Err(error);
        }
        let has_switched = state.active != self.saved_state.active;
        self.saved_state = state;
        self.unsaved_state = None;
        if has_switched {
            tracing::info!("the active runtime is {}", self.saved_state.active);
            fail_point(&self.app.env, "switched");
        }
        Ok(())
    }

    /// Spawns a task that installs `runtime` if it is a release, and then runs its health check.
    fn spawn_prepare_task(&mut self, runtime: Runtime) {
        tracing::info!("preparing {runtime}");
        let target_to_install = match runtime {
            Runtime::Own => None,
            Runtime::Release(_) => self.release_target.clone(),
        };
        let runtimes = self.runtimes.clone();
        let app = self.app.clone();
        let settings = self.settings.clone();
        self.prepare_task.spawn(async move {
            if let Some(target) = target_to_install {
                match timeout(INSTALL_TIMEOUT, runtimes.install(&target)).await {
                    Ok(result) => result?,
                    Err(_) => return Err(Error::failed("its download took too long")),
                }
            }
            let mut health_check = guard::command(&runtimes.verified_program(&runtime)?);
            ipc::configure_worker_command(&mut health_check, "check", &app, &settings);
            if let Err(cause) = guard::run_health_check(&mut health_check).await {
                return Err(Error::failed(format!("it failed its health check: {cause}")));
            }
            fail_point(&app.env, "checked");
            Ok(())
        });
    }

    /// Spawns a worker from `runtime`, and adds it to the manager's record.
    ///
    /// This has to run on the main thread, because the worker is killed when the thread that
    /// spawned it exits.
    fn start_worker(&mut self, runtime: Runtime) -> Result<()> {
        let program = self.runtimes.verified_program(&runtime)?;
        let version = runtime.version().map_or(OWN_VERSION.to_owned(), ToString::to_string);
        let run_args = WorkerRunArgs {
            release: version.clone(),
            manager: self.id.to_string(),
            previous_generation: self.last_generation,
        };
        let mut command = Command::new(&program);
        ipc::configure_worker_command(&mut command, "run", self.app, self.settings);
        command.args(run_args.to_args());
        // The worker gets its own process group, so a Ctrl-C reaches only the manager. The manager
        // then stops the worker, and does not mistake its exit for a crash.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());

        let mut child = command.spawn().io_context("start", &program)?;
        let process = ProcessId::from_child(&child)?;
        self.worker = Some(WorkerProcess { process, stdin: child.stdin.take() });
        tracing::info!(pid = process.pid, "started a worker from {}", program.display());
        watch_worker(child, &self.sender);

        let worker = RunningWorker { pid: process.pid, version, program, runtime };
        log_failure(self.lock.update(|record| record.worker = Some(worker)));
        self.fail_point_during_update("started");
        Ok(())
    }

    /// Calls [`fail_point`], but only while the worker runs a runtime that is not active yet.
    fn fail_point_during_update(&self, step: &str) {
        if let Some(worker) = &self.lock.record.worker
            && worker.runtime != self.saved_state.active
        {
            fail_point(&self.app.env, step);
        }
    }
}

fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{}", error.message);
    }
}
