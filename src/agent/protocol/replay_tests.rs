//! Replays recordings of the real agents through their protocols.
//!
//! `tests/real/recordings.rs` makes the files in `recordings/`. Each line is one [`Entry`].

use std::collections::VecDeque;
use std::fs;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Protocol, ProtocolAction};
use crate::agent::{Agent, DriverOptions, find_by_name};
use crate::model::event::{Event, TurnOutcome};
use crate::sys::guard;

const RECORDED_AGENTS: [&str; 7] =
    ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"];

/// The id of the conversation that the recorder tries to resume.
const UNKNOWN_ID: &str = "01234567-89ab-4def-8123-456789abcdef";
/// The same in OpenCode's format.
const UNKNOWN_OPENCODE_ID: &str = "ses_0123456789abCDEFGHIJKLMNOP";

/// A scenario that was recorded with each agent.
struct Case {
    /// The name of the snapshot, and the end of each recording's name.
    name: &'static str,
    prompts: &'static [&'static str],
    resumes_unknown_id: bool,
}

/// One line of a recording.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    /// The agent's version.
    Version(#[expect(dead_code, reason = "it is for the reader of the file")] String),
    /// A message to the agent.
    Sent(Value),
    /// A message from the agent.
    Received(Value),
    /// A line of the agent's stderr.
    Stderr(String),
    /// The agent's exit code. This entry is missing if the driver killed the agent.
    Exit(Option<i32>),
}

/// A minimal driver, which allows every tool call and sends each prompt as soon as it can.
struct Replay {
    agent: &'static Agent,
    protocol: Box<dyn Protocol>,
    unsent_prompts: VecDeque<&'static str>,
    sent: Vec<Value>,
    events: Vec<Event>,
    /// The agent's latest piece of text in this turn.
    last_text: String,
}

impl Replay {
    fn start(agent: &str, case: &Case) -> Self {
        let unknown_id = if agent == "opencode" { UNKNOWN_OPENCODE_ID } else { UNKNOWN_ID };
        let options = DriverOptions {
            working_dir: "/project".into(),
            resume_id: case.resumes_unknown_id.then(|| unknown_id.to_owned()),
            protocol_instructions: Some("The instructions.".to_owned()),
            ..DriverOptions::default()
        };
        let agent = find_by_name(agent).unwrap();
        let mut replay = Self {
            agent,
            protocol: (agent.driver.new_protocol)(&options),
            unsent_prompts: case.prompts.iter().copied().collect(),
            sent: Vec::new(),
            events: Vec::new(),
            last_text: String::new(),
        };
        let handshake = replay.protocol.initialize();
        replay.apply_actions(handshake);
        replay
    }

    fn apply_actions(&mut self, actions: Vec<ProtocolAction>) {
        for action in actions {
            match action {
                ProtocolAction::Send(message) | ProtocolAction::SendDelayed(message) => {
                    self.sent.push(message);
                }
                ProtocolAction::Emit(event) => {
                    if let Event::Text { text } = &event {
                        self.last_text.clone_from(text);
                    }
                    self.events.push(event);
                }
                ProtocolAction::RequestApproval { request, tool, input } => {
                    self.events.push(Event::ApprovalRequest { id: String::new(), tool, input });
                    let answer = self.protocol.answer_approval(&request, true);
                    self.apply_actions(answer);
                }
                ProtocolAction::Ready => self.send_next_prompt(),
                ProtocolAction::EndTurn(outcome) => {
                    self.end_turn(outcome);
                    self.send_next_prompt();
                }
                ProtocolAction::Abort(outcome) => self.end_turn(outcome),
            }
        }
    }

    fn send_next_prompt(&mut self) {
        let Some(prompt) = self.unsent_prompts.pop_front() else { return };
        let actions = self.protocol.prompt(prompt);
        self.apply_actions(actions);
    }

    fn end_turn(&mut self, reported_outcome: TurnOutcome) {
        let outcome = (self.agent.driver.reclassify_outcome)(reported_outcome, &self.last_text);
        self.events.push(Event::TurnEnded { outcome });
        self.last_text.clear();
    }

