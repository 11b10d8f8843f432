//! The release that the server advertises. It is in the store, so that all replicas say the same.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Op, OpContext, set_server_setting};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::release_target::ReleaseTarget;
use crate::store::Store;

const TOPIC: &str = "release";

/// Advertises a release, or with `None` withdraws the current one.
pub async fn set_target(store: &Store, advert: Option<&ReleaseTarget>) -> Result<()> {
    let mut db = store.write().await?;
    set_server_setting(&mut db, TOPIC, &serde_json::to_string(&advert)?).await?;
    store.commit_and_wake(db, &[TOPIC.to_owned()]).await
}

/// Managers of every earlier release send this, so its name and its shape must stay.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitRelease {
    pub known: Option<ReleaseTarget>,
    /// Whether to wait a while for it to differ from that.
    pub waits: bool,
}

impl Op for AwaitRelease {
    const NAME: &'static str = "release/await";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<ReleaseTarget>;

    fn max_wait(&self) -> Duration {
        Duration::from_secs(20)
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<ReleaseTarget>> {
        let mut listener = cx.store.listen(TOPIC).await?;
        let advert = get_target(cx.store).await?;
        let is_known = self.waits && advert == self.known;
        if is_known && listener.wait_with_jitter(Instant::now() + self.max_wait()).await {
            return get_target(cx.store).await;
        }
        Ok(advert)
    }
}

pub async fn get_target(store: &Store) -> Result<Option<ReleaseTarget>> {
    let query = sqlx::query_scalar::<_, String>("SELECT value FROM server_facts WHERE name = $1");
    let stored = query.bind(TOPIC).fetch_optional(store.read_pool()).await?;
    Ok(serde_json::from_str(stored.as_deref().unwrap_or("null"))?)
}
