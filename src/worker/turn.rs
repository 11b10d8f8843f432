//! What is done in one turn: its folder, its agent, and any rollover.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::session_task::WorkerContext;
use crate::agent::{self, Conversation, DriverOptions, Engine};
use crate::client::{AppContext, EventRecorder, retry};
use crate::error::{Error, Result};
use crate::launch;
use crate::model::cybo::ModelChoice;
use crate::model::event::{Event, RolloverReason, TurnOutcome};
use crate::model::limits;
use crate::model::session::{ConversationStart, Lease, Session, TurnTask};
use crate::ops::sessions::{IssueAgentToken, ReadEvents};
use crate::ops::workers::Assignment;
use crate::prompt::handover::{self, HandoverBuilder};
use crate::session::Worktree;
use crate::sys::{self, env, git};

const DIFF_EVERY: Duration = Duration::from_secs(2);
const DIFF_TIMEOUT: Duration = Duration::from_secs(10);

pub struct TurnRunner<'a> {
    pub worker: &'a WorkerContext,
    pub recorder: &'a EventRecorder,
    /// Kept up to date with what we record.
    pub session: Session,
    pub persona: String,
    /// Told of each tool that has run, which may have changed files.
    pub tool_finished: &'a Notify,
    pub warm_agent: &'a mut WarmAgent,
}

/// What a turn leaves for the next.
#[derive(Default)]
pub struct WarmAgent {
    /// With the conversation's id and its model.
    agent: Option<(Conversation, String, ModelChoice)>,
    /// It is in that agent's environment, and good only during a turn.
    token: Option<String>,
    seats: Vec<OverlayGuard>,
}

/// How one agent fared with the prompt.
struct Attempt {
    outcome: TurnOutcome,
    /// Whether it got as far as to name its conversation.
    has_opened: bool,
    has_answered: bool,
}

/// The session's overlays, which are let go when this is dropped.
struct OverlayGuard(AppContext);

