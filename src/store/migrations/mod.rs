//! Brings the database schema up to date.
//!
//! A migration is a list of steps, each in SQL or in Rust. The caller applies all pending
//! migrations in one transaction, so a kill leaves the store in either the old format or the new.

mod operation_columns;
mod postings;
mod session_columns;

use std::pin::Pin;

use sqlx::{AssertSqlSafe, Executor, Row};

use super::{Db, Dialect};
use crate::error::{Error, Result};

/// The format to which this release migrates a store, which is the version of its last migration.
pub const STORE_FORMAT: usize = 9;

/// All migrations in order, starting at version 1. Never change a migration that has been released;
/// add another instead.
const MIGRATIONS: [&[Step]; STORE_FORMAT] = [
    &[Step::Sql(include_str!("001-initial.sql"))],
    &[Step::Sql(include_str!("002-blob-pieces.sql"))],
    &[
        Step::Sql(include_str!("003-session-columns.sql")),
        Step::Rust(|db| Box::pin(session_columns::fill(db))),
        Step::Sql(include_str!("003-drop-session-json.sql")),
    ],
    &[Step::Sql(include_str!("004-setup.sql"))],
    &[
        Step::Sql(include_str!("005-apis.sql")),
        Step::Rust(|db| Box::pin(operation_columns::fill(db))),
    ],
    &[Step::Sql(include_str!("006-steering.sql"))],
    &[Step::Sql(include_str!("007-vectors.sql"))],
    &[
        Step::Sql(include_str!("008-compact-index.sql")),
        Step::Rust(|db| Box::pin(postings::fill(db))),
    ],
    &[Step::Sql(include_str!("009-token-names.sql"))],
];

/// The statement that creates the table that lists the applied migrations.
pub const CREATE_MIGRATIONS_TABLE: &str =
    "CREATE TABLE IF NOT EXISTS migrations (version BIGINT NOT NULL PRIMARY KEY);";

enum Step {
    /// Statements that are adapted to the database's dialect, and then run.
    Sql(&'static str),
    /// A function, for a change that SQL cannot make, such as parsing JSON or indexing text again.
    Rust(fn(&mut Db) -> StepFuture<'_>),
}

type StepFuture<'a> = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

/// Returns the latest version that has been applied, or 0 if there is none. Fails if a newer
/// release has migrated the store.
///
/// `setup_sql` runs first and must be empty or end with a semicolon. It is sent in the same round
/// trip, because every process calls this function when it starts.
pub async fn applied_version(db: &mut Db, setup_sql: &str) -> Result<usize> {
    let sql = format!("{setup_sql} SELECT COALESCE(MAX(version), 0) FROM migrations");
    let rows = db.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql))).await?;
    // The setup statements may return rows too, so the version is in the last row.
    let version_row = rows.last().ok_or(sqlx::Error::RowNotFound)?;
    let applied = version_row.try_get::<i64, _>(0)? as usize;

    if applied > STORE_FORMAT {
        return Err(Error::conflict(format!(
            "the store has format {applied}, and this version of Cyborgy knows only format \
             {STORE_FORMAT}"
        ))
        .hint("upgrade Cyborgy"));
    }
    Ok(applied)
}

/// Returns whether a store at the version `applied` needs no migration.
pub fn is_current(applied: usize) -> bool {
    applied == STORE_FORMAT
}

/// Applies every migration after the version `applied`. `db` must be in a write transaction.
pub async fn apply_pending(db: &mut Db, applied: usize, dialect: &Dialect) -> Result<()> {
    for (index, steps) in MIGRATIONS.into_iter().enumerate().skip(applied) {
        for step in steps {
            match step {
                Step::Sql(sql) => {
                    db.execute(AssertSqlSafe(adapt_to_dialect(sql, dialect))).await?;
                }
                Step::Rust(function) => function(db).await?,
            }
        }
        sqlx::query("INSERT INTO migrations (version) VALUES ($1)")
            .bind(index as i64 + 1)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

fn adapt_to_dialect(sql: &str, dialect: &Dialect) -> String {
    let mut sql = sql.to_owned();
    for (pattern, replacement) in dialect.migration_replacements {
        sql = sql.replace(pattern, replacement);
    }
    sql
}
