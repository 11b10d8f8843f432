//! Brings the schema up to date. The caller holds the lock that keeps other processes out.

use sqlx::{AssertSqlSafe, Executor, Row};

use super::{Db, Dialect};
use crate::error::{Error, Result};

/// In order. A released migration never changes; add another.
const MIGRATIONS: [&str; 2] =
    [include_str!("migrations/001-initial.sql"), include_str!("migrations/002-blob-pieces.sql")];

pub const CREATE_MIGRATIONS_TABLE: &str =
    "CREATE TABLE IF NOT EXISTS migrations (version BIGINT NOT NULL PRIMARY KEY);";

/// The last version that was applied. `setup` runs first, in the same trip, as every process starts with this.
pub async fn applied_version(db: &mut Db, setup: &str) -> Result<i64> {
    let rows = db
        .fetch_all(sqlx::raw_sql(AssertSqlSafe(format!(
            "{setup} SELECT COALESCE(MAX(version), 0) FROM migrations"
        ))))
        .await?;
    Ok(rows.last().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?)
}

pub fn pending(applied: i64) -> Result<Vec<(i64, &'static str)>> {
    let known = MIGRATIONS.len() as i64;
    if applied > known {
        return Err(Error::conflict(format!(
            "the store has format {applied}, and this version of Cyborgy knows only format {known}"
        ))
        .hint("upgrade Cyborgy"));
    }
    Ok((1..).zip(MIGRATIONS).filter(|(version, _)| *version > applied).collect())
}

pub async fn apply(db: &mut Db, version: i64, migration: &str, dialect: &Dialect) -> Result<()> {
    let sql = dialect
        .migration_replacements
        .iter()
        .fold(migration.to_owned(), |sql, (ours, theirs)| sql.replace(ours, theirs));
    db.execute(AssertSqlSafe(sql)).await?;
    sqlx::query("INSERT INTO migrations (version) VALUES ($1)").bind(version).execute(db).await?;
    Ok(())
}
