//! Brings the database schema up to date.
//!
//! A caller that applies migrations must hold the lock that keeps other processes from doing so.

use sqlx::{AssertSqlSafe, Executor, Row};

use super::{Db, Dialect};
use crate::error::{Error, Result};

/// The SQL of all migrations in order, starting at version 1. Never change a migration that has
/// been released; add another instead.
const MIGRATIONS: [&str; 3] = [
    include_str!("001-initial.sql"),
    include_str!("002-blob-pieces.sql"),
    include_str!("003-session-columns.sql"),
];

/// The statement that creates the table of applied versions.
pub const CREATE_MIGRATIONS_TABLE: &str =
    "CREATE TABLE IF NOT EXISTS migrations (version BIGINT NOT NULL PRIMARY KEY);";

/// Returns the latest version that has been applied, or 0 if there is none.
///
/// `setup_sql` runs first and must be empty or end with a semicolon. It is sent in the same round
/// trip, because every process calls this function when it starts.
pub async fn applied_version(db: &mut Db, setup_sql: &str) -> Result<i64> {
    let sql = format!("{setup_sql} SELECT COALESCE(MAX(version), 0) FROM migrations");
    let rows = db.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql))).await?;
    // The setup statements may return rows too, so the version is in the last row.
    let version_row = rows.last().ok_or(sqlx::Error::RowNotFound)?;
    Ok(version_row.try_get(0)?)
}

/// Returns the version and SQL of each migration after the version `applied`. Fails if a newer
/// release has migrated the store.
pub fn pending(applied: i64) -> Result<Vec<(i64, &'static str)>> {
    let latest = MIGRATIONS.len() as i64;
    if applied > latest {
        return Err(Error::conflict(format!(
            "the store has format {applied}, and this version of Cyborgy knows only format {latest}"
        ))
        .hint("upgrade Cyborgy"));
    }
    Ok((1..).zip(MIGRATIONS).filter(|(version, _)| *version > applied).collect())
}

/// Adapts `migration` to `dialect`, runs it, and records `version` as applied.
pub async fn apply(db: &mut Db, version: i64, migration: &str, dialect: &Dialect) -> Result<()> {
    let mut sql = migration.to_owned();
    for (pattern, replacement) in dialect.migration_replacements {
        sql = sql.replace(pattern, replacement);
    }
    db.execute(AssertSqlSafe(sql)).await?;
    sqlx::query("INSERT INTO migrations (version) VALUES ($1)").bind(version).execute(db).await?;
    Ok(())
}
