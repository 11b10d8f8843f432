//! What a server asks the store about tunnels, for an opener or a visitor that has no token.

use std::time::Duration;

use super::{DISCONNECT_GRACE_PERIOD, Tunnel, TunnelRow};
use crate::error::{Error, Result};
use crate::model::access::Principal;
use crate::model::session;
use crate::ops::{accounts, set_server_setting};
use crate::store::{Db, Store};

const ORIGINS: &str = "tunnel origins";
/// Such a tunnel has not expired by `$1`, and its user has not been removed.
const OPEN: &str = "expires_at > $1 AND owner IN (SELECT name FROM users WHERE removed_at IS NULL)";

/// A tunnel as a visitor finds it.
pub struct TunnelRoute {
    pub tunnel: Tunnel,
    /// Whether the visitor may pass.
    pub is_authorized: bool,
    pub connection: Option<String>,
    pub replica: Option<String>,
}

/// For a server that starts. `origins` is a tunnel's address with `*` for its subdomain, or empty.
pub async fn set_origin_pattern(store: &Store, origins: &str) -> Result<()> {
    let mut db = store.write().await?;
    set_server_setting(&mut db, ORIGINS, origins).await?;
    Ok(db.commit().await?)
}

/// The server's address, and its tunnels' origins.
pub(super) async fn server_address_and_origins(db: &mut Db) -> Result<(String, String)> {
    let query = sqlx::query_as(
        "SELECT a.value, o.value FROM server_facts a, server_facts o
         WHERE a.name = 'address' AND o.name = $1",
    );
    let (address, origins): (String, String) =
        query.bind(ORIGINS).fetch_optional(db).await?.ok_or_else(no_server_error)?;
    if origins.is_empty() {
        return Err(Error::conflict("the server has no domain for tunnels")
            .hint("start it with `--tunnel-domain DOMAIN`, and point *.DOMAIN at it"));
    }
    Ok((address, origins))
}

pub fn no_server_error() -> Error {
    Error::not_found("a tunnel goes through a server, and none is running")
        .hint("run `cyborgy serve` on this machine, or `cyborgy login URL` to use another")
}

/// Makes `connection` the tunnel's one, in place of any earlier.
pub async fn attach(
    store: &Store,
    id: &str,
    key: &str,
    connection: &str,
    replica: Option<&str>,
) -> Result<()> {
    session::validate_id(id)?;
    let mut db = store.write().await?;
    let (now, sql) = (
        store.now_micros(&mut db).await?,
        format!(
            "UPDATE tunnels SET seen_at = $1, connection = $4, replica = $5
             WHERE id = $2 AND key = $3 AND {OPEN}"
        ),
    );
    let update = sqlx::query(sqlx::AssertSqlSafe(sql))
        .bind(now)
        .bind(id)
        .bind(accounts::hash_secret(key))
        .bind(connection)
        .bind(replica);
    if update.execute(&mut *db).await?.rows_affected() == 0 {
        return Err(Error::not_found("the tunnel is closed, or has expired"));
    }
    store.commit_and_wake(db, &[id.to_owned()]).await
}

/// Returns when the connection is to be cut: the tunnel has expired, was closed or has another, or the server stops.
pub async fn keep_alive_until_closed(store: &Store, id: &str, connection: &str) -> Result<()> {
    let mut listener = store.listen(id).await?;
    loop {
        let mut db = store.write().await?;
        let (now, sql) = (
            store.now_micros(&mut db).await?,
            format!(
                "UPDATE tunnels SET seen_at = $1 WHERE id = $2 AND connection = $3 AND {OPEN}
                 RETURNING expires_at"
            ),
        );
        let renew = sqlx::query_scalar::<_, i64>(sqlx::AssertSqlSafe(sql))
            .bind(now)
            .bind(id)
            .bind(connection);
        let Some(expires_at) = renew.fetch_optional(&mut *db).await? else { return Ok(()) };
        db.commit().await?;
        let left = Duration::from_micros((expires_at - now) as u64);
        // At the expiry we do not ask again: a store that is slow must not lengthen a tunnel.
        let started = std::time::Instant::now();
        if !listener.wait(left.min(DISCONNECT_GRACE_PERIOD / 3)).await || started.elapsed() >= left
        {
            return Ok(());
        }
    }
}

