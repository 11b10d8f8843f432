//! The session runner, which sends a prompt to an agent and follows the turn to its outcome.
//!
//! A retry here sends the turn's prompt again. A rollover starts a new conversation from a summary
//! of the session, which is called the handover. An engine is an agent CLI or the mock.

use std::time::Duration;

use super::agent::{AgentConfig, RunningAgent, close_if_any};
use super::history::StoredSession;
use super::prompt_notes::PromptNotes;
use super::pump::{EventPump, PumpOptions, PumpResult, TurnCommand, TurnObserver};
use super::recorder::Recorder;
use super::recovery::{NextStep, RecoveryPolicy};
use super::repeats::DEFAULT_MAX_REPEATS;
use crate::agent::{DriverOptions, Engine};
use crate::client::AppContext;
use crate::error::Result;
use crate::history;
use crate::launch::LaunchMode;
use crate::model::budget::{Budget, Spending};
use crate::model::cybo::ModelChoice;
use crate::model::event::{Event, RolloverReason, TurnOutcome};
use crate::model::session::{ApprovalPolicy, ConversationStart};
use crate::sandbox::{LOGIN_HINT, ProtectedFiles, Sandbox};

/// Runs the turns of one conversation, one after the other.
///
/// The runner starts the agent when a turn needs it, and keeps it for the next turn. Dropping the
/// runner ends the agent, and every process that the agent has started.
pub struct Runner {
    app: AppContext,
    /// How to start the agent. `options.resume_id` and `options.spent_usd` are updated after each
    /// attempt, so that a restarted agent continues the same conversation.
    config: AgentConfig,
    stall_timeout: Option<Duration>,
    max_repeats: u32,
    /// The text that notes are matched against, in place of each prompt.
    subject: Option<String>,
    budget: Budget,
    /// What has been spent of the budget, by this runner and before it.
    spent: Spending,
    /// The recorder of the session that the agent's tools act in, if there is one. It is always set
    /// if `stored_session` is. A pipeline's stage sets only this field, as it resumes no history.
    recorder: Option<Recorder>,
    /// The session whose conversation is resumed, and whose history a rollover summarizes. If this
    /// is `None`, the runner never rolls over or falls back to another agent.
    stored_session: Option<StoredSession>,
    agent: Option<RunningAgent>,
    /// An agent that an earlier runner has left running for this session. It is reused only if its
    /// conversation and its launch settings match `config`.
    warm_agent: Option<RunningAgent>,
    /// The files that are put back after each attempt. This field comes after the agents, so that
    /// the files are put back once more when their processes are gone.
    protected_files: Option<ProtectedFiles>,
    /// The outcome of the last turn. It is `None` before the first turn has ended, and if
    /// [`Self::run_turn`] returned `Err`.
    last_outcome: Option<TurnOutcome>,
}

/// How a turn ended.
pub struct TurnReport {
    pub outcome: TurnOutcome,
    /// Whether the model responded to the prompt.
    pub has_output: bool,
    /// Whether any approval request was denied.
    pub was_denied: bool,
    /// Whether the turn failed because the agent was silent for longer than the stall timeout.
    pub has_stalled: bool,
}

impl Runner {
    /// Returns a runner for a conversation that is not part of any session.
    pub fn new(app: &AppContext, config: AgentConfig) -> Self {
        Self {
            app: app.clone(),
            config,
            stall_timeout: None,
            max_repeats: DEFAULT_MAX_REPEATS,
            subject: None,
            budget: Budget::default(),
            spent: Spending::default(),
            recorder: None,
            stored_session: None,
            agent: None,
            warm_agent: None,
            protected_files: None,
            last_outcome: None,
        }
    }

    /// Returns a runner for a turn of a stored session, which works in `app`'s current folder.
    pub fn for_stored_session(
        app: &AppContext,
        stored: StoredSession,
        sandbox: Option<Sandbox>,
        warm_agent: Option<RunningAgent>,
    ) -> Result<Self> {
        let settings = &stored.session.settings;
        let options = DriverOptions {
            working_dir: app.env.cwd()?.to_owned(),
            model: settings.model.clone(),
            approval: settings.approval_policy,
            can_ask_user: settings.approval_policy == ApprovalPolicy::Ask,
            ..DriverOptions::default()
        };
        let config = AgentConfig {
            engine: settings.agent.parse()?,
            persona: stored.persona.clone(),
            options,
            // Waiting longer for the server is useless: the turn's lease would have expired.
            mode: LaunchMode::Unattended { server_timeout: stored.recorder.lease_ttl() },
            sandbox,
        };
        let mut runner = Self::new(app, config).in_session(&stored.recorder);
        runner.set_budget(settings.budget, stored.session.spending());
        Ok(Self { stored_session: Some(stored), warm_agent, ..runner })
    }

