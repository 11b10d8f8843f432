//! Stores and serves the release target, which is the release that the server wants workers to run.
//!
//! The target is kept in the store, so that all replicas of a server report the same one.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Op, OpContext, set_server_setting};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::release_target::ReleaseTarget;
use crate::store::{Store, decode_json};

/// The name of the server setting that holds the release target, as JSON.
const SETTING_NAME: &str = "release";
/// The topic on which listeners are woken when the release target is set.
const WAKE_TOPIC: &str = "release";
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(20);

/// Sets the release target, or clears it if given `None`, and wakes the requests that wait for it.
pub async fn set_target(store: &Store, release_target: Option<&ReleaseTarget>) -> Result<()> {
    let mut db = store.write().await?;
    let json = serde_json::to_string(&release_target)?;
    set_server_setting(&mut db, SETTING_NAME, &json).await?;
    store.commit_and_wake(db, &[WAKE_TOPIC.to_owned()]).await
}

/// An operation that returns the release target, and that can long-poll for a change to it.
///
/// The managers (the processes that restart and update workers) of every earlier release send this
/// request, so its name and its fields must not change.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitRelease {
    /// The release target that the caller has last seen.
    pub known: Option<ReleaseTarget>,
    /// Whether to wait for a change if the stored target is the same as `known`.
    pub waits: bool,
}

impl Op for AwaitRelease {
    const NAME: &'static str = "release/await";
    const ACCESS: AccessLevel = AccessLevel::Account;
    const IS_FREQUENT: bool = true;
    type Output = Option<ReleaseTarget>;

    fn max_wait(&self) -> Duration {
        LONG_POLL_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<ReleaseTarget>> {
        // Listen before reading, so that a change between the two is not missed.
        let mut listener = cx.store.listen(WAKE_TOPIC).await?;
        let release_target = get_target(cx.store).await?;
        if !self.waits || release_target != self.known {
            return Ok(release_target);
        }

        let deadline = Instant::now() + self.max_wait();
        let may_have_changed = listener.wait_with_jitter(deadline).await;
        if may_have_changed {
            return get_target(cx.store).await;
        }
        Ok(release_target)
    }
}

/// Returns the release target, or `None` if the server has none.
pub async fn get_target(store: &Store) -> Result<Option<ReleaseTarget>> {
    let json: Option<String> = sqlx::query_scalar("SELECT value FROM server_facts WHERE name = $1")
        .bind(SETTING_NAME)
        .fetch_optional(store.read_pool())
        .await?;
    let Some(json) = json else { return Ok(None) };
    decode_json(&json, "the release target")
}
