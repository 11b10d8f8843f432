//! Defines the operations that set up and try a user's notifications.

pub mod outbox;
mod target;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

use self::target::Notification;
pub use self::target::{NotifyTarget, WebhookFormat};
use super::{Op, OpContext};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::address::ServerAddress;
use crate::model::{limits, text};
use crate::sys::{self, http};

/// How long a client waits for a test, which is longer than one delivery may take.
const TEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Sets the place at which the user is notified, or turns their notifications off.
#[derive(Serialize, Deserialize)]
pub struct SetNotifyTarget {
    pub target: Option<NotifyTarget>,
}

impl Op for SetNotifyTarget {
    const NAME: &'static str = "notify/set";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut row = None;
        if let Some(target) = &self.target {
            let json = serde_json::to_string(target)?;
            limits::CREDENTIAL_BYTES.check(json.len())?;
            text::reject_nul(&target.describe())?;
            authorize(target, cx).await?;
            row = Some((cx.store.seal(&json, &target::purpose(cx.user))?, target.describe()));
        }
        let mut db = cx.store.write().await?;
        let delete = sqlx::query("DELETE FROM notify_targets WHERE owner = $1");
        delete.bind(cx.user).execute(&mut *db).await?;
        if let Some((sealed, description)) = row {
            let sql = "INSERT INTO notify_targets (owner, sealed, description) VALUES ($1, $2, $3)";
            sqlx::query(sql).bind(cx.user).bind(sealed).bind(description).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    }
}

/// Fails if the caller may not have the store's machine use `target`.
async fn authorize(target: &NotifyTarget, cx: &OpContext<'_>) -> Result<()> {
    match target {
        NotifyTarget::Command(_) if cx.has_direct_store_access() => Ok(()),
        NotifyTarget::Command(_) => {
            let message =
                "a command would run on the server, so it cannot be set through the server";
            Err(Error::new(ErrorKind::Forbidden, message).hint("use a webhook"))
        }
        NotifyTarget::Webhook { url, .. } => {
            ServerAddress::of_url(url)
                .map_err(|_| Error::invalid("the webhook's address is not an http or https URL"))?;
            // This is checked again for each notification, as a name can come to mean another host.
            if !cx.principal.is_owner {
                http::public_client_for(url).await?;
            }
            Ok(())
        }
    }
}

/// What a user is shown of their target.
#[derive(Debug, FromRow, Serialize, Deserialize)]
pub struct NotifyStatus {
    pub description: String,
    /// Why the last notification could not be delivered, if it could not.
    pub last_error: Option<String>,
}

/// Returns the user's target, if they have one.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetNotifyTarget;

impl Op for GetNotifyTarget {
    const NAME: &'static str = "notify/get";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<NotifyStatus>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<NotifyStatus>> {
        let query =
            sqlx::query_as("SELECT description, last_error FROM notify_targets WHERE owner = $1");
        Ok(query.bind(cx.user).fetch_optional(cx.store.read_pool()).await?)
    }
}

/// Sends the user a notification now, and returns the description of their target.
#[derive(Debug, Serialize, Deserialize)]
pub struct TestNotifyTarget;

impl Op for TestNotifyTarget {
    const NAME: &'static str = "notify/test";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = String;

    fn max_wait(&self) -> Duration {
        TEST_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<String> {
        let Some(status) = GetNotifyTarget.run(cx).await? else {
            return Err(Error::not_found("notifications are not set up")
                .hint("run `cyborgy notify set --ntfy https://ntfy.sh/YOUR-TOPIC`"));
        };
        let title = "Notifications from Cyborgy work";
        let notification =
            Notification { id: sys::new_id()?, session: None, title, status: "test" };
        let result = target::send(cx.store, cx.user, &notification).await;
        let mut db = cx.store.write().await?;
        target::record_result(&mut db, cx.user, &result).await?;
        db.commit().await?;
        // The fault is the target's, and not this server's.
        result.map_err(|mut error| {
            error.kind = ErrorKind::Conflict;
            error.with_context("the notification was not delivered")
        })?;
        Ok(status.description)
    }
}
