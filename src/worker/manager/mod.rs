//! The manager: keeps one worker alive, and moves it to the release that the server advertises.
//!
//! [`machine`] decides, and [`runtimes`] keeps the folders. This file only carries facts to the
//! one and performs its actions.

mod runtimes;
mod state_machine;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustix::process::{self as os, Pid, Signal, WaitId, WaitIdOptions};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::runtimes::RuntimeStore;
use self::state_machine::{ManagerAction, ManagerEvent, StateMachine, WorkerExit};
pub use self::state_machine::{ManagerOutcome, ManagerState, QuarantinedRuntime, Runtime};
use super::WorkerSettings;
use super::ipc::{self, WorkerReport, WorkerRunArgs};
use super::launcher::{Launcher, ManagerLock, RunningWorker};
use crate::backend::{AppContext, Backoff};
use crate::error::{Error, IoContext, Result};
use crate::model::release_target::ReleaseTarget;
use crate::model::text;
use crate::ops::release::AwaitRelease;
use crate::release::{self, TrustedKeys};
use crate::sys::config::Config;
use crate::sys::env::{self, Env};
use crate::sys::process::ProcessId;
use crate::sys::{self, guard, signals};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const TICK: Duration = Duration::from_millis(500);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);

enum News {
    AskedToStop,
    Advert(Option<Box<ReleaseTarget>>),
    /// With the pid of the worker, as what one has printed may be read after the next has started.
    Report(u32, WorkerReport),
    Exited(WorkerExit),
}

struct Manager<'a> {
    site: &'a AppContext,
    settings: &'a WorkerSettings,
    launcher: &'a Launcher<'a>,
    tenure: ManagerLock,
    runtimes: Arc<RuntimeStore>,
    news: UnboundedSender<News>,
    /// As it is on disk, and as it should be if that is not the same.
    state: ManagerState,
    unsaved: Option<ManagerState>,
    preparing: JoinSet<Result<()>>,
    id: String,
    /// That of our last worker.
    generation: Option<u64>,
    advert: Option<Box<ReleaseTarget>>,
    worker: Option<(ProcessId, Option<ChildStdin>)>,
}

pub async fn run_manager(
    site: &AppContext,
    settings: &WorkerSettings,
    launcher: &Launcher<'_>,
    tenure: ManagerLock,
) -> Result<ManagerOutcome> {
    let (news, mut inbox) = mpsc::unbounded_channel();
    let signalled = news.clone();
    signals::on_shutdown(move || _ = signalled.send(News::AskedToStop))?;

    let runtimes = Arc::new(RuntimeStore::new(
        site,
        &launcher.scope,
        TrustedKeys::new(&Config::read_for_releases(&site.env)?)?,
    ));
    let bar = bar(site, &runtimes.trust)?;
    if bar.is_none() {
        tokio::spawn(follow_adverts(
            site.in_folder(settings.info.root.as_ref(), None),
            news.clone(),
        ));
    }
    // The wall clock names the times that are saved, but a change to it moves no deadline.
    let (epoch, started, state) =
        (Timestamp::now().as_millisecond(), Instant::now(), launcher.read_state()?);
    let mut machine = StateMachine::new(
        state.clone(),
        VERSION.parse().map_err(|_| Error::failed("this build has no version"))?,
        bar,
        epoch,
    );
    let mut manager = Manager {
        site,
        settings,
        launcher,
        tenure,
        runtimes,
        news,
        state,
        unsaved: None,
        preparing: JoinSet::new(),
        id: sys::new_id()?,
        generation: None,
        advert: None,
        worker: None,
    };
    let mut fact = ManagerEvent::Tick;
    loop {
        for action in machine.step(fact, epoch + started.elapsed().as_millis() as i64) {
            if let Some(ending) = manager.perform(action) {
                return Ok(ending);
            }
        }
        manager.unsaved.take().into_iter().for_each(|state| _ = manager.save(state));
        fact = tokio::select! {
            Some(news) = inbox.recv() => manager.take_in(news),
            Some(Ok(prepared)) = manager.preparing.join_next() => ManagerEvent::Prepared(prepared.map_err(
                |error| error.message
            )),
            () = tokio::time::sleep(TICK) => ManagerEvent::Tick,
        };
    }
}

/// Why only our own binary may run, if so.
fn bar(site: &AppContext, trust: &TrustedKeys) -> Result<Option<String>> {
    Ok(if release::pinned_digest(&site.env)?.is_some() {
        Some(format!("{} is set", env::PIN_SHA256))
    } else if site.backend.server_address()?.is_none() {
        Some("no server is used".to_owned())
    } else {
        (!trust.has_key()).then(|| "this machine trusts no signing key".to_owned())
    })
}

