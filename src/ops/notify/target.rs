//! Sends one notification to a user's webhook or command.

use std::time::Duration;

use reqwest::RequestBuilder;
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;

use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::text;
use crate::store::{Db, Store, decode_json};
use crate::sys::{env, guard, http};

const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// The size of a command's output that is read. It is not used.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// The place at which a user is notified. It does not implement `Debug`, as an address is a secret.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NotifyTarget {
    Webhook {
        format: WebhookFormat,
        url: Url,
    },
    /// A program and its arguments, which run on the machine that has the store.
    Command(Vec<String>),
}

/// The form in which a webhook takes a notification.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::EnumString, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WebhookFormat {
    Ntfy,
    Slack,
    Json,
}

/// All that a notification says. It has nothing of the conversation but its title.
pub struct Notification<'a> {
    /// A text that is the same each time that this notification is tried.
    pub id: String,
    pub session: Option<&'a str>,
    pub title: &'a str,
    /// The session's state, such as `needs you` or `failed`.
    pub status: &'a str,
}

impl NotifyTarget {
    /// Returns the webhook at an address that the user has typed. An error does not repeat it.
    pub fn parse_webhook(format: WebhookFormat, address: &str) -> Result<Self> {
        let url = Url::parse(address.trim()).map_err(|_| {
            Error::usage("that is not an address")
                .hint("give all of it, as in https://ntfy.sh/TOPIC")
        })?;
        Ok(Self::Webhook { format, url })
    }

    /// Describes the target without its secret parts.
    pub fn describe(&self) -> String {
        match self {
            Self::Webhook { format, url } => {
                format!("{format} at {}", url.origin().ascii_serialization())
            }
            Self::Command(words) => {
                format!("the command `{}`", words.first().map_or("", String::as_str))
            }
        }
    }
}

/// Returns the text with which `user`'s target is sealed.
pub fn purpose(user: &str) -> String {
    format!("notifications for {user}")
}

/// Sends `notification` to `user`. It does nothing if they have no target, or have been removed.
pub async fn send(store: &Store, user: &str, notification: &Notification<'_>) -> Result<()> {
    let sql = "SELECT sealed, COALESCE(is_owner, 1), (SELECT value FROM server_facts WHERE name = 'address')
               FROM notify_targets LEFT JOIN users ON users.name = owner
               WHERE owner = $1 AND removed_at IS NULL";
    let row: Option<(String, i64, Option<String>)> =
        sqlx::query_as(sql).bind(user).fetch_optional(store.read_pool()).await?;
    let Some((sealed, is_owner, server_address)) = row else { return Ok(()) };
    let json = store.unseal(&sealed, &purpose(user)).map_err(|_| {
        Error::failed("the target was sealed under another key").hint("set it again")
    })?;
    let target = decode_json(&json, "the target of notifications")?;
    let link = server_address.map(|address| match notification.session {
        Some(id) => format!("{address}/sessions/{id}"),
        None => address,
    });

    let sending = async {
        match target {
            NotifyTarget::Webhook { format, url } => {
                post(format, url, is_owner != 0, notification, link.as_deref()).await
            }
            NotifyTarget::Command(words) => {
                run_command(&words, notification, link.as_deref()).await
            }
        }
    };
    let timed_out =
        || Err(Error::failed(format!("it took over {} seconds", SEND_TIMEOUT.as_secs())));
    tokio::time::timeout(SEND_TIMEOUT, sending).await.unwrap_or_else(|_| timed_out())
}

/// Keeps the cause of the last failure, so that the user can be shown it.
pub async fn record_result(db: &mut Db, user: &str, result: &Result<()>) -> Result<()> {
    let cause = result.as_ref().err().map(|error| text::one_line(&error.message).replace('\0', ""));
    let update = sqlx::query("UPDATE notify_targets SET last_error = $2 WHERE owner = $1");
    update.bind(user).bind(cause).execute(db).await?;
    Ok(())
}

async fn post(
    format: WebhookFormat,
    url: Url,
    may_be_private: bool,
    notification: &Notification<'_>,
    link: Option<&str>,
) -> Result<()> {
    let address = ServerAddress::of_url(&url)?;
    let client = if may_be_private {
        http::client_for(&address)?
    } else {
        http::public_client_for(&url).await?
    };
    let request = build_request(format, url, &client, notification, link);
    let status = request.send().await.map_err(http::request_error)?.status();
    if !status.is_success() {
        return Err(Error::failed(format!("{address} answered {status}")));
    }
    Ok(())
}

fn build_request(
    format: WebhookFormat,
    mut url: Url,
    client: &reqwest::Client,
    Notification { id, session, title, status }: &Notification<'_>,
    link: Option<&str>,
) -> RequestBuilder {
    match format {
        WebhookFormat::Ntfy => {
            // Unlike its headers, ntfy's query parameters can hold any text.
            url.query_pairs_mut().append_pair("title", &format!("Cyborgy: {status}"));
            url.query_pairs_mut().extend_pairs(link.map(|link| ("click", link)));
            client.post(url).body((*title).to_owned())
        }
        WebhookFormat::Slack => {
            // Unescaped, a title could make a link or mention a whole channel.
            let title = title.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            let subject = link.map_or(title.clone(), |link| format!("<{link}|{title}>"));
            client.post(url).json(&json!({"text": format!("{subject}: {status}")}))
        }
        WebhookFormat::Json => {
            let body = json!({"id": id, "session": session, "title": title, "status": status, "url": link});
            client.post(url).json(&body)
        }
    }
}

async fn run_command(
    words: &[String],
    notification: &Notification<'_>,
    link: Option<&str>,
) -> Result<()> {
    let (program, args) =
        words.split_first().ok_or_else(|| Error::invalid("the command is empty"))?;
    let mut command = guard::command(program.as_ref());
    command.args(args);
    for name in [env::DATABASE_URL, env::SECRET_KEY, env::TOKEN] {
        command.env_remove(name);
    }
    command.env("CYBORGY_NOTIFY_TITLE", notification.title.replace('\0', ""));
    command.env("CYBORGY_NOTIFY_STATUS", notification.status);
    command.env("CYBORGY_NOTIFY_SESSION", notification.session.unwrap_or_default());
    command.env("CYBORGY_NOTIFY_URL", link.unwrap_or_default());
    let output = guard::output(&mut command, MAX_OUTPUT_BYTES).await;
    output.map(drop).map_err(|cause| Error::failed(format!("`{program}` failed: {cause}")))
}
