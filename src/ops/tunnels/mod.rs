//! The operations that open, list and close tunnels.
//!
//! A tunnel makes a local port reachable through a server. Its opener is the process that asked for
//! the tunnel. The opener stays connected to the server to carry the tunnel's traffic. [`relay`]
//! has the queries that the server runs while it forwards that traffic.

pub mod relay;

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

use super::sessions::txn::SessionTxn;
use super::{Op, OpContext, secret};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::Event;
use crate::model::ids::{self, LeaseKey, SessionId, TunnelId};
use crate::model::limits;
use crate::model::time::UnixMicros;
use crate::store::Db;
use crate::sys;

/// How long a tunnel is still listed after its opener was last seen.
const DISCONNECT_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// The number of random bytes in a tunnel's subdomain.
const SUBDOMAIN_RANDOM_BYTES: usize = 16;

/// An open tunnel, as its user sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tunnel {
    pub id: TunnelId,
    /// The address at which visitors reach the tunnel.
    pub url: String,
    /// The port on the opener's machine that the tunnel leads to.
    pub port: u16,
    /// Whether anyone who has the URL may use the tunnel, without signing in.
    pub is_public: bool,
    /// Whether the opener is connected to a server.
    pub is_connected: bool,
    /// The id of the session that the tunnel belongs to. Stopping that session closes the tunnel.
    pub session: Option<SessionId>,
    pub expires_at: Timestamp,
}

/// Creates a tunnel with a random subdomain, for its opener to connect to.
#[derive(Serialize, Deserialize)]
pub struct OpenTunnel {
    pub id: TunnelId,
    /// A secret that the opener generates, and then connects with. Unlike the key of a turn's
    /// lease, it stays valid after the agent's turn has ended.
    pub key: String,
    pub port: u16,
    /// How long the tunnel stays open.
    pub seconds: u64,
    /// Whether anyone who has the URL may use the tunnel, without signing in.
    pub is_public: bool,
    /// The id of the session that the tunnel belongs to, and the key of that session's lease (the
    /// right to write the running turn's events) if the caller holds it.
    pub session: Option<(SessionId, Option<LeaseKey>)>,
}

impl Op for OpenTunnel {
    const NAME: &'static str = "tunnels/open";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    /// The new tunnel, and the address of the server that most recently started on this store.
    type Output = (Tunnel, String);

    fn access(&self) -> AccessLevel {
        if self.is_public { AccessLevel::Account } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        self.validate()?;
        let mut db = cx.store.write().await?;
        let mut session_txn = match &self.session {
            Some((id, lease_key)) => {
                Some(SessionTxn::open_authorized(&mut db, cx, id, lease_key.as_ref()).await?)
            }
            None => None,
        };
        let (server_address, origin_pattern) =
            relay::server_address_and_origin_pattern(&mut db).await?;
        let now = cx.store.now_micros(&mut db).await?;
        sqlx::query("DELETE FROM tunnels WHERE expires_at <= $1")
            .bind(now)
            .execute(&mut *db)
            .await?;
        let open_count = list_open(&mut db, cx, now).await?.len();
        limits::TUNNELS_PER_USER.check(open_count + 1)?;

        let row = self.insert(&mut db, cx, &origin_pattern, now).await?;
        if let Some(txn) = &mut session_txn
            && txn.turns.is_leased()
        {
            let text = format!("a tunnel to port {} was opened", self.port);
            txn.record_event(&Event::Notice { text })?;
        }
        // This commits the tunnel whether or not there is a session to write with it.
        let extra_wake_topics = Vec::new();
        SessionTxn::commit_all(session_txn.as_mut_slice(), db, cx.store, extra_wake_topics).await?;
        Ok((row.into_tunnel()?, server_address))
    }
}

impl OpenTunnel {
    fn validate(&self) -> Result<()> {
        let minutes = self.seconds.div_ceil(60);
        limits::TUNNEL_MINUTES.check(minutes as usize)?;
        if self.port == 0 || self.seconds == 0 {
            return Err(Error::invalid("a tunnel needs a port and a duration that are above zero"));
        }
        Ok(())
    }

