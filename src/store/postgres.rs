//! The store in PostgreSQL, which several replicas can share.

use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::{AnyConnection, AnyPool, Connection};

use super::{Dialect, migrate};
use crate::error::{Error, Kind, Result};

pub const DIALECT: Dialect = Dialect {
    begin_read: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    // The timeout frees the lock of a replica that hangs. All of this ends with the transaction.
    begin_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '8s'; SELECT pg_advisory_xact_lock(7420)",
    // Text sorts by its bytes, as in SQLite, whatever the database's locale.
    spellings: &[(" TEXT", " TEXT COLLATE \"C\"")],
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);

/// The pools of readers and of writers.
pub async fn open(url: &str) -> Result<[AnyPool; 2]> {
    // Not through a pool, which would hide the cause of a failure behind its own timeout.
    let connecting = tokio::time::timeout(CONNECT_TIMEOUT, AnyConnection::connect(url)).await;
    let mut db = connecting.unwrap_or(Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())))?;
    // Replicas that start together take turns, and the later ones find nothing to do.
    let mut transaction = db.begin_with(DIALECT.begin_write).await?;
    for (version, migration) in
        migrate::pending(migrate::applied(&mut transaction, migrate::CREATE_TABLE).await?)?
    {
        migrate::apply(&mut transaction, version, migration, &DIALECT).await?;
    }
    transaction.commit().await?;
    db.close().await?;

    let pool = |connections, wait| {
        AnyPoolOptions::new().max_connections(connections).acquire_timeout(wait).connect_lazy(url)
    };
    Ok([pool(8, CONNECT_TIMEOUT)?, pool(2, 4 * CONNECT_TIMEOUT)?])
}

pub fn explain(failure: Error, code: &str) -> Error {
    match code.get(..2) {
        Some("08" | "53" | "57") => Error {
            kind: Kind::Unavailable,
            ..failure.hint("check the database server, and try again")
        },
        Some("28") => failure.hint("check the user and the password in the database's URL"),
        Some("3D") => failure.hint("create the database first"),
        _ if code == "42501" => failure.hint("make this user the database's owner"),
        _ => failure,
    }
}
