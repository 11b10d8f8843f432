//! Makes all the manager's decisions. It takes events, returns actions, and does no I/O.
//!
//! A runtime is a version of the program that a worker can run. An update has these steps:
//!
//! 1. The wanted runtime is prepared as a candidate, while the active runtime keeps serving.
//! 2. The active runtime's worker is drained: it finishes its turns and exits.
//! 3. Only after that worker has exited is the candidate started.
//! 4. The candidate becomes the active runtime when its worker registers.
//!
//! A runtime that fails is quarantined, which means that it is not tried again for a while. The
//! heartbeats here are those from the worker to the manager.

use std::time::Duration;

use jiff::Timestamp;
use semver::Version;

use crate::model::release_target::PinnedRelease;
use crate::worker::manager_state::{ManagerState, QuarantinedRuntime, Runtime};

/// How long a candidate's worker has to register. A worker of the active runtime may wait longer
/// for its server, but has to send some report within this time.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a worker may send no report before it is killed as hung.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_mins(5);
/// How long a worker has to exit after it is told to stop, before it is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// The number of crashes after which a release is rolled back.
const CRASHES_BEFORE_ROLLBACK: u32 = 3;
/// The uptime after which a worker's crash counts as the first, so earlier crashes are forgotten.
const STABLE_UPTIME: Duration = Duration::from_mins(10);
/// The delay before a crashed worker is restarted.
const RESTART_BACKOFF: BackoffRange =
    BackoffRange { initial: Duration::from_millis(500), max: Duration::from_mins(1) };
/// The delay before a quarantined runtime is tried again.
const QUARANTINE_BACKOFF: BackoffRange =
    BackoffRange { initial: Duration::from_mins(1), max: Duration::from_hours(6) };
/// The most times that a delay is doubled, which keeps it from overflowing.
const MAX_BACKOFF_DOUBLINGS: u32 = 20;
const MAX_QUARANTINE_ENTRIES: usize = 8;

/// An input to the state machine.
#[derive(Debug, Clone)]
pub enum ManagerEvent {
    /// Nothing has happened, except that time has passed.
    Tick,
    /// The server advertises another release target. The fields are its release, if there is one,
    /// and a digest of the whole target. A `Prepare` action in progress has been cancelled.
    ReleaseTargetChanged(Option<PinnedRelease>, String),
    /// A `Prepare` action has finished.
    Prepared(Result<(), String>),
    /// The worker has registered with the store.
    Registered,
    /// The worker has shown that it is alive.
    Heartbeat,
    /// The worker of the last `Start` action has exited, or could not be started.
    Exited(WorkerExit),
    /// A signal has asked the manager to stop.
    StopRequested,
}

/// The way in which a worker has ended. Each string describes the cause.
#[derive(Debug, Clone)]
pub enum WorkerExit {
    /// The process has exited or was killed.
    Ended(String),
    /// The worker was never started, for example because its runtime failed verification.
    LaunchFailed(String),
    /// The settings are invalid, so no runtime could have run.
    InvalidSettings(String),
    /// Another worker has registered with this worker's identity.
    Fenced,
}

/// An output of the state machine. The manager performs actions in the order given, and finishes
/// each before it begins the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ManagerAction {
    /// Write this state to disk.
    Save(Box<ManagerState>),
    /// Start to install the runtime, if that is needed, and to check its health.
    Prepare(Runtime),
    /// Start a worker from the runtime.
    Start(Runtime),
    /// Tell the worker to finish its turns and then exit.
    Drain,
    /// Tell the worker to exit without finishing its turns.
    Stop,
    /// Kill the worker.
    Kill,
    /// Remove every installed runtime except these.
    PruneRuntimes(Vec<Runtime>),
    /// End the manager.
    Exit(ManagerOutcome),
}

/// The reason why a manager exits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ManagerOutcome {
    /// The manager was asked to stop.
    Stopped,
    /// Another worker has registered with this worker's identity.
    Fenced,
    /// No worker has registered, and a rollback cannot help: either the manager's own binary has
    /// failed, or the settings are invalid.
    Failed(String),
}

