//! A session: a conversation in the store, and what its events add up to.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cybo::ModelChoice;
use super::event::{Event, RolloverReason, TurnOutcome};
use super::name::Name;
use super::pipeline_trace::PipelineTrace;
use super::text;
use super::worker::WorkerInfo;
use crate::error::{Error, Result};

const TITLE_CHARS: usize = 80;
/// For agents that report no count.
pub const BYTES_PER_TOKEN: u64 = 4;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    pub kind: SessionKind,
    pub title: String,
    pub status: SessionStatus,
    #[serde(flatten)]
    pub settings: SessionSettings,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// How many were sent.
    #[serde(rename = "turns")]
    pub turn_count: u32,
    /// The one that runs, or is next.
    pub current_turn: Option<u32>,
    /// The last turn that had no prompt. How that ends is no outcome of the conversation.
    #[serde(rename = "chore")]
    pub maintenance_turn: Option<u32>,
    /// Of the last turn that ended.
    pub outcome: Option<TurnOutcome>,
    /// The number of its last event.
    #[serde(rename = "events")]
    pub event_count: u64,
    /// Where its agent last worked, which for a worktree is not `folder`.
    pub work_folder: Option<String>,
    pub workspace: Option<String>,
    /// The requests that wait for the user.
    pub approvals: Vec<PendingApproval>,
    /// What the user has allowed, or not, in the turn that runs.
    pub decisions: BTreeMap<String, bool>,
    pub conversation: Option<NativeConversation>,
    pub cost_usd: Option<f64>,
    /// Of a pipeline.
    #[serde(rename = "route")]
    pub pipeline_trace: Option<PipelineTrace>,
    /// How many prompts wait for the user, as the turn before them did not complete.
    #[serde(default)]
    pub held_turns: u32,
    /// The plan to return to if the current turn, which has changed it, is cancelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "plan_before_turn")]
    pub settings_before_turn: Option<Box<SessionSettings>>,
    /// A conversation is named only after its first prompt, which counts towards its size.
    last_prompt_bytes: u64,
}

/// Who runs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionKind {
    Worker,
    /// The MCP server of an agent that the user has started.
    Launch,
    Pipeline,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionStatus {
    /// A turn waits for its worker.
    Queued,
    Running,
    /// A request waits for the user, or prompts that are held do.
    Waiting,
    Idle,
    /// It was no worker's, so no turn can follow.
    Ended,
}

/// How the next turn is to run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionSettings {
    pub agent: String,
    #[serde(flatten)]
    pub model: ModelChoice,
    pub worker: Option<WorkerInfo>,
    /// An absolute path on that machine.
    pub folder: String,
    pub role: Option<Name>,
    pub cybo: Option<Name>,
    pub has_worktree: bool,
    #[serde(rename = "approve")]
    pub approval_policy: ApprovalPolicy,
    /// The agents that take over at a usage limit, in this order.
    pub fallbacks: Vec<String>,
    /// In tokens.
    pub context_limit: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalPolicy {
    #[default]
    Ask,
    All,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingApproval {
    pub id: String,
    pub tool: String,
    pub input: Value,
}

/// The agent's own conversation, which only that agent can resume, and only where it began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NativeConversation {
    pub id: String,
    pub agent: String,
    pub worker: Option<String>,
    pub folder: String,
    pub context_used: Option<u64>,
    pub context_size: Option<u64>,
    /// The size of its events.
    pub bytes: u64,
    pub cost_usd: f64,
}

/// An event as it is stored. `number` counts from 1 with no gap, and is the cursor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredEvent {
    pub number: u64,
    pub turn: u32,
    pub time: Timestamp,
    #[serde(flatten)]
    pub event: Event,
}

/// The right to write one turn.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    pub session: String,
    /// The turn's number.
    pub epoch: u32,
    /// Minted by the holder, and shown to nobody.
    pub key: String,
}

/// What a worker is to do in a turn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TurnTask {
    Prompt(String),
    RemoveWorktree { force: bool },
}

/// How a turn begins.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConversationStart {
    Fresh,
    Resume(String),
    RollOver(RolloverReason),
}

