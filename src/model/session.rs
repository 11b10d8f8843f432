//! Defines a session, which is a stored log of turns with an agent, and derives its state from its
//! events.
//!
//! Over time, a session may use several of its agent's own conversations. A rollover replaces the
//! current one with a new conversation that starts from a summary.
//!
//! `serde(rename)` keeps the JSON keys that are used in stored data and JSON output.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::approval::{PendingApproval, Reply, StandingApproval};
use super::budget::{Budget, Spending};
use super::cybo::ModelChoice;
use super::event::{Event, RolloverReason, TokenUsage, TurnOutcome};
use super::ids::{LeaseKey, SessionId, WorkerId};
use super::name::Name;
use super::pipeline_trace::PipelineTrace;
use super::run_handle::RunHandle;
use super::sandbox::SandboxSettings;
use super::text;
use super::worker::WorkerInfo;
use crate::error::{Error, Result};

const MAX_TITLE_CHARS: usize = 80;
/// The assumed size of a token, for estimating the context use of agents that report no count.
pub const BYTES_PER_TOKEN: u64 = 4;

/// The current state of a session. [`Session::apply_event`] updates it for each stored event.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: SessionId,
    pub kind: SessionKind,
    pub title: String,
    pub status: SessionStatus,
    /// The session whose agent has started this one, if an agent did.
    #[serde(default)]
    pub parent: Option<SessionId>,
    #[serde(flatten)]
    pub settings: SessionSettings,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// A number that the store increases whenever the session changes, unless the change is only to
    /// the counters and the time that every event updates.
    #[serde(default)]
    pub revision: u64,
    /// The number of turns that have been sent, including those that have not run yet.
    #[serde(rename = "turns")]
    pub turn_count: u32,
    /// The number of the turn that is running, or else of the next one in the queue.
    pub current_turn: Option<u32>,

    /// The outcome of the last turn that ended.
    pub outcome: Option<TurnOutcome>,
    /// The number of stored events, which is also the number of the last event.
    #[serde(rename = "events")]
    pub event_count: u64,
    /// The folder in which the agent last worked. It differs from [`SessionSettings::folder`] if
    /// the session has a worktree.
    pub work_folder: Option<String>,
    /// The id of the workspace in which the agent last worked.
    pub workspace: Option<String>,
    /// The commit with which the session's changes are compared. In a repository that had no
    /// commit, it is the id of the empty tree.
    #[serde(default)]
    pub base_commit: Option<String>,
    /// The commit that was checked out at the end of the last turn. It is `None` during a turn, and
    /// after a turn that could not store its final diff.
    #[serde(default)]
    pub head_commit: Option<String>,
    /// What the sandbox enforced in the last turn, in sentences. It is `None` if that turn needed
    /// no sandbox.
    #[serde(default)]
    pub sandbox_status: Option<String>,
    /// The approval requests that are waiting for the user.
    pub approvals: Vec<PendingApproval>,
    /// Whether the user allowed each request that was decided in the running turn, by request id.
    pub decisions: BTreeMap<String, bool>,
    /// What the user has said along with some of those decisions.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replies: BTreeMap<String, Reply>,
    /// The kinds of request that the user has allowed for the rest of the session.
    #[serde(default)]
    pub standing_approvals: Vec<StandingApproval>,
    /// The agent's own conversation, once the agent has reported its id.
    pub conversation: Option<NativeConversation>,
    /// The total cost of all turns, or `None` if no agent has reported a cost.
    pub cost_usd: Option<f64>,
    /// The total of the input and output tokens that agents have reported in all turns.
    #[serde(default, rename = "tokens")]
    pub token_count: u64,
    /// The path through the stages, if the session records a pipeline run.
    #[serde(rename = "route")]
    pub pipeline_trace: Option<PipelineTrace>,
    /// The number of queued prompts that wait for the user to let them run, because the turn before
    /// them did not complete. `TurnQueue` calls these turns paused.
    #[serde(default)]
    pub held_turns: u32,
    /// The previous settings, if the current turn has changed them. They are restored if that turn
    /// is cancelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "plan_before_turn")]
    pub settings_before_turn: Option<Box<SessionSettings>>,
    /// The size of the last prompt. An agent reports a conversation's id only after the first
    /// prompt, so the size is kept here until it can be counted towards that conversation.
    #[serde(default)]
    pub last_prompt_bytes: u64,
}

