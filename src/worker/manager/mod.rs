//! The manager: keeps one worker alive, and moves it to the release that the server advertises.
//!
//! [`machine`] decides, and [`runtimes`] keeps the folders. This file only carries facts to the
//! one and performs its actions.

mod machine;
mod runtimes;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::time::timeout;

use self::machine::{Action, Exit, Fact, Machine};
pub use self::machine::{Ending, Quarantined, Runtime, State};
use self::runtimes::Runtimes;
use super::Settings;
use super::launcher::{Launcher, Running, Tenure};
use super::link::{self, Fence, Report};
use crate::backend::{Backoff, Site};
use crate::error::{Error, IoContext, Result};
use crate::model::advert::Advert;
use crate::ops::release::AwaitRelease;
use crate::release::{self, Trust};
use crate::sys::config::Config;
use crate::sys::env::{self, Env};
use crate::sys::process::ProcessId;
use crate::sys::{guard, signals};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const TICK: Duration = Duration::from_millis(500);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);

enum News {
    Fact(Fact),
    Advert(Option<Box<Advert>>),
    Registered { generation: u64 },
    Exited(String),
}

struct Manager<'a> {
    site: &'a Site,
    settings: &'a Settings,
    launcher: &'a Launcher<'a>,
    tenure: Tenure,
    runtimes: Arc<Runtimes>,
    news: UnboundedSender<News>,
    state: State,
    advert: Option<Box<Advert>>,
    worker: Option<(ProcessId, Option<ChildStdin>)>,
}

pub async fn manage(
    site: &Site,
    settings: &Settings,
    launcher: &Launcher<'_>,
    tenure: Tenure,
) -> Result<Ending> {
    let (news, mut inbox) = mpsc::unbounded_channel();
    let signalled = news.clone();
    signals::catch(&[SIGHUP, SIGINT, SIGTERM], move |_| {
        _ = signalled.send(News::Fact(Fact::AskedToStop))
    })?;

    let runtimes =
        Arc::new(Runtimes::of(site, &launcher.scope, Trust::new(&Config::read(&site.dirs)?)?));
    let bar = bar(site, &runtimes.trust)?;
    if bar.is_none() {
        tokio::spawn(follow_adverts(
            site.in_folder(settings.place.root.as_ref(), None),
            news.clone(),
        ));
    }
    // The wall clock names the times that are saved, but a change to it moves no deadline.
    let (epoch, started, state) =
        (Timestamp::now().as_millisecond(), Instant::now(), launcher.state()?);
    let mut machine = Machine::new(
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
        advert: None,
        worker: None,
    };
    let mut fact = Fact::TimePassed;
    loop {
        for action in machine.step(fact, epoch + started.elapsed().as_millis() as i64) {
            if let Some(ending) = manager.perform(action) {
                return Ok(ending);
            }
        }
        fact = timeout(TICK, inbox.recv())
            .await
            .ok()
            .flatten()
            .map_or(Fact::TimePassed, |news| manager.take_in(news));
    }
}

/// Why only our own binary may run, if so.
fn bar(site: &Site, trust: &Trust) -> Result<Option<String>> {
    Ok(if release::pin(&site.env)?.is_some() {
        Some(format!("{} is set", env::PIN))
    } else if site.backend.address()?.is_none() {
        Some("no server is used".to_owned())
    } else {
        (!trust.has_key()).then(|| "this machine trusts no signing key".to_owned())
    })
}

/// We ask by ourselves, so that a worker which is broken can still be replaced.
async fn follow_adverts(site: Site, news: UnboundedSender<News>) {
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
                backoff.pause().await;
            }
        }
    }
}

/// A named step, at which a test can have us killed.
fn reach(env: &Env, step: &str) {
    if env.var(env::KILL_AT).is_some_and(|named| named == step) {
        let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
    }
}

