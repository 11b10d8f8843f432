//! Everything that can be asked of the store: a module for each resource, with its SQL.
//!
//! The SQL is the subset that SQLite and PostgreSQL share.

pub mod accounts;
pub mod apis;
pub mod cybos;
pub mod dump;
pub mod files;
pub mod health;
pub mod memory;
pub mod release;
pub mod roles;
pub mod sessions;
pub mod skills;
pub mod table;
pub mod tunnels;
mod withdrawn;
pub mod workers;
pub mod workspace;

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::model::access::{Access, Principal};
use crate::model::workspace::Caller;
use crate::store::{Db, Store};

/// In a `workspace` column: every workspace of the row's owner.
const EVERYWHERE: &str = "";

/// A request, which knows its name, who may make it, its answer, and how to get from one to the other.
pub trait Op: Serialize + DeserializeOwned + Send {
    const NAME: &'static str;
    const ACCESS: Access;
    type Output: Serialize + DeserializeOwned + Send;

    /// What this very request needs, where that is more than others of its kind do.
    fn access(&self) -> Access {
        Self::ACCESS
    }

    /// How long it may wait for something to happen before it answers.
    fn wait(&self) -> Duration {
        Duration::ZERO
    }

    fn run(self, cx: &Context<'_>) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// What an operation runs with.
pub struct Context<'a> {
    store: &'a Store,
    principal: &'a Principal,
    /// Whose private rows it sees.
    user: &'a str,
    caller: &'a Caller,
}

impl Context<'_> {
    /// Whether the caller has opened the store, and so could read all of it anyway.
    fn is_direct(&self) -> bool {
        self.principal.token.is_none()
    }

    fn workspace(&self) -> &str {
        &self.caller.workspace.id
    }
}

pub async fn run<O: Op>(
    store: &Store,
    principal: &Principal,
    caller: &Caller,
    op: O,
) -> Result<O::Output> {
    let caller = &principal.admit(op.access(), caller.clone())?;
    let cx = Context { store, principal, user: &principal.user, caller };
    for former in &caller.workspace.formerly {
        Box::pin(workspace::adopt(&cx, former)).await?;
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

/// Notes something about the server where every replica finds it.
async fn set_server_fact(db: &mut Db, name: &str, value: &str) -> Result<()> {
    let sql = "INSERT INTO server_facts (name, value) VALUES ($1, $2)
               ON CONFLICT (name) DO UPDATE SET value = $2";
    sqlx::query(sql).bind(name).bind(value).execute(db).await?;
    Ok(())
}
