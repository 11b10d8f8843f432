//! Every decision of the manager: facts in, actions out, and no I/O. Times are in milliseconds.
//!
//! A runtime that is wanted is prepared while the active one serves. Then that one drains, and only
//! when it is gone does the candidate start. It becomes the active one by registering.

use std::fmt;

use semver::Version;
use serde::{Deserialize, Serialize};

use crate::model::release_target::PinnedRelease;

const SECOND: i64 = 1000;
const MINUTE: i64 = 60 * SECOND;
/// For a candidate to register. The active runtime may wait for its server, but has to say something.
const REGISTRATION_LIMIT: i64 = 30 * SECOND;
const SILENCE_LIMIT: i64 = 5 * MINUTE;
const STOP_LIMIT: i64 = 10 * SECOND;
/// A release is rolled back after this many crashes, with no run of `STABLE_AFTER` between them.
const CRASHES: u32 = 3;
const STABLE_AFTER: i64 = 10 * MINUTE;
/// The first pause and the longest. Each is twice the last.
const RESTART_PAUSES: (i64, i64) = (SECOND / 2, MINUTE);
const QUARANTINES: (i64, i64) = (MINUTE, 360 * MINUTE);
const REMEMBERED_FAILURES: usize = 8;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    /// The manager's own binary, which is the last resort.
    #[default]
    Own,
    Release(PinnedRelease),
}

/// What outlives the manager.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ManagerState {
    pub active: Runtime,
    /// What a rollback returns to.
    pub previous: Runtime,
    /// The newest version that has been active and was not rolled back. Nothing older is installed.
    #[serde(rename = "floor")]
    pub min_version: Option<Version>,
    #[serde(rename = "previous_floor")]
    pub previous_min_version: Option<Version>,
    /// The digest of the last advertisement.
    #[serde(rename = "advert")]
    pub release_target_digest: String,
    pub quarantine: Vec<QuarantinedRuntime>,
    pub wanted: Runtime,
    #[serde(rename = "why_wanted")]
    pub wanted_reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuarantinedRuntime {
    pub runtime: Runtime,
    pub reason: String,
    pub failures: u32,
    pub retry_at: i64,
}

#[derive(Debug, Clone)]
pub enum ManagerEvent {
    Tick,
    /// The server says something new, with the digest of all that it says. A `Prepare` under way is dropped.
    ReleaseTargetChanged(Option<PinnedRelease>, String),
    /// The end of a `Prepare`.
    Prepared(Result<(), String>),
    Registered,
    Heartbeat,
    /// The end of a `Start`.
    Exited(WorkerExit),
    StopRequested,
}

#[derive(Debug, Clone)]
pub enum WorkerExit {
    Ended(String),
    /// Its runtime did not pass the check before a launch.
    LaunchFailed(String),
    /// No runtime could have run with the settings as they are.
    InvalidSettings(String),
    Fenced,
}

/// To be done in the order given, each in full before the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ManagerAction {
    Save(Box<ManagerState>),
    /// Install it if need be, and check its health.
    Prepare(Runtime),
    Start(Runtime),
    Drain,
    Stop,
    Kill,
    /// Remove every runtime but these.
    PruneRuntimes(Vec<Runtime>),
    Exit(ManagerOutcome),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ManagerOutcome {
    Stopped,
    Fenced,
    /// Not even our own binary gets as far as to register.
    Failed(String),
}

pub struct StateMachine {
    state: ManagerState,
    saved: Option<ManagerState>,
    kept: Option<Vec<Runtime>>,
    own_version: Version,
    /// Why this machine runs only our own binary, if so.
    bar: Option<String>,
    /// `None` until the server has said, which is not the same as its advertising nothing.
    advert: Option<Option<PinnedRelease>>,
    candidate: Option<Candidate>,
    worker: Option<Worker>,
    has_served: bool,
    crashes: u32,
    restart_at: i64,
    ending: Option<ManagerOutcome>,
}

struct Candidate {
    runtime: Runtime,
    is_ready: bool,
}

struct Worker {
    runtime: Runtime,
    started_at: i64,
    heard_at: Option<i64>,
    is_registered: bool,
    told: Told,
}

#[derive(PartialEq)]
enum Told {
    Nothing,
    ToDrain { at: i64 },
    ToStop { at: i64 },
    Killed { because: &'static str },
}

impl StateMachine {
    pub fn new(
        mut state: ManagerState,
        own_version: Version,
        bar: Option<String>,
        now: i64,
    ) -> Self {
        for runtime in [&mut state.active, &mut state.previous] {
            if bar.is_some() || runtime.version().is_some_and(|version| *version < own_version) {
                *runtime = Runtime::Own;
            }
        }
        // The clock may have been wrong then.
        state
            .quarantine
            .iter_mut()
            .for_each(|entry| entry.retry_at = entry.retry_at.min(now + QUARANTINES.1));
        Self {
            state,
            saved: None,
            kept: None,
            own_version,
            bar,
            advert: None,
            candidate: None,
            worker: None,
            has_served: false,
            crashes: 0,
            restart_at: now,
            ending: None,
        }
    }

