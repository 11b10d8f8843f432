//! The release that the server advertises. It is in the store, so that all replicas say the same.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Context, Op, set_server_fact};
use crate::error::Result;
use crate::model::access::Access;
use crate::model::advert::Advert;
use crate::store::Store;

const TOPIC: &str = "release";

/// Advertises a release, or with `None` withdraws the current one.
pub async fn advertise(store: &Store, advert: Option<&Advert>) -> Result<()> {
    let mut db = store.write().await?;
    set_server_fact(&mut db, TOPIC, &serde_json::to_string(&advert)?).await?;
    store.commit_and_wake(db, &[TOPIC.to_owned()]).await
}

/// Managers of every earlier release send this, so its name and its shape must stay.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitRelease {
    pub known: Option<Advert>,
    /// Whether to wait a while for it to differ from that.
    pub waits: bool,
}

impl Op for AwaitRelease {
    const NAME: &'static str = "release/await";
    const ACCESS: Access = Access::Account;
    type Output = Option<Advert>;

    fn wait(&self) -> Duration {
        Duration::from_secs(20)
    }

    async fn run(self, cx: &Context<'_>) -> Result<Option<Advert>> {
        let mut listener = cx.store.listen(TOPIC).await?;
        let advert = read(cx.store).await?;
        let is_known = self.waits && advert == self.known;
        if is_known && listener.is_woken_before(Instant::now() + self.wait()).await {
            return read(cx.store).await;
        }
        Ok(advert)
    }
}

pub async fn read(store: &Store) -> Result<Option<Advert>> {
    let query = sqlx::query_scalar::<_, String>("SELECT value FROM server_facts WHERE name = $1");
    let stored = query.bind(TOPIC).fetch_optional(store.pool()).await?;
    Ok(serde_json::from_str(stored.as_deref().unwrap_or("null"))?)
}
