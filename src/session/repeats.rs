//! Notices an agent that is stuck in a loop, making one tool call over and over with one result.

use std::collections::HashMap;

use crate::model::event::Event;
use crate::model::text;

/// The number of identical tool calls in a row at which an agent is stopped, unless one is set.
pub const DEFAULT_MAX_REPEATS: u32 = 10;

/// A counter of consecutive tool calls that have the same name, input and result.
#[derive(Default)]
pub struct RepeatCounter {
    /// A digest of the name and the input of each call that has no result yet, by the call's id.
    open_calls: HashMap<String, String>,
    /// A digest of the last finished call together with its result.
    last_exchange: String,
    count: u32,
}

impl RepeatCounter {
    /// Takes the next event of a turn. Returns how many times in a row the latest finished call has
    /// been made with the same result.
    pub fn observe(&mut self, event: &Event) -> u32 {
        if let Event::ToolCall { id, name, input } = event {
            self.open_calls.insert(id.clone(), text::digest([name, &input.to_string()]));
        } else if let Event::ToolResult { id, output, .. } = event
            && let Some(call) = self.open_calls.remove(id)
        {
            let exchange = text::digest([&call, output]);
            if exchange != self.last_exchange {
                self.last_exchange = exchange;
                self.count = 0;
            }
            self.count += 1;
        }
        self.count
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn another_input_or_result_starts_the_count_again() {
        let mut counter = RepeatCounter::default();
        let exchanges = [("a", "1"), ("a", "1"), ("a", "1"), ("a", "2"), ("b", "2"), ("b", "2")];
        let mut counts = Vec::new();
        for (index, (command, output)) in exchanges.into_iter().enumerate() {
            let id = index.to_string();
            let name = "shell".to_owned();
            counter.observe(&Event::ToolCall { id: id.clone(), name, input: json!(command) });
            counter.observe(&Event::Text { text: "Once more.".to_owned() });
            let result = Event::ToolResult { id, output: output.to_owned(), is_error: false };
            counts.push(counter.observe(&result));
        }
        assert_eq!(counts, [1, 2, 3, 1, 1, 2]);
    }
}