/// We ask by ourselves, so that a worker which is broken can still be replaced.
async fn follow_adverts(site: AppContext, news: UnboundedSender<News>) {
    let (mut ask, mut backoff) = (AwaitRelease { known: None, waits: false }, Backoff::default());
    loop {
        match site.call(ask.clone()).await {
            Ok(advert) => {
                if !ask.waits || advert != ask.known {
                    let _ = news.send(News::Advert(advert.clone().map(Box::new)));
                }
                (ask, backoff) = (AwaitRelease { known: advert, waits: true }, Backoff::default());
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

/// Its exit is watched apart from its output, which something that it has started may keep open.
fn watch(mut worker: Child, news: &UnboundedSender<News>) {
    let (pid, stdout, reports, exits) =
        (worker.id(), worker.stdout.take(), news.clone(), news.clone());
    std::thread::spawn(move || {
        let lines = stdout
            .into_iter()
            .flat_map(|stdout| BufReader::new(stdout).split(b'\n'))
            .map_while(Result::ok);
        lines.for_each(|line| {
            _ = reports.send(News::Report(
                pid,
                serde_json::from_slice(&line).unwrap_or(WorkerReport::Alive),
            ))
        });
    });
    std::thread::spawn(move || {
        // Until we collect its status, no other group can have its number.
        let group = Pid::from_child(&worker);
        let _ = rustix::io::retry_on_intr(|| {
            os::waitid(WaitId::Pid(group), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
        });
        let _ = os::kill_process_group(group, Signal::TERM);
        let status = worker.wait();
        let is_fenced =
            status.as_ref().is_ok_and(|status| status.code() == Some(ipc::FENCED_EXIT_CODE.into()));
        let cause = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        tracing::info!("the worker has gone: {cause}");
        let _ = exits.send(News::Exited(if is_fenced {
            WorkerExit::Fenced
        } else {
            WorkerExit::Ended(cause)
        }));
    });
}

/// Marks a step of a handoff. A test can have a debug build killed there; a release build has no such switch.
fn fail_point(env: &Env, step: &str) {
    if cfg!(debug_assertions) && env.var("CYBORGY_TEST_KILL_AT").is_some_and(|named| named == step)
    {
        let _ = os::kill_process(os::getpid(), Signal::KILL);
    }
}

impl Manager<'_> {
    fn take_in(&mut self, news: News) -> ManagerEvent {
        match news {
            News::AskedToStop => ManagerEvent::StopRequested,
            News::Advert(advert) => {
                let digest =
                    text::short_digest([serde_json::to_string(&advert).unwrap_or_default()]);
                (self.advert, self.preparing) = (advert.clone(), JoinSet::new());
                ManagerEvent::ReleaseTargetChanged(advert.map(|advert| advert.release), digest)
            }
            News::Report(pid, _)
                if self.worker.as_ref().is_none_or(|(process, _)| process.pid != pid) =>
            {
                ManagerEvent::Tick
            }
            News::Report(_, WorkerReport::Alive) => ManagerEvent::Heartbeat,
            News::Report(_, WorkerReport::Registered { generation }) => {
                self.reach_in_handoff("registered");
                self.generation = Some(generation);
                log_failure(self.tenure.update(|record| record.generation = Some(generation)));
                ManagerEvent::Registered
            }
            News::Exited(exit) => {
                self.worker = None;
                log_failure(
                    self.tenure.update(|record| (record.worker, record.generation) = (None, None)),
                );
                fail_point(&self.site.env, "drained");
                let place = &self.settings.info;
                ManagerEvent::Exited(
                    match (
                        exit,
                        WorkerSettings::read(
                            self.site,
                            Some(place.name.clone()),
                            Some(place.root.as_ref()),
                        ),
                    ) {
                        _ if self.launcher.fence_path().exists() => WorkerExit::Fenced,
                        (WorkerExit::Ended(_), Err(error)) => {
                            WorkerExit::InvalidSettings(error.message)
                        }
                        (exit, _) => exit,
                    },
                )
            }
        }
    }

    fn perform(&mut self, action: ManagerAction) -> Option<ManagerOutcome> {
        match action {
            ManagerAction::Save(state) => {
                self.log_news(&state);
                log_failure(self.save(*state));
            }
            ManagerAction::Prepare(runtime) => self.prepare(runtime),
            ManagerAction::Start(runtime) => {
                if let Err(error) = self.start(runtime) {
                    tracing::warn!("cannot start a worker: {}", error.message);
                    let _ = self.news.send(News::Exited(WorkerExit::LaunchFailed(error.message)));
                }
            }
            ManagerAction::Drain => {
                tracing::info!("letting the worker finish its turns");
                if let Some((_, Some(stdin))) = &mut self.worker {
                    let _ = writeln!(stdin, "{}", ipc::DRAIN_COMMAND);
                }
                fail_point(&self.site.env, "draining");
            }
            ManagerAction::Stop => self.worker.iter_mut().for_each(|(_, stdin)| *stdin = None),
            ManagerAction::Kill => self
                .worker
                .iter()
                .for_each(|(process, _)| log_failure(process.signal(Signal::KILL))),
            ManagerAction::PruneRuntimes(mut keep) => {
                // What is on record stays too, should a later save have failed.
                keep.extend([self.state.active.clone(), self.state.previous.clone()]);
                log_failure(self.runtimes.prune(&keep));
            }
            ManagerAction::Exit(ending) => return Some(ending),
        }
        None
    }

    fn log_news(&self, state: &ManagerState) {
        if state.wanted_reason != self.state.wanted_reason || state.wanted != self.state.wanted {
            tracing::info!("wanting {}: {}", state.wanted, state.wanted_reason);
        }
        let is_new = |entry: &&QuarantinedRuntime| {
            !self
                .state
                .quarantine
                .iter()
                .any(|old| (&old.runtime, old.failures) == (&entry.runtime, entry.failures))
        };
        state.quarantine.iter().filter(is_new).for_each(|entry| {
            tracing::warn!("{} is in quarantine: {}", entry.runtime, entry.reason)
        });
    }

    /// A full disk must not end a worker that serves, so a failure is tried again later.
    fn save(&mut self, state: ManagerState) -> Result<()> {
        self.launcher.save_state(self.unsaved.insert(state.clone()))?;
        let has_switched = state.active != self.state.active;
        (self.state, self.unsaved) = (state, None);
        if has_switched {
            tracing::info!("the active runtime is {}", self.state.active);
            fail_point(&self.site.env, "switched");
        }
        Ok(())
    }

    fn prepare(&mut self, runtime: Runtime) {
        tracing::info!("preparing {runtime}");
        let advert = self.advert.clone().filter(|_| runtime != Runtime::Own);
        let (runtimes, site, settings) =
            (self.runtimes.clone(), self.site.clone(), self.settings.clone());
        self.preparing.spawn(async move {
            if let Some(advert) = advert {
                let installed = timeout(INSTALL_TIMEOUT, runtimes.install(&advert)).await;
                installed.map_err(|_| Error::failed("its download took too long"))??;
            }
            let mut check = guard::command(&runtimes.verified_program(&runtime)?);
            ipc::configure_worker_command(&mut check, "check", &site, &settings);
            let checked = guard::smoke_test(&mut check).await;
            checked
                .map_err(|cause| Error::failed(format!("it failed its health check: {cause}")))?;
            fail_point(&site.env, "checked");
            Ok(())
        });
    }

    /// The worker dies with the thread that starts it, so this has to be the main one.
    fn start(&mut self, runtime: Runtime) -> Result<()> {
        let program = self.runtimes.verified_program(&runtime)?;
        let version = runtime.version().map_or(VERSION.to_owned(), ToString::to_string);
        let mut command = Command::new(&program);
        ipc::configure_worker_command(&mut command, "run", self.site, self.settings);
        command.args(
            WorkerRunArgs {
                release: version.clone(),
                manager: self.id.clone(),
                after: self.generation,
            }
            .to_args(),
        );
        // In a group of its own, it hears of a Ctrl-C from us, and we do not take its exit for a crash.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().io_context("start", &program)?;
        let process = ProcessId::from_child(&child)?;
        self.worker = Some((process, child.stdin.take()));
        tracing::info!(pid = process.pid, "started a worker from {}", program.display());
        watch(child, &self.news);
        log_failure(self.tenure.update(|record| {
            record.worker = Some(RunningWorker { pid: process.pid, version, program, runtime })
        }));
        self.reach_in_handoff("started");
        Ok(())
    }

    fn reach_in_handoff(&self, step: &str) {
        if self
            .tenure
            .record
            .worker
            .as_ref()
            .is_some_and(|worker| worker.runtime != self.state.active)
        {
            fail_point(&self.site.env, step);
        }
    }
}

fn log_failure(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| tracing::warn!("{}", error.message));
}
