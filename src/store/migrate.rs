//! Brings the schema up to date. The caller holds the lock that keeps other processes out.

use sqlx::{AssertSqlSafe, Connection, Executor, Row};

use super::Db;
use crate::error::{Error, Result};

/// In order. A released migration never changes; add another.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/001-initial.sql")];

pub async fn to_latest(db: &mut Db) -> Result<()> {
    // In one trip, as every process starts with this. The last row is the version.
    let rows = sqlx::raw_sql(
        "PRAGMA journal_mode = WAL;
         CREATE TABLE IF NOT EXISTS migrations (version BIGINT NOT NULL PRIMARY KEY);
         SELECT COALESCE(MAX(version), 0) FROM migrations",
    );
    let applied: i64 =
        db.fetch_all(rows).await?.last().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
    let known = MIGRATIONS.len() as i64;
    if applied > known {
        return Err(Error::conflict(format!(
            "the store has format {applied}, and this version of Cyborgy knows only format {known}"
        ))
        .hint("upgrade Cyborgy"));
    }

    for (version, migration) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > applied) {
        let mut transaction = db.begin_with("BEGIN IMMEDIATE").await?;
        let sql = migration.replace("/* clustered */", "WITHOUT ROWID");
        transaction.execute(AssertSqlSafe(sql)).await?;
        sqlx::query("INSERT INTO migrations (version) VALUES ($1)")
            .bind(version)
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
    }
    Ok(())
}
