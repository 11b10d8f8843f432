//! An agent that needs no program.

use serde_json::Value;

use super::{Protocol, ProtocolAction};
use crate::model::event::TurnOutcome;

/// Answers each prompt by repeating it.
pub struct MockProtocol {
    pub conversation_id: String,
}

impl Protocol for MockProtocol {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        vec![
            ProtocolAction::conversation(&self.conversation_id.as_str().into()),
            ProtocolAction::Ready,
        ]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        vec![
            ProtocolAction::text(&format!("The mock agent was asked: {text}").into()),
            ProtocolAction::EndTurn(TurnOutcome::Completed),
        ]
    }

    fn receive(&mut self, _: &Value) -> Vec<ProtocolAction> {
        Vec::new()
    }

    fn answer_approval(&mut self, _: &Value, _: bool) -> Vec<ProtocolAction> {
        Vec::new()
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        Vec::new()
    }
}