/// The decision-making part of the manager. [`Self::step`] drives it.
pub struct StateMachine {
    state: ManagerState,
    /// The state in the last `Save` action.
    last_saved_state: Option<ManagerState>,
    /// The runtimes in the last `PruneRuntimes` action.
    last_kept_runtimes: Option<Vec<Runtime>>,
    own_version: Version,
    /// The reason why updates are disabled, if they are. Only the manager's own binary then runs.
    no_update_reason: Option<String>,
    advertised: Advertised,
    candidate: Option<Candidate>,
    worker: Option<Worker>,
    /// Whether any worker has registered since this manager started.
    has_ever_registered: bool,
    /// The number of times that the active runtime has crashed without a stable run in between.
    crash_count: u32,
    /// The time from which a worker of the active runtime may be started.
    restart_at: Timestamp,
    /// The outcome with which the manager exits once its worker is gone, if it is shutting down.
    pending_outcome: Option<ManagerOutcome>,
}

/// What the server advertises.
#[derive(PartialEq)]
enum Advertised {
    /// The server has not responded yet.
    Unknown,
    Nothing,
    Release(PinnedRelease),
}

/// A runtime that is meant to replace the active one, and has not been started yet.
struct Candidate {
    runtime: Runtime,
    /// Whether the runtime is installed and has passed its health check.
    is_ready: bool,
}

/// The state machine's view of the running worker.
struct Worker {
    runtime: Runtime,
    started_at: Timestamp,
    /// The time of the worker's latest report, or `None` if it has sent none.
    last_report_at: Option<Timestamp>,
    is_registered: bool,
    phase: WorkerPhase,
}

/// What the manager has done so far to end a worker.
#[derive(PartialEq)]
enum WorkerPhase {
    /// The worker has not been asked to exit.
    Running,
    Draining {
        since: Timestamp,
    },
    Stopping {
        since: Timestamp,
    },
    /// The worker was killed because it did not respond in time, which counts as a failure.
    Killed {
        reason: &'static str,
    },
}

/// The bounds of a delay that doubles with each failure.
struct BackoffRange {
    initial: Duration,
    max: Duration,
}

impl StateMachine {
    /// Creates a state machine from the saved `state`.
    ///
    /// The manager's own binary replaces a saved release that is older than `own_version`. It
    /// replaces every saved release if there is a `no_update_reason`.
    pub fn new(
        mut state: ManagerState,
        own_version: Version,
        no_update_reason: Option<String>,
        now: Timestamp,
    ) -> Self {
        for runtime in [&mut state.active, &mut state.previous] {
            let is_outdated = runtime.version().is_some_and(|version| *version < own_version);
            if no_update_reason.is_some() || is_outdated {
                *runtime = Runtime::Own;
            }
        }
        // The clock may have been wrong when the retry times were saved.
        state.end_quarantines_by(now + QUARANTINE_BACKOFF.max);
        Self {
            state,
            last_saved_state: None,
            last_kept_runtimes: None,
            own_version,
            no_update_reason,
            advertised: Advertised::Unknown,
            candidate: None,
            worker: None,
            has_ever_registered: false,
            crash_count: 0,
            restart_at: now,
            pending_outcome: None,
        }
    }

    /// Applies `event`, which has happened at the time `now`, and returns the actions to perform.
    pub fn step(&mut self, event: ManagerEvent, now: Timestamp) -> Vec<ManagerAction> {
        self.apply_event(event, now);
        (self.state.wanted, self.state.wanted_reason) = self.choose_wanted_runtime();
        self.drop_obsolete_candidate();

        let mut actions = Vec::new();
        // The save comes first. Otherwise a kill could leave a saved state that names a runtime
        // which has already been pruned.
        actions.extend(self.save_if_changed());
        if let Some(outcome) = self.pending_outcome.clone() {
            actions.extend(self.shut_down(outcome, now));
        } else {
            actions.extend(self.supervise_worker(now));
            actions.extend(self.prune_if_needed());
            actions.extend(self.prepare_if_needed(now));
        }
        actions
    }