/// The kind of process that runs a session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SessionKind {
    /// A worker runs the session, one turn at a time.
    Worker,
    /// The user has started an agent, and that agent's MCP server records the session.
    Launch,
    /// A pipeline run records the session.
    Pipeline,
}

/// What a session is doing at present.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SessionStatus {
    /// A turn is waiting for its worker.
    Queued,
    Running,
    /// An approval request or a held prompt is waiting for the user.
    Waiting,
    /// No turn is running or queued, and another can be sent.
    Idle,
    /// The session is over. It did not belong to a worker, so no turn can follow.
    Ended,
}

/// The settings with which a session's next turn will run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionSettings {
    pub agent: String,
    #[serde(flatten)]
    pub model: ModelChoice,
    pub worker: Option<WorkerInfo>,
    /// The folder to work in, as an absolute path on the machine that runs the session.
    pub folder: String,
    pub role: Option<Name>,
    /// The saved persona that the agent takes on, if any.
    pub cybo: Option<Name>,
    /// Whether the agent works in a Git worktree of its own instead of in `folder` itself.
    pub has_worktree: bool,
    #[serde(rename = "approve")]
    pub approval_policy: ApprovalPolicy,
    /// The agents that take over, in this order, when an agent reaches its usage limit.
    pub fallbacks: Vec<String>,
    /// The number of context tokens at which the conversation rolls over to a new one.
    pub context_limit: Option<u64>,
    /// The caps on what all the session's turns may spend together.
    #[serde(flatten)]
    pub budget: Budget,
    /// The user's changes to the sandbox, which applies if all tool calls are approved.
    #[serde(default)]
    pub sandbox: SandboxSettings,
}

// Whether an agent's approval requests go to the user (`Ask`) or are all allowed (`AllowAll`). This
// is not a doc comment, because clap could show a doc comment to users.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    ValueEnum,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ApprovalPolicy {
    #[default]
    Ask,
    #[value(name = "all")]
    #[serde(rename = "all")]
    #[strum(serialize = "all")]
    AllowAll,
}

/// An agent's own conversation. Only the same agent can resume it, and only on the worker and in
/// the folder where it began.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NativeConversation {
    /// The id that the agent gave the conversation.
    pub id: String,
    pub agent: String,
    /// The id of the worker on which the conversation began.
    pub worker: Option<WorkerId>,
    pub folder: String,
    /// The number of tokens in the context, as the agent last reported it.
    pub context_used: Option<u64>,
    /// The size of the context window in tokens, as the agent last reported it.
    pub context_size: Option<u64>,
    /// The approximate total size of the conversation's events.
    pub bytes: u64,
    pub cost_usd: f64,
}

/// An event, with the position and the time at which it was stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredEvent {
    /// The event's position in its session. Numbers start at 1 and have no gaps, and readers use
    /// them as a cursor.
    pub number: u64,
    pub turn: u32,
    pub time: Timestamp,
    #[serde(flatten)]
    pub event: Event,
}

/// The right to write the events of one turn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub session: SessionId,
    /// A secret that identifies the holder, which is the process that runs the turn. The holder
    /// generates the key, and it is never displayed.
    pub key: LeaseKey,
}

/// The conversation in which a turn runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConversationStart {
    /// The turn starts the session's first conversation.
    Fresh,
    /// The turn resumes the agent's conversation with this id.
    Resume(String),
    /// The turn starts a new conversation from a summary of the earlier turns.
    RollOver(RolloverReason),
}

