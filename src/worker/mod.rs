//! The worker: a process that connects outward to the store, and runs its owner's turns.
//!
//! [`Launcher`] keeps one manager for each scope, and [`manage`] keeps that one's worker alive and up to
//! date. In the worker, [`serve`] waits for orders, `shift` holds each lease, and `turn` drives the agent.

mod diff;
mod inventory;
mod ipc;
mod launcher;
mod manager;
mod serve;
mod session_task;
mod settings;
mod submodules;
mod turn;
mod worktree;

pub use self::ipc::{FENCED_EXIT_CODE, FenceRecord, WorkerRunArgs};
pub use self::launcher::{Launcher, ManagerLock, ManagerRecord};
pub use self::manager::{ManagerOutcome, ManagerState, QuarantinedRuntime, Runtime, run_manager};
pub use self::serve::serve;
pub use self::settings::WorkerSettings;
