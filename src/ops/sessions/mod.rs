//! Sessions, their turns and their events, each private to its owner.
//!
//! [`steer`] has what a user asks for, [`run`] and [`record`] what the holder of a lease does, and
//! [`read`] and [`events`] what both see. All of them change a session only through a [`ledger::Ledger`].

mod diff;
mod events;
pub(super) mod ledger;
mod read;
mod record;
mod run;
mod steer;
pub(super) mod table;

pub use self::diff::{GetDiff, SaveDiff};
pub(super) use self::events::EventRow;
pub use self::events::{Page, ReadEvents};
pub use self::read::{GetSession, ListSessions};
pub use self::record::RecordEvents;
pub(super) use self::run::agent_with;
pub use self::run::{AdmitAgent, ClaimTurn, Job, OpenSession};
pub(super) use self::steer::stop_all;
pub use self::steer::{
    Decide, ReleaseTurns, RemoveSession, SendTurn, StartSession, StopSession, Wish,
};
