//! The queries that a server runs to relay tunnel traffic.
//!
//! They are ordinary functions rather than operations, because neither a tunnel's opener (the
//! process that asked for it) nor its visitor presents a token. The opener connects with the
//! tunnel's key. A visitor of a private tunnel is given a single-use ticket in a URL, and exchanges
//! it for a pass in a cookie.
//!
//! The heartbeat here is a tunnel's: the server regularly records that the opener is still
//! connected.

use std::time::{Duration, Instant};

use sqlx::{AssertSqlSafe, FromRow, Row};

use super::{DISCONNECT_GRACE_PERIOD, Tunnel, TunnelRow};
use crate::error::{Error, Result};
use crate::model::access::Principal;
use crate::model::ids::TunnelId;
use crate::model::time::UnixMicros;
use crate::ops::{secret, set_server_setting};
use crate::store::{Db, Store};

/// The name of the server setting that [`set_origin_pattern`] writes.
const ORIGIN_PATTERN_SETTING: &str = "tunnel origins";
/// An SQL condition: the tunnel has not expired at the time `$1`, and its user is not removed.
const IS_OPEN_SQL: &str =
    "expires_at > $1 AND owner IN (SELECT name FROM users WHERE removed_at IS NULL)";
/// How many times a connected tunnel is marked as seen in each [`DISCONNECT_GRACE_PERIOD`].
const HEARTBEATS_PER_GRACE_PERIOD: u32 = 3;

/// What a server needs to know to forward a visitor's request through a tunnel.
pub struct TunnelRoute {
    pub tunnel: Tunnel,
    /// Whether the visitor may use the tunnel: either it is public, or the visitor has a pass.
    pub is_authorized: bool,
    /// The id of the opener's connection, while it is connected.
    pub connection: Option<String>,
    /// The address at which other replicas of the server reach the replica that has the connection.
    pub replica: Option<String>,
}

/// Records the pattern of the server's tunnel URLs. A server calls this when it starts.
///
/// `origin_pattern` is a tunnel's URL with `*` in place of its subdomain. It is empty if the server
/// has no domain for tunnels.
pub async fn set_origin_pattern(store: &Store, origin_pattern: &str) -> Result<()> {
    let mut db = store.write().await?;
    set_server_setting(&mut db, ORIGIN_PATTERN_SETTING, origin_pattern).await?;
    db.commit().await?;
    Ok(())
}

/// Returns the server's address and the pattern of its tunnel URLs. Fails if no server has started
/// on this store, or if the server has no domain for tunnels.
pub(super) async fn server_address_and_origin_pattern(db: &mut Db) -> Result<(String, String)> {
    let row: Option<(String, String)> = sqlx::query_as(
        "SELECT address.value, origins.value FROM server_facts AS address, server_facts AS origins
         WHERE address.name = 'address' AND origins.name = $1",
    )
    .bind(ORIGIN_PATTERN_SETTING)
    .fetch_optional(db)
    .await?;
    let (address, origin_pattern) = row.ok_or_else(no_server_error)?;
    if origin_pattern.is_empty() {
        return Err(Error::conflict("the server has no domain for tunnels")
            .hint("start it with `--tunnel-domain DOMAIN`, and point *.DOMAIN at it"));
    }
    Ok((address, origin_pattern))
}

/// Returns the error for opening a tunnel when no server is running.
pub fn no_server_error() -> Error {
    Error::not_found("a tunnel goes through a server, and none is running")
        .hint("run `cyborgy serve` on this machine, or `cyborgy login URL` to use another")
}

/// Records `connection` as the tunnel's connection, replacing any earlier one. Fails unless the
/// tunnel is open and `key` is its key.
pub async fn attach(
    store: &Store,
    id: &TunnelId,
    key: &str,
    connection: &str,
    replica: Option<&str>,
) -> Result<()> {
    let mut db = store.write().await?;
    let now = store.now_micros(&mut db).await?;
    let sql = format!(
        "UPDATE tunnels SET seen_at = $1, connection = $4, replica = $5
         WHERE id = $2 AND key = $3 AND {IS_OPEN_SQL}"
    );
    let updated = sqlx::query(AssertSqlSafe(sql))
        .bind(now)
        .bind(id)
        .bind(secret::hash_secret(key))
        .bind(connection)
        .bind(replica)
        .execute(&mut *db)
        .await?;
    if updated.rows_affected() == 0 {
        return Err(Error::not_found("the tunnel is closed, or has expired"));
    }
    // The wake-up makes the server that has the earlier connection cut it.
    store.commit_and_wake(db, &[id.to_string()]).await
}

/// Marks the tunnel as seen at regular intervals, and returns once `connection` has to be cut.
///
/// That is when the tunnel expires, is closed or gets another connection, or when the server stops.
pub async fn keep_alive_until_closed(store: &Store, id: &TunnelId, connection: &str) -> Result<()> {
    let heartbeat_interval = DISCONNECT_GRACE_PERIOD / HEARTBEATS_PER_GRACE_PERIOD;
    let mut listener = store.listen(id.as_str()).await?;
    loop {
        let Some(time_left) = record_heartbeat(store, id, connection).await? else { return Ok(()) };
        let wait_started = Instant::now();
        let is_server_running = listener.wait(time_left.min(heartbeat_interval)).await;
        // The expiry is detected without asking the store again, so that a slow store cannot keep
        // a tunnel open for longer.
        let has_expired = wait_started.elapsed() >= time_left;
        if !is_server_running || has_expired {
            return Ok(());
        }
    }
}

