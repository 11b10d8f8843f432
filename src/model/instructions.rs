//! Defines standing instructions, which a user gives to every agent in every workspace.

use serde::{Deserialize, Serialize};

/// A file of standing instructions, such as `~/.claude/CLAUDE.md`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instructions {
    /// The file's path, with `~` for the home. A machine that has the file reads it at each launch.
    pub name: String,
    /// The text that the file and its imports had when it was added, for the other machines.
    pub text: String,
}
