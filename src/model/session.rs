//! A session: a conversation in the store, and what its events add up to.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cybo::ModelChoice;
use super::event::{Event, Outcome, Rollover};
use super::name::Name;
use super::route::Route;
use super::text;
use super::worker::Place;
use crate::error::{Error, Result};

const TITLE_CHARS: usize = 80;
/// For agents that report no count.
pub const BYTES_A_TOKEN: u64 = 4;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    pub kind: Kind,
    pub title: String,
    pub status: Status,
    #[serde(flatten)]
    pub plan: Plan,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// How many were sent.
    pub turns: u32,
    /// The one that runs, or is next.
    pub current_turn: Option<u32>,
    /// The last turn that had no prompt. How that ends is no outcome of the conversation.
    pub chore: Option<u32>,
    /// Of the last turn that ended.
    pub outcome: Option<Outcome>,
    /// The number of its last event.
    pub events: u64,
    /// Where its agent last worked, which for a worktree is not `folder`.
    pub work_folder: Option<String>,
    pub workspace: Option<String>,
    /// The requests that wait for the user.
    pub approvals: Vec<Request>,
    /// What the user has allowed, or not, in the turn that runs.
    pub decisions: BTreeMap<String, bool>,
    pub conversation: Option<Native>,
    pub cost_usd: Option<f64>,
    /// Of a pipeline.
    pub route: Option<Route>,
    /// How many prompts wait for the user, as the turn before them did not complete.
    #[serde(default)]
    pub held_turns: u32,
    /// The plan to return to if the current turn, which has changed it, is cancelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_before_turn: Option<Box<Plan>>,
    /// A conversation is named only after its first prompt, which counts towards its size.
    last_prompt_bytes: u64,
}

/// Who runs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Worker,
    /// The MCP server of an agent that the user has started.
    Launch,
    Pipeline,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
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
pub struct Plan {
    pub agent: String,
    #[serde(flatten)]
    pub model: ModelChoice,
    pub worker: Option<Place>,
    /// An absolute path on that machine.
    pub folder: String,
    pub role: Option<Name>,
    pub cybo: Option<Name>,
    pub has_worktree: bool,
    pub approve: Approval,
    /// The agents that take over at a usage limit, in this order.
    pub fallbacks: Vec<String>,
    /// In tokens.
    pub context_limit: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Approval {
    #[default]
    Ask,
    All,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    pub tool: String,
    pub input: Value,
}

/// The agent's own conversation, which only that agent can resume, and only where it began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Native {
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
pub struct Entry {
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
pub enum Task {
    Prompt(String),
    RemoveWorktree { force: bool },
}

/// How a turn begins.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Opening {
    First,
    Resume(String),
    RollOver(Rollover),
}

impl Session {
    pub fn new(id: String, kind: Kind, title: String, plan: Plan, now: Timestamp) -> Self {
        Self {
            id,
            kind,
            title,
            status: Status::Idle,
            plan,
            created_at: now,
            updated_at: now,
            turns: 0,
            current_turn: None,
            chore: None,
            outcome: None,
            events: 0,
            work_folder: None,
            workspace: None,
            approvals: Vec::new(),
            decisions: BTreeMap::new(),
            conversation: None,
            cost_usd: None,
            route: None,
            held_turns: 0,
            plan_before_turn: None,
            last_prompt_bytes: 0,
        }
    }