pub async fn detach(store: &Store, connection: &str) -> Result<()> {
    let mut db = store.write().await?;
    sqlx::query("UPDATE tunnels SET connection = NULL, replica = NULL WHERE connection = $1")
        .bind(connection)
        .execute(&mut *db)
        .await?;
    Ok(db.commit().await?)
}

pub async fn find(store: &Store, label: &str, pass: &str) -> Result<Option<TunnelRoute>> {
    let mut db = store.read_pool().acquire().await?;
    let sql = format!(
        "SELECT *, (SELECT COUNT(*) FROM tunnel_passes
         WHERE tunnel = id AND digest = $3 AND is_ticket = 0) AS passes
         FROM tunnels WHERE label = $2 AND {OPEN}"
    );
    let query = sqlx::query(sqlx::AssertSqlSafe(sql))
        .bind(store.now_micros(&mut db).await?)
        .bind(label)
        .bind(accounts::hash_secret(pass));
    let Some(found) = query.fetch_optional(&mut *db).await? else { return Ok(None) };
    let (row, passes): (TunnelRow, i64) =
        (sqlx::FromRow::from_row(&found)?, sqlx::Row::try_get(&found, "passes")?);
    let (admits, connection, replica) =
        (row.is_public != 0 || passes > 0, row.connection.clone(), row.replica.clone());
    Ok(Some(TunnelRoute { tunnel: row.into_tunnel()?, is_authorized: admits, connection, replica }))
}

/// Answers the tunnel's address, and a ticket with which this browser can get in once.
pub async fn issue_ticket(
    store: &Store,
    browser: &Principal,
    id: &str,
) -> Result<(String, String)> {
    let missing = || Error::not_found("this tunnel is not yours, or is no longer open");
    session::validate_id(id).map_err(|_| missing())?;
    let (mut db, ticket) = (store.write().await?, accounts::new_secret()?);
    let (now, sql) = (
        store.now_micros(&mut db).await?,
        format!("SELECT url FROM tunnels WHERE id = $2 AND owner = $3 AND {OPEN}"),
    );
    let url = sqlx::query_scalar(sqlx::AssertSqlSafe(sql))
        .bind(now)
        .bind(id)
        .bind(&browser.user)
        .fetch_optional(&mut *db)
        .await?;
    let url = url.ok_or_else(missing)?;
    // A pass goes with the sign-in that it came from.
    sqlx::query(
        "INSERT INTO tunnel_passes (digest, tunnel, sign_in, is_ticket)
         SELECT $1, $2, digest, 1 FROM tokens WHERE owner = $3 AND substr(digest, 1, 12) = $4",
    )
    .bind(accounts::hash_secret(&ticket))
    .bind(id)
    .bind(&browser.user)
    .bind(&browser.token)
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    Ok((url, ticket))
}

/// Answers the pass, which unlike the ticket has never been in an address.
pub async fn redeem_ticket(store: &Store, id: &str, ticket: &str) -> Result<Option<String>> {
    let (mut db, pass) = (store.write().await?, accounts::new_secret()?);
    let swap = sqlx::query(
        "UPDATE tunnel_passes SET digest = $3, is_ticket = 0
         WHERE tunnel = $1 AND digest = $2 AND is_ticket = 1",
    );
    let swapped = swap
        .bind(id)
        .bind(accounts::hash_secret(ticket))
        .bind(accounts::hash_secret(&pass))
        .execute(&mut *db)
        .await?;
    db.commit().await?;
    Ok((swapped.rows_affected() > 0).then_some(pass))
}
