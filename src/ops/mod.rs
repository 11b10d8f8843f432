//! Defines every operation (op) that can be run against the store.
//!
//! Each resource has one module, which holds its operations and their SQL. All SQL is written in
//! the subset that SQLite and PostgreSQL share. Queries that several resources need are in private
//! modules of their own, so that no two resources import each other.

pub mod accounts;
pub mod apis;
pub mod cybos;
pub mod dump;
mod effective_role;
pub mod files;
pub mod health;
pub mod housekeeping;
pub mod instructions;
pub mod mcp_servers;
pub mod meaning;
pub mod memory;
pub mod notify;
pub mod registry;
pub mod release;
pub mod roles;
mod secret;
pub mod sessions;
mod sharing;
pub mod skills;
mod tombstones;
pub mod tunnels;
mod worker_table;
pub mod workers;
pub mod workspace;

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::model::access::{AccessLevel, Principal};
use crate::model::ids::LeaseKey;
use crate::model::session::Lease;
use crate::model::time::UnixMicros;
use crate::model::workspace::Caller;
use crate::store::{Db, Store};

/// The value of a `workspace` column that makes a row apply to every workspace of its owner.
const ALL_WORKSPACES: &str = "";

/// The time allowed for an operation that erases data. It is long because erasing can rewrite the
/// whole store.
const ERASE_TIMEOUT: Duration = Duration::from_secs(120);

/// The time for which an operation with a large response may wait until the server has room for
/// that response.
const LARGE_RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);

/// An operation on the store. The implementing type holds the parameters of the request.
pub trait Op: Serialize + DeserializeOwned + Send {
    /// The name under which a server offers the operation, such as `memory/recall`.
    const NAME: &'static str;
    /// The rights that every request of this type requires. See also [`Op::access`].
    const ACCESS: AccessLevel;
    /// Whether the response can be tens of megabytes in size. A server limits how many such
    /// responses it holds at one time.
    const HAS_LARGE_RESPONSE: bool = false;
    /// Whether a server gets thousands of these in a second. It then logs only those that fail, and
    /// also takes them on a stream. Such an operation must be safe to repeat.
    const IS_FREQUENT: bool = false;
    /// The type of the response.
    type Output: Serialize + DeserializeOwned + Send;

    /// Returns the rights that this particular request requires. An operation overrides this if
    /// some of its parameters require more than [`Op::ACCESS`].
    fn access(&self) -> AccessLevel {
        Self::ACCESS
    }

    /// Returns how long the operation may wait before it responds. A client adds this to its
    /// request timeout.
    fn max_wait(&self) -> Duration {
        Duration::ZERO
    }

    /// Returns whether more such requests will follow, so that it pays to open a stream.
    fn prefers_stream(&self) -> bool {
        Self::IS_FREQUENT
    }

    /// Returns the parameters that must match for a cached response to stand in for this request's.
    fn cache_key(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    /// Performs the operation. The free function [`run`] checks the caller's rights beforehand.
    fn run(self, cx: &OpContext<'_>) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// The store that an operation runs against, and the identity that it runs under.
pub struct OpContext<'a> {
    store: &'a Store,
    principal: &'a Principal,
    /// The user whose private rows the operation sees.
    user: &'a str,
    caller: &'a Caller,
}

impl OpContext<'_> {
    /// Returns whether the calling process has opened the store itself, instead of going through a
    /// server. Such a process could read all of the store anyway.
    fn has_direct_store_access(&self) -> bool {
        self.principal.token.is_none() && self.caller.agent_scope.is_none()
    }

    /// Returns whether the caller may see all of its user's sessions.
    fn has_full_access(&self) -> bool {
        self.principal.grant.is_full && self.caller.agent_scope.is_none()
    }

    /// Returns the lease (the exclusive right to write a turn's events) on the turn that the
    /// calling agent works in. There is one only if the call was forwarded by a runner, which is
    /// the code that drives the agent.
    fn agent_lease(&self) -> Option<&Lease> {
        self.caller.agent_scope.as_ref()?.lease.as_ref()
    }

    /// Returns the lease key with which the caller proves its right to a session. This is
    /// `given_key` if the request has one, and otherwise the key of the runner's lease.
    fn lease_key<'a>(&'a self, given_key: Option<&'a LeaseKey>) -> Option<&'a LeaseKey> {
        given_key.or(self.agent_lease().map(|lease| &lease.key))
    }

    /// Returns whether an agent is making the call, whether through a tool, from its shell or
    /// through its runner.
    fn is_agent(&self) -> bool {
        self.caller.is_tool_call || self.caller.agent.is_some() || self.caller.agent_scope.is_some()
    }

    /// Returns the id of the caller's workspace.
    fn workspace(&self) -> &str {
        &self.caller.workspace.id
    }
}

/// Checks that `principal` may run `op` for `caller`, and then runs it.
///
/// Data that is still stored under a former id of the caller's workspace is migrated first.
pub async fn run<O: Op>(
    store: &Store,
    principal: &Principal,
    caller: &Caller,
    op: O,
) -> Result<O::Output> {
    let caller = &principal.authorize(op.access(), caller.clone())?;
    let cx = OpContext { store, principal, user: &principal.user, caller };
    for former_id in &caller.workspace.auto_merge_ids {
        Box::pin(workspace::migrate_from_former_id(&cx, former_id)).await?;
    }
    let output = op.run(&cx).await;
    tracing::debug!(succeeded = output.is_ok(), "ran");
    output
}

/// Refuses an edit if the stored item has changed since the user opened it.
///
/// `base_digest` is the digest of the version that the edit was made from, and `None` skips the
/// check. Call this inside the write transaction, or two concurrent edits could both pass.
fn check_base_digest(base_digest: Option<&str>, stored_digest: &str) -> Result<()> {
    if base_digest.is_some_and(|base_digest| base_digest != stored_digest) {
        return Err(Error::conflict("someone has changed this since you opened it")
            .hint("copy your text, and open the page again"));
    }
    Ok(())
}

/// Returns this machine's current time.
fn now_micros() -> UnixMicros {
    Timestamp::now().into()
}

/// Saves a setting of the server in the store, where every replica can read it.
async fn set_server_setting(db: &mut Db, name: &str, value: &str) -> Result<()> {
    let sql = "INSERT INTO server_facts (name, value) VALUES ($1, $2)
               ON CONFLICT (name) DO UPDATE SET value = $2";
    sqlx::query(sql).bind(name).bind(value).execute(db).await?;
    Ok(())
}
