//! Tunnels: opening, listing and closing them. [`relay`] is what a server asks as it carries their traffic.

pub mod relay;

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;

use super::sessions::txn::SessionTxn;
use super::{Op, OpContext, accounts, timestamp_from_micros};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::Event;
use crate::model::{limits, session};
use crate::store::Db;
use crate::sys;

/// How long a tunnel is still listed once its opener has gone quiet.
const DISCONNECT_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tunnel {
    pub id: String,
    pub url: String,
    pub port: u16,
    pub is_public: bool,
    pub is_connected: bool,
    pub session: Option<String>,
    pub expires_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct OpenTunnel {
    pub id: String,
    /// Minted by the opener, which connects with it. It outlasts an agent's token.
    pub key: String,
    pub port: u16,
    pub seconds: u64,
    pub is_public: bool,
    /// With the key of its lease, for the holder of that.
    pub session: Option<(String, Option<String>)>,
}

impl Op for OpenTunnel {
    const NAME: &'static str = "tunnels/open";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    /// With the address of the server that last started on this store.
    type Output = (Tunnel, String);

    fn access(&self) -> AccessLevel {
        if self.is_public { AccessLevel::Account } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let Self { id, key, port, seconds, is_public, session } = self;
        session::validate_id(&id)
            .and(limits::TUNNEL_MINUTES.check(seconds.div_ceil(60) as usize))?;
        if port == 0 || seconds == 0 {
            return Err(Error::invalid("a tunnel needs a port and a time above zero"));
        }
        let mut db = cx.store.write().await?;
        let mut ledger = None;
        if let Some((id, key)) = &session {
            ledger = Some(SessionTxn::open_authorized(&mut db, cx, id, key.as_deref()).await?);
        }
        let (server, origins) = relay::server_address_and_origins(&mut db).await?;
        let now = cx.store.now_micros(&mut db).await?;
        sqlx::query("DELETE FROM tunnels WHERE expires_at <= $1")
            .bind(now)
            .execute(&mut *db)
            .await?;
        limits::TUNNELS_PER_USER.check(list(&mut db, cx, now).await?.len() + 1)?;

        let label = hex::encode(sys::random_bytes::<16>()?);
        let insert = sqlx::query_as(
            "INSERT INTO tunnels (id, owner, session, label, url, port, is_public, key, \
             expires_at,
             seen_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT DO NOTHING RETURNING *",
        )
        .bind(id)
        .bind(cx.user)
        .bind(session.as_ref().map(|(id, _)| id))
        .bind(&label)
        .bind(origins.replace('*', &label))
        .bind(i64::from(port))
        .bind(i64::from(is_public))
        .bind(accounts::hash_secret(&key))
        .bind(now + seconds as i64 * 1_000_000)
        .bind(now);
        let row: TunnelRow = insert
            .fetch_optional(&mut *db)
            .await?
            .ok_or_else(|| Error::conflict("a tunnel has this id already"))?;
        if let Some(ledger) = ledger.as_mut().filter(|ledger| ledger.turns.is_leased()) {
            ledger.record_event(&Event::Notice {
                text: format!("a tunnel to port {port} was opened"),
            })?;
        }
        SessionTxn::commit_all(ledger.as_mut_slice(), db, cx.store, Vec::new()).await?;
        Ok((row.into_tunnel()?, server))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListTunnels {
    pub session: Option<String>,
}

impl Op for ListTunnels {
    const NAME: &'static str = "tunnels/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<Tunnel>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Tunnel>> {
        let mut db = cx.store.read().await?;
        let now = cx.store.now_micros(&mut db).await?;
        let mut tunnels = list(&mut db, cx, now).await?;
        tunnels.retain(|tunnel| self.session.is_none() || tunnel.session == self.session);
        Ok(tunnels)
    }
}

/// For its user, or for its opener with the key.
#[derive(Clone, Serialize, Deserialize)]
pub struct CloseTunnel {
    pub id: String,
    pub key: Option<String>,
}

impl Op for CloseTunnel {
    const NAME: &'static str = "tunnels/close";
    const ACCESS: AccessLevel = AccessLevel::Identity;
    type Output = ();

    fn access(&self) -> AccessLevel {
        if self.key.is_some() { Self::ACCESS } else { AccessLevel::Account }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let missing = || {
            Error::not_found("you have no such tunnel open")
                .hint("run `cyborgy tunnel list` to see yours")
        };
        session::validate_id(&self.id).map_err(|_| missing())?;
        let (mut db, key) = (
            cx.store.write().await?,
            self.key.as_deref().map(accounts::hash_secret).unwrap_or_default(),
        );
        let delete =
            sqlx::query("DELETE FROM tunnels WHERE id = $1 AND owner = $2 AND $3 IN ('', key)");
        if delete.bind(&self.id).bind(cx.user).bind(key).execute(&mut *db).await?.rows_affected()
            == 0
        {
            return Err(missing());
        }
        cx.store.commit_and_wake(db, &[self.id]).await
    }
}

/// Answers their ids, which are the topics to wake.
pub(super) async fn close_for_session(db: &mut Db, session: &str) -> Result<Vec<String>> {
    Ok(sqlx::query_scalar("DELETE FROM tunnels WHERE session = $1 RETURNING id")
        .bind(session)
        .fetch_all(db)
        .await?)
}

async fn list(db: &mut Db, cx: &OpContext<'_>, now: i64) -> Result<Vec<Tunnel>> {
    let query = sqlx::query_as(
        "SELECT * FROM tunnels WHERE owner = $1 AND expires_at > $2 AND seen_at > $3
         ORDER BY expires_at",
    );
    let rows: Vec<TunnelRow> = query
        .bind(cx.user)
        .bind(now)
        .bind(now - DISCONNECT_GRACE_PERIOD.as_micros() as i64)
        .fetch_all(db)
        .await?;
    rows.into_iter().map(TunnelRow::into_tunnel).collect()
}

#[derive(FromRow)]
struct TunnelRow {
    id: String,
    session: Option<String>,
    url: String,
    port: i64,
    is_public: i64,
    expires_at: i64,
    connection: Option<String>,
    replica: Option<String>,
}

impl TunnelRow {
    fn into_tunnel(self) -> Result<Tunnel> {
        let Self { id, session, url, port, is_public, expires_at, connection, .. } = self;
        let (is_public, is_connected) = (is_public != 0, connection.is_some());
        Ok(Tunnel {
            id,
            url,
            port: port as u16,
            is_public,
            is_connected,
            session,
            expires_at: timestamp_from_micros(expires_at)?,
        })
    }
}