    /// Makes the agent's tools, such as `send_file_to_user`, act in the recorder's session. This
    /// does not record the turn's events, which is the observer's job.
    pub fn in_session(mut self, recorder: &Recorder) -> Self {
        self.recorder = Some(recorder.clone());
        self
    }

    /// Makes a turn fail if the agent is silent for this long.
    pub fn with_stall_timeout(mut self, stall_timeout: Duration) -> Self {
        self.stall_timeout = Some(stall_timeout);
        self
    }

    /// Makes a turn fail if the agent makes the same tool call this many times in a row, with the
    /// same result. Zero means no limit.
    pub fn with_max_repeats(mut self, max_repeats: u32) -> Self {
        self.max_repeats = max_repeats;
        self
    }

    /// Matches notes against `subject` unless that is empty, as the prompts are mostly boilerplate.
    pub fn with_subject(mut self, subject: &str) -> Self {
        self.subject = (!subject.is_empty()).then(|| subject.to_owned());
        self
    }

    /// Makes the following turns stop when `budget` is used up. `spent` is what is already gone.
    pub fn set_budget(&mut self, budget: Budget, spent: Spending) {
        self.budget = budget;
        self.spent = spent;
    }

    /// Returns the id by which the conversation can be resumed, and what it has cost in dollars.
    pub fn resume_id_and_cost(&self) -> Option<(&str, f64)> {
        let id = self.config.options.resume_id.as_deref()?;
        Some((id, self.config.options.spent_usd))
    }

    /// Runs one turn, with any retry, fallback and rollover that it needs.
    ///
    /// The last event that `observer` gets is `TurnEnded`. An error means that the agent could not
    /// be started, or that the observer failed.
    pub async fn run_turn(
        &mut self,
        prompt: &str,
        observer: &mut impl TurnObserver,
    ) -> Result<TurnReport> {
        self.last_outcome = None;
        let mut policy = RecoveryPolicy::retry_only();
        let mut handover = String::new();
        if let Some(stored) = &self.stored_session {
            policy = stored.recovery_policy(&self.app);
            handover = self.open_stored_conversation(observer).await?;
        }

        let report = loop {
            if let Some(reason) = self.budget.describe_reached_cap(self.spent) {
                break TurnReport::not_started(TurnOutcome::OverBudget { reason });
            }
            self.config.engine.check_budget(self.budget)?;
            let Some(result) = self.attempt(&handover, prompt, observer).await? else {
                break TurnReport::not_started(TurnOutcome::Cancelled);
            };
            self.report_sandbox_findings(&result, observer).await?;
            let agent_name = self.config.engine.name();
            let step = policy.next_step(agent_name, &result.attempt);
            let notice = Event::Notice { text: format!("{agent_name} {}", result.attempt.outcome) };
            let (reason, engine) = match step {
                NextStep::Finish => break self.final_report(result),
                // The next attempt finds that the agent has exited, and starts a new one.
                NextStep::ReplaceWarmAgent => continue,
                NextStep::RetryResume => {
                    let text = format!("{agent_name} {}; trying again", result.attempt.outcome);
                    observer.on_event(&Event::Notice { text }).await?;
                    close_if_any(self.agent.take()).await;
                    continue;
                }
                NextStep::RollOver(reason) => (reason, self.config.engine),
                NextStep::FallBackTo(fallback) => (RolloverReason::UsageLimit, fallback.parse()?),
            };
            observer.on_event(&notice).await?;
            handover = self.roll_over(reason, engine, observer).await?;
        };
        if self.config.mode == LaunchMode::Interactive {
            // Until the next turn, any change to these files is the user's own.
            self.protected_files = None;
        }
        observer.on_event(&Event::TurnEnded { outcome: report.outcome.clone() }).await?;
        self.last_outcome = Some(report.outcome.clone());
        Ok(report)
    }

    /// Starts the agent unless it is running. [`Self::run_turn`] does this by itself, but calling
    /// it earlier lets the agent start while the user types.
    pub async fn start_agent(&mut self) -> Result<()> {
        self.agent.take_if(|agent| !agent.conversation.is_open());
        if self.agent.is_some() {
            return Ok(());
        }
        // The agent has kept no record of an ephemeral conversation.
        if self.config.options.ephemeral {
            self.forget_conversation();
        }
        self.config.options.remaining_budget_usd =
            self.budget.max_cost_usd.map(|cap| cap - self.spent.cost_usd);
        let lease = self.recorder.as_ref().map(Recorder::lease);
        let warm_agent = self.warm_agent.take();
        let agent =
            RunningAgent::reuse_or_start(&self.app, &self.config, self.budget, lease, warm_agent)
                .await?;
        if let Some(recorder) = &self.recorder
            && self.config.engine != Engine::Mock
        {
            // The agent's tools need the session to exist in the store. A failure is ignored here,
            // because each tool call then reports its own error.
            let _ = recorder.wait_until_open().await;
        }
        self.agent = Some(agent);
        Ok(())
    }

