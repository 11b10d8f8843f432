//! Stores APIs, with their operations and the definitions of their schemas.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Row};
use sqlx_macros::FromRow;
use url::Url;

use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::openapi::{self, ApiOperation, Auth, Definitions, OperationSummary, StoredDefinitions};
use crate::store::search::{self, Partition};
use crate::store::{Db, bulk_query, decode_json, decode_text};

/// The number of operations whose JSON is held in memory at once while they are saved.
const SAVE_BATCH_SIZE: usize = 256;
/// The number of definitions that are loaded at once.
const LOAD_BATCH_SIZE: usize = 64;

/// A row of the `apis` table.
#[derive(Debug, Clone, FromRow, Serialize, Deserialize)]
pub struct ApiRow {
    pub name: String,
    pub title: String,
    pub base_url: String,
    /// How the credential is sent, in the form of [`Auth::to_stored`].
    #[serde(rename = "header")]
    #[sqlx(rename = "header")]
    pub stored_auth: Option<String>,
    /// The encrypted (sealed) credential, if the API has one.
    pub sealed: Option<String>,
    /// The number of operations that the API has.
    pub operations: i64,
    /// The time of the last change.
    pub updated_at: UnixMicros,
}

impl ApiRow {
    pub fn parse_base_url(&self) -> Result<Url> {
        decode_text(&self.base_url, format_args!("the address of the API `{}`", self.name))
    }

    pub fn auth(&self) -> Result<Auth> {
        Auth::from_stored(self.stored_auth.as_deref())
    }

    /// Returns a text that identifies where the credential may be sent: the API's name, its base
    /// URL and its schemes. An encrypted credential can be decrypted only with the same text.
    pub fn credential_scope(&self) -> String {
        let auth = self.stored_auth.as_deref().unwrap_or_default().to_lowercase();
        format!("{} {} {auth}", self.name, self.base_url)
    }
}

/// Inserts or replaces an API and all that belongs to it, and updates the search index.
pub async fn save(
    db: &mut Db,
    api: ApiRow,
    operations: &[ApiOperation],
    definitions: &StoredDefinitions,
) -> Result<()> {
    limits::OPERATIONS_PER_API.check(operations.len())?;
    text::reject_nul(&api.title)?;
    sqlx::query(
        "INSERT INTO apis (name, title, base_url, header, sealed, operations, updated_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7)
         ON CONFLICT (name) DO UPDATE
         SET title = $2, base_url = $3, header = $4, sealed = $5, operations = $6, updated_at = $7",
    )
    .bind(&api.name)
    .bind(api.title)
    .bind(api.base_url)
    .bind(api.stored_auth)
    .bind(api.sealed)
    .bind(ApiOperation::count_callable(operations) as i64)
    .bind(api.updated_at)
    .execute(&mut *db)
    .await?;

    delete_contents(db, &api.name).await?;
    for batch in operations.chunks(SAVE_BATCH_SIZE) {
        insert_operations(db, &api.name, batch).await?;
    }
    let sql = "INSERT INTO api_definitions (api, name, definition) VALUES (?, ?, ?)";
    let rows = Vec::from_iter(definitions);
    bulk_query(db, sql, &rows, |query, (name, json)| query.bind(&api.name).bind(*name).bind(*json))
        .await?;
    index_operations(db, &api.name, operations).await
}

async fn insert_operations(db: &mut Db, api: &str, operations: &[ApiOperation]) -> Result<()> {
    let mut rows = Vec::with_capacity(operations.len());
    for operation in operations {
        rows.push((operation, serde_json::to_string(operation)?));
    }
    let sql =
        "INSERT INTO api_operations (api, id, method, path, operation) VALUES (?, ?, ?, ?, ?)";
    bulk_query(db, sql, &rows, |query, (operation, json)| {
        query.bind(api).bind(&operation.id).bind(&operation.method).bind(&operation.path).bind(json)
    })
    .await?;
    Ok(())
}

