//! Sessions, their turns and their events, each private to its owner.
//!
//! [`steer`] has what a user asks for, [`run`] and [`record`] what the holder of a lease does, and
//! [`read`] and [`events`] what both see. All of them change a session only through a [`txn::Ledger`].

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
