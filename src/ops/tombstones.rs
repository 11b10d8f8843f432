//! The tokens, passwords, sharing and purged notes that users have ended, which an older dump must not bring back.

use crate::error::Result;
use crate::store::Db;

/// Runs a `DELETE` that returns tokens' digests or workspaces. `$1` is their owner, and `more` follows.
pub async fn delete_and_record(
    db: &mut Db,
    sql: &'static str,
    owner: &str,
    more: &[&str],
) -> Result<()> {
    let query =
        more.iter().fold(sqlx::query_scalar(sql).bind(owner), |query, arg| query.bind(*arg));
    let things: Vec<String> = query.fetch_all(&mut *db).await?;
    for thing in things {
        add(db, owner, &thing).await?;
    }
    Ok(())
}

pub async fn add(db: &mut Db, owner: &str, thing: &str) -> Result<()> {
    let sql = "INSERT INTO withdrawn (owner, thing) VALUES ($1, $2) ON CONFLICT DO NOTHING";
    sqlx::query(sql).bind(owner).bind(thing).execute(db).await?;
    Ok(())
}

pub async fn exists(db: &mut Db, owner: &str, thing: &str) -> Result<bool> {
    let query = sqlx::query("SELECT owner FROM withdrawn WHERE owner = $1 AND thing = $2");
    Ok(query.bind(owner).bind(thing).fetch_optional(db).await?.is_some())
}
