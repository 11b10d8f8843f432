//! The worker, a process that runs agents' turns for the user who started it. It polls the store
//! for work, and so needs no inbound port.
//!
//! A scope is one combination of device, profile, server address and config folder. [`Launcher`]
//! keeps one manager process running for each scope. The manager, in [`run_manager`], keeps its
//! worker alive and up to date.
//!
//! In the worker, [`serve()`] polls for assignments, each of which names a session's next turn.
//! `dispatch` starts a task for each, in which `turn` hands the turn to a session runner.

mod context;
mod dispatch;
mod folder_task;
mod inventory;
mod ipc;
mod launcher;
mod maintenance;
mod manager;
mod manager_state;
mod own_command;
mod run_control;
mod serve;
mod settings;
mod turn;

pub use self::ipc::{FENCED_EXIT_CODE, FenceRecord, WorkerRunArgs};
pub use self::launcher::{Launcher, ManagerLock, ManagerRecord};
pub use self::manager::{ManagerOutcome, run_manager};
pub use self::manager_state::{ManagerState, QuarantinedRuntime, Runtime};
pub use self::serve::serve;
pub use self::settings::WorkerSettings;
