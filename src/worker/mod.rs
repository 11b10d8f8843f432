//! The worker: a process that connects outward to the store, and runs its owner's turns.
//!
//! [`Launcher`] keeps one for each scope. [`serve`] waits for orders, and gives each turn a thread,
//! on which `turn` holds the lease and drives the agent.

mod launcher;
mod offers;
mod serve;
mod settings;
mod turn;
mod worktree;

pub use self::launcher::{Launcher, Record};
pub use self::serve::{Ending, serve};
pub use self::settings::Settings;
