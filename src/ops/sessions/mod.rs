//! Sessions, their turns and their events, each private to its owner.
//!
//! [`steer`] has what a user asks for, [`run`] what the holder of a lease does, and [`read`] what
//! both see. All of them change a session only through a [`ledger::Ledger`].

mod diff;
pub(super) mod ledger;
mod read;
mod run;
mod steer;

pub use self::diff::{GetDiff, SaveDiff};
pub(super) use self::read::EventRow;
pub use self::read::{GetSession, ListSessions, Page, ReadEvents};
pub(super) use self::run::agent_with;
pub use self::run::{AdmitAgent, ClaimTurn, Job, OpenSession, RecordEvents};
pub use self::steer::{Decide, RemoveSession, SendTurn, StartSession, StopSession, Wish};
