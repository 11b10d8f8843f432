//! An agent that needs no program.

use serde_json::Value;

use super::{Action, Protocol};
use crate::model::event::Outcome;

/// Answers each prompt by repeating it.
pub struct Mock {
    pub id: String,
}

impl Protocol for Mock {
    fn open(&mut self) -> Vec<Action> {
        vec![Action::conversation(&self.id.as_str().into()), Action::Ready]
    }

    fn prompt(&mut self, text: &str) -> Vec<Action> {
        vec![
            Action::text(&format!("The mock agent was asked: {text}").into()),
            Action::End(Outcome::Completed),
        ]
    }

    fn receive(&mut self, _: &Value) -> Vec<Action> {
        Vec::new()
    }

    fn answer(&mut self, _: &Value, _: bool) -> Vec<Action> {
        Vec::new()
    }

    fn cancel(&mut self) -> Vec<Action> {
        Vec::new()
    }
}
