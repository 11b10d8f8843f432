//! Collects what the sandbox has refused or put back, for the user.

use std::path::PathBuf;

/// The number of messages that are kept. An agent can cause any number of them.
const MAX_MESSAGES: usize = 30;

/// What has happened in one sandbox.
#[derive(Default)]
pub(super) struct Findings {
    /// The messages for the user, oldest first and each one once.
    pub messages: Vec<String>,
    /// The number of messages that have been passed on.
    taken_count: usize,
    /// The absolute paths of the files that were put back.
    pub restored_paths: Vec<PathBuf>,
}

impl Findings {
    /// Adds a message, unless it is known, or there are enough messages already.
    pub fn add(&mut self, message: String) {
        if self.messages.len() < MAX_MESSAGES && !self.messages.contains(&message) {
            self.messages.push(message);
        }
    }

    /// Adds a message about changed files. It is never left out, or denied paths could bury it.
    pub fn add_change(&mut self, message: String) {
        self.messages.push(message);
    }

    pub fn take_new_messages(&mut self) -> Vec<String> {
        let new_messages = self.messages[self.taken_count..].to_vec();
        self.taken_count = self.messages.len();
        new_messages
    }
}