    fn apply_event(&mut self, event: ManagerEvent, now: Timestamp) {
        match event {
            ManagerEvent::Tick => {}
            ManagerEvent::StopRequested => {
                self.pending_outcome.get_or_insert(ManagerOutcome::Stopped);
            }
            ManagerEvent::Heartbeat => {
                if let Some(worker) = &mut self.worker {
                    worker.last_report_at = Some(now);
                }
            }
            ManagerEvent::ReleaseTargetChanged(release, digest) => {
                self.on_release_target_changed(release, digest, now);
            }
            ManagerEvent::Prepared(Ok(())) => {
                if let Some(candidate) = &mut self.candidate {
                    candidate.is_ready = true;
                }
            }
            ManagerEvent::Prepared(Err(reason)) => {
                if let Some(candidate) = self.candidate.take() {
                    self.quarantine(candidate.runtime, reason, now);
                }
            }
            ManagerEvent::Registered => self.on_registered(now),
            ManagerEvent::Exited(exit) => {
                if let Some(worker) = self.worker.take() {
                    self.on_worker_exit(worker, exit, now);
                }
            }
        }
    }

    fn on_release_target_changed(
        &mut self,
        release: Option<PinnedRelease>,
        digest: String,
        now: Timestamp,
    ) {
        self.advertised = release.map_or(Advertised::Nothing, Advertised::Release);
        // The manager has cancelled the preparation of a candidate that is not ready yet.
        self.candidate.take_if(|candidate| !candidate.is_ready);
        if digest != self.state.release_target_digest {
            self.state.release_target_digest = digest;
            // The operator has changed the target, and may have fixed what made a runtime fail.
            self.state.end_quarantines_by(now);
        }
    }

    /// Marks the worker as registered. If it runs a candidate, makes that the active runtime.
    fn on_registered(&mut self, now: Timestamp) {
        self.has_ever_registered = true;
        let Some(worker) = &mut self.worker else { return };
        worker.is_registered = true;
        worker.last_report_at = Some(now);
        if worker.runtime != self.state.active && worker.phase == WorkerPhase::Running {
            self.state.activate(worker.runtime.clone());
            self.crash_count = 0;
        }
    }

    /// Decides whether a worker's exit leads to a restart, a rollback or the manager's own exit.
    fn on_worker_exit(&mut self, worker: Worker, exit: WorkerExit, now: Timestamp) {
        let can_roll_back =
            !matches!(exit, WorkerExit::InvalidSettings(_)) && worker.runtime != Runtime::Own;
        // The order of the arms matters: a fence or a failed launch counts in every phase.
        let (cause, failed_to_start) = match (exit, worker.phase) {
            (WorkerExit::Fenced, _) => {
                self.pending_outcome = Some(ManagerOutcome::Fenced);
                return;
            }
            (WorkerExit::LaunchFailed(cause), _) => (cause, true),
            // The worker was asked to exit, so this is not a failure.
            (_, WorkerPhase::Draining { .. } | WorkerPhase::Stopping { .. }) => return,
            (_, WorkerPhase::Killed { reason }) => {
                (reason.to_owned(), worker.last_report_at.is_none())
            }
            (
                WorkerExit::Ended(cause) | WorkerExit::InvalidSettings(cause),
                WorkerPhase::Running,
            ) => (cause, false),
        };

        let was_candidate = worker.runtime != self.state.active;
        if was_candidate {
            self.quarantine(worker.runtime, format!("it did not register: {cause}"), now);
            return;
        }

        let was_stable = now >= worker.started_at + STABLE_UPTIME;
        self.crash_count = if was_stable { 1 } else { self.crash_count + 1 };
        self.restart_at = now + RESTART_BACKOFF.delay(self.crash_count);

        if !can_roll_back {
            if !self.has_ever_registered {
                self.pending_outcome.get_or_insert(ManagerOutcome::Failed(cause));
            }
        } else if failed_to_start {
            self.roll_back(worker.runtime, cause, now);
        } else if self.crash_count >= CRASHES_BEFORE_ROLLBACK {
            self.roll_back(worker.runtime, format!("it keeps crashing: {cause}"), now);
        }
    }

