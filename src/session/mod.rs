//! Runs the turns of an agent that has no terminal, and records them as a session.
//!
//! The worker, the pipeline, the verifier and `cybo` all drive their agents through a [`Runner`].
//! They differ only in their [`AgentConfig`] and their [`TurnObserver`]. Whoever writes to a
//! session in the store does so through a [`Recorder`], which holds the turn's lease: the
//! exclusive right to run that turn.

mod agent;
mod diff;
mod history;
mod merge;
mod prompt_notes;
mod pump;
mod recorder;
mod recovery;
mod repeats;
mod runner;
mod script_context;
mod socket;
mod submodules;
mod warm;
mod work_folder;
mod worktree;
mod worktree_setup;

pub use self::agent::AgentConfig;
pub use self::diff::save as save_diff;
pub use self::history::StoredSession;
pub use self::merge::{merge, merge_branch};
pub use self::prompt_notes::PromptNotes;
pub use self::pump::{TurnCommand, TurnObserver};
pub use self::recorder::Recorder;
pub use self::repeats::DEFAULT_MAX_REPEATS;
pub use self::runner::{Runner, TurnReport};
pub use self::script_context::ScriptContext;
pub use self::warm::{WarmLimits, WarmPool};
pub use self::work_folder::WorkFolder;
pub use self::worktree::{Worktree, require_repository};