impl Session {
    /// Creates an idle session that has no turns or events.
    pub fn new(
        id: SessionId,
        kind: SessionKind,
        title: String,
        settings: SessionSettings,
        now: Timestamp,
    ) -> Self {
        Self {
            id,
            kind,
            title,
            status: SessionStatus::Idle,
            settings,
            created_at: now,
            updated_at: now,
            revision: 0,
            turn_count: 0,
            current_turn: None,
            parent: None,
            base_commit: None,
            head_commit: None,
            sandbox_status: None,
            outcome: None,
            event_count: 0,
            work_folder: None,
            workspace: None,
            approvals: Vec::new(),
            decisions: BTreeMap::new(),
            replies: BTreeMap::new(),
            standing_approvals: Vec::new(),
            conversation: None,
            cost_usd: None,
            token_count: 0,
            pipeline_trace: None,
            held_turns: 0,
            settings_before_turn: None,
            last_prompt_bytes: 0,
        }
    }

    /// Returns where the session's pipeline run is, if it has one that has said so.
    pub fn run_handle(&self) -> Option<&RunHandle> {
        self.pipeline_trace.as_ref()?.run.as_ref()
    }

    /// Updates the session for its next event.
    pub fn apply_event(&mut self, event: &Event) {
        self.event_count += 1;
        if let Some(conversation) = &mut self.conversation {
            conversation.bytes += event.approx_bytes() as u64;
        }
        match event {
            Event::Conversation { id } => self.track_conversation(id),
            Event::Tokens(usage) => self.apply_token_usage(usage),
            Event::ApprovalRequest { id, tool, input } => {
                self.approvals.push(PendingApproval {
                    id: id.clone(),
                    tool: tool.clone(),
                    input: input.clone(),
                });
            }
            Event::Decision { id, is_allowed, reply, .. } => {
                self.approvals.retain(|approval| approval.id != *id);
                self.decisions.insert(id.clone(), *is_allowed);
                if !reply.is_empty() {
                    self.replies.insert(id.clone(), reply.clone());
                }
            }
            Event::Rollover { agent, .. } => {
                self.approvals.clear();
                self.settings.switch_agent(agent);
            }
            Event::TurnEnded { outcome } => self.apply_turn_end(outcome),
            Event::Pipeline { stages, run } => {
                let trace = self.pipeline_trace.get_or_insert_default();
                trace.add_stages(stages);
                trace.run.clone_from(run);
            }
            Event::Stage { name, state, .. } => {
                if let Some(trace) = &mut self.pipeline_trace {
                    trace.record(name, *state);
                }
            }
            Event::Prompt { text } => self.last_prompt_bytes = text.len() as u64,
            Event::TurnStarted { .. }
            | Event::File { .. }
            | Event::Text { .. }
            | Event::Thinking { .. }
            | Event::ToolCall { .. }
            | Event::ToolResult { .. }
            | Event::Notice { .. }
            | Event::Report { .. }
            | Event::Unknown(_) => {}
        }
    }

    /// Makes the conversation with this id the current one, unless it already is.
    fn track_conversation(&mut self, id: &str) {
        if self.conversation.as_ref().is_some_and(|conversation| conversation.id == id) {
            return;
        }
        self.conversation = Some(NativeConversation {
            id: id.to_owned(),
            agent: self.settings.agent.clone(),
            worker: self.settings.worker_id().cloned(),
            folder: self.settings.folder.clone(),
            context_used: None,
            context_size: None,
            bytes: self.last_prompt_bytes,
            cost_usd: 0.0,
        });
    }

    /// Returns what all the session's turns have spent.
    pub fn spending(&self) -> Spending {
        Spending { cost_usd: self.cost_usd.unwrap_or(0.0), tokens: self.token_count }
    }

    fn apply_token_usage(&mut self, usage: &TokenUsage) {
        self.token_count = self.token_count.saturating_add(Spending::from(*usage).tokens);
        if let Some(cost) = usage.cost_usd {
            let total = self.cost_usd.map_or(cost, |earlier_cost| earlier_cost + cost);
            self.cost_usd = Some(total);
        }
        if let Some(conversation) = &mut self.conversation {
            conversation.cost_usd += usage.cost_usd.unwrap_or(0.0);
            conversation.context_used = usage.context_used.or(conversation.context_used);
            conversation.context_size = usage.context_size.or(conversation.context_size);
        }
    }