    /// Makes the previous runtime active again, to be started at once, and quarantines `failed`.
    fn roll_back(&mut self, failed: Runtime, reason: String, now: Timestamp) {
        self.state.active = std::mem::replace(&mut self.state.previous, Runtime::Own);
        self.state.min_version.clone_from(&self.state.previous_min_version);
        self.crash_count = 0;
        self.restart_at = now;
        self.quarantine(failed, reason, now);
    }

    /// Records a failure of `runtime`. The time until its next retry doubles with each failure.
    fn quarantine(&mut self, runtime: Runtime, reason: String, now: Timestamp) {
        let entries = &mut self.state.quarantine;
        let earlier_failures: u32 = entries
            .iter()
            .filter(|entry| entry.runtime == runtime)
            .map(|entry| entry.failures)
            .sum();
        entries.retain(|entry| entry.runtime != runtime);

        let failures = earlier_failures + 1;
        let retry_at = now + QUARANTINE_BACKOFF.delay(failures);
        entries.insert(0, QuarantinedRuntime { runtime, reason, failures, retry_at });
        entries.truncate(MAX_QUARANTINE_ENTRIES);
    }

    /// Returns the runtime that should be active, and the reason for that choice.
    fn choose_wanted_runtime(&self) -> (Runtime, String) {
        if let Some(reason) = &self.no_update_reason {
            return (Runtime::Own, reason.clone());
        }
        let active = &self.state.active;
        let release = match &self.advertised {
            Advertised::Unknown => {
                let reason = "the server has not yet said what it advertises";
                return (active.clone(), reason.to_owned());
            }
            Advertised::Nothing => return (Runtime::Own, "no release is advertised".to_owned()),
            Advertised::Release(release) => release,
        };

        let min_version = match &self.state.min_version {
            Some(saved_min_version) => saved_min_version.max(&self.own_version),
            None => &self.own_version,
        };
        let advertised = Runtime::Release(release.clone());
        if release.version < *min_version && advertised != *active {
            let reason = format!(
                "the advertised {} is refused, as it is older than {min_version}",
                release.version
            );
            return (active.clone(), reason);
        }
        (advertised, "the server advertises it".to_owned())
    }

    /// Forgets a ready candidate that is not the wanted runtime, or that is already active.
    fn drop_obsolete_candidate(&mut self) {
        let ManagerState { active, wanted, .. } = &self.state;
        if let Some(candidate) = &self.candidate
            && candidate.is_ready
            && (candidate.runtime != *wanted || wanted == active)
        {
            self.candidate = None;
        }
    }

    fn save_if_changed(&mut self) -> Option<ManagerAction> {
        if self.last_saved_state.as_ref() == Some(&self.state) {
            return None;
        }
        self.last_saved_state = Some(self.state.clone());
        Some(ManagerAction::Save(Box::new(self.state.clone())))
    }

    /// Returns a `PruneRuntimes` action if the runtimes to keep have changed since the last one.
    fn prune_if_needed(&mut self) -> Option<ManagerAction> {
        // Pruning during an installation would also remove its temporary folder.
        if self.candidate.is_some() {
            return None;
        }
        let is_wanted_runtime_known =
            self.advertised != Advertised::Unknown || self.no_update_reason.is_some();
        if !is_wanted_runtime_known {
            return None;
        }

        let ManagerState { active, previous, wanted, .. } = &self.state;
        let mut keep = vec![active.clone(), previous.clone(), wanted.clone()];
        if let Some(worker) = &self.worker {
            keep.push(worker.runtime.clone());
        }
        if self.last_kept_runtimes.as_ref() == Some(&keep) {
            return None;
        }
        self.last_kept_runtimes = Some(keep.clone());
        Some(ManagerAction::PruneRuntimes(keep))
    }

