//! Holds a conversation with any agent, without a terminal.
//!
//! A [`Protocol`] knows what to say and what the answers mean, and does no I/O. This module moves
//! its messages, and keeps the promises that hold for all agents: every turn ends with exactly one
//! `TurnEnded`, secrets are masked, a cancel always works, and no process is left behind.

mod options;
mod transport;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

pub use self::options::{ApprovalPolicy, Driver, DriverOptions, ThinkingLevel};
use self::transport::{StdioTransport, TransportEvent};
use super::protocol::{MockProtocol, Protocol, ProtocolAction};
use crate::error::Result;
use crate::model::event::{Event, TurnOutcome};
use crate::model::mask::{EventMasker, Secrets};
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
    wire: Option<StdioTransport>,
    approval: ApprovalPolicy,
    reclassify: fn(TurnOutcome, &str) -> TurnOutcome,
    masker: EventMasker,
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
    Over(TurnOutcome),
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
        options: &DriverOptions,
        secrets: Secrets,
    ) -> Result<Self> {
        let wire = StdioTransport::spawn(command, epitaph)?;
        Ok(Self::new(
            (driver.new_protocol)(options),
            Some(wire),
            options.approval,
            driver.reclassify_outcome,
            secrets,
        ))
    }

    /// An agent that needs no program or account, and answers by itself.
    pub fn mock(options: &DriverOptions, secrets: Secrets) -> Self {
        let id = options
            .resume_id
            .clone()
            .unwrap_or_else(|| format!("mock-{}", Timestamp::now().as_nanosecond()));
        Self::new(
            Box::new(MockProtocol { conversation_id: id }),
            None,
            options.approval,
            Driver::KEEP_OUTCOME,
            secrets,
        )
    }

    fn new(
        protocol: Box<dyn Protocol>,
        wire: Option<StdioTransport>,
        approval: ApprovalPolicy,
        reclassify: fn(TurnOutcome, &str) -> TurnOutcome,
        secrets: Secrets,
    ) -> Self {
        let state = State::Starting { until: Instant::now() + START_LIMIT };
        let mut conversation = Self {
            protocol,
            wire,
            approval,
            reclassify,
            masker: EventMasker::new(secrets),
            state,
            turn: None,
            events: VecDeque::new(),
            last_heard: Instant::now(),
        };
        let greeting = conversation.protocol.initialize();
        conversation.act(greeting);
        conversation
    }

    /// Begins a turn. The one before has to have ended.
    pub fn send(&mut self, prompt: String) -> Result<()> {
        self.send_with_preface(String::new(), &prompt)
    }

    /// Likewise, with text of our own before the prompt, which does not count against its limit.
    pub fn send_with_preface(&mut self, preface: String, prompt: &str) -> Result<()> {
        limits::PROMPT_BYTES.check(prompt.len())?;
        self.last_heard = Instant::now();
        self.turn = Some(Turn { unsent: Some(preface + prompt), ..Turn::default() });
        match &self.state {
            State::Starting { .. } => {}
            State::Ready => self.act(vec![ProtocolAction::Ready]),
            State::Over(outcome) => self.end_turn(outcome.clone()),
        }
        Ok(())
    }

    /// The next event of the turn, or `None` after its last. Dropping this future loses nothing.
    pub async fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            let (deadline, if_late) = match (self.turn.as_ref()?.cancel_deadline, &self.state) {
                (None, State::Starting { until }) => {
                    (Some(*until), TurnOutcome::failed("it did not start in time"))
                }
                (deadline, _) => (deadline, TurnOutcome::Cancelled),
            };
            let wire = self.wire.as_mut()?;
            let heard = match deadline {
                // A timeout alone would never fire while the agent keeps talking.
                Some(deadline) if deadline <= Instant::now() => None,
                Some(deadline) => timeout_at(deadline, wire.recv()).await.ok(),
                None => Some(wire.recv().await),
            };
            self.last_heard = Instant::now();
            let actions = match heard {
                Some(TransportEvent::Message(message)) => self.protocol.receive(&message),
                Some(TransportEvent::Oversized) => {
                    vec![ProtocolAction::notice(format!(
                        "a line was skipped: {}",
                        limits::AGENT_OUTPUT_BYTES
                    ))]
                }
                Some(TransportEvent::Exit(cause)) => {
                    vec![ProtocolAction::Abort(TurnOutcome::classify_error(cause))]
                }
                None => vec![ProtocolAction::Abort(if_late)],
            };
            self.act(actions);
        }
    }

    /// Answers an `ApprovalRequest`. Only the first answer to each counts.
    pub fn answer_approval(&mut self, id: &str, allow: bool) {
        if let Some(request) = self.turn.as_mut().and_then(|turn| turn.approvals.remove(id)) {
            let actions = self.protocol.answer_approval(&request, allow);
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
            return self.end_turn(TurnOutcome::Cancelled);
        }
        let waiting = std::mem::take(&mut turn.approvals);
        let mut actions = self.protocol.cancel();
        actions.extend(
            waiting.values().flat_map(|request| self.protocol.answer_approval(request, false)),
        );
        self.act(actions);
    }

    /// Adds a notice of ours to the events.
    pub fn emit_notice(&mut self, text: String) {
        self.emit(Event::Notice { text });
    }

    /// When the agent last sent any message, or else when the turn began.
    pub fn last_activity_at(&self) -> Instant {
        self.last_heard
    }

    /// Whether another turn can follow.
    pub fn is_open(&self) -> bool {
        !matches!(self.state, State::Over(_))
    }

    /// Lets the agent exit by itself first. Dropping the conversation ends it at once.
    pub async fn close(self) {
        if let Some(wire) = self.wire {
            let _ = tokio::time::timeout(CLOSE_GRACE, wire.close()).await;
        }
    }

    fn act(&mut self, actions: Vec<ProtocolAction>) {
        for action in actions {
            match action {
                ProtocolAction::Send(message) => {
                    self.wire.iter().for_each(|wire| wire.send(&message, Duration::ZERO))
                }
                ProtocolAction::SendDelayed(message) => {
                    self.wire.iter().for_each(|wire| wire.send(&message, Duration::from_millis(25)))
                }
                ProtocolAction::Emit(event) => self.emit(event),
                ProtocolAction::RequestApproval { request, tool, input } => {
                    self.ask(request, tool, input)
                }
                ProtocolAction::Ready => {
                    self.state = State::Ready;
                    if let Some(prompt) = self.turn.as_mut().and_then(|turn| turn.unsent.take()) {
                        let actions = self.protocol.prompt(&prompt);
                        self.act(actions);
                    }
                }
                ProtocolAction::EndTurn(outcome) => self.end_turn(outcome),
                ProtocolAction::Abort(outcome) => {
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
            (Some(turn), ApprovalPolicy::Ask) => {
                // An answer to an earlier request, however alike, must not fit this one.
                let id = text::short_digest([request.to_string(), Timestamp::now().to_string()]);
                turn.approvals.insert(id.clone(), request);
                self.emit(Event::ApprovalRequest { id, tool, input });
            }
            (turn, _) => {
                let actions = self.protocol.answer_approval(&request, turn.is_some());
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
        self.events.extend(self.masker.push(event));
    }

    fn end_turn(&mut self, outcome: TurnOutcome) {
        let Some(turn) = self.turn.take() else { return };
        // Agents report a cancel as anything from success to a crash.
        let outcome = if turn.cancel_deadline.is_some() {
            TurnOutcome::Cancelled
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
    use crate::agent::ALL_AGENTS;
    use crate::model::fuzz::json_from_literals;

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
            json_from_literals(include_str!("../protocol/acp.rs")),
            json_from_literals(include_str!("../protocol/app_server.rs")),
            json_from_literals(include_str!("../protocol/pi_rpc.rs")),
            json_from_literals(include_str!("../protocol/stream_json.rs")),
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
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn whatever_fuzz_an_agent_says_a_turn_ends_once(
            agent in prop::sample::select(ALL_AGENTS.to_vec()), messages in prop::collection::vec(
                prop_oneof![3 => message(), 1 => fuzz()],
                0..12,
            ), cancel_at in 0..16usize,
        ) {
            let options = DriverOptions::default();
            let mut conversation = Conversation::new(
                (agent.driver.new_protocol)(&options),
                None,
                ApprovalPolicy::Ask,
                Driver::KEEP_OUTCOME,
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
            conversation.act(vec![ProtocolAction::Abort(TurnOutcome::failed("gone"))]);

            let outcomes: Vec<_> = conversation.events.iter().filter_map(
                |event| if let Event::TurnEnded { outcome } = event { Some(outcome) } else { None }
            ).collect();
            prop_assert_eq!(outcomes.len(), 1);
            prop_assert!(!was_cancelled || *outcomes[0] == TurnOutcome::Cancelled);
        }
    }
}