    fn apply_turn_end(&mut self, outcome: &TurnOutcome) {
        self.approvals.clear();
        self.decisions.clear();
        self.replies.clear();
        let previous_settings = self.settings_before_turn.take();
        if let Some(previous_settings) = previous_settings
            && *outcome == TurnOutcome::Cancelled
        {
            self.settings = *previous_settings;
        }
        self.outcome = Some(outcome.clone());
    }

    /// Returns the standing approval that would cover `request` on this worker and in this folder.
    pub fn standing_approval_for(&self, request: &PendingApproval) -> Option<StandingApproval> {
        let StandingApproval { name, digest } = request.standing_approval()?;
        let worker = self.settings.worker_id().map_or("", WorkerId::as_str);
        Some(StandingApproval {
            name,
            digest: super::text::digest([&digest, worker, &self.settings.folder]),
        })
    }

    /// Decides whether turn number `turn` resumes the agent's conversation or starts a new one.
    ///
    /// If the session has no context limit of its own, the conversation counts as full when it
    /// uses `rollover_percent` of the agent's context window.
    pub fn conversation_start(&self, turn: u32, rollover_percent: u64) -> ConversationStart {
        let Some(conversation) = &self.conversation else {
            if turn == 1 {
                return ConversationStart::Fresh;
            }
            return ConversationStart::RollOver(RolloverReason::CannotResume);
        };
        if conversation.agent != self.settings.agent {
            return ConversationStart::RollOver(RolloverReason::AgentChanged);
        }
        if conversation.worker.as_ref() != self.settings.worker_id() {
            return ConversationStart::RollOver(RolloverReason::WorkerChanged);
        }
        if conversation.folder != self.settings.folder {
            return ConversationStart::RollOver(RolloverReason::CannotResume);
        }

        let default_limit =
            conversation.context_size.map(|size| size.saturating_mul(rollover_percent) / 100);
        if let Some(limit) = self.settings.context_limit.or(default_limit)
            && conversation.context_tokens() >= limit
        {
            return ConversationStart::RollOver(RolloverReason::ContextFull);
        }
        ConversationStart::Resume(conversation.id.clone())
    }

    /// Describes the held prompts, as in `2 prompts are held, as the turn before them failed: …`.
    /// Returns `None` if no prompt is held.
    pub fn describe_held(&self) -> Option<String> {
        let outcome = self.outcome.as_ref()?;
        match self.held_turns {
            0 => None,
            1 => Some(format!("1 prompt is held, as the turn before it {outcome}")),
            count => Some(format!("{count} prompts are held, as the turn before them {outcome}")),
        }
    }

    /// Returns the outcome of the last turn, except for a [`SessionKind::Launch`] session. Nothing
    /// reliably reports when a launched agent exits, so an interrupted turn there does not mean a
    /// failure.
    pub fn known_outcome(&self) -> Option<&TurnOutcome> {
        if self.kind == SessionKind::Launch {
            return None;
        }
        self.outcome.as_ref()
    }

    /// Returns a short label for the session's status. If the session is idle or has ended, and its
    /// last turn did not complete, the label says what went wrong instead.
    pub fn status_label(&self) -> &'static str {
        match (self.status, self.known_outcome()) {
            (SessionStatus::Queued, _) => "queued",
            (SessionStatus::Running, _) => "running",
            (SessionStatus::Waiting, _) => "needs you",
            (SessionStatus::Idle, None | Some(TurnOutcome::Completed)) => "idle",
            (SessionStatus::Ended, None) => "ended",
            (SessionStatus::Ended, Some(TurnOutcome::Completed)) => "completed",
            (_, Some(TurnOutcome::Failed { .. } | TurnOutcome::Unknown(_))) => "failed",
            (_, Some(TurnOutcome::Paused { .. })) => "paused",
            (_, Some(TurnOutcome::Unresolved { .. })) => "unresolved",
            (_, Some(TurnOutcome::Cancelled)) => "stopped",
            (_, Some(TurnOutcome::Interrupted)) => "interrupted",
            (_, Some(TurnOutcome::UsageLimited { .. })) => "usage limit",
            (_, Some(TurnOutcome::OverBudget { .. })) => "budget spent",
            (_, Some(TurnOutcome::NotSignedIn { .. })) => "not signed in",
        }
    }
}