    /// Returns a `Prepare` action if an update to the wanted runtime can begin.
    fn prepare_if_needed(&mut self, now: Timestamp) -> Option<ManagerAction> {
        let ManagerState { active, wanted, quarantine, .. } = &self.state;
        let is_updating = self.candidate.is_some()
            || self.worker.as_ref().is_some_and(|worker| worker.runtime != *active);
        let is_quarantined =
            quarantine.iter().any(|entry| entry.runtime == *wanted && now < entry.retry_at);
        if wanted == active || is_updating || is_quarantined {
            return None;
        }
        self.candidate = Some(Candidate { runtime: wanted.clone(), is_ready: false });
        Some(ManagerAction::Prepare(wanted.clone()))
    }

    /// Returns the action that starts a missing worker, kills an unresponsive one, or drains the
    /// worker to make way for a ready candidate.
    fn supervise_worker(&mut self, now: Timestamp) -> Option<ManagerAction> {
        let Some(worker) = &mut self.worker else { return self.start_worker_if_ready(now) };
        if matches!(worker.phase, WorkerPhase::Killed { .. }) {
            return None;
        }

        let is_starting = worker.runtime != self.state.active || worker.last_report_at.is_none();
        if is_starting && now > worker.started_at + STARTUP_TIMEOUT {
            worker.phase = WorkerPhase::Killed { reason: "it took too long to start" };
            return Some(ManagerAction::Kill);
        }
        if let Some(last_report_at) = worker.last_report_at
            && now > last_report_at + HEARTBEAT_TIMEOUT
        {
            worker.phase = WorkerPhase::Killed { reason: "it hangs" };
            return Some(ManagerAction::Kill);
        }
        // A worker that has not registered has no turns to finish, so it should drain quickly.
        if let WorkerPhase::Draining { since } = worker.phase
            && !worker.is_registered
            && now > since + STOP_TIMEOUT
        {
            return Some(ManagerAction::Kill);
        }

        let has_ready_candidate =
            self.candidate.as_ref().is_some_and(|candidate| candidate.is_ready);
        if worker.phase == WorkerPhase::Running && has_ready_candidate {
            worker.phase = WorkerPhase::Draining { since: now };
            return Some(ManagerAction::Drain);
        }
        None
    }

    /// Returns a `Start` action for a ready candidate, or else for the active runtime once its
    /// restart delay has passed.
    fn start_worker_if_ready(&mut self, now: Timestamp) -> Option<ManagerAction> {
        let ready_candidate = self.candidate.take_if(|candidate| candidate.is_ready);
        let runtime = match ready_candidate {
            Some(candidate) => candidate.runtime,
            None if now >= self.restart_at => self.state.active.clone(),
            None => return None,
        };
        self.worker = Some(Worker {
            runtime: runtime.clone(),
            started_at: now,
            last_report_at: None,
            is_registered: false,
            phase: WorkerPhase::Running,
        });
        Some(ManagerAction::Start(runtime))
    }

    /// Returns the next action of a shutdown: stop the worker, kill it if it takes too long, and
    /// exit once it is gone.
    fn shut_down(&mut self, outcome: ManagerOutcome, now: Timestamp) -> Option<ManagerAction> {
        let Some(worker) = &mut self.worker else { return Some(ManagerAction::Exit(outcome)) };
        match worker.phase {
            WorkerPhase::Running | WorkerPhase::Draining { .. } => {
                worker.phase = WorkerPhase::Stopping { since: now };
                Some(ManagerAction::Stop)
            }
            WorkerPhase::Stopping { since } if now > since + STOP_TIMEOUT => {
                Some(ManagerAction::Kill)
            }
            WorkerPhase::Stopping { .. } | WorkerPhase::Killed { .. } => None,
        }
    }
}

impl BackoffRange {
    /// Returns the delay after the given number of failures, which must be at least 1.
    fn delay(&self, failures: u32) -> Duration {
        let doublings = (failures - 1).min(MAX_BACKOFF_DOUBLINGS);
        self.max.min(self.initial * 2_u32.pow(doublings))
    }
}

#[cfg(test)]
mod tests;