    /// Ends the agent, so that the next turn begins a fresh conversation.
    pub async fn clear_conversation(&mut self) {
        close_if_any(self.agent.take()).await;
        self.protected_files = None;
        self.forget_conversation();
    }

    /// Gives the agent a moment to save its conversation and exit, and then ends it.
    pub async fn close(self) {
        close_if_any(self.agent).await;
        close_if_any(self.warm_agent).await;
    }

    /// Returns the agent if it should be kept warm for the next turn, and otherwise closes it.
    pub async fn into_warm_agent(mut self) -> Option<RunningAgent> {
        // After a usage limit or a missing login, the user may switch accounts, and an agent reads
        // its login only when it starts. A cancelled turn has to leave nothing running.
        let can_continue =
            matches!(self.last_outcome, Some(TurnOutcome::Completed | TurnOutcome::Failed { .. }));
        let agent = self.agent.take_if(|agent| can_continue && agent.is_worth_keeping());
        self.close().await;
        let agent = agent?;
        agent.revoke_socket_access();
        Some(agent)
    }

    /// Chooses between resuming the stored session's conversation and starting a fresh one.
    /// Returns the handover, which is empty unless there is a rollover.
    async fn open_stored_conversation(
        &mut self,
        observer: &mut impl TurnObserver,
    ) -> Result<String> {
        let Some(stored) = &self.stored_session else { return Ok(String::new()) };
        match stored.conversation_start() {
            ConversationStart::Fresh => Ok(String::new()),
            ConversationStart::Resume(id) => {
                self.config.options.resume_id = Some(id);
                self.config.options.spent_usd = stored.conversation_cost_usd();
                Ok(String::new())
            }
            ConversationStart::RollOver(reason) => {
                self.roll_over(reason, self.config.engine, observer).await
            }
        }
    }

    /// Switches to a fresh conversation with `engine`, and returns the handover.
    async fn roll_over(
        &mut self,
        reason: RolloverReason,
        engine: Engine,
        observer: &mut impl TurnObserver,
    ) -> Result<String> {
        let last_conversation_id = self.config.options.resume_id.clone();
        let last_engine = self.config.engine;
        self.clear_conversation().await;
        if engine != last_engine {
            // A model belongs to one agent, so the new agent uses its own default.
            self.config.options.model = ModelChoice::default();
            self.config.engine = engine;
        }
        observer.on_event(&Event::Rollover { reason, agent: engine.name().to_owned() }).await?;

        let Some(stored) = &self.stored_session else { return Ok(String::new()) };
        let last_conversation = last_conversation_id.map(|id| (last_engine.name(), id));
        let handover = stored.read_handover(&self.app, engine, last_conversation).await?;
        if let Some(text) = handover.notice {
            observer.on_event(&Event::Notice { text }).await?;
        }
        Ok(handover.text)
    }

    /// Returns the notes to add to `prompt`.
    async fn find_notes(&self, prompt: &str) -> PromptNotes {
        // After an agent's own command, the notes would be taken as that command's arguments.
        let is_command = prompt.trim_start().starts_with(['/', '$']);
        if is_command || self.config.mode == LaunchMode::Bare {
            return PromptNotes::default();
        }
        let Some(agent) = &self.agent else { return PromptNotes::default() };
        let Some(briefed) = agent.briefed_notes() else { return PromptNotes::default() };
        let subject = self.subject.as_deref().unwrap_or(prompt);
        PromptNotes::find(&self.app, subject, agent.conversation_id.as_deref(), briefed).await
    }

    /// Returns the function that tells the history of a new conversation of the recorded session.
    fn history_linker(&self) -> Box<dyn Fn(&str)> {
        let Some(recorder) = &self.recorder else {
            return Box::new(|_| {});
        };
        let Engine::Agent(agent) = self.config.engine else {
            return Box::new(|_| {});
        };
        let app = self.app.clone();
        let session = recorder.lease().session.clone();
        let is_run = recorder.is_pipeline();
        let known_id = self.agent.as_ref().and_then(|agent| agent.conversation_id.clone());
        Box::new(move |id| {
            if known_id.as_deref() != Some(id) {
                // Without this link the conversation is still found, only not under its session.
                let _ = history::link_to_session(&app, agent.name, id, &session, is_run);
            }
        })
    }

