//! Runs a conversation with any agent, without a terminal.
//!
//! A [`Protocol`] decides which messages to send and interprets the replies, but does no I/O. This
//! module carries those messages, and provides the guarantees that hold for all agents:
//!
//! - Every turn ends with exactly one [`Event::TurnEnded`].
//! - Secrets are masked in all events.
//! - Cancelling a turn always works.
//! - No process is left behind.

mod settings;
mod transport;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

pub use self::settings::{Driver, LiveUsage};
use self::transport::{StdioTransport, TransportEvent};
use super::options::DriverOptions;
use super::protocol::{MockProtocol, Protocol, ProtocolAction};
use crate::error::Result;
use crate::model::approval::Decision;
use crate::model::event::{Event, TurnOutcome};
use crate::model::mask::{EventMasker, Secrets};
use crate::model::session::ApprovalPolicy;
use crate::model::{limits, text};

/// The time that an agent has to end a cancelled turn before it is killed.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
/// The time that an agent has to save its conversation and exit once its stdin is closed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The time that an agent has to become ready for its first prompt.
const START_TIMEOUT: Duration = Duration::from_secs(240);
/// The pause before the message of a [`ProtocolAction::SendDelayed`] is sent. It keeps a protocol
/// that polls the agent's state from doing so in a busy loop.
const SEND_DELAY: Duration = Duration::from_millis(25);

/// A conversation with one agent process, which runs one turn at a time.
pub struct Conversation {
    protocol: Box<dyn Protocol>,
    /// The connection to the agent. This is `None` for the mock, and once the agent is gone.
    transport: Option<StdioTransport>,
    approval_policy: ApprovalPolicy,
    /// The agent's [`Driver::reclassify_outcome`].
    reclassify_outcome: fn(TurnOutcome, &str) -> TurnOutcome,
    masker: EventMasker,
    state: AgentState,
    /// The turn in progress, if there is one.
    turn: Option<Turn>,
    /// The masked events that the caller has not read yet.
    pending_events: VecDeque<Event>,
    last_activity_at: Instant,
    has_finished_turn: bool,
    has_crashed: bool,
}

enum AgentState {
    /// The agent cannot take a prompt yet. It is killed if it is not ready by the deadline.
    Starting { deadline: Instant },
    /// The agent can take a prompt.
    Ready,
    /// The agent is gone. Every further turn ends at once with this outcome.
    Stopped(TurnOutcome),
}

#[derive(Default)]
struct Turn {
    /// The prompt, which is held here until the agent is ready for it.
    unsent_prompt: Option<String>,
    /// The agent's unanswered approval requests, keyed by the id that the caller was given.
    pending_approvals: BTreeMap<String, Value>,
    /// The user's reasons for denials that the protocol could not carry. They are sent as a further
    /// prompt of this turn, as soon as the agent can take one.
    unsent_reasons: Vec<String>,
    /// The time at which the agent is killed. This is set when the turn is cancelled.
    cancel_deadline: Option<Instant>,
    /// The agent's latest piece of text, or an empty string if it has called a tool since then.
    last_text: String,
}

impl Turn {
    fn is_cancelled(&self) -> bool {
        self.cancel_deadline.is_some()
    }
}

impl Conversation {
    /// Spawns the agent and begins the protocol's handshake.
    ///
    /// `command` must come from [`crate::sys::guard::command`], which ensures that the agent's
    /// processes do not outlive ours. It must have the arguments and environment variables that
    /// were built for `options`. The file at `exit_marker` is created once the agent is gone, which
    /// tells a later sync of Gemini's substitute home that the launch is over.
    pub fn start(
        driver: &Driver,
        command: Command,
        exit_marker: Option<PathBuf>,
        options: &DriverOptions,
        secrets: Secrets,
    ) -> Result<Self> {
        let transport = StdioTransport::spawn(command, exit_marker)?;
        let protocol = (driver.new_protocol)(options);
        Ok(Self::new(
            protocol,
            Some(transport),
            options.approval,
            driver.reclassify_outcome,
            secrets,
        ))
    }

    /// Starts a conversation with the mock agent, which makes up its own replies and needs no
    /// executable or account.
    pub fn mock(options: &DriverOptions, secrets: Secrets) -> Self {
        let conversation_id = match &options.resume_id {
            Some(resume_id) => resume_id.clone(),
            None => format!("mock-{}", Timestamp::now().as_nanosecond()),
        };
        let protocol = Box::new(MockProtocol { conversation_id });
        Self::new(protocol, None, options.approval, Driver::KEEP_OUTCOME, secrets)
    }

