//! The worker, a process that connects outward to the store and runs its owner's turns.
//!
//! [`Launcher`] keeps one manager process running for each scope, which is a worker's identity. The
//! manager, in [`run_manager`], keeps its worker alive and up to date. In the worker, [`serve()`]
//! polls for assignments, `dispatch` starts a job for each, and `turn` hands a turn to a session
//! runner.

mod context;
mod dispatch;
mod inventory;
mod ipc;
mod launcher;
mod maintenance;
mod manager;
mod manager_state;
mod serve;
mod settings;
mod turn;

pub use self::ipc::{FENCED_EXIT_CODE, FenceRecord, WorkerRunArgs};
pub use self::launcher::{Launcher, ManagerLock, ManagerRecord};
pub use self::manager::{ManagerOutcome, run_manager};
pub use self::manager_state::{ManagerState, QuarantinedRuntime, Runtime};
pub use self::serve::serve;
pub use self::settings::WorkerSettings;
