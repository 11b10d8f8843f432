//! The protocol of the mock agent, which runs no program.

use serde_json::Value;

use super::{Protocol, ProtocolAction};
use crate::model::event::TurnOutcome;

/// A protocol that replies to each prompt by repeating it, and then completes the turn.
pub struct MockProtocol {
    /// The id that the mock agent reports for its conversation.
    pub conversation_id: String,
}

impl Protocol for MockProtocol {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        let conversation_id = Value::from(self.conversation_id.as_str());
        vec![ProtocolAction::conversation(&conversation_id), ProtocolAction::Ready]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        let reply = Value::from(format!("The mock agent was asked: {text}"));
        vec![ProtocolAction::text(&reply), ProtocolAction::EndTurn(TurnOutcome::Completed)]
    }

    fn receive(&mut self, _message: &Value) -> Vec<ProtocolAction> {
        Vec::new()
    }

    fn answer_approval(&mut self, _request: &Value, _allow: bool) -> Vec<ProtocolAction> {
        Vec::new()
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        Vec::new()
    }
}