    /// Sends the prompt once, and follows the agent until it ends its turn. Returns `None` if the
    /// turn was cancelled before the agent had started.
    async fn attempt(
        &mut self,
        handover: &str,
        prompt: &str,
        observer: &mut impl TurnObserver,
    ) -> Result<Option<PumpResult>> {
        // An agent does not save an ephemeral conversation, so a retry could not resume it.
        let is_resumable = !self.config.options.ephemeral;
        observer.before_launch(self.config.engine.name()).await;
        tokio::select! {
            biased;
            () = wait_for_cancel(observer) => return Ok(None),
            started = self.start_agent() => started?,
        };
        // Starting an agent may add our MCP server to its settings, so they are saved only now.
        if let Some(sandbox) = &self.config.sandbox
            && let Engine::Agent(agent) = self.config.engine
            && self.protected_files.is_none()
        {
            self.protected_files = Some(sandbox.protect(Some(agent))?);
        }
        let notes = self.find_notes(prompt).await;
        if !notes.text.is_empty() {
            let text = format!("Notes added to the prompt: {}", notes.notes);
            observer.on_event(&Event::Notice { text }).await?;
        }
        let options = PumpOptions {
            stall_timeout: self.stall_timeout,
            max_repeats: self.max_repeats,
            budget: self.budget,
            spent: self.spent,
            stores_approvals: self.stored_session.is_some(),
            sandbox: self.config.sandbox.clone(),
            on_conversation: self.history_linker(),
        };
        let Some(agent) = &mut self.agent else { return Ok(None) };

        let was_resumed = is_resumable && agent.conversation_id.is_some();
        agent.conversation.start_turn(handover.to_owned(), prompt, &notes.text)?;
        let result =
            EventPump::new(&mut agent.conversation, observer, options, was_resumed).run().await?;

        if let Some(id) = result.conversation_id.as_ref().or(agent.conversation_id.as_ref()) {
            notes.mark_as_sent(&self.app, id);
        }
        if let Some(id) = &result.conversation_id {
            agent.conversation_id = Some(id.clone());
            self.config.options.resume_id = Some(id.clone());
        }
        self.config.options.spent_usd += result.spent.cost_usd;
        self.spent += result.spent;
        if result.has_stalled {
            self.agent = None;
        }
        Ok(Some(result))
    }

    /// Puts the protected files back after an attempt, and tells `observer` of those, and of what
    /// the sandbox has denied.
    async fn report_sandbox_findings(
        &mut self,
        result: &PumpResult,
        observer: &mut impl TurnObserver,
    ) -> Result<()> {
        let Some(sandbox) = &self.config.sandbox else { return Ok(()) };
        if let Some(protected_files) = &mut self.protected_files {
            protected_files.restore()?;
        }
        let mut notices = sandbox.take_notices();
        let lacks_login = matches!(result.attempt.outcome, TurnOutcome::NotSignedIn { .. });
        if lacks_login && sandbox.is_enforced() {
            notices.push(LOGIN_HINT.to_owned());
        }
        for text in notices {
            observer.on_event(&Event::Notice { text }).await?;
        }
        Ok(())
    }

    /// Returns the report of a turn whose last attempt had this result.
    fn final_report(&self, result: PumpResult) -> TurnReport {
        // The next turn of a stored session reads this from the outcome, to decide on a rollover.
        let is_rejection = self.stored_session.is_some() && result.attempt.was_rejected();
        let mut outcome = result.attempt.outcome;
        if let TurnOutcome::Failed { was_rejected, .. } = &mut outcome {
            *was_rejected = is_rejection;
        }
        TurnReport {
            outcome,
            has_output: result.attempt.has_output,
            was_denied: result.was_denied,
            has_stalled: result.has_stalled,
        }
    }

    fn forget_conversation(&mut self) {
        self.config.options.resume_id = None;
        self.config.options.spent_usd = 0.0;
    }
}

/// Waits until the observer cancels the turn. Other commands are dropped: they answer approval
/// requests, and the agent has not made any in this attempt yet.
async fn wait_for_cancel(observer: &mut impl TurnObserver) {
    while observer.next_command().await != TurnCommand::Cancel {}
}

impl TurnReport {
    /// Returns the report of a turn that ended before its agent got the prompt.
    fn not_started(outcome: TurnOutcome) -> Self {
        Self { outcome, has_output: false, was_denied: false, has_stalled: false }
    }
}