    fn new(
        protocol: Box<dyn Protocol>,
        transport: Option<StdioTransport>,
        approval_policy: ApprovalPolicy,
        reclassify_outcome: fn(TurnOutcome, &str) -> TurnOutcome,
        secrets: Secrets,
    ) -> Self {
        let state = AgentState::Starting { deadline: Instant::now() + START_TIMEOUT };
        let mut conversation = Self {
            protocol,
            transport,
            approval_policy,
            reclassify_outcome,
            masker: EventMasker::new(secrets),
            state,
            turn: None,
            pending_events: VecDeque::new(),
            last_activity_at: Instant::now(),
            has_finished_turn: false,
            has_crashed: false,
        };
        let handshake = conversation.protocol.initialize();
        conversation.apply_actions(handshake);
        conversation
    }

    /// Starts a turn. The previous turn must have ended.
    ///
    /// `handover` goes in front of the prompt. It is the abridged history that a fresh conversation
    /// starts from, or an empty string. We write that text ourselves, so it does not count against
    /// the size limit of a prompt.
    pub fn start_turn(&mut self, handover: String, prompt: &str, notes: &str) -> Result<()> {
        limits::PROMPT_BYTES.check(prompt.len())?;
        self.last_activity_at = Instant::now();
        let separator = if notes.is_empty() { "" } else { "\n\n" };
        self.turn = Some(Turn {
            unsent_prompt: Some(handover + prompt + separator + notes),
            ..Turn::default()
        });
        match &self.state {
            // The prompt is sent when the protocol reports that the agent is ready.
            AgentState::Starting { .. } => {}
            AgentState::Ready => self.flush_prompt(),
            AgentState::Stopped(outcome) => self.end_turn(outcome.clone()),
        }
        Ok(())
    }