    /// Takes in its next event.
    pub fn note(&mut self, turn: u32, event: &Event) {
        self.events += 1;
        self.conversation.iter_mut().for_each(|native| native.bytes += event.size() as u64);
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
                self.approvals.push(Request {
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
                self.plan.hand_to(agent);
            }
            Event::TurnEnded { outcome } => {
                self.approvals.clear();
                self.decisions.clear();
                if let Some(before) = self.plan_before_turn.take()
                    && *outcome == Outcome::Cancelled
                {
                    self.plan = *before;
                }
                if self.chore != Some(turn) {
                    self.outcome = Some(outcome.clone());
                }
            }
            Event::Pipeline { stages } => self.route = Some(Route::through(stages)),
            Event::Stage { name, state, .. } => {
                self.route.iter_mut().for_each(|route| route.note(name, *state))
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
    pub fn opening(&self, turn: u32, percent: u64) -> Opening {
        let Some(native) = &self.conversation else {
            return if turn == 1 {
                Opening::First
            } else {
                Opening::RollOver(Rollover::CannotResume)
            };
        };
        let limit = self
            .plan
            .context_limit
            .or(native.context_size.map(|size| size.saturating_mul(percent) / 100));
        Opening::RollOver(if native.agent != self.plan.agent {
            Rollover::AgentChanged
        } else if native.worker.as_deref() != self.plan.worker_id() {
            Rollover::WorkerChanged
        } else if native.folder != self.plan.folder {
            Rollover::CannotResume
        } else if limit.is_some_and(|limit| native.tokens() >= limit) {
            Rollover::ContextFull
        } else {
            return Opening::Resume(native.id.clone());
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
    pub fn known_outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref().filter(|_| self.kind != Kind::Launch)
    }

    /// Its status, or for one at rest, how its last turn went wrong.
    pub fn state(&self) -> &'static str {
        match (self.status, self.known_outcome()) {
            (Status::Queued, _) => "queued",
            (Status::Running, _) => "running",
            (Status::Waiting, _) => "needs you",
            (Status::Idle, None | Some(Outcome::Completed)) => "idle",
            (Status::Ended, None) => "ended",
            (Status::Ended, Some(Outcome::Completed)) => "completed",
            (_, Some(Outcome::Failed { .. })) => "failed",
            (_, Some(Outcome::Cancelled)) => "stopped",
            (_, Some(Outcome::Interrupted)) => "interrupted",
            (_, Some(Outcome::UsageLimited { .. })) => "usage limit",
            (_, Some(Outcome::NotSignedIn { .. })) => "not signed in",
        }
    }

    fn converse(&mut self, id: &str) {
        let Plan { agent, folder, .. } = self.plan.clone();
        let worker = self.plan.worker_id().map(str::to_owned);
        self.conversation =
            self.conversation.take().filter(|native| native.id == id).or(Some(Native {
                id: id.to_owned(),
                agent,
                worker,
                folder,
                context_used: None,
                context_size: None,
                bytes: self.last_prompt_bytes,
                cost_usd: 0.0,
            }));
    }
}

impl Plan {
    pub fn worker_id(&self) -> Option<&str> {
        self.worker.as_ref().map(|place| &*place.id)
    }

    /// A model is one agent's, so the next uses its own default.
    pub fn hand_to(&mut self, agent: &str) {
        if self.agent != agent {
            (self.agent, self.model) = (agent.to_owned(), ModelChoice::default());
        }
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Launch => "launch",
            Self::Pipeline => "pipeline",
        }
    }
}

impl Lease {
    pub const USUAL: Duration = Duration::from_secs(60);
}

impl Native {
    /// How much of the context is used, by the agent's count or else by our estimate.
    pub fn tokens(&self) -> u64 {
        self.context_used.unwrap_or(self.bytes / BYTES_A_TOKEN)
    }
}

impl Status {
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Queued | Self::Running | Self::Waiting)
    }
}

/// That of a session's worktree.
pub fn branch(id: &str) -> String {
    format!("cyborgy/{id}")
}

pub fn title(prompt: &str) -> String {
    text::one_line(&text::shorten(prompt.trim(), TITLE_CHARS))
}

/// Callers mint ids, and a session's becomes the name of a folder and of a branch.
pub fn check_id(id: &str) -> Result<()> {
    if id.len() == 16 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return Ok(());
    }
    Err(Error::invalid("an id has to be 16 hexadecimal digits"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::event::Tokens;

    #[test]
    fn a_conversation_is_resumed_until_it_is_full_or_out_of_reach() {
        let plan = Plan { agent: "claude".to_owned(), ..Plan::default() };
        let mut session =
            Session::new(String::new(), Kind::Worker, String::new(), plan, Timestamp::UNIX_EPOCH);
        let (resume, full) =
            (Opening::Resume("a".to_owned()), Opening::RollOver(Rollover::ContextFull));
        assert_eq!(
            [1, 2].map(|turn| session.opening(turn, 80)),
            [Opening::First, Opening::RollOver(Rollover::CannotResume)]
        );

        session.note(1, &Event::Conversation { id: "a".to_owned() });
        session.note(1, &Event::Text { text: "x".repeat(400) });
        assert_eq!(session.opening(2, 80), resume);
        session.plan.context_limit = Some(100);
        assert_eq!(session.opening(2, 80), full, "by the estimate");

        session.plan.context_limit = None;
        session.note(
            1,
            &Event::Tokens(Tokens {
                context_used: Some(80),
                context_size: Some(100),
                ..Tokens::default()
            }),
        );
        session.note(1, &Event::Conversation { id: "a".to_owned() });
        assert_eq!([81, 80].map(|percent| session.opening(2, percent)), [resume, full]);

        session.plan.hand_to("codex");
        assert_eq!(session.opening(2, 80), Opening::RollOver(Rollover::AgentChanged));
    }
}