impl TurnRunner<'_> {
    pub async fn run(self, task: TurnTask) -> Result<TurnOutcome> {
        let (settings, plan) = (&self.worker.settings, &self.session.settings);
        let worktree = Worktree::for_session(&self.worker.app, &self.session.id)?;
        let prompt = match task {
            TurnTask::RemoveWorktree { force } => {
                self.warm_agent.close().await;
                self.notify(worktree.remove(Path::new(&plan.folder), force).await?).await;
                return Ok(TurnOutcome::Completed);
            }
            TurnTask::Prompt(prompt) => prompt,
        };
        let settle_in = async {
            let source = settings.resolve_allowed_dir(Path::new(&plan.folder))?;
            let is_roots_project =
                git::project_root(&source) == git::project_root(settings.info.root.as_ref());
            if !plan.has_worktree {
                return self.seat(source, is_roots_project).await;
            }
            self.notify(worktree.create(&source).await?).await;
            self.seat(worktree.folder_for(&source)?, is_roots_project).await
        };
        let Some((seat, token)) = self.unless_stopped(settle_in).await.transpose()? else {
            return Ok(TurnOutcome::Cancelled);
        };
        let site = &seat.0.clone();
        self.warm_agent.seats.push(seat);
        self.warm_agent.token = Some(token);
        let (crew, lease, session, has_acted) =
            (self.worker, &self.recorder.lease, self.session.clone(), self.tool_finished);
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
                .record(Event::Notice { text: self.worker.app.env.secrets().masked(&notice) })
                .await;
        }
    }

    /// For what comes before the agent, which has its own way to be cancelled.
    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut orders = self.worker.assignments.clone();
        tokio::select! {
            biased;
            Ok(_) = orders.wait_for(
                |orders| self.order_among(orders).is_some_and(|order| order.is_stopped)
            ) => None,
            done = work => Some(done),
        }
    }

    /// The site as the agent is to see it: in its folder, and with a token of its own in place of ours.
    async fn seat(
        &self,
        folder: PathBuf,
        is_roots_project: bool,
    ) -> Result<(OverlayGuard, String)> {
        let mut site = self.worker.app.in_folder(&folder, self.session.settings.role.clone());
        // The name was given for the project in which the worker was started.
        if !is_roots_project {
            site.env.unset(env::WORKSPACE);
        }
        let workspace = site.client()?.caller.workspace.id;
        let admission = IssueAgentToken {
            lease: self.recorder.lease.clone(),
            workspace: workspace.clone(),
            folder: sys::fs::path_to_str(&folder)?.to_owned(),
            token: self.warm_agent.token.clone(),
        };
        let token = self
            .worker
            .client()
            .call_with_retry(admission, self.worker.settings.lease_duration)
            .await?;
        site.env.set(env::SESSION, &self.session.id);
        let mut seat = OverlayGuard(site);
        if let Some(remote) = self.worker.app.backend.remote() {
            // A launch does not wait for a slow server, and a turn should: it must not lack its role.
            retry(self.worker.settings.lease_duration, || launch::sync_skills(&seat.0)).await?;
            // The token is for this workspace, even if the agent gives the repository an origin.
            let env = &mut seat.0.env;
            env.set(env::WORKSPACE, workspace);
            env.set(env::TOKEN, &token);
            remote.env_vars().for_each(|(name, value)| env.set(name, value));
        }
        Ok((seat, token))
    }

    /// Each attempt but the first is a rollover, whose context has what the earlier ones did.
    async fn answer(mut self, site: &AppContext, prompt: &str) -> Result<TurnOutcome> {
        let mut opening = self
            .session
            .conversation_start(self.recorder.lease.epoch, self.worker.settings.rollover_percent);
        let (mut agent, mut tried) = (self.session.settings.agent.clone(), Vec::new());
        let failed_before = matches!(self.session.outcome, Some(TurnOutcome::Failed { .. }));
        loop {
            let (resume, context) = match opening {
                ConversationStart::Fresh => (None, String::new()),
                ConversationStart::Resume(id) => (Some(id), String::new()),
                ConversationStart::RollOver(reason) => {
                    (None, self.roll_over(site, reason, &agent).await?)
                }
            };
            if self.unless_stopped(self.worker.inventory.ensure_initialized(&agent)).await.is_none()
            {
                return Ok(TurnOutcome::Cancelled);
            }
            let has_resumed = resume.is_some();
            let Attempt { outcome, has_opened, has_answered } =
                self.attempt(site, resume, context, prompt).await?;
            tried.push(agent.clone());

            let is_installed = |name: &&String| {
                agent::find_by_name(name)
                    .is_none_or(|agent| agent.find_executable(&site.env).is_ok())
            };
            let fallback = self
                .session
                .settings
                .fallbacks
                .iter()
                .filter(|name| !tried.contains(name))
                .find(is_installed)
                .cloned();
            let text = format!("{agent} {outcome}");
            opening = ConversationStart::RollOver(match (&outcome, fallback) {
                (TurnOutcome::UsageLimited { .. }, Some(fallback)) => {
                    agent = fallback;
                    RolloverReason::UsageLimit
                }
                _ if has_resumed && outcome.is_context_overflow() => RolloverReason::ContextFull,
                // The agent lacks the conversation, or else the model keeps refusing something in it.
                (TurnOutcome::Failed { .. }, _)
                    if has_resumed && !has_answered && (!has_opened || failed_before) =>
                {
                    RolloverReason::CannotResume
                }
                _ => return Ok(outcome),
            });
            self.record(Event::Notice { text }).await;
        }
    }

    /// Answers the context for the fresh conversation.
    async fn roll_over(
        &mut self,
        site: &AppContext,
        reason: RolloverReason,
        agent: &str,
    ) -> Result<String> {
        self.record(Event::Rollover { reason, agent: agent.to_owned() }).await;
        self.recorder.flush().await?;
        let error = match self.read_history().await {
            Ok(context) => return Ok(context),
            Err(error) => error.with_context("the history cannot be read"),
        };
        let last = self.session.conversation.as_ref();
        let transcript = last.and_then(|native| {
            agent::find_by_name(&native.agent)?.find_transcript(&site.env, &native.id)
        });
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
            HandoverBuilder::new(self.recorder.lease.epoch, self.session.settings.context_limit);
        let mut read = ReadEvents { session: self.session.id.clone(), ..ReadEvents::default() };
        loop {
            let entries = self
                .worker
                .client()
                .call_with_retry(read.clone(), self.worker.settings.lease_duration)
                .await?
                .entries;
            let Some(last) = entries.last() else { return Ok(handover.finish()) };
            read.after = last.number;
            entries.into_iter().for_each(|entry| handover.push(entry));
        }
    }

    async fn attempt(
        &mut self,
        site: &AppContext,
        resume: Option<String>,
        context: String,
        prompt: &str,
    ) -> Result<Attempt> {
        let plan = &self.session.settings;
        let options = DriverOptions {
            working_dir: site.env.cwd()?.to_owned(),
            spent_usd: self
                .session
                .conversation
                .as_ref()
                .filter(|_| resume.is_some())
                .map_or(0.0, |native| native.cost_usd),
            resume_id: resume,
            model: plan.model.clone(),
            approval: plan.approval_policy,
            ..DriverOptions::default()
        };
        let stayed = self.warm_agent.agent.take_if(|(_, id, model)| {
            options.resume_id.as_ref() == Some(id) && *model == options.model
        });
        self.warm_agent.close().await;
        let mut conversation = match stayed {
            Some((conversation, ..)) => conversation,
            None => {
                launch::start_conversation(
                    site,
                    plan.agent.parse::<Engine>()?,
                    self.persona.clone(),
                    &options,
                )
                .await?
            }
        };
        conversation.send_with_preface(context, prompt)?;
        let attempt = self.relay(&mut conversation).await;

        let id = self.session.conversation.as_ref().map(|native| native.id.clone());
        match id.filter(|id| {
            conversation.is_open()
                && (attempt.has_answered || options.resume_id.as_ref() == Some(id))
        }) {
            Some(id)
                if matches!(
                    self.worker.latest_tunnel_expiry(&self.session.id).await,
                    Ok(Some(_))
                ) =>
            {
                self.warm_agent.agent = Some((conversation, id, options.model));
            }
            _ => conversation.close().await,
        }
        Ok(attempt)
    }

    /// Takes the agent's events to the store, and the user's decisions to the agent.
    async fn relay(&mut self, conversation: &mut Conversation) -> Attempt {
        let mut attempt =
            Attempt { outcome: TurnOutcome::Cancelled, has_opened: false, has_answered: false };
        let (mut orders, mut unconfirmed) = (self.worker.assignments.clone(), None);
        orders.mark_changed();
        loop {
            let event = tokio::select! {
                biased;
                Ok(()) = orders.changed() => {
                    match self.order_among(&orders.borrow()) {
                        Some(order) if order.is_stopped => conversation.cancel(),
                        Some(order) => order.decisions.iter().for_each(
                            |(id, allow)| conversation.answer_approval(id, *allow)
                        ),
                        None => {}
                    }
                    continue;
                }
                event = conversation.next_event() => event,
            };
            let Some(event) = event else { return attempt };
            attempt.has_answered |= event.is_model_output()
                || event == Event::TurnEnded { outcome: TurnOutcome::Completed };
            let event = match event {
                Event::Conversation { .. } => {
                    (attempt.has_opened, unconfirmed) = (true, Some(event));
                    None
                }
                Event::TurnEnded { outcome } => {
                    attempt.outcome = outcome;
                    None
                }
                Event::ApprovalRequest { ref id, .. }
                    if event.approx_bytes() > limits::APPROVAL_REQUEST_BYTES.max =>
                {
                    conversation.answer_approval(id, false);
                    Some(Event::Notice {
                        text: format!(
                            "a request was denied, as it is too large to show: {}",
                            limits::APPROVAL_REQUEST_BYTES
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
            self.tool_finished.notify_one();
        }
        self.session.apply_event(self.recorder.lease.epoch, &event);
        self.recorder.record(event).await;
    }

    fn order_among<'o>(&self, orders: &'o [Assignment]) -> Option<&'o Assignment> {
        let Lease { session, epoch, .. } = &self.recorder.lease;
        orders.iter().find(|order| order.session == *session && order.turn == *epoch)
    }
}

impl WarmAgent {
    pub fn has_agent(&self) -> bool {
        self.agent.is_some()
    }

    pub async fn close(&mut self) {
        if let Some((conversation, ..)) = self.agent.take() {
            conversation.close().await;
        }
    }
}

impl Drop for OverlayGuard {
    fn drop(&mut self) {
        let _ = launch::release_overlays(&self.0);
    }
}
