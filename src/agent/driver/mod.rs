//! Holds a conversation with any agent, without a terminal.
//!
//! A [`Protocol`] knows what to say and what the answers mean, and does no I/O. This module moves
//! its messages, and keeps the promises that hold for all agents: every turn ends with exactly one
//! `TurnEnded`, secrets are masked, a cancel always works, and no process is left behind.

mod options;
mod wire;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

pub use self::options::{Approval, Driver, Options, Thinking};
use self::wire::{Heard, Wire};
use super::protocol::{Action, Mock, Protocol};
use crate::error::Result;
use crate::model::event::{Event, Outcome};
use crate::model::mask::{Masker, Secrets};
use crate::model::{limits, text};

/// How long an agent has to act on a cancel before it is killed.
const CANCEL_GRACE: Duration = Duration::from_secs(5);
/// How long it has to save its conversation and exit once its stdin is closed.
const CLOSE_GRACE: Duration = Duration::from_secs(1);
/// How long it has to start.
const START_LIMIT: Duration = Duration::from_secs(240);

pub struct Conversation {
    protocol: Box<dyn Protocol>,
    /// `None` for the mock, and once the agent is gone.
    wire: Option<Wire>,
    approval: Approval,
    reclassify: fn(Outcome, &str) -> Outcome,
    masker: Masker,
    state: State,
    turn: Option<Turn>,
    events: VecDeque<Event>,
    last_heard: Instant,
}

enum State {
    Starting {
        until: Instant,
    },
    Ready,
    /// Every turn from now on ends at once, like this.
    Over(Outcome),
}

#[derive(Default)]
struct Turn {
    /// The prompt, until the agent is ready for it.
    unsent: Option<String>,
    /// The requests that wait for an answer, by the id that the caller knows.
    approvals: BTreeMap<String, Value>,
    cancel_deadline: Option<Instant>,
    last_text: String,
}

impl Conversation {
    /// Starts `command`, which has to be guarded and equipped for `options`.
    pub fn start(
        driver: &Driver,
        command: Command,
        epitaph: Option<PathBuf>,
        options: &Options,
        secrets: Secrets,
    ) -> Result<Self> {
        let wire = Wire::connect(command, epitaph)?;
        Ok(Self::new(
            (driver.protocol)(options),
            Some(wire),
            options.approval,
            driver.reclassify,
            secrets,
        ))
    }

    /// An agent that needs no program or account, and answers by itself.
    pub fn mock(options: &Options, secrets: Secrets) -> Self {
        let id = options
            .resume
            .clone()
            .unwrap_or_else(|| format!("mock-{}", Timestamp::now().as_nanosecond()));
        Self::new(Box::new(Mock { id }), None, options.approval, Driver::AS_REPORTED, secrets)
    }

    fn new(
        protocol: Box<dyn Protocol>,
        wire: Option<Wire>,
        approval: Approval,
        reclassify: fn(Outcome, &str) -> Outcome,
        secrets: Secrets,
    ) -> Self {
        let state = State::Starting { until: Instant::now() + START_LIMIT };
        let mut conversation = Self {
            protocol,
            wire,
            approval,
            reclassify,
            masker: Masker::new(secrets),
            state,
            turn: None,
            events: VecDeque::new(),
            last_heard: Instant::now(),
        };
        let greeting = conversation.protocol.open();
        conversation.act(greeting);
        conversation
    }

    /// Begins a turn. The one before has to have ended.
    pub fn send(&mut self, prompt: String) -> Result<()> {
        self.send_after(String::new(), &prompt)
    }

    /// Likewise, with text of our own before the prompt, which does not count against its limit.
    pub fn send_after(&mut self, preface: String, prompt: &str) -> Result<()> {
        limits::PROMPT.check(prompt.len())?;
        self.last_heard = Instant::now();
        self.turn = Some(Turn { unsent: Some(preface + prompt), ..Turn::default() });
        match &self.state {
            State::Starting { .. } => {}
            State::Ready => self.act(vec![Action::Ready]),
            State::Over(outcome) => self.end_turn(outcome.clone()),
        }
        Ok(())
    }

