//! Records what users have revoked, so that importing an older dump does not bring it back.
//!
//! A tombstone has an owner and a key. The key is the digest of a revoked token or password, the id
//! of a workspace that is no longer shared, or the id of a purged note. The `withdrawn` table holds
//! the tombstones, with the key in its `thing` column.

use crate::error::Result;
use crate::store::Db;

/// Runs a `DELETE` statement, and adds a tombstone for each key that it returns.
///
/// The statement must return one column, of token digests or workspace ids. Its `$1` is bound to
/// `owner`, and its later parameters to `extra_params`.
pub async fn delete_and_record(
    db: &mut Db,
    sql: &'static str,
    owner: &str,
    extra_params: &[&str],
) -> Result<()> {
    let mut query = sqlx::query_scalar(sql).bind(owner);
    for param in extra_params {
        query = query.bind(*param);
    }
    let deleted_keys: Vec<String> = query.fetch_all(&mut *db).await?;
    for key in deleted_keys {
        add(db, owner, &key).await?;
    }
    Ok(())
}

/// Adds a tombstone, unless it already exists.
pub async fn add(db: &mut Db, owner: &str, key: &str) -> Result<()> {
    let sql = "INSERT INTO withdrawn (owner, thing) VALUES ($1, $2) ON CONFLICT DO NOTHING";
    sqlx::query(sql).bind(owner).bind(key).execute(db).await?;
    Ok(())
}

/// Returns whether the owner has a tombstone with this key.
pub async fn exists(db: &mut Db, owner: &str, key: &str) -> Result<bool> {
    let sql = "SELECT owner FROM withdrawn WHERE owner = $1 AND thing = $2";
    let row = sqlx::query(sql).bind(owner).bind(key).fetch_optional(db).await?;
    Ok(row.is_some())
}
