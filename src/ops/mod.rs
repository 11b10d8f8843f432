//! Everything that can be asked of the store: a module for each resource, with its SQL.
//!
//! The SQL is the subset that SQLite and PostgreSQL share.

pub mod cybos;
pub mod health;
pub mod memory;
pub mod roles;
pub mod skills;
pub mod workspace;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::model::workspace::Caller;
use crate::store::Store;

/// In a `workspace` column: every workspace of the row's owner.
const EVERYWHERE: &str = "";

/// A request, which knows its name, its answer, and how to get from one to the other.
pub trait Op: Serialize + DeserializeOwned + Send {
    const NAME: &'static str;
    type Output: Serialize + DeserializeOwned + Send;

    fn run(self, cx: &Context<'_>) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// What an operation runs with.
pub struct Context<'a> {
    store: &'a Store,
    user: &'a str,
    caller: &'a Caller,
}

impl Context<'_> {
    fn workspace(&self) -> &str {
        &self.caller.workspace.id
    }
}

pub async fn run<O: Op>(store: &Store, user: &str, caller: &Caller, op: O) -> Result<O::Output> {
    let cx = Context { store, user, caller };
    for former in &caller.workspace.formerly {
        workspace::adopt(&cx, former).await?;
    }
    let output = op.run(&cx).await;
    tracing::debug!(succeeded = output.is_ok(), "ran");
    output
}

fn now() -> i64 {
    Timestamp::now().as_microsecond()
}

fn timestamp(microseconds: i64) -> Result<Timestamp> {
    Timestamp::from_microsecond(microseconds)
        .map_err(|error| Error::failed(format!("the store holds an invalid time: {error}")))
}
