//! Operations on sessions, their turns and their events. A session is private to its owner.
//!
//! [`control`] has the operations that a user requests. [`run`], [`record`] and [`diff`] have those
//! that the holder of a lease uses. [`read`] and [`events`] let both of them read a session. All of
//! these change a session only through a [`txn::SessionTxn`].

mod control;
mod diff;
mod events;
mod read;
mod record;
mod run;
pub(super) mod table;
pub(super) mod txn;

pub(super) use self::control::stop_all;
pub use self::control::{
    DecideApproval, ReleaseHeldTurns, RemoveSession, SendTurn, StartSession, StopSession,
    TurnOverrides,
};
pub use self::diff::{GetDiff, SaveDiff};
pub(super) use self::events::EventRow;
pub use self::events::{ReadEvents, ReadEventsResponse};
pub use self::read::{GetSession, ListSessions};
pub use self::record::RecordEvents;
pub(super) use self::run::authenticate_agent;
pub use self::run::{ClaimTurn, ClaimedTurn, IssueAgentToken, OpenSession};