    /// The next event of the turn, or `None` after its last. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            let (deadline, if_late) = match (self.turn.as_ref()?.cancel_deadline, &self.state) {
                (None, State::Starting { until }) => {
                    (Some(*until), Outcome::failed("it did not start in time"))
                }
                (deadline, _) => (deadline, Outcome::Cancelled),
            };
            let wire = self.wire.as_mut()?;
            let heard = match deadline {
                // A timeout alone would never fire while the agent keeps talking.
                Some(deadline) if deadline <= Instant::now() => None,
                Some(deadline) => timeout_at(deadline, wire.hear()).await.ok(),
                None => Some(wire.hear().await),
            };
            self.last_heard = Instant::now();
            let actions = match heard {
                Some(Heard::Message(message)) => self.protocol.receive(&message),
                Some(Heard::Oversized) => {
                    vec![Action::notice(format!("a line was skipped: {}", limits::AGENT_ANSWER))]
                }
                Some(Heard::Exit(cause)) => vec![Action::Abort(Outcome::from_error(cause))],
                None => vec![Action::Abort(if_late)],
            };
            self.act(actions);
        }
    }

    /// Answers an `ApprovalRequest`. Only the first answer to each counts.
    pub fn answer(&mut self, id: &str, allow: bool) {
        if let Some(request) = self.turn.as_mut().and_then(|turn| turn.approvals.remove(id)) {
            let actions = self.protocol.answer(&request, allow);
            self.act(actions);
        }
    }

    /// Asks the agent to stop the turn, and kills it if it does not.
    pub fn cancel(&mut self) {
        let Some(turn) = self.turn.as_mut().filter(|turn| turn.cancel_deadline.is_none()) else {
            return;
        };
        turn.cancel_deadline = Some(Instant::now() + CANCEL_GRACE);
        if turn.unsent.is_some() {
            return self.end_turn(Outcome::Cancelled);
        }
        let waiting = std::mem::take(&mut turn.approvals);
        let mut actions = self.protocol.cancel();
        actions.extend(waiting.values().flat_map(|request| self.protocol.answer(request, false)));
        self.act(actions);
    }

    /// Adds a notice of ours to the events.
    pub fn notify(&mut self, text: String) {
        self.emit(Event::Notice { text });
    }

    /// When the agent last sent any message, or else when the turn began.
    pub fn last_heard(&self) -> Instant {
        self.last_heard
    }

    /// Whether another turn can follow.
    pub fn is_open(&self) -> bool {
        !matches!(self.state, State::Over(_))
    }

    /// Lets the agent exit by itself first. Dropping the conversation ends it at once.
    pub async fn close(self) {
        if let Some(wire) = self.wire {
            let _ = tokio::time::timeout(CLOSE_GRACE, wire.hang_up()).await;
        }
    }

    fn act(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::Send(message) => {
                    self.wire.iter().for_each(|wire| wire.say(&message, Duration::ZERO))
                }
                Action::Poll(message) => {
                    self.wire.iter().for_each(|wire| wire.say(&message, Duration::from_millis(25)))
                }
                Action::Emit(event) => self.emit(event),
                Action::Ask { request, tool, input } => self.ask(request, tool, input),
                Action::Ready => {
                    self.state = State::Ready;
                    if let Some(prompt) = self.turn.as_mut().and_then(|turn| turn.unsent.take()) {
                        let actions = self.protocol.prompt(&prompt);
                        self.act(actions);
                    }
                }
                Action::End(outcome) => self.end_turn(outcome),
                Action::Abort(outcome) => {
                    self.wire = None;
                    self.state = State::Over(outcome.clone());
                    self.end_turn(outcome);
                }
            }
        }
    }

    fn ask(&mut self, request: Value, tool: String, input: Value) {
        let turn = self.turn.as_mut().filter(|turn| turn.cancel_deadline.is_none());
        match (turn, self.approval) {
            (Some(turn), Approval::Ask) => {
                // An answer to an earlier request, however alike, must not fit this one.
                let id = text::short_digest([request.to_string(), Timestamp::now().to_string()]);
                turn.approvals.insert(id.clone(), request);
                self.emit(Event::ApprovalRequest { id, tool, input });
            }
            (turn, _) => {
                let actions = self.protocol.answer(&request, turn.is_some());
                self.act(actions);
            }
        }
    }

    fn emit(&mut self, event: Event) {
        if event == (Event::Conversation { id: String::new() }) {
            return;
        }
        match (&mut self.turn, &event) {
            (Some(turn), Event::Text { text }) => turn.last_text.clone_from(text),
            (Some(turn), Event::ToolCall { .. }) => turn.last_text.clear(),
            _ => {}
        }
        self.events.extend(self.masker.pass(event));
    }

    fn end_turn(&mut self, outcome: Outcome) {
        let Some(turn) = self.turn.take() else { return };
        // Agents report a cancel as anything from success to a crash.
        let outcome = if turn.cancel_deadline.is_some() {
            Outcome::Cancelled
        } else {
            (self.reclassify)(outcome, &turn.last_text)
        };
        self.emit(Event::TurnEnded { outcome });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::agent::ALL;
    use crate::model::fuzz::json_for;

    /// Messages of all four protocols, whole and damaged, with ids that may or may not be awaited.
    fn message() -> impl Strategy<Value = Value> {
        (
            1..5u64,
            prop::sample::select(vec![
                json!({
                    "result": {
                        "sessionId": "s",
                        "stopReason": "end_turn",
                        "thread": {"id": "t"},
                        "turn": {"id": "u"},
                    }
                }),
                json!({"result": null}),
                json!({"error": {"message": "401"}}),
                json!({"method": "session/request_permission", "params": {"options": 1}}),
                json!({"method": "item/commandExecution/requestApproval"}),
                json!({
                    "method": "turn/completed",
                    "params": {"threadId": "t", "turn": {"status": "completed"}},
                }),
                json!({"type": "result", "is_error": false, "subtype": "success"}),
                json!({"type": "control_request", "request": {"subtype": "can_use_tool"}}),
                json!({"type": "response", "command": "get_state", "success": true, "data": {}}),
                json!({"type": "response", "command": "prompt", "success": true}),
                json!({"type": "agent_settled"}),
                json!({"type": 1, "method": [], "params": "x"}),
            ]),
        )
            .prop_map(|(id, mut message)| {
                message["id"] = json!(id);
                message
            })
    }

    /// Anything at all, in the words that the protocols look for.
    fn fuzz() -> impl Strategy<Value = Value> {
        prop_oneof![
            json_for(include_str!("../protocol/acp.rs")),
            json_for(include_str!("../protocol/app_server.rs")),
            json_for(include_str!("../protocol/pi_rpc.rs")),
            json_for(include_str!("../protocol/stream_json.rs")),
        ]
        .prop_flat_map(|inner| {
            let method = inner["type"].clone();
            let params = json!({
                "threadId": "t",
                "sessionId": "s",
                "update": inner,
                "item": inner,
                "turn": inner,
            });
            prop::sample::select(vec![
                json!({"method": method, "params": params}),
                json!({"method": "session/update", "params": params}),
                json!({"id": 2, "result": inner}),
                json!({"type": method, "message": inner, "event": inner, "request": inner}),
                inner,
            ])
        })
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn whatever_fuzz_an_agent_says_a_turn_ends_once(
            agent in prop::sample::select(ALL.to_vec()), messages in prop::collection::vec(
                prop_oneof![3 => message(), 1 => fuzz()],
                0..12,
            ), cancel_at in 0..16usize,
        ) {
            let options = Options::default();
            let mut conversation = Conversation::new(
                (agent.driver.protocol)(&options),
                None,
                Approval::Ask,
                Driver::AS_REPORTED,
                Secrets::default(),
            );
            conversation.send("hello".into()).unwrap();
            let mut was_cancelled = false;
            for (index, message) in messages.iter().enumerate() {
                if index == cancel_at {
                    was_cancelled = conversation.turn.is_some();
                    conversation.cancel();
                }
                let actions = conversation.protocol.receive(message);
                conversation.act(actions);
            }
            conversation.act(vec![Action::Abort(Outcome::failed("gone"))]);

            let outcomes: Vec<_> = conversation.events.iter().filter_map(
                |event| if let Event::TurnEnded { outcome } = event { Some(outcome) } else { None }
            ).collect();
            prop_assert_eq!(outcomes.len(), 1);
            prop_assert!(!was_cancelled || *outcomes[0] == Outcome::Cancelled);
        }
    }
}
