//! The store's health.

use serde::{Deserialize, Serialize};

use super::{Context, Op};
use crate::error::Result;
use crate::model::access::Access;

/// Fails if the store is damaged or cannot be written.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckStore;

impl Op for CheckStore {
    const NAME: &'static str = "store/check";
    const ACCESS: Access = Access::Owner;
    type Output = ();

    async fn run(self, cx: &Context<'_>) -> Result<()> {
        cx.store.check().await
    }
}