    /// Ends the turn as the driver does when the agent exits, unless the turn has ended already.
    fn on_exit(&mut self, code: Option<i32>, stderr: &str) {
        if !matches!(self.events.last(), Some(Event::TurnEnded { .. })) {
            self.end_turn(TurnOutcome::classify_error(guard::describe_exit(code, stderr)));
        }
    }
}

/// Replays one recording, asserts that we send the recorded messages, and returns the events.
fn replay_recording(agent: &str, case: &Case) -> Vec<Event> {
    let path = format!("src/agent/protocol/recordings/{agent}-{}.jsonl", case.name);
    let mut replay = Replay::start(agent, case);
    let mut recorded_messages = Vec::new();
    let mut stderr_lines = Vec::new();
    for line in fs::read_to_string(&path).unwrap().lines() {
        match serde_json::from_str(line).unwrap() {
            Entry::Version(_) => {}
            Entry::Sent(message) => recorded_messages.push(with_current_version(message)),
            Entry::Received(message) => {
                let actions = replay.protocol.receive(&message);
                replay.apply_actions(actions);
            }
            Entry::Stderr(text) => stderr_lines.push(text),
            Entry::Exit(code) => replay.on_exit(code, &stderr_lines.join("\n")),
        }
    }
    assert_eq!(replay.sent, recorded_messages, "we no longer send what {path} has");
    replay.events
}

/// Updates the version of Cyborgy in a recorded message, so that a release needs no new recordings.
fn with_current_version(mut message: Value) -> Value {
    if let Some(version) = message.pointer_mut("/params/clientInfo/version") {
        *version = json!(env!("CARGO_PKG_VERSION"));
    }
    message
}

/// Formats events as JSON lines. Ids are numbered, because they change with every recording.
fn format_events(events: &[Event]) -> String {
    let mut known_ids = Vec::new();
    let mut text = String::new();
    for event in events {
        let mut fields = json!(event);
        if let Some(id) = fields.get_mut("id")
            && *id != ""
        {
            if !known_ids.contains(id) {
                known_ids.push(id.clone());
            }
            let index = known_ids.iter().position(|known_id| known_id == id).unwrap();
            *id = json!(format!("#{}", index + 1));
        }
        text += &format!("{fields}\n");
    }
    text
}

/// Replays `case` for each agent, and compares the events with the case's snapshot. Asserts that
/// each prompt has one outcome, and that `is_expected` accepts it from that agent.
fn check(case: &Case, is_expected: fn(&str, &TurnOutcome) -> bool) {
    let mut snapshot = String::new();
    for agent in RECORDED_AGENTS {
        let events = replay_recording(agent, case);
        let mut turn_count = 0;
        for event in &events {
            if let Event::TurnEnded { outcome } = event {
                assert!(is_expected(agent, outcome), "{agent} {outcome}");
                turn_count += 1;
            }
        }
        assert_eq!(turn_count, case.prompts.len(), "{agent}");
        snapshot += &format!("# {agent}\n{}\n", format_events(&events));
    }
    insta::with_settings!({snapshot_path => "recordings", prepend_module_to_snapshot => false}, {
        insta::assert_snapshot!(case.name, snapshot);
    });
}

#[test]
fn an_approved_command_and_a_second_turn_complete() {
    let prompts = &["Copy the README.", "Thanks."];
    let case = Case { name: "two-turns", prompts, resumes_unknown_id: false };
    check(&case, |_, outcome| *outcome == TurnOutcome::Completed);
}

#[test]
fn an_unknown_conversation_is_recognized_as_missing() {
    let case =
        Case { name: "unknown-conversation", prompts: &["Hello."], resumes_unknown_id: true };
    check(&case, |agent, outcome| match agent {
        // OpenCode's error names no cause, so it is handled like any other refusal.
        "opencode" => is_plain_failure(outcome),
        _ => outcome.is_missing_conversation(),
    });
}

#[test]
fn a_models_error_fails_the_turn() {
    let case = Case { name: "model-error", prompts: &["Hello."], resumes_unknown_id: false };
    check(&case, |_, outcome| is_plain_failure(outcome));
}

/// Returns whether `outcome` is a failure that does not call for a new conversation.
fn is_plain_failure(outcome: &TurnOutcome) -> bool {
    matches!(outcome, TurnOutcome::Failed { .. })
        && !outcome.is_missing_conversation()
        && !outcome.is_context_overflow()
}
