//! Reads the text from which the vector of a note, a skill or an API's operation is made.

use std::collections::BTreeMap;

use heck::ToSnakeCase;
use sqlx::Row;

use crate::error::Result;
use crate::openapi::OperationSummary;
use crate::store::search::Partition;
use crate::store::search::vectors::Batch;
use crate::store::{Db, bulk_query};

/// Returns the text of each document in `batch`. That of a damaged one is empty.
pub async fn load(db: &mut Db, batch: &Batch) -> Result<Vec<String>> {
    let ids: Vec<_> = batch.ids().collect();
    // Only the id of an operation has a space, which follows the name of its API.
    let operations: Vec<_> = ids.iter().filter_map(|id| id.split_once(' ')).collect();
    let mut texts = if batch.partition == Partition::skills() {
        let sql = "SELECT name, replace(name, '-', ' ') || ': ' || description FROM skills WHERE name IN (VALUES (?))";
        load_pairs(db, sql, &ids).await?
    } else if operations.is_empty() {
        load_pairs(db, "SELECT id, text FROM memories WHERE id IN (VALUES (?))", &ids).await?
    } else {
        load_operations(db, &operations).await?
    };
    Ok(ids.iter().map(|id| texts.remove(*id).unwrap_or_default()).collect())
}

async fn load_pairs(db: &mut Db, sql: &str, ids: &[&str]) -> Result<BTreeMap<String, String>> {
    let rows = bulk_query(db, sql, ids, |query, id| query.bind(*id)).await?;
    Ok(rows.iter().filter_map(|row| Some((row.try_get(0).ok()?, row.try_get(1).ok()?))).collect())
}

async fn load_operations(db: &mut Db, keys: &[(&str, &str)]) -> Result<BTreeMap<String, String>> {
    let sql = "WITH wanted (api, id) AS (VALUES (?, ?))
               SELECT stored.api || ' ' || stored.id, operation FROM wanted CROSS JOIN api_operations AS stored
               WHERE stored.api = wanted.api AND stored.id = wanted.id";
    let mut texts = BTreeMap::new();
    for row in bulk_query(db, sql, keys, |query, (api, id)| query.bind(*api).bind(*id)).await? {
        if let Ok(OperationSummary { id, summary, .. }) = serde_json::from_str(row.try_get(1)?) {
            texts.insert(
                row.try_get(0)?,
                format!("{}: {summary}", id.to_snake_case().replace('_', " ")),
            );
        }
    }
    Ok(texts)
}
