//! Manages a session's Git worktree and its diff.

pub mod diff;
mod submodules;
mod worktree;

pub use self::worktree::Worktree;
