//! What is done in one turn: its folder, its agent, and any rollover.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::shift::Crew;
use super::worktree::Worktree;
use crate::agent::{self, Conversation, Engine, Options};
use crate::backend::{Recorder, Site, insist};
use crate::error::{Error, Result};
use crate::launch;
use crate::model::cybo::ModelChoice;
use crate::model::event::{Event, Outcome, Rollover};
use crate::model::handover::{self, Handover};
use crate::model::limits;
use crate::model::session::{Lease, Opening, Session, Task};
use crate::ops::sessions::{AdmitAgent, ReadEvents};
use crate::ops::workers::Order;
use crate::sys::{self, env, git};

const DIFF_EVERY: Duration = Duration::from_secs(2);
const DIFF_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Turn<'a> {
    pub crew: &'a Crew,
    pub recorder: &'a Recorder,
    /// Kept up to date with what we record.
    pub session: Session,
    pub persona: String,
    /// Told of each tool that has run, which may have changed files.
    pub has_acted: &'a Notify,
    pub standby: &'a mut Standby,
}

/// What a turn leaves for the next.
#[derive(Default)]
pub struct Standby {
    /// With the conversation's id and its model.
    agent: Option<(Conversation, String, ModelChoice)>,
    /// It is in that agent's environment, and good only during a turn.
    token: Option<String>,
    seats: Vec<Seat>,
}

/// How one agent fared with the prompt.
struct Attempt {
    outcome: Outcome,
    /// Whether it got as far as to name its conversation.
    has_opened: bool,
    has_answered: bool,
}

/// The session's overlays, which are let go when this is dropped.
struct Seat(Site);