    /// Returns the next event of the turn, or `None` after the turn's last event.
    ///
    /// This is cancel-safe: no event is lost if the future is dropped.
    pub async fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.pending_events.pop_front() {
                return Some(event);
            }
            let turn = self.turn.as_ref()?;
            let (deadline, timeout_outcome) = match &self.state {
                AgentState::Starting { deadline } if !turn.is_cancelled() => {
                    (Some(*deadline), TurnOutcome::failed("it did not start in time"))
                }
                _ => (turn.cancel_deadline, TurnOutcome::Cancelled),
            };
            let transport = self.transport.as_mut()?;
            let received = recv_before(transport, deadline).await;
            self.last_activity_at = Instant::now();
            let actions = match received {
                Some(transport_event) => self.actions_for(transport_event),
                None => {
                    self.has_crashed = true;
                    vec![ProtocolAction::Abort(timeout_outcome)]
                }
            };
            self.apply_actions(actions);
        }
    }

    /// Reads the agent's messages between turns, and returns when the agent has exited.
    ///
    /// Meanwhile, events are discarded and approval requests are denied. This is cancel-safe.
    pub async fn idle_until_exit(&mut self) {
        while let Some(transport) = &mut self.transport {
            let transport_event = transport.recv().await;
            let mut actions = self.actions_for(transport_event);
            actions.retain(|action| !matches!(action, ProtocolAction::Emit(_)));
            self.apply_actions(actions);
        }
    }

    /// Returns whether at least one turn has ended since this agent process was started.
    pub fn has_finished_turn(&self) -> bool {
        self.has_finished_turn
    }

    /// Returns whether the agent exited or hung, as opposed to reporting an error in its protocol.
    pub fn has_crashed(&self) -> bool {
        self.has_crashed
    }

    /// Allows or denies the [`Event::ApprovalRequest`] that has this `id`. Only the first decision
    /// on each request counts.
    pub fn answer_approval(&mut self, id: &str, decision: &Decision) {
        let Some(turn) = &mut self.turn else { return };
        let Some(request) = turn.pending_approvals.remove(id) else { return };
        let actions = self.protocol.answer_with_reply(&request, decision).unwrap_or_else(|| {
            turn.unsent_reasons.extend(decision.reply.reason.clone());
            self.protocol.answer_approval(&request, decision.is_allowed)
        });
        self.apply_actions(actions);
    }

    /// Asks the agent to stop the turn, and denies its pending approval requests.
    ///
    /// If the turn has not ended within [`CANCEL_TIMEOUT`], [`Self::next_event`] kills the agent.
    pub fn cancel(&mut self) {
        let Some(turn) = &mut self.turn else { return };
        if turn.is_cancelled() {
            return;
        }
        turn.cancel_deadline = Some(Instant::now() + CANCEL_TIMEOUT);
        if turn.unsent_prompt.is_some() {
            // The agent has not seen the prompt, so it has nothing to stop.
            self.end_turn(TurnOutcome::Cancelled);
            return;
        }
        let pending_approvals = std::mem::take(&mut turn.pending_approvals);
        let mut actions = self.protocol.cancel();
        for request in pending_approvals.values() {
            let allow = false;
            actions.extend(self.protocol.answer_approval(request, allow));
        }
        self.apply_actions(actions);
    }

    /// Adds a notice of our own to the conversation's events.
    pub fn emit_notice(&mut self, text: String) {
        self.emit(Event::Notice { text });
    }

    /// Returns the time of the agent's last message or of the turn's start, whichever is later.
    pub fn last_activity_at(&self) -> Instant {
        self.last_activity_at
    }

    /// Returns whether the agent can take another turn.
    pub fn is_open(&self) -> bool {
        !matches!(self.state, AgentState::Stopped(_))
    }

    /// Ends the conversation, and gives the agent [`CLOSE_TIMEOUT`] to exit by itself. Dropping
    /// the conversation instead kills the agent at once.
    pub async fn close(self) {
        if let Some(transport) = self.transport {
            let _ = tokio::time::timeout(CLOSE_TIMEOUT, transport.close()).await;
        }
    }

    /// Returns the actions to take in response to an event from the transport.
    fn actions_for(&mut self, event: TransportEvent) -> Vec<ProtocolAction> {
        match event {
            TransportEvent::Message(message) => self.protocol.receive(&message),
            TransportEvent::Oversized => {
                let notice = format!("a line was skipped: {}", limits::AGENT_OUTPUT_BYTES);
                vec![ProtocolAction::notice(notice)]
            }
            TransportEvent::Exit(reason) => {
                self.has_crashed = true;
                vec![ProtocolAction::Abort(TurnOutcome::classify_error(reason))]
            }
        }
    }

    fn apply_actions(&mut self, actions: Vec<ProtocolAction>) {
        for action in actions {
            match action {
                ProtocolAction::Send(message) => self.send_message(&message, Duration::ZERO),
                ProtocolAction::SendDelayed(message) => self.send_message(&message, SEND_DELAY),
                ProtocolAction::Emit(event) => self.emit(event),
                ProtocolAction::RequestApproval { request, tool, input } => {
                    self.handle_approval_request(request, tool, input);
                }
                ProtocolAction::Ready => {
                    self.state = AgentState::Ready;
                    self.flush_prompt();
                }
                ProtocolAction::EndTurn(outcome) => self.end_turn_or_send_reasons(outcome),
                ProtocolAction::Abort(outcome) => {
                    // Dropping the transport kills the agent.
                    self.transport = None;
                    self.state = AgentState::Stopped(outcome.clone());
                    self.end_turn(outcome);
                }
            }
        }
    }

    fn send_message(&self, message: &Value, delay: Duration) {
        if let Some(transport) = &self.transport {
            transport.send(message, delay);
        }
    }

    /// Sends the current turn's prompt, if it has not been sent yet. The agent must be ready.
    fn flush_prompt(&mut self) {
        let Some(turn) = &mut self.turn else { return };
        let Some(prompt) = turn.unsent_prompt.take() else { return };
        let actions = self.protocol.prompt(&prompt);
        self.apply_actions(actions);
    }

    /// Passes an approval request on to the caller if the policy is to ask, and otherwise allows
    /// it. A request that arrives outside a turn, or in a cancelled one, is always denied.
    fn handle_approval_request(&mut self, request: Value, tool: String, input: Value) {
        let active_turn = self.turn.as_mut().filter(|turn| !turn.is_cancelled());
        let has_active_turn = active_turn.is_some();
        if let Some(turn) = active_turn
            && self.approval_policy == ApprovalPolicy::Ask
        {
            // The id includes the time, so that a decision on an earlier request cannot apply to
            // this one, even if the two requests are identical.
            let id = text::short_digest([request.to_string(), Timestamp::now().to_string()]);
            turn.pending_approvals.insert(id.clone(), request);
            self.emit(Event::ApprovalRequest { id, tool, input });
            return;
        }
        let allow = has_active_turn;
        let actions = self.protocol.answer_approval(&request, allow);
        self.apply_actions(actions);
    }

    /// Masks the secrets in `event`, and queues it for the caller.
    fn emit(&mut self, event: Event) {
        // A protocol emits an empty id when the agent's message has no conversation id.
        if matches!(&event, Event::Conversation { id } if id.is_empty()) {
            return;
        }
        if let Some(turn) = &mut self.turn {
            match &event {
                Event::Text { text } => turn.last_text.clone_from(text),
                Event::ToolCall { .. } => turn.last_text.clear(),
                _ => {}
            }
        }
        let masked_events = self.masker.push(event);
        self.pending_events.extend(masked_events);
    }

    fn end_turn_or_send_reasons(&mut self, outcome: TurnOutcome) {
        let can_go_on = [TurnOutcome::Completed, super::protocol::stopped_at_denial_outcome()]
            .contains(&outcome);
        let turn = self.turn.as_mut().filter(|turn| can_go_on && !turn.is_cancelled());
        let Some(turn) = turn.filter(|turn| !turn.unsent_reasons.is_empty()) else {
            return self.end_turn(outcome);
        };
        let reasons = std::mem::take(&mut turn.unsent_reasons).join("\n");
        turn.unsent_prompt = Some(format!("I denied your request, for this reason: {reasons}"));
        self.flush_prompt();
    }

    /// Ends the current turn, if there is one, and emits its [`Event::TurnEnded`].
    fn end_turn(&mut self, reported_outcome: TurnOutcome) {
        let Some(turn) = self.turn.take() else { return };
        self.has_finished_turn = true;
        // Agents report a cancelled turn as anything from a success to a crash.
        let outcome = if turn.is_cancelled() {
            TurnOutcome::Cancelled
        } else {
            (self.reclassify_outcome)(reported_outcome, &turn.last_text)
        };
        self.emit(Event::TurnEnded { outcome });
    }
}