/// Adds an API's operations to the search index. The id of each document is the API's name and the
/// operation's id, separated by a space.
async fn index_operations(db: &mut Db, api: &str, operations: &[ApiOperation]) -> Result<()> {
    for is_safe in [true, false] {
        let documents = operations
            .iter()
            .filter(|operation| {
                operation.is_safe() == is_safe && operation.left_out_because.is_none()
            })
            .map(|operation| {
                let document_id = format!("{api} {}", operation.id);
                (document_id, openapi::indexed_text(api, operation))
            })
            .collect();
        search::add(db, search_partition(api, is_safe), documents).await?;
    }
    Ok(())
}

/// Deletes an API with all that belongs to it.
pub async fn delete(db: &mut Db, api: &str) -> Result<()> {
    delete_contents(db, api).await?;
    sqlx::query("DELETE FROM apis WHERE name = $1").bind(api).execute(db).await?;
    Ok(())
}

async fn delete_contents(db: &mut Db, api: &str) -> Result<()> {
    for table in ["api_operations", "api_definitions", "api_tokens"] {
        let sql = format!("DELETE FROM {table} WHERE api = $1");
        sqlx::query(AssertSqlSafe(sql)).bind(api).execute(&mut *db).await?;
    }
    for is_safe in [true, false] {
        search::clear(db, search_partition(api, is_safe)).await?;
    }
    Ok(())
}

/// Returns the search partition for either the safe or the unsafe operations of an API. They are
/// kept apart because a caller may be allowed only to read.
pub fn search_partition(api: &str, is_safe: bool) -> Partition {
    let access = if is_safe { "read" } else { "write" };
    Partition::from_key_parts(&["operations", api, access])
}

/// Returns the API with this name, or `None` if there is none.
pub async fn find(db: &mut Db, name: &Name) -> Result<Option<ApiRow>> {
    let query = sqlx::query_as("SELECT * FROM apis WHERE name = $1").bind(name.as_str());
    Ok(query.fetch_optional(db).await?)
}

/// Returns the API with this name, or fails if there is none.
pub async fn get(db: &mut Db, name: &Name) -> Result<ApiRow> {
    if let Some(api) = find(db, name).await? {
        return Ok(api);
    }
    let query = sqlx::query_scalar("SELECT name FROM apis ORDER BY name LIMIT 30");
    let names: Vec<String> = query.fetch_all(db).await?;
    let hint = if names.is_empty() {
        "an owner adds one with `cyborgy apis add`".to_owned()
    } else {
        format!("choose among {}", names.join(", "))
    };
    Err(Error::not_found(format!("no API is named `{name}`")).hint(hint))
}

/// Returns all operations of an API, ordered by id, each as an [`ApiOperation`] or a summary.
pub async fn list_operations<T: serde::de::DeserializeOwned>(
    db: &mut Db,
    api: &str,
) -> Result<Vec<T>> {
    let rows: Vec<String> =
        sqlx::query_scalar("SELECT operation FROM api_operations WHERE api = $1 ORDER BY id")
            .bind(api)
            .fetch_all(db)
            .await?;
    rows.iter().map(|json| decode_json(json, format_args!("an operation of `{api}`"))).collect()
}

/// Returns the API's name and the summary for each of the search index's `document_ids`.
pub async fn load_summaries(
    db: &mut Db,
    document_ids: &[String],
) -> Result<Vec<(String, OperationSummary)>> {
    let keys: Vec<_> = document_ids.iter().filter_map(|id| id.split_once(' ')).collect();
    let sql = "WITH wanted (api, id) AS (VALUES (?, ?))
               SELECT stored.api, operation FROM wanted CROSS JOIN api_operations AS stored
               WHERE stored.api = wanted.api AND stored.id = wanted.id";
    let rows = bulk_query(db, sql, &keys, |query, (api, id)| query.bind(*api).bind(*id)).await?;
    let mut summaries = Vec::new();
    for row in rows {
        let api: String = row.try_get(0)?;
        let summary = decode_json(row.try_get(1)?, format_args!("an operation of `{api}`"))?;
        summaries.push((api, summary));
    }
    Ok(summaries)
}