impl Turn<'_> {
    pub async fn perform(self, task: Task) -> Result<Outcome> {
        let (settings, plan) = (&self.crew.settings, &self.session.plan);
        let worktree = Worktree::of(&self.crew.site, &self.session.id)?;
        let prompt = match task {
            Task::RemoveWorktree { force } => {
                self.standby.dismiss().await;
                self.notify(worktree.remove(Path::new(&plan.folder), force).await?).await;
                return Ok(Outcome::Completed);
            }
            Task::Prompt(prompt) => prompt,
        };
        let settle_in = async {
            let source = settings.admit(Path::new(&plan.folder))?;
            let is_roots_project =
                git::project_root(&source) == git::project_root(settings.place.root.as_ref());
            if !plan.has_worktree {
                return self.seat(source, is_roots_project).await;
            }
            self.notify(worktree.create(&source).await?).await;
            self.seat(worktree.folder_for(&source)?, is_roots_project).await
        };
        let Some((seat, token)) = self.unless_stopped(settle_in).await.transpose()? else {
            return Ok(Outcome::Cancelled);
        };
        let site = &seat.0.clone();
        self.standby.seats.push(seat);
        self.standby.token = Some(token);
        let (crew, lease, session, has_acted) =
            (self.crew, &self.recorder.lease, self.session.clone(), self.has_acted);
        let recorder = self.recorder;
        let save_diff = async || {
            let late = |_| Err(Error::failed("Git took too long"));
            timeout(DIFF_TIMEOUT, crew.save_diff(site, &session, lease)).await.unwrap_or_else(late)
        };
        let keep_diff_current = async {
            loop {
                has_acted.notified().await;
                // A failure that lasts is reported at the end of the turn.
                let _ = save_diff().await;
                sleep(DIFF_EVERY).await;
            }
        };
        let outcome = tokio::select! {
            outcome = self.answer(site, &prompt) => outcome,
            never = keep_diff_current => never,
        };
        if let Err(error) = save_diff().await {
            let text = site
                .env
                .secrets()
                .masked(&format!("the session's changes cannot be shown: {}", error.message));
            recorder.record(Event::Notice { text }).await;
        }
        outcome
    }

    /// Records notices that are not about the agent's conversation.
    async fn notify(&self, notices: impl IntoIterator<Item = String>) {
        for notice in notices {
            self.recorder
                .record(Event::Notice { text: self.crew.site.env.secrets().masked(&notice) })
                .await;
        }
    }

    /// For what comes before the agent, which has its own way to be cancelled.
    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut orders = self.crew.orders.clone();
        tokio::select! {
            biased;
            Ok(_) = orders.wait_for(
                |orders| self.order_among(orders).is_some_and(|order| order.is_stopped)
            ) => None,
            done = work => Some(done),
        }
    }

    /// The site as the agent is to see it: in its folder, and with a token of its own in place of ours.
    async fn seat(&self, folder: PathBuf, is_roots_project: bool) -> Result<(Seat, String)> {
        let mut site = self.crew.site.in_folder(&folder, self.session.plan.role.clone());
        // The name was given for the project in which the worker was started.
        if !is_roots_project {
            site.env.unset(env::WORKSPACE);
        }
        let workspace = site.client()?.caller.workspace.id;
        let admission = AdmitAgent {
            lease: self.recorder.lease.clone(),
            workspace: workspace.clone(),
            folder: sys::fs::utf8(&folder)?.to_owned(),
            token: self.standby.token.clone(),
        };
        let token = self.crew.client().insist(admission, self.crew.settings.lease).await?;
        site.env.set(env::SESSION, &self.session.id);
        let mut seat = Seat(site);
        if let Some(remote) = self.crew.site.backend.remote() {
            // A launch does not wait for a slow server, and a turn should: it must not lack its role.
            insist(self.crew.settings.lease, || launch::sync(&seat.0)).await?;
            // The token is for this workspace, even if the agent gives the repository an origin.
            let env = &mut seat.0.env;
            env.set(env::WORKSPACE, workspace);
            env.set(env::TOKEN, &token);
            remote.variables().for_each(|(name, value)| env.set(name, value));
        }
        Ok((seat, token))
    }

    /// Each attempt but the first is a rollover, whose context has what the earlier ones did.
    async fn answer(mut self, site: &Site, prompt: &str) -> Result<Outcome> {
        let mut opening =
            self.session.opening(self.recorder.lease.epoch, self.crew.settings.rollover_percent);
        let (mut agent, mut tried) = (self.session.plan.agent.clone(), Vec::new());
        let failed_before = matches!(self.session.outcome, Some(Outcome::Failed { .. }));
        loop {
            let (resume, context) = match opening {
                Opening::First => (None, String::new()),
                Opening::Resume(id) => (Some(id), String::new()),
                Opening::RollOver(reason) => (None, self.roll_over(site, reason, &agent).await?),
            };
            if self.unless_stopped(self.crew.stock.first_start(&agent)).await.is_none() {
                return Ok(Outcome::Cancelled);
            }
            let has_resumed = resume.is_some();
            let Attempt { outcome, has_opened, has_answered } =
                self.attempt(site, resume, context, prompt).await?;
            tried.push(agent.clone());

            let is_installed = |name: &&String| {
                agent::named(name).is_none_or(|agent| agent.locate(&site.env).is_ok())
            };
            let fallback = self
                .session
                .plan
                .fallbacks
                .iter()
                .filter(|name| !tried.contains(name))
                .find(is_installed)
                .cloned();
            let text = format!("{agent} {outcome}");
            opening = Opening::RollOver(match (&outcome, fallback) {
                (Outcome::UsageLimited { .. }, Some(fallback)) => {
                    agent = fallback;
                    Rollover::UsageLimit
                }
                _ if has_resumed && outcome.is_context_overflow() => Rollover::ContextFull,
                // The agent lacks the conversation, or else the model keeps refusing something in it.
                (Outcome::Failed { .. }, _)
                    if has_resumed && !has_answered && (!has_opened || failed_before) =>
                {
                    Rollover::CannotResume
                }
                _ => return Ok(outcome),
            });
            self.record(Event::Notice { text }).await;
        }
    }

    /// Answers the context for the fresh conversation.
    async fn roll_over(&mut self, site: &Site, reason: Rollover, agent: &str) -> Result<String> {
        self.record(Event::Rollover { reason, agent: agent.to_owned() }).await;
        self.recorder.flush().await?;
        let error = match self.read_history().await {
            Ok(context) => return Ok(context),
            Err(error) => error.within("the history cannot be read"),
        };
        let last = self.session.conversation.as_ref();
        let transcript =
            last.and_then(|native| agent::named(&native.agent)?.transcript(&site.env, &native.id));
        let transcript = transcript.ok_or_else(|| error.clone().hint("start a new session"))?;
        let text = format!(
            "{}; {agent} is given the transcript {} instead",
            error.message,
            transcript.display()
        );
        self.record(Event::Notice { text }).await;
        Ok(handover::from_transcript(&transcript))
    }

    async fn read_history(&self) -> Result<String> {
        let mut handover =
            Handover::new(self.recorder.lease.epoch, self.session.plan.context_limit);
        let mut read = ReadEvents { session: self.session.id.clone(), ..ReadEvents::default() };
        loop {
            let entries =
                self.crew.client().insist(read.clone(), self.crew.settings.lease).await?.entries;
            let Some(last) = entries.last() else { return Ok(handover.finish()) };
            read.after = last.number;
            entries.into_iter().for_each(|entry| handover.note(entry));
        }
    }

    async fn attempt(
        &mut self,
        site: &Site,
        resume: Option<String>,
        context: String,
        prompt: &str,
    ) -> Result<Attempt> {
        let plan = &self.session.plan;
        let options = Options {
            folder: site.env.cwd()?.to_owned(),
            spent_usd: self
                .session
                .conversation
                .as_ref()
                .filter(|_| resume.is_some())
                .map_or(0.0, |native| native.cost_usd),
            resume,
            model: plan.model.clone(),
            approval: plan.approve,
            ..Options::default()
        };
        let stayed = self.standby.agent.take_if(|(_, id, model)| {
            options.resume.as_ref() == Some(id) && *model == options.model
        });
        self.standby.dismiss().await;
        let mut conversation = match stayed {
            Some((conversation, ..)) => conversation,
            None => {
                launch::converse(
                    site,
                    plan.agent.parse::<Engine>()?,
                    self.persona.clone(),
                    &options,
                )
                .await?
            }
        };
        conversation.send_after(context, prompt)?;
        let attempt = self.relay(&mut conversation).await;

        let id = self.session.conversation.as_ref().map(|native| native.id.clone());
        match id.filter(|id| {
            conversation.is_open() && (attempt.has_answered || options.resume.as_ref() == Some(id))
        }) {
            Some(id) if matches!(self.crew.tunnels_expire(&self.session.id).await, Ok(Some(_))) => {
                self.standby.agent = Some((conversation, id, options.model));
            }
            _ => conversation.close().await,
        }
        Ok(attempt)
    }

    /// Takes the agent's events to the store, and the user's decisions to the agent.
    async fn relay(&mut self, conversation: &mut Conversation) -> Attempt {
        let mut attempt =
            Attempt { outcome: Outcome::Cancelled, has_opened: false, has_answered: false };
        let (mut orders, mut unconfirmed) = (self.crew.orders.clone(), None);
        orders.mark_changed();
        loop {
            let event = tokio::select! {
                biased;
                Ok(()) = orders.changed() => {
                    match self.order_among(&orders.borrow()) {
                        Some(order) if order.is_stopped => conversation.cancel(),
                        Some(order) => order.decisions.iter().for_each(
                            |(id, allow)| conversation.answer(id, *allow)
                        ),
                        None => {}
                    }
                    continue;
                }
                event = conversation.next() => event,
            };
            let Some(event) = event else { return attempt };
            attempt.has_answered |=
                event.is_answer() || event == Event::TurnEnded { outcome: Outcome::Completed };
            let event = match event {
                Event::Conversation { .. } => {
                    (attempt.has_opened, unconfirmed) = (true, Some(event));
                    None
                }
                Event::TurnEnded { outcome } => {
                    attempt.outcome = outcome;
                    None
                }
                Event::ApprovalRequest { ref id, .. } if event.size() > limits::APPROVAL.max => {
                    conversation.answer(id, false);
                    Some(Event::Notice {
                        text: format!(
                            "a request was denied, as it is too large to show: {}",
                            limits::APPROVAL
                        ),
                    })
                }
                event => Some(event),
            };
            // A conversation that never took up its first prompt lacks the context, and must not be resumed.
            for event in unconfirmed.take_if(|_| attempt.has_answered).into_iter().chain(event) {
                self.record(event).await;
            }
        }
    }

    async fn record(&mut self, event: Event) {
        if let Event::ToolResult { .. } = event {
            self.has_acted.notify_one();
        }
        self.session.note(self.recorder.lease.epoch, &event);
        self.recorder.record(event).await;
    }

    fn order_among<'o>(&self, orders: &'o [Order]) -> Option<&'o Order> {
        let Lease { session, epoch, .. } = &self.recorder.lease;
        orders.iter().find(|order| order.session == *session && order.turn == *epoch)
    }
}

impl Standby {
    pub fn has_agent(&self) -> bool {
        self.agent.is_some()
    }

    pub async fn dismiss(&mut self) {
        if let Some((conversation, ..)) = self.agent.take() {
            conversation.close().await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let _ = launch::release(&self.0);
    }
}