/// Waits for the transport's next event. Returns `None` if `deadline` passes first.
async fn recv_before(
    transport: &mut StdioTransport,
    deadline: Option<Instant>,
) -> Option<TransportEvent> {
    let Some(deadline) = deadline else { return Some(transport.recv().await) };
    // `timeout_at` prefers a message that is ready, so by itself it would never time out while the
    // agent keeps sending messages.
    if deadline <= Instant::now() {
        return None;
    }
    timeout_at(deadline, transport.recv()).await.ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::agent::ALL_AGENTS;
    use crate::model::fuzz::json_from_literals;

    /// Generates valid and malformed messages of all four protocols. The id of a message may or
    /// may not match a request that awaits a response.
    fn protocol_message() -> impl Strategy<Value = Value> {
        let templates = vec![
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
        ];
        (1..5u64, prop::sample::select(templates)).prop_map(|(id, mut message)| {
            message["id"] = json!(id);
            message
        })
    }

    /// Generates random JSON from the string literals in the protocols' source code, either bare
    /// or wrapped in the envelope of a protocol message.
    fn fuzzed_message() -> impl Strategy<Value = Value> {
        let payloads = prop_oneof![
            json_from_literals(include_str!("../protocol/acp.rs")),
            json_from_literals(include_str!("../protocol/app_server.rs")),
            json_from_literals(include_str!("../protocol/pi_rpc.rs")),
            json_from_literals(include_str!("../protocol/stream_json.rs")),
        ];
        payloads.prop_flat_map(|payload| {
            let method = payload["type"].clone();
            let params = json!({
                "threadId": "t",
                "sessionId": "s",
                "update": payload,
                "item": payload,
                "turn": payload,
            });
            prop::sample::select(vec![
                json!({"method": method, "params": params}),
                json!({"method": "session/update", "params": params}),
                json!({"id": 2, "result": payload}),
                json!({"type": method, "message": payload, "event": payload, "request": payload}),
                payload,
            ])
        })
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_turn_ends_exactly_once_despite_fuzzed_messages(
            agent in prop::sample::select(ALL_AGENTS.to_vec()),
            messages in prop::collection::vec(
                prop_oneof![3 => protocol_message(), 1 => fuzzed_message()],
                0..12,
            ),
            cancel_index in 0..16usize,
        ) {
            let options = DriverOptions::default();
            let mut conversation = Conversation::new(
                (agent.driver.new_protocol)(&options),
                None,
                ApprovalPolicy::Ask,
                Driver::KEEP_OUTCOME,
                Secrets::default(),
            );
            conversation.start_turn(String::new(), "hello", "").unwrap();
            let mut was_cancelled = false;
            for (index, message) in messages.iter().enumerate() {
                if index == cancel_index {
                    was_cancelled = conversation.turn.is_some();
                    conversation.cancel();
                }
                let actions = conversation.protocol.receive(message);
                conversation.apply_actions(actions);
            }
            conversation.apply_actions(vec![ProtocolAction::Abort(TurnOutcome::failed("gone"))]);

            let mut outcomes = Vec::new();
            for event in &conversation.pending_events {
                if let Event::TurnEnded { outcome } = event {
                    outcomes.push(outcome);
                }
            }
            prop_assert_eq!(outcomes.len(), 1);
            if was_cancelled {
                prop_assert_eq!(outcomes[0], &TurnOutcome::Cancelled);
            }
        }
    }
}
