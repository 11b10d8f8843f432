//! Operations on sessions, their turns and their events. A session is private to its owner.
//!
//! [`control`] has the operations that a user requests. [`lease`], [`record`] and [`diff`] have the
//! operations for the process that runs a turn. That process is called the holder of the lease,
//! which is the exclusive, expiring right to write the turn's events. [`read`] and [`events`] let
//! both the user and the holder read a session. All of these change a session only through a
//! [`txn::SessionTxn`]. [`maintenance`] has the work that a worker does outside a session's turns.

mod adoption;
mod approvals;
pub(super) mod assignment;
mod control;
mod diff;
mod events;
pub(super) mod expiry;
mod folder_task;
mod lease;
mod maintenance;
pub(super) mod maintenance_table;
mod queue;
mod read;
mod record;
pub(super) mod retention;
mod row;
mod runs;
mod settings_change;
pub(super) mod table;
pub(super) mod txn;
mod worktree;

pub use self::adoption::AdoptedConversation;
pub use self::approvals::{ClearStandingApprovals, DecideApproval};
pub(super) use self::control::stop_all;
pub use self::control::{
    ReleaseHeldTurns, RemoveSession, SendTurn, StartSession, StopSession, TurnOverrides,
};
pub use self::diff::{GetDiff, SaveDiff};
pub(super) use self::events::EventRow;
pub use self::events::{ReadEvents, SessionPage};
pub use self::folder_task::RequestFolderTask;
pub use self::lease::{ClaimTurn, ClaimedTurn, OpenSession, SetWorkFolder};
pub use self::maintenance::{
    AwaitMaintenance, FinishMaintenance, MaintenanceReport, MaintenanceState,
};
pub use self::maintenance_table::{MaintenanceJob, MaintenanceKind, MaintenanceTask, RunAction};
pub use self::queue::{ListOpenPrompts, WithdrawTurn};
pub use self::read::{CountWaitingSessions, GetSession, ListSessions, SessionFilter};
pub use self::record::RecordEvents;
pub use self::retention::{GetRetention, SetRetention};
pub use self::runs::{ControlRun, RecordRunUndo};
pub use self::worktree::{MergeOutcome, MergeWorktree, RemoveWorktree};