/// Returns the operation that has `name` as its id, or as its method and path. Fails if none does.
pub async fn get_operation(db: &mut Db, api: &str, name: &str) -> Result<ApiOperation> {
    text::reject_nul(name)?;
    let query =
        sqlx::query_scalar("SELECT operation FROM api_operations WHERE api = $1 AND id = $2");
    let mut json: Option<String> = query.bind(api).bind(name).fetch_optional(&mut *db).await?;
    if json.is_none()
        && let Some((method, path)) = name.split_once(' ')
    {
        let sql = "SELECT operation FROM api_operations
                   WHERE api = $1 AND method = $2 AND path = $3 ORDER BY id LIMIT 2";
        let query = sqlx::query_scalar(sql).bind(api).bind(method.to_uppercase()).bind(path);
        let mut matches = query.fetch_all(&mut *db).await?;
        json = matches.pop().filter(|_| matches.is_empty());
    }
    if let Some(json) = json {
        let operation: ApiOperation =
            decode_json(&json, format_args!("the operation `{name}` of `{api}`"))?;
        return match &operation.left_out_because {
            Some(cause) => Err(Error::invalid(format!("`{name}` cannot be called: {cause}"))),
            None => Ok(operation),
        };
    }

    let query = sqlx::query_scalar("SELECT id FROM api_operations WHERE api = $1");
    let ids: Vec<String> = query.bind(api).fetch_all(db).await?;
    let ids = || ids.iter().map(String::as_str);
    let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let typed_letters = letters(name);
    let with_same_letters = ids().find(|id| letters(id) == typed_letters);
    let hint = match with_same_letters.or_else(|| text::closest_match(name, ids())) {
        Some(closest) => format!("did you mean `{closest}`?"),
        None => "search for the operation, and give its name exactly".to_owned(),
    };
    Err(Error::not_found(format!("`{api}` has no operation `{name}`")).hint(hint))
}

/// Returns the id and the path of each operation that may have this method.
pub async fn list_paths(db: &mut Db, api: &str, method: &str) -> Result<Vec<(String, String)>> {
    let sql = "SELECT id, path FROM api_operations WHERE api = $1 AND method IN ($2, '')";
    Ok(sqlx::query_as(sql).bind(api).bind(method).fetch_all(db).await?)
}

/// Returns all definitions of an API.
pub async fn list_definitions(db: &mut Db, api: &str) -> Result<StoredDefinitions> {
    let query = sqlx::query_as("SELECT name, definition FROM api_definitions WHERE api = $1");
    let rows: Vec<(String, String)> = query.bind(api).fetch_all(db).await?;
    Ok(rows.into_iter().collect())
}

/// Loads the definitions that `schema` leads to, the nearest first, until they pass `max_bytes`.
pub async fn load_definitions(
    db: &mut Db,
    api: &str,
    schema: &Value,
    max_bytes: usize,
) -> Result<Definitions> {
    let sql = "WITH wanted (api, name) AS (VALUES (?, ?))
               SELECT stored.name, definition FROM wanted CROSS JOIN api_definitions AS stored
               WHERE stored.api = wanted.api AND stored.name = wanted.name";
    let mut definitions = Definitions::default();
    let mut loaded_bytes = 0;
    let mut seen_names = BTreeSet::new();
    let mut next_names = BTreeSet::new();
    Definitions::add_references(schema, &mut next_names);
    while !next_names.is_empty() {
        let mut names = Vec::from_iter(std::mem::take(&mut next_names));
        names.retain(|name| seen_names.insert(name.clone()));
        for batch in names.chunks(LOAD_BATCH_SIZE) {
            for row in bulk_query(db, sql, batch, |query, name| query.bind(api).bind(name)).await? {
                let json: &str = row.try_get(1)?;
                loaded_bytes += json.len();
                let definition = definitions.insert(row.try_get(0)?, json);
                Definitions::add_references(definition, &mut next_names);
            }
            if loaded_bytes > max_bytes {
                return Ok(definitions);
            }
        }
    }
    Ok(definitions)
}