impl Session {
    pub fn new(
        id: String,
        kind: SessionKind,
        title: String,
        plan: SessionSettings,
        now: Timestamp,
    ) -> Self {
        Self {
            id,
            kind,
            title,
            status: SessionStatus::Idle,
            settings: plan,
            created_at: now,
            updated_at: now,
            turn_count: 0,
            current_turn: None,
            maintenance_turn: None,
            outcome: None,
            event_count: 0,
            work_folder: None,
            workspace: None,
            approvals: Vec::new(),
            decisions: BTreeMap::new(),
            conversation: None,
            cost_usd: None,
            pipeline_trace: None,
            held_turns: 0,
            settings_before_turn: None,
            last_prompt_bytes: 0,
        }
    }

    /// Takes in its next event.
    pub fn apply_event(&mut self, turn: u32, event: &Event) {
        self.event_count += 1;
        self.conversation.iter_mut().for_each(|native| native.bytes += event.approx_bytes() as u64);
        match event {
            Event::Conversation { id } => self.converse(id),
            Event::Tokens(tokens) => {
                self.cost_usd =
                    self.cost_usd.into_iter().chain(tokens.cost_usd).reduce(|sum, cost| sum + cost);
                if let Some(native) = &mut self.conversation {
                    native.cost_usd += tokens.cost_usd.unwrap_or(0.0);
                    native.context_used = tokens.context_used.or(native.context_used);
                    native.context_size = tokens.context_size.or(native.context_size);
                }
            }
            Event::ApprovalRequest { id, tool, input } => {
                self.approvals.push(PendingApproval {
                    id: id.clone(),
                    tool: tool.clone(),
                    input: input.clone(),
                });
            }
            Event::Decision { id, is_allowed } => {
                self.approvals.retain(|request| request.id != *id);
                self.decisions.insert(id.clone(), *is_allowed);
            }
            Event::Rollover { agent, .. } => {
                self.approvals.clear();
                self.settings.switch_agent(agent);
            }
            Event::TurnEnded { outcome } => {
                self.approvals.clear();
                self.decisions.clear();
                if let Some(before) = self.settings_before_turn.take()
                    && *outcome == TurnOutcome::Cancelled
                {
                    self.settings = *before;
                }
                if self.maintenance_turn != Some(turn) {
                    self.outcome = Some(outcome.clone());
                }
            }
            Event::Pipeline { stages } => self.pipeline_trace = Some(PipelineTrace::new(stages)),
            Event::Stage { name, state, .. } => {
                self.pipeline_trace.iter_mut().for_each(|route| route.record(name, *state))
            }
            Event::Prompt { text } => self.last_prompt_bytes = text.len() as u64,
            Event::TurnStarted { .. }
            | Event::File { .. }
            | Event::Text { .. }
            | Event::Thinking { .. }
            | Event::ToolCall { .. }
            | Event::ToolResult { .. }
            | Event::Notice { .. } => {}
        }
    }

    /// `percent` is the share of an agent's window that counts as full, where the session names no limit.
    pub fn conversation_start(&self, turn: u32, percent: u64) -> ConversationStart {
        let Some(native) = &self.conversation else {
            return if turn == 1 {
                ConversationStart::Fresh
            } else {
                ConversationStart::RollOver(RolloverReason::CannotResume)
            };
        };
        let limit = self
            .settings
            .context_limit
            .or(native.context_size.map(|size| size.saturating_mul(percent) / 100));
        ConversationStart::RollOver(if native.agent != self.settings.agent {
            RolloverReason::AgentChanged
        } else if native.worker.as_deref() != self.settings.worker_id() {
            RolloverReason::WorkerChanged
        } else if native.folder != self.settings.folder {
            RolloverReason::CannotResume
        } else if limit.is_some_and(|limit| native.context_tokens() >= limit) {
            RolloverReason::ContextFull
        } else {
            return ConversationStart::Resume(native.id.clone());
        })
    }

    /// Describes the prompts that are held, as in `2 prompts are held, as the turn before them failed: …`.
    pub fn describe_held(&self) -> Option<String> {
        let outcome = self.outcome.as_ref().filter(|_| self.held_turns > 0)?;
        Some(match self.held_turns {
            1 => format!("1 prompt is held, as the turn before it {outcome}"),
            count => format!("{count} prompts are held, as the turn before them {outcome}"),
        })
    }

    /// Nobody says when a launch is over, so its end is no failure.
    pub fn known_outcome(&self) -> Option<&TurnOutcome> {
        self.outcome.as_ref().filter(|_| self.kind != SessionKind::Launch)
    }

