//! The worker: a process that connects outward to the store, and runs its owner's turns.
//!
//! [`Launcher`] keeps one manager for each scope, and [`manage`] keeps that one's worker alive and up to
//! date. In the worker, [`serve`] waits for orders, `shift` holds each lease, and `turn` drives the agent.

mod git;
mod launcher;
mod link;
mod manager;
mod offers;
mod serve;
mod settings;
mod shift;
mod submodules;
mod turn;
mod worktree;

pub use self::launcher::{Launcher, Record, Tenure};
pub use self::link::{Brief, FENCED, Fence};
pub use self::manager::{Ending, Quarantined, Runtime, State, manage};
pub use self::serve::serve;
pub use self::settings::Settings;