impl Manager<'_> {
    fn take_in(&mut self, news: News) -> Fact {
        match news {
            News::Fact(fact) => fact,
            News::Advert(advert) => {
                self.advert.clone_from(&advert);
                Fact::Advertised(advert.map(|advert| advert.release))
            }
            News::Registered { generation } => {
                self.reach_in_handoff("registered");
                log_failure(self.tenure.update(|record| record.generation = Some(generation)));
                Fact::Registered
            }
            News::Exited(cause) => {
                log_failure(self.tenure.update(|record| record.worker = None));
                let (process, _) = self.worker.take().unzip();
                match Fence::read(&self.launcher.fence()) {
                    Ok(Some(fence)) if Some(fence.process) == process => Fact::Exited(Exit::Fenced),
                    _ => {
                        tracing::info!("the worker has gone: {cause}");
                        reach(&self.site.env, "drained");
                        Fact::Exited(Exit::Ended(cause))
                    }
                }
            }
        }
    }

    fn perform(&mut self, action: Action) -> Option<Ending> {
        match action {
            Action::Save(state) => self.save(*state),
            Action::Prepare(runtime) => self.prepare(runtime),
            Action::Start(runtime) => {
                if let Err(error) = self.start(runtime) {
                    tracing::warn!("cannot start a worker: {}", error.message);
                    let _ = self.news.send(News::Fact(Fact::Exited(Exit::Unfit(error.message))));
                }
            }
            Action::Drain => {
                tracing::info!("letting the worker finish its turns");
                if let Some((_, Some(stdin))) = &mut self.worker {
                    let _ = writeln!(stdin, "{}", link::DRAIN);
                }
                reach(&self.site.env, "draining");
            }
            Action::Stop => self.worker.iter_mut().for_each(|(_, stdin)| *stdin = None),
            Action::Kill => self
                .worker
                .iter()
                .for_each(|(process, _)| log_failure(process.signal(Signal::KILL))),
            Action::Collect(mut keep) => {
                // What is on record stays too, should a later save have failed.
                keep.extend([self.state.active.clone(), self.state.previous.clone()]);
                log_failure(self.runtimes.collect(&keep));
            }
            Action::Leave(ending) => return Some(ending),
        }
        None
    }

    /// A full disk must not end a worker that serves.
    fn save(&mut self, state: State) {
        if state.why_wanted != self.state.why_wanted || state.wanted != self.state.wanted {
            tracing::info!("wanting {}: {}", state.wanted, state.why_wanted);
        }
        let is_new = |entry: &&Quarantined| {
            !self
                .state
                .quarantine
                .iter()
                .any(|old| (&old.runtime, old.failures) == (&entry.runtime, entry.failures))
        };
        state.quarantine.iter().filter(is_new).for_each(|entry| {
            tracing::warn!("{} is in quarantine: {}", entry.runtime, entry.reason)
        });
        let has_switched = state.active != self.state.active;
        log_failure(self.launcher.save_state(&state).map(|()| self.state = state));
        if has_switched {
            tracing::info!("the active runtime is {}", self.state.active);
            reach(&self.site.env, "switched");
        }
    }

    fn prepare(&self, runtime: Runtime) {
        tracing::info!("preparing {runtime}");
        let advert = self.advert.clone().filter(|_| runtime != Runtime::Own);
        let (runtimes, news, env) =
            (self.runtimes.clone(), self.news.clone(), self.site.env.clone());
        let args = link::args("check", self.site.profile, self.settings);
        let prepare = async move {
            if let Some(advert) = advert {
                let installed = timeout(INSTALL_TIMEOUT, runtimes.install(&advert)).await;
                installed.map_err(|_| Error::failed("its download took too long"))??;
            }
            let checked =
                guard::try_out(guard::command(&runtimes.program(&runtime)?).args(args)).await;
            checked
                .map_err(|cause| Error::failed(format!("it failed its health check: {cause}")))?;
            reach(&env, "checked");
            Ok(())
        };
        tokio::spawn(async move {
            let prepared = prepare.await.map_err(|error: Error| error.message);
            let _ = news.send(News::Fact(Fact::Prepared(prepared)));
        });
    }

    /// The worker dies with the thread that starts it, so this has to be the main one.
    fn start(&mut self, runtime: Runtime) -> Result<()> {
        let program = self.runtimes.program(&runtime)?;
        let version = runtime.version().map_or(VERSION.to_owned(), ToString::to_string);
        let mut command = Command::new(&program);
        command
            .args(link::args("run", self.site.profile, self.settings))
            .arg(format!("--release={version}"));
        // In a group of its own, it hears of a Ctrl-C from us, and we do not take its exit for a crash.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().cannot("start", &program)?;
        let (process, stdout, news) =
            (ProcessId::of(&child)?, child.stdout.take(), self.news.clone());
        self.worker = Some((process, child.stdin.take()));
        tracing::info!(pid = process.pid, "started a worker from {}", program.display());

        std::thread::spawn(move || {
            for line in stdout
                .into_iter()
                .flat_map(|stdout| BufReader::new(stdout).split(b'\n'))
                .map_while(Result::ok)
            {
                let _ = news.send(match serde_json::from_slice(&line) {
                    Ok(Report::Registered { generation }) => News::Registered { generation },
                    Ok(Report::Alive) | Err(_) => News::Fact(Fact::Heard),
                });
            }
            let _ = news.send(News::Exited(
                child.wait().map_or_else(|error| error.to_string(), |status| status.to_string()),
            ));
        });
        log_failure(self.tenure.update(|record| {
            record.worker = Some(Running { pid: process.pid, version, program, runtime })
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
            reach(&self.site.env, step);
        }
    }
}

fn log_failure(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| tracing::warn!("{}", error.message));
}