/// Marks the tunnel as seen now, and returns the time until it expires. Returns `None` if the
/// tunnel is no longer open, or if `connection` is no longer its connection.
async fn record_heartbeat(
    store: &Store,
    id: &TunnelId,
    connection: &str,
) -> Result<Option<Duration>> {
    let mut db = store.write().await?;
    let now = store.now_micros(&mut db).await?;
    let sql = format!(
        "UPDATE tunnels SET seen_at = $1 WHERE id = $2 AND connection = $3 AND {IS_OPEN_SQL}
         RETURNING expires_at"
    );
    let expires_at: Option<UnixMicros> = sqlx::query_scalar(AssertSqlSafe(sql))
        .bind(now)
        .bind(id)
        .bind(connection)
        .fetch_optional(&mut *db)
        .await?;
    let Some(expires_at) = expires_at else { return Ok(None) };
    db.commit().await?;
    Ok(Some(expires_at.saturating_duration_since(now)))
}

/// Marks the tunnel that has this connection as disconnected. The tunnel stays open, so its opener
/// can connect again.
pub async fn detach(store: &Store, connection: &str) -> Result<()> {
    let mut db = store.write().await?;
    sqlx::query("UPDATE tunnels SET connection = NULL, replica = NULL WHERE connection = $1")
        .bind(connection)
        .execute(&mut *db)
        .await?;
    db.commit().await?;
    Ok(())
}

/// Returns the route to the open tunnel with this subdomain, for a visitor who presents `pass`.
pub async fn find(store: &Store, subdomain: &str, pass: &str) -> Result<Option<TunnelRoute>> {
    let mut db = store.read_pool().acquire().await?;
    let now = store.now_micros(&mut db).await?;
    let sql = format!(
        "SELECT *, (
             SELECT COUNT(*) FROM tunnel_passes WHERE tunnel = id AND digest = $3 AND is_ticket = 0
         ) AS matching_passes
         FROM tunnels WHERE label = $2 AND {IS_OPEN_SQL}"
    );
    let row = sqlx::query(AssertSqlSafe(sql))
        .bind(now)
        .bind(subdomain)
        .bind(secret::hash_secret(pass))
        .fetch_optional(&mut *db)
        .await?;
    let Some(row) = row else { return Ok(None) };

    let tunnel_row = TunnelRow::from_row(&row)?;
    let matching_passes: i64 = row.try_get("matching_passes")?;
    let connection = tunnel_row.connection.clone();
    let replica = tunnel_row.replica.clone();
    let tunnel = tunnel_row.into_tunnel()?;
    let is_authorized = tunnel.is_public || matching_passes > 0;
    Ok(Some(TunnelRoute { tunnel, is_authorized, connection, replica }))
}

/// Returns the URL of a tunnel, and a single-use ticket that lets a signed-in browser into it.
/// Fails unless the tunnel is open and belongs to the browser's user.
pub async fn issue_ticket(
    store: &Store,
    browser: &Principal,
    typed_id: &str,
) -> Result<(String, String)> {
    let not_found_error = || Error::not_found("this tunnel is not yours, or is no longer open");
    let id: TunnelId = typed_id.parse().map_err(|_| not_found_error())?;

    let mut db = store.write().await?;
    let ticket = secret::new_secret()?;
    let now = store.now_micros(&mut db).await?;
    let sql = format!("SELECT url FROM tunnels WHERE id = $2 AND owner = $3 AND {IS_OPEN_SQL}");
    let url: Option<String> = sqlx::query_scalar(AssertSqlSafe(sql))
        .bind(now)
        .bind(&id)
        .bind(&browser.user)
        .fetch_optional(&mut *db)
        .await?;
    let url = url.ok_or_else(not_found_error)?;

    // The row refers to the browser's sign-in token, so that deleting the token also deletes the
    // ticket or pass. A token's id is the first 12 characters of its digest.
    sqlx::query(
        "INSERT INTO tunnel_passes (digest, tunnel, sign_in, is_ticket)
         SELECT $1, $2, digest, 1 FROM tokens WHERE owner = $3 AND substr(digest, 1, 12) = $4",
    )
    .bind(secret::hash_secret(&ticket))
    .bind(&id)
    .bind(&browser.user)
    .bind(&browser.token)
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    Ok((url, ticket))
}

/// Exchanges a ticket for a pass, or returns `None` if the ticket is unknown or already used.
///
/// The pass is a new secret, so unlike the ticket it has never appeared in a URL.
pub async fn redeem_ticket(store: &Store, id: &TunnelId, ticket: &str) -> Result<Option<String>> {
    let mut db = store.write().await?;
    let pass = secret::new_secret()?;
    let updated = sqlx::query(
        "UPDATE tunnel_passes SET digest = $3, is_ticket = 0
         WHERE tunnel = $1 AND digest = $2 AND is_ticket = 1",
    )
    .bind(id)
    .bind(secret::hash_secret(ticket))
    .bind(secret::hash_secret(&pass))
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    if updated.rows_affected() == 0 {
        return Ok(None);
    }
    Ok(Some(pass))
}