    /// Inserts the tunnel's row, and returns it. The tunnel's URL is `origin_pattern` with a random
    /// subdomain in place of the `*`.
    async fn insert(
        &self,
        db: &mut Db,
        cx: &OpContext<'_>,
        origin_pattern: &str,
        now: UnixMicros,
    ) -> Result<TunnelRow> {
        let subdomain = hex::encode(sys::random_bytes::<SUBDOMAIN_RANDOM_BYTES>()?);
        let url = origin_pattern.replace('*', &subdomain);
        let session_id = self.session.as_ref().map(|(id, _lease_key)| id);
        let expires_at = now + Duration::from_secs(self.seconds);
        let row = sqlx::query_as(
            "INSERT INTO tunnels
                 (id, owner, session, label, url, port, is_public, key, expires_at, seen_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
             ON CONFLICT DO NOTHING RETURNING *",
        )
        .bind(&self.id)
        .bind(cx.user)
        .bind(session_id)
        .bind(subdomain)
        .bind(url)
        .bind(i64::from(self.port))
        .bind(i64::from(self.is_public))
        .bind(secret::hash_secret(&self.key))
        .bind(expires_at)
        .bind(now)
        .fetch_optional(db)
        .await?;
        row.ok_or_else(|| Error::conflict("a tunnel has this id already"))
    }
}

/// Lists the user's open tunnels, starting with the one that expires first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListTunnels {
    /// If set, only the tunnels of the session with this id are listed.
    pub session: Option<SessionId>,
}

impl Op for ListTunnels {
    const NAME: &'static str = "tunnels/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<Tunnel>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Tunnel>> {
        let mut db = cx.store.read().await?;
        let now = cx.store.now_micros(&mut db).await?;
        let mut tunnels = list_open(&mut db, cx, now).await?;
        if self.session.is_some() {
            tunnels.retain(|tunnel| tunnel.session == self.session);
        }
        Ok(tunnels)
    }
}

/// Closes a tunnel. The caller must have access to the user's account, or present the tunnel's key.
#[derive(Clone, Serialize, Deserialize)]
pub struct CloseTunnel {
    /// The id of the tunnel, as the user gave it.
    pub id: String,
    /// The [`OpenTunnel::key`], if the caller is the tunnel's opener.
    pub key: Option<String>,
}

impl Op for CloseTunnel {
    const NAME: &'static str = "tunnels/close";
    const ACCESS: AccessLevel = AccessLevel::Authenticated;
    type Output = ();

    fn access(&self) -> AccessLevel {
        if self.key.is_some() { Self::ACCESS } else { AccessLevel::Account }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let not_found_error = || {
            Error::not_found("you have no such tunnel open")
                .hint("run `cyborgy tunnel list` to see yours")
        };
        let (first_id, end_id) = ids::prefix_range(&self.id).ok_or_else(not_found_error)?;
        let mut db = cx.store.write().await?;
        let sql = "SELECT id FROM tunnels WHERE owner = $1 AND id >= $2 AND id < $3 LIMIT 2";
        let query = sqlx::query_scalar(sql).bind(cx.user).bind(first_id).bind(end_id);
        let found = query.fetch_all(&mut *db).await?;
        let id: TunnelId =
            ids::only_match(found, "tunnels", ToString::to_string)?.ok_or_else(not_found_error)?;
        // Without a key the digest is empty, and the statement then accepts any key.
        let key_digest = self.key.as_deref().map(secret::hash_secret).unwrap_or_default();
        let deleted =
            sqlx::query("DELETE FROM tunnels WHERE id = $1 AND owner = $2 AND $3 IN ('', key)")
                .bind(&id)
                .bind(cx.user)
                .bind(key_digest)
                .execute(&mut *db)
                .await?;
        if deleted.rows_affected() == 0 {
            return Err(not_found_error());
        }
        cx.store.commit_and_wake(db, &[id.into()]).await
    }
}

/// Returns the user's tunnels that have not expired, and whose opener was seen within the
/// [`DISCONNECT_GRACE_PERIOD`].
async fn list_open(db: &mut Db, cx: &OpContext<'_>, now: UnixMicros) -> Result<Vec<Tunnel>> {
    let seen_after = now - DISCONNECT_GRACE_PERIOD;
    let rows: Vec<TunnelRow> = sqlx::query_as(
        "SELECT * FROM tunnels WHERE owner = $1 AND expires_at > $2 AND seen_at > $3
         ORDER BY expires_at",
    )
    .bind(cx.user)
    .bind(now)
    .bind(seen_after)
    .fetch_all(db)
    .await?;
    rows.into_iter().map(TunnelRow::into_tunnel).collect()
}

/// A row of the `tunnels` table.
#[derive(FromRow)]
struct TunnelRow {
    id: TunnelId,
    session: Option<SessionId>,
    url: String,
    port: i64,
    is_public: i64,
    expires_at: UnixMicros,
    /// The id of the opener's connection, while it is connected.
    connection: Option<String>,
    /// The address at which other replicas of the server reach the replica that has the connection.
    replica: Option<String>,
}

impl TunnelRow {
    fn into_tunnel(self) -> Result<Tunnel> {
        Ok(Tunnel {
            id: self.id,
            url: self.url,
            port: self.port as u16,
            is_public: self.is_public != 0,
            is_connected: self.connection.is_some(),
            session: self.session,
            expires_at: self.expires_at.to_timestamp()?,
        })
    }
}