    pub fn step(&mut self, fact: ManagerEvent, now: i64) -> Vec<ManagerAction> {
        self.learn(fact, now);
        (self.state.wanted, self.state.wanted_reason) = self.wanted();
        let ManagerState { active, wanted, .. } = &self.state;
        self.candidate.take_if(|candidate| {
            candidate.is_ready && (candidate.runtime != *wanted || wanted == active)
        });
        // First, so that no kill finds a record that names what has since been collected.
        let save = (self.saved.as_ref() != Some(&self.state))
            .then(|| ManagerAction::Save(self.saved.insert(self.state.clone()).clone().into()));
        let steps = match self.ending.clone() {
            Some(ending) => [self.wind_down(ending, now), None, None],
            None => [self.tend_worker(now), self.collect(), self.prepare(now)],
        };
        save.into_iter().chain(steps.into_iter().flatten()).collect()
    }

    fn learn(&mut self, fact: ManagerEvent, now: i64) {
        match fact {
            ManagerEvent::Tick => {}
            ManagerEvent::StopRequested => _ = self.ending.get_or_insert(ManagerOutcome::Stopped),
            ManagerEvent::Heartbeat => {
                self.worker.iter_mut().for_each(|worker| worker.heard_at = Some(now))
            }
            ManagerEvent::ReleaseTargetChanged(release, digest) => {
                self.advert = Some(release);
                self.candidate.take_if(|candidate| !candidate.is_ready);
                // The operator has changed something, perhaps what was wrong.
                if std::mem::replace(&mut self.state.release_target_digest, digest)
                    != self.state.release_target_digest
                {
                    self.state
                        .quarantine
                        .iter_mut()
                        .for_each(|entry| entry.retry_at = entry.retry_at.min(now));
                }
            }
            ManagerEvent::Prepared(Ok(())) => {
                self.candidate.iter_mut().for_each(|candidate| candidate.is_ready = true)
            }
            ManagerEvent::Prepared(Err(reason)) => {
                if let Some(Candidate { runtime, .. }) = self.candidate.take() {
                    self.quarantine(runtime, reason, now);
                }
            }
            ManagerEvent::Registered => {
                self.has_served = true;
                self.worker
                    .iter_mut()
                    .for_each(|worker| (worker.is_registered, worker.heard_at) = (true, Some(now)));
                let is_new = |worker: &&Worker| {
                    worker.runtime != self.state.active && worker.told == Told::Nothing
                };
                if let Some(runtime) =
                    self.worker.as_ref().filter(is_new).map(|worker| worker.runtime.clone())
                {
                    let floor = self.state.min_version.clone().max(runtime.version().cloned());
                    self.state.previous_min_version =
                        std::mem::replace(&mut self.state.min_version, floor);
                    let previous = if runtime == Runtime::Own {
                        Runtime::Own
                    } else {
                        self.state.active.clone()
                    };
                    (self.state.active, self.state.previous, self.crashes) = (runtime, previous, 0);
                }
            }
            ManagerEvent::Exited(exit) => self
                .worker
                .take()
                .into_iter()
                .for_each(|worker| self.mourn(worker, exit.clone(), now)),
        }
    }

    fn mourn(&mut self, worker: Worker, exit: WorkerExit, now: i64) {
        let is_blameless =
            matches!(exit, WorkerExit::InvalidSettings(_)) || worker.runtime == Runtime::Own;
        let (cause, is_unfit) = match (exit, worker.told) {
            (WorkerExit::Fenced, _) => return self.ending = Some(ManagerOutcome::Fenced),
            (WorkerExit::LaunchFailed(cause), _) => (cause, true),
            (_, Told::ToDrain { .. } | Told::ToStop { .. }) => return,
            (_, Told::Killed { because }) => (because.to_owned(), worker.heard_at.is_none()),
            (WorkerExit::Ended(cause) | WorkerExit::InvalidSettings(cause), Told::Nothing) => {
                (cause, false)
            }
        };
        if worker.runtime != self.state.active {
            return self.quarantine(worker.runtime, format!("it did not register: {cause}"), now);
        }
        self.crashes = if now - worker.started_at < STABLE_AFTER { self.crashes + 1 } else { 1 };
        self.restart_at = now + doubled(RESTART_PAUSES, self.crashes);
        if is_blameless {
            self.ending =
                self.ending.take().or((!self.has_served).then_some(ManagerOutcome::Failed(cause)));
        } else if is_unfit || self.crashes >= CRASHES {
            self.state.active = std::mem::take(&mut self.state.previous);
            self.state.min_version.clone_from(&self.state.previous_min_version);
            (self.crashes, self.restart_at) = (0, now);
            self.quarantine(
                worker.runtime,
                if is_unfit { cause } else { format!("it keeps crashing: {cause}") },
                now,
            );
        }
    }