    /// Its status, or for one at rest, how its last turn went wrong.
    pub fn status_label(&self) -> &'static str {
        match (self.status, self.known_outcome()) {
            (SessionStatus::Queued, _) => "queued",
            (SessionStatus::Running, _) => "running",
            (SessionStatus::Waiting, _) => "needs you",
            (SessionStatus::Idle, None | Some(TurnOutcome::Completed)) => "idle",
            (SessionStatus::Ended, None) => "ended",
            (SessionStatus::Ended, Some(TurnOutcome::Completed)) => "completed",
            (_, Some(TurnOutcome::Failed { .. })) => "failed",
            (_, Some(TurnOutcome::Cancelled)) => "stopped",
            (_, Some(TurnOutcome::Interrupted)) => "interrupted",
            (_, Some(TurnOutcome::UsageLimited { .. })) => "usage limit",
            (_, Some(TurnOutcome::NotSignedIn { .. })) => "not signed in",
        }
    }

    fn converse(&mut self, id: &str) {
        let SessionSettings { agent, folder, .. } = self.settings.clone();
        let worker = self.settings.worker_id().map(str::to_owned);
        self.conversation = self.conversation.take().filter(|native| native.id == id).or(Some(
            NativeConversation {
                id: id.to_owned(),
                agent,
                worker,
                folder,
                context_used: None,
                context_size: None,
                bytes: self.last_prompt_bytes,
                cost_usd: 0.0,
            },
        ));
    }
}

impl SessionSettings {
    pub fn worker_id(&self) -> Option<&str> {
        self.worker.as_ref().map(|place| &*place.id)
    }

    /// A model is one agent's, so the next uses its own default.
    pub fn switch_agent(&mut self, agent: &str) {
        if self.agent != agent {
            (self.agent, self.model) = (agent.to_owned(), ModelChoice::default());
        }
    }
}

impl SessionKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Launch => "launch",
            Self::Pipeline => "pipeline",
        }
    }
}

impl Lease {
    pub const DEFAULT_TTL: Duration = Duration::from_secs(60);
}

impl NativeConversation {
    /// How much of the context is used, by the agent's count or else by our estimate.
    pub fn context_tokens(&self) -> u64 {
        self.context_used.unwrap_or(self.bytes / BYTES_PER_TOKEN)
    }
}

impl SessionStatus {
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Queued | Self::Running | Self::Waiting)
    }
}

/// That of a session's worktree.
pub fn branch_name(id: &str) -> String {
    format!("cyborgy/{id}")
}

pub fn title_from_prompt(prompt: &str) -> String {
    text::one_line(&text::truncate(prompt.trim(), TITLE_CHARS))
}

/// Callers mint ids, and a session's becomes the name of a folder and of a branch.
pub fn validate_id(id: &str) -> Result<()> {
    if id.len() == 16 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return Ok(());
    }
    Err(Error::invalid("an id has to be 16 hexadecimal digits"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::event::TokenUsage;

    #[test]
    fn a_conversation_is_resumed_until_it_is_full_or_out_of_reach() {
        let plan = SessionSettings { agent: "claude".to_owned(), ..SessionSettings::default() };
        let mut session = Session::new(
            String::new(),
            SessionKind::Worker,
            String::new(),
            plan,
            Timestamp::UNIX_EPOCH,
        );
        let (resume, full) = (
            ConversationStart::Resume("a".to_owned()),
            ConversationStart::RollOver(RolloverReason::ContextFull),
        );
        assert_eq!(
            [1, 2].map(|turn| session.conversation_start(turn, 80)),
            [ConversationStart::Fresh, ConversationStart::RollOver(RolloverReason::CannotResume)]
        );

        session.apply_event(1, &Event::Conversation { id: "a".to_owned() });
        session.apply_event(1, &Event::Text { text: "x".repeat(400) });
        assert_eq!(session.conversation_start(2, 80), resume);
        session.settings.context_limit = Some(100);
        assert_eq!(session.conversation_start(2, 80), full, "by the estimate");

        session.settings.context_limit = None;
        session.apply_event(
            1,
            &Event::Tokens(TokenUsage {
                context_used: Some(80),
                context_size: Some(100),
                ..TokenUsage::default()
            }),
        );
        session.apply_event(1, &Event::Conversation { id: "a".to_owned() });
        assert_eq!([81, 80].map(|percent| session.conversation_start(2, percent)), [resume, full]);

        session.settings.switch_agent("codex");
        assert_eq!(
            session.conversation_start(2, 80),
            ConversationStart::RollOver(RolloverReason::AgentChanged)
        );
    }
}
