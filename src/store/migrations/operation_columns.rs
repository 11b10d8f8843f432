//! The step of migration 5 that copies each API operation's method and path from its JSON to columns.

use serde_json::Value;

use crate::error::Result;
use crate::store::Db;

pub async fn fill(db: &mut Db) -> Result<()> {
    let keys: Vec<(String, String)> =
        sqlx::query_as("SELECT api, id FROM api_operations").fetch_all(&mut *db).await?;
    for (api, id) in keys {
        let sql = "SELECT operation FROM api_operations WHERE api = $1 AND id = $2";
        let json: String = sqlx::query_scalar(sql).bind(&api).bind(&id).fetch_one(&mut *db).await?;
        // A damaged operation is reported when it is used, and must not keep the store from opening.
        let operation: Value = serde_json::from_str(&json).unwrap_or_default();
        sqlx::query("UPDATE api_operations SET method = $3, path = $4 WHERE api = $1 AND id = $2")
            .bind(&api)
            .bind(&id)
            .bind(operation["method"].as_str().unwrap_or_default())
            .bind(operation["path"].as_str().unwrap_or_default())
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}