    fn quarantine(&mut self, runtime: Runtime, reason: String, now: i64) {
        let entries = &mut self.state.quarantine;
        let failures = 1 + entries
            .extract_if(.., |entry| entry.runtime == runtime)
            .map(|entry| entry.failures)
            .sum::<u32>();
        entries.insert(
            0,
            QuarantinedRuntime {
                runtime,
                reason,
                failures,
                retry_at: now + doubled(QUARANTINES, failures),
            },
        );
        entries.truncate(REMEMBERED_FAILURES);
    }

    fn wanted(&self) -> (Runtime, String) {
        let floor = self.state.min_version.iter().fold(&self.own_version, Ord::max);
        let active = self.state.active.clone();
        match (&self.bar, &self.advert) {
            (Some(bar), _) => (Runtime::Own, bar.clone()),
            (None, None) => (active, "the server has not yet said what it advertises".to_owned()),
            (None, Some(None)) => (Runtime::Own, "no release is advertised".to_owned()),
            (None, Some(Some(release)))
                if release.version < *floor && active != Runtime::Release(release.clone()) =>
            {
                (
                    active,
                    format!(
                        "the advertised {} is refused, as it is older than {floor}",
                        release.version
                    ),
                )
            }
            (None, Some(Some(release))) => {
                (Runtime::Release(release.clone()), "the server advertises it".to_owned())
            }
        }
    }

    /// Never during an installation, whose draft would go too.
    fn collect(&mut self) -> Option<ManagerAction> {
        let ManagerState { active, previous, wanted, .. } = &self.state;
        let running = self.worker.as_ref().map(|worker| &worker.runtime);
        let keep =
            Some(Vec::from_iter([active, previous, wanted].into_iter().chain(running).cloned()));
        let is_due = keep != self.kept
            && self.candidate.is_none()
            && (self.advert.is_some() || self.bar.is_some());
        is_due.then(|| self.kept.clone_from(&keep)).and(keep.map(ManagerAction::PruneRuntimes))
    }

    fn prepare(&mut self, now: i64) -> Option<ManagerAction> {
        let ManagerState { active, wanted, quarantine, .. } = &self.state;
        let is_on_trial = self.worker.as_ref().is_some_and(|worker| worker.runtime != *active);
        let is_quarantined =
            quarantine.iter().any(|entry| entry.runtime == *wanted && now < entry.retry_at);
        (wanted != active && self.candidate.is_none() && !is_on_trial && !is_quarantined).then(
            || {
                self.candidate = Some(Candidate { runtime: wanted.clone(), is_ready: false });
                ManagerAction::Prepare(wanted.clone())
            },
        )
    }

    fn tend_worker(&mut self, now: i64) -> Option<ManagerAction> {
        let Some(worker) = &mut self.worker else {
            let ready = self
                .candidate
                .take_if(|candidate| candidate.is_ready)
                .map(|candidate| candidate.runtime);
            let runtime = ready.or((now >= self.restart_at).then(|| self.state.active.clone()))?;
            self.worker = Some(Worker {
                runtime: runtime.clone(),
                started_at: now,
                heard_at: None,
                is_registered: false,
                told: Told::Nothing,
            });
            return Some(ManagerAction::Start(runtime));
        };
        let (told, action) = if matches!(worker.told, Told::Killed { .. }) {
            return None;
        } else if (worker.runtime != self.state.active || worker.heard_at.is_none())
            && now - worker.started_at > REGISTRATION_LIMIT
        {
            (Told::Killed { because: "it took too long to start" }, ManagerAction::Kill)
        } else if worker.heard_at.is_some_and(|at| now - at > SILENCE_LIMIT) {
            (Told::Killed { because: "it hangs" }, ManagerAction::Kill)
        } else if matches!(
            worker.told,
            Told::ToDrain { at } if !worker.is_registered && now - at > STOP_LIMIT,
        ) {
            // It has no turn to finish.
            return Some(ManagerAction::Kill);
        } else if worker.told == Told::Nothing
            && self.candidate.as_ref().is_some_and(|candidate| candidate.is_ready)
        {
            (Told::ToDrain { at: now }, ManagerAction::Drain)
        } else {
            return None;
        };
        worker.told = told;
        Some(action)
    }

    fn wind_down(&mut self, ending: ManagerOutcome, now: i64) -> Option<ManagerAction> {
        let Some(worker) = &mut self.worker else { return Some(ManagerAction::Exit(ending)) };
        match worker.told {
            Told::ToStop { at } => (now - at > STOP_LIMIT).then_some(ManagerAction::Kill),
            Told::Killed { .. } => None,
            Told::Nothing | Told::ToDrain { .. } => {
                worker.told = Told::ToStop { at: now };
                Some(ManagerAction::Stop)
            }
        }
    }
}

impl Runtime {
    pub fn version(&self) -> Option<&Version> {
        match self {
            Self::Own => None,
            Self::Release(release) => Some(&release.version),
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own => f.write_str("the manager's own binary"),
            Self::Release(release) => write!(f, "release {}", release.version),
        }
    }
}

fn doubled((first, longest): (i64, i64), times: u32) -> i64 {
    longest.min(first << (times - 1).min(20))
}

#[cfg(test)]
mod tests;