impl SessionSettings {
    /// Returns the name of the session's worker, or an empty text if it has none.
    pub fn worker_name(&self) -> &str {
        self.worker.as_ref().map_or("", |worker| &worker.name)
    }

    /// Returns the id of the session's worker, if it has one.
    pub fn worker_id(&self) -> Option<&WorkerId> {
        self.worker.as_ref().map(|worker| &worker.id)
    }

    /// Switches to `agent`. A model choice is specific to one agent, so a different agent starts
    /// with its own default model.
    pub fn switch_agent(&mut self, agent: &str) {
        if self.agent != agent {
            self.agent = agent.to_owned();
            self.model = ModelChoice::default();
        }
    }
}

impl SessionKind {
    /// Returns the kind's name, as it is serialized.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Lease {
    /// The default time for which a lease stays valid without being renewed.
    pub const DEFAULT_TTL: Duration = Duration::from_secs(60);
}

impl NativeConversation {
    /// Returns the number of tokens in the context: the agent's own count if it has reported one,
    /// and otherwise an estimate from the size of the events.
    pub fn context_tokens(&self) -> u64 {
        self.context_used.unwrap_or(self.bytes / BYTES_PER_TOKEN)
    }
}

impl SessionStatus {
    /// Returns whether the session has a turn that has not ended.
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Queued | Self::Running | Self::Waiting)
    }
}

/// Returns the name of the Git branch for a session's worktree.
pub fn branch_name(session_id: &SessionId) -> String {
    format!("cyborgy/{session_id}")
}

/// Checks that `commit`, if there is one, is a Git object id. It is passed to Git as an argument.
pub fn validate_commit(commit: Option<&str>) -> Result<()> {
    if !commit.is_none_or(is_object_id) {
        return Err(Error::invalid("a commit has to be given by its full id"));
    }
    Ok(())
}

/// Returns whether `text` has the form of a Git object id, which is a SHA-1 or SHA-256 digest.
pub fn is_object_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns the start of `prompt`, on one line, for use as a session's title.
pub fn title_from_prompt(prompt: &str) -> String {
    let start = text::truncate(prompt.trim(), MAX_TITLE_CHARS);
    text::one_line(&start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversation_is_resumed_until_it_is_full_or_the_agent_changes() {
        let settings = SessionSettings { agent: "claude".to_owned(), ..SessionSettings::default() };
        let mut session = Session::new(
            SessionId::for_key(""),
            SessionKind::Worker,
            String::new(),
            settings,
            Timestamp::UNIX_EPOCH,
        );
        let resume = ConversationStart::Resume("a".to_owned());
        let context_full = ConversationStart::RollOver(RolloverReason::ContextFull);

        // The agent has not reported a conversation yet.
        assert_eq!(session.conversation_start(1, 80), ConversationStart::Fresh);
        assert_eq!(
            session.conversation_start(2, 80),
            ConversationStart::RollOver(RolloverReason::CannotResume)
        );

        // Without a token count from the agent, the size of the events is used.
        session.apply_event(&Event::Conversation { id: "a".to_owned() });
        session.apply_event(&Event::Text { text: "x".repeat(400) });
        assert_eq!(session.conversation_start(2, 80), resume);
        session.settings.context_limit = Some(100);
        assert_eq!(session.conversation_start(2, 80), context_full, "by the estimate");

        // The agent's own count is kept when it reports the same conversation again.
        session.settings.context_limit = None;
        let usage =
            TokenUsage { context_used: Some(80), context_size: Some(100), ..TokenUsage::default() };
        session.apply_event(&Event::Tokens(usage));
        session.apply_event(&Event::Conversation { id: "a".to_owned() });
        assert_eq!(session.conversation_start(2, 81), resume);
        assert_eq!(session.conversation_start(2, 80), context_full);

        session.settings.switch_agent("codex");
        assert_eq!(
            session.conversation_start(2, 80),
            ConversationStart::RollOver(RolloverReason::AgentChanged)
        );
    }
}
