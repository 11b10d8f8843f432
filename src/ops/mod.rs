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
pub mod registry;
pub mod release;
pub mod roles;
pub mod sessions;
pub mod skills;
mod tombstones;
pub mod tunnels;
pub mod workers;
pub mod workspace;

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::model::access::{AccessLevel, Principal};
use crate::model::workspace::Caller;
use crate::store::{Db, Store};

/// In a `workspace` column: every workspace of the row's owner.
const ALL_WORKSPACES: &str = "";

/// How long an op may take that erases something, as that can rewrite the whole store.
const ERASE_TIMEOUT: Duration = Duration::from_secs(120);

/// How long an op with a large answer may wait for a server to have room for that.
const LARGE_RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);

/// A request, which knows its name, who may make it, its answer, and how to get from one to the other.
pub trait Op: Serialize + DeserializeOwned + Send {
    const NAME: &'static str;
    const ACCESS: AccessLevel;
    /// Whether its answer can take tens of megabytes. A server bounds how many of those it holds.
    const HAS_LARGE_RESPONSE: bool = false;
    type Output: Serialize + DeserializeOwned + Send;

    /// What this very request needs, where that is more than others of its kind do.
    fn access(&self) -> AccessLevel {
        Self::ACCESS
    }

    /// How long it may wait for something to happen before it answers.
    fn max_wait(&self) -> Duration {
        Duration::ZERO
    }

    fn run(self, cx: &OpContext<'_>) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// What an operation runs with.
pub struct OpContext<'a> {
    store: &'a Store,
    principal: &'a Principal,
    /// Whose private rows it sees.
    user: &'a str,
    caller: &'a Caller,
}

impl OpContext<'_> {
    /// Whether the caller has opened the store, and so could read all of it anyway.
    fn has_direct_store_access(&self) -> bool {
        self.principal.token.is_none()
    }

    /// Whether an agent makes the call: through a tool, from its shell, or with its session's token.
    fn is_agent(&self) -> bool {
        self.caller.is_tool_call
            || self.caller.agent.is_some()
            || self.principal.grant.session.is_some()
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
    let caller = &principal.authorize(op.access(), caller.clone())?;
    let cx = OpContext { store, principal, user: &principal.user, caller };
    for former in &caller.workspace.auto_merge_ids {
        Box::pin(workspace::migrate_from_former_id(&cx, former)).await?;
    }
    let output = op.run(&cx).await;
    tracing::debug!(succeeded = output.is_ok(), "ran");
    output
}

/// Refuses an edit unless `basis`, the digest of what it was made from, is that of what is stored.
/// Call this inside the transaction that writes, or two edits could both pass.
fn check_base_digest(basis: Option<&str>, stored: &str) -> Result<()> {
    if basis.is_none_or(|basis| basis == stored) {
        return Ok(());
    }
    Err(Error::conflict("someone has changed this since you opened it")
        .hint("copy your text, and open the page again"))
}

fn now_micros() -> i64 {
    Timestamp::now().as_microsecond()
}

fn timestamp_from_micros(microseconds: i64) -> Result<Timestamp> {
    Timestamp::from_microsecond(microseconds)
        .map_err(|error| Error::failed(format!("the store holds an invalid time: {error}")))
}

/// Notes something about the server where every replica finds it.
async fn set_server_setting(db: &mut Db, name: &str, value: &str) -> Result<()> {
    let sql = "INSERT INTO server_facts (name, value) VALUES ($1, $2)
               ON CONFLICT (name) DO UPDATE SET value = $2";
    sqlx::query(sql).bind(name).bind(value).execute(db).await?;
    Ok(())
}
