//! Defines the operation that checks the health of the store.

use serde::{Deserialize, Serialize};

use super::{Op, OpContext};
use crate::error::Result;
use crate::model::access::AccessLevel;

/// An operation that fails if the store is damaged or cannot be written to.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckStore;

impl Op for CheckStore {
    const NAME: &'static str = "store/check";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        cx.store.check_health().await
    }
}
