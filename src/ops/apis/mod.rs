//! Defines the operations that register, list, search and remove extension APIs.
//!
//! An extension API is an HTTP API that agents can call through Cyborgy. The [`call`] module makes
//! those calls, and the [`log`] module records them.

mod call;
mod log;
mod redact;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::FromRow;
use strum::IntoStaticStr;
use url::Url;

pub use self::call::{ApiResponse, CallApi};
pub(super) use self::log::purge_old_calls;
pub use self::log::{ApiCallRecord, ListApiCalls};
use super::effective_role::effective_role_name;
use super::{Op, OpContext, now_micros};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::openapi::{self, ApiOperation};
use crate::store::search::{self, Partition};
use crate::store::{Db, bulk_query, decode_json, decode_text};

/// A row of the `apis` table.
#[derive(Debug, Clone, FromRow, Serialize, Deserialize)]
pub struct ApiRow {
    pub name: String,
    pub title: String,
    pub base_url: String,
    /// The name of the header that carries the credential, or `None` for a bearer token.
    pub header: Option<String>,
    /// The encrypted (sealed) credential, if the API has one.
    pub sealed: Option<String>,
    /// The number of operations that the API has.
    pub operations: i64,
    /// The time of the last change.
    pub updated_at: UnixMicros,
}

/// The description of an API that is shown to a caller. It does not include the credential.
#[derive(Debug, Serialize, Deserialize)]
pub struct Api {
    pub name: String,
    pub title: String,
    pub base_url: String,
    /// The number of operations that the API has.
    pub operations: usize,
    pub has_credential: bool,
    /// The name of the header that carries the credential, or `None` for a bearer token.
    pub header: Option<String>,
    /// The names of the roles that the API is granted to.
    pub roles: Vec<String>,
    /// The operations of the API that the caller may call.
    pub allows: ApiPermission,
}

/// The set of an API's operations that a caller may call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ApiPermission {
    /// The caller may not call any operation.
    Nothing,
    /// The caller may call the safe operations, which only read data.
    Reading,
    /// The caller may call every operation.
    Everything,
}

/// An operation that registers an API, or replaces a registered one.
///
/// This type does not implement `Debug`, because that would reveal the credential.
#[derive(Serialize, Deserialize)]
pub struct AddApi {
    pub name: Name,
    pub title: String,
    pub base_url: Url,
    /// The name of the header that carries the credential, or `None` for a bearer token.
    pub header: Option<String>,
    /// The credential. If it is `None`, an API that is replaced keeps its stored credential.
    pub secret: Option<String>,
    pub operations: Vec<ApiOperation>,
    /// Whether to replace an API that has the same name. It stays granted to the same roles.
    pub force: bool,
    /// Whether the credential may be sent to another machine over plain HTTP.
    pub allows_http: bool,
}

impl Op for AddApi {
    const NAME: &'static str = "apis/add";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let Self { name, title, base_url, header, secret, operations, force, allows_http } = self;
        openapi::validate_base_url(&base_url)?;
        let mut api = ApiRow {
            name: name.to_string(),
            title,
            base_url: base_url.to_string(),
            header,
            sealed: None,
            // `save` stores the real count.
            operations: 0,
            updated_at: now_micros(),
        };

        let mut db = cx.store.write().await?;
        let existing = find(&mut db, &name).await?;
        if let Some(secret) = secret {
            // If this address already has a credential, plain HTTP need not be allowed again.
            let address_has_credential = existing.as_ref().is_some_and(|existing| {
                existing.sealed.is_some() && existing.base_url == api.base_url
            });
            api.set_credential(cx, &secret, allows_http || address_has_credential)?;
        }
        if let Some(existing) = existing {
            if !force {
                return Err(Error::conflict(format!("an API named `{name}` exists"))
                    .hint("add `--force` to replace it"));
            }
            if api.sealed.is_none() {
                api.inherit_credential(existing)?;
            }
        }
        save(&mut db, api, &operations).await?;
        db.commit().await?;
        Ok(())
    }
}

/// An operation that replaces an API's credential and leaves the rest of the API as it is.
///
/// This type does not implement `Debug`, because that would reveal the credential.
#[derive(Serialize, Deserialize)]
pub struct SetApiKey {
    pub name: Name,
    pub secret: String,
    /// Whether the credential may be sent to another machine over plain HTTP.
    pub allows_http: bool,
}

impl Op for SetApiKey {
    const NAME: &'static str = "apis/set-key";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    /// The base URL to which the credential will be sent.
    type Output = String;

    async fn run(self, cx: &OpContext<'_>) -> Result<String> {
        let mut db = cx.store.write().await?;
        let mut api = get(&mut db, &self.name).await?;
        // If this address already has a credential, plain HTTP need not be allowed again.
        let allows_http = self.allows_http || api.sealed.is_some();
        api.set_credential(cx, &self.secret, allows_http)?;
        sqlx::query("UPDATE apis SET sealed = $2, updated_at = $3 WHERE name = $1")
            .bind(&api.name)
            .bind(&api.sealed)
            .bind(now_micros())
            .execute(&mut *db)
            .await?;
        db.commit().await?;
        Ok(api.base_url)
    }
}

/// An operation that lists all APIs by name, each with what the caller may do with it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListApis;

impl Op for ListApis {
    const NAME: &'static str = "apis/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Api>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Api>> {
        let mut db = cx.store.read().await?;
        list(&mut db, cx).await
    }
}

/// An operation that searches the API operations that the caller may call. The best match comes
/// first.
#[derive(Debug, Serialize, Deserialize)]
pub struct SearchApis {
    pub query: String,
    pub limit: u32,
}

/// An API operation that matches a search.
#[derive(Debug, Serialize, Deserialize)]
pub struct OperationMatch {
    /// The name of the API.
    pub api: String,
    /// The id of the operation within that API.
    pub operation: String,
    pub method: String,
    pub path: String,
    pub summary: String,
    /// The JSON Schema of the operation's inputs.
    pub inputs: Value,
}

impl Op for SearchApis {
    const NAME: &'static str = "apis/search";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<OperationMatch>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<OperationMatch>> {
        limits::SEARCH_RESULTS.check(self.limit as usize)?;
        let mut db = cx.store.read().await?;
        let apis = list(&mut db, cx).await?;
        let partitions = permitted_partitions(&apis);
        let document_ids = search::rank(&mut db, &partitions, &self.query, self.limit).await?;

        let mut matches = Vec::new();
        for document_id in document_ids {
            // See `index_operations` for the format of a document id.
            let (api, operation_id) = document_id.split_once(' ').unwrap_or_default();
            let operation = get_operation(&mut db, api, operation_id).await?;
            let inputs = operation.input_schema();
            matches.push(OperationMatch {
                api: api.to_owned(),
                operation: operation.id,
                method: operation.method,
                path: operation.path,
                summary: operation.summary,
                inputs,
            });
        }
        Ok(matches)
    }
}

/// An operation that deletes an API, together with its operations, its credential and its grants.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveApi {
    pub name: Name,
}

impl Op for RemoveApi {
    const NAME: &'static str = "apis/remove";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        // This fails if the API does not exist.
        get(&mut db, &self.name).await?;
        delete_operations(&mut db, self.name.as_str()).await?;
        sqlx::query("DELETE FROM apis WHERE name = $1")
            .bind(self.name.as_str())
            .execute(&mut *db)
            .await?;
        db.commit().await?;
        Ok(())
    }
}

impl ApiRow {
    /// Validates a credential, encrypts it and puts it in this row.
    fn set_credential(
        &mut self,
        cx: &OpContext<'_>,
        secret: &str,
        allows_http: bool,
    ) -> Result<()> {
        // This fails if the credential cannot be sent in a header.
        call::credential_header(self, secret)?;
        let origin = call::origin_address(&self.parse_base_url()?)?;
        if origin.is_insecure() && !allows_http {
            let message = format!(
                "the credential would go to {} in plain HTTP, where others could read it",
                self.base_url
            );
            let hint =
                "give an https `--base-url`; on a network that you trust, add `--allow-http`";
            return Err(Error::invalid(message).hint(hint));
        }
        self.sealed = Some(cx.store.seal(secret, &self.credential_scope())?);
        Ok(())
    }

    /// Takes over the credential, if there is one, of the API that this one replaces.
    ///
    /// This fails if the address or the header has changed. Otherwise a new OpenAPI document could
    /// have the credential sent anywhere.
    fn inherit_credential(&mut self, replaced: Self) -> Result<()> {
        if replaced.sealed.is_some() && replaced.credential_scope() != self.credential_scope() {
            let message = format!("`{}` has a credential for another address or header", self.name);
            return Err(
                Error::conflict(message).hint("give the credential again, or remove the API first")
            );
        }
        self.sealed = replaced.sealed;
        Ok(())
    }

    fn parse_base_url(&self) -> Result<Url> {
        decode_text(&self.base_url, format_args!("the address of the API `{}`", self.name))
    }

    /// Returns a text that identifies where the credential may be sent: the API's name, its base
    /// URL and the header. An encrypted credential can be decrypted only with the same text.
    fn credential_scope(&self) -> String {
        let header = self.header.as_deref().unwrap_or_default().to_lowercase();
        format!("{} {} {header}", self.name, self.base_url)
    }
}

impl ApiPermission {
    /// Returns what a caller with this role may do with an API that is granted to `granted_roles`.
    ///
    /// This is the only rule for access to APIs. A caller with a role has full use of the APIs that
    /// are granted to that role, and no use of the others. A caller with no role may read from all.
    fn for_role(role: Option<&Name>, granted_roles: &[String]) -> Self {
        let Some(role) = role else { return Self::Reading };
        let is_granted = granted_roles.iter().any(|granted| granted == role.as_str());
        if is_granted { Self::Everything } else { Self::Nothing }
    }

    /// Returns whether an operation may be called, given whether it is safe (only reads data).
    fn permits(self, is_safe: bool) -> bool {
        match self {
            Self::Nothing => false,
            Self::Reading => is_safe,
            Self::Everything => true,
        }
    }

    /// Returns the word with which this permission is shown to users.
    pub fn label(self) -> &'static str {
        self.into()
    }
}

/// Inserts or replaces an API and its operations, and updates the search index.
pub(super) async fn save(db: &mut Db, api: ApiRow, operations: &[ApiOperation]) -> Result<()> {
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
    .bind(api.header)
    .bind(api.sealed)
    .bind(operations.len() as i64)
    .bind(api.updated_at)
    .execute(&mut *db)
    .await?;

    delete_operations(db, &api.name).await?;
    insert_operations(db, &api.name, operations).await?;
    index_operations(db, &api.name, operations).await
}

async fn insert_operations(db: &mut Db, api: &str, operations: &[ApiOperation]) -> Result<()> {
    let mut rows = Vec::with_capacity(operations.len());
    for operation in operations {
        rows.push((&operation.id, serde_json::to_string(operation)?));
    }
    let sql = "INSERT INTO api_operations (api, id, operation) VALUES (?, ?, ?)";
    bulk_query(db, sql, &rows, |query, (id, json)| query.bind(api).bind(*id).bind(json)).await?;
    Ok(())
}

/// Adds an API's operations to the search index. The id of each document is the API's name and the
/// operation's id, separated by a space.
async fn index_operations(db: &mut Db, api: &str, operations: &[ApiOperation]) -> Result<()> {
    for is_safe in [true, false] {
        let documents = operations
            .iter()
            .filter(|operation| operation.is_safe() == is_safe)
            .map(|operation| {
                let document_id = format!("{api} {}", operation.id);
                let indexed_text = format!("{api} {}", operation.searchable_text());
                (document_id, indexed_text)
            })
            .collect();
        search::add(db, search_partition(api, is_safe), documents).await?;
    }
    Ok(())
}

/// Deletes an API's operations from their table and from the search index.
async fn delete_operations(db: &mut Db, api: &str) -> Result<()> {
    sqlx::query("DELETE FROM api_operations WHERE api = $1").bind(api).execute(&mut *db).await?;
    for is_safe in [true, false] {
        search::clear(db, search_partition(api, is_safe)).await?;
    }
    Ok(())
}

/// Replaces the set of APIs that a role is granted. Fails if one of the APIs does not exist.
pub(super) async fn set_role_grants(db: &mut Db, role: &Name, apis: &BTreeSet<Name>) -> Result<()> {
    sqlx::query("DELETE FROM role_apis WHERE role = $1")
        .bind(role.as_str())
        .execute(&mut *db)
        .await?;
    for api in apis {
        // This fails if the API does not exist.
        get(db, api).await?;
        sqlx::query("INSERT INTO role_apis (role, api) VALUES ($1, $2)")
            .bind(role.as_str())
            .bind(api.as_str())
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

/// Returns the API with this name, or `None` if there is none.
pub(super) async fn find(db: &mut Db, name: &Name) -> Result<Option<ApiRow>> {
    let query = sqlx::query_as("SELECT * FROM apis WHERE name = $1").bind(name.as_str());
    Ok(query.fetch_optional(db).await?)
}

/// Returns all operations of an API, ordered by id.
pub(super) async fn list_operations(db: &mut Db, api: &str) -> Result<Vec<ApiOperation>> {
    let rows: Vec<String> =
        sqlx::query_scalar("SELECT operation FROM api_operations WHERE api = $1 ORDER BY id")
            .bind(api)
            .fetch_all(db)
            .await?;
    rows.iter().map(|json| decode_json(json, format_args!("an operation of `{api}`"))).collect()
}

/// Returns the API with this name, or fails if there is none.
async fn get(db: &mut Db, name: &Name) -> Result<ApiRow> {
    find(db, name).await?.ok_or_else(|| {
        Error::not_found(format!("no API is named `{name}`"))
            .hint("run `cyborgy apis list` to see them")
    })
}

/// Returns the API's operation with this id, or fails if there is none.
async fn get_operation(db: &mut Db, api: &str, id: &str) -> Result<ApiOperation> {
    text::reject_nul(id)?;
    let json: Option<String> =
        sqlx::query_scalar("SELECT operation FROM api_operations WHERE api = $1 AND id = $2")
            .bind(api)
            .bind(id)
            .fetch_optional(db)
            .await?;
    let Some(json) = json else {
        return Err(Error::not_found(format!("`{api}` has no operation `{id}`"))
            .hint("search for the operation, and give its name exactly"));
    };
    decode_json(&json, format_args!("the operation `{id}` of `{api}`"))
}

/// Returns the names of the roles that an API is granted to, in alphabetical order.
async fn granted_roles(db: &mut Db, api: &str) -> Result<Vec<String>> {
    let query = sqlx::query_scalar("SELECT role FROM role_apis WHERE api = $1 ORDER BY role");
    Ok(query.bind(api).fetch_all(db).await?)
}

/// Returns all APIs by name, each with what the caller's role may do with it.
async fn list(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Api>> {
    let caller_role = effective_role_name(db, cx).await?;
    let rows: Vec<ApiRow> =
        sqlx::query_as("SELECT * FROM apis ORDER BY name").fetch_all(&mut *db).await?;

    let mut apis = Vec::new();
    for row in rows {
        let roles = granted_roles(db, &row.name).await?;
        let allows = ApiPermission::for_role(caller_role.as_ref(), &roles);
        apis.push(Api {
            name: row.name,
            title: row.title,
            base_url: row.base_url,
            operations: row.operations as usize,
            has_credential: row.sealed.is_some(),
            header: row.header,
            roles,
            allows,
        });
    }
    Ok(apis)
}

/// Returns the search partitions that hold the operations which the caller may call.
fn permitted_partitions(apis: &[Api]) -> Vec<Partition> {
    let mut partitions = Vec::new();
    for api in apis {
        for is_safe in [true, false] {
            if api.allows.permits(is_safe) {
                partitions.push(search_partition(&api.name, is_safe));
            }
        }
    }
    partitions
}

/// Returns the search partition for either the safe or the unsafe operations of an API. They are
/// kept apart because a caller may be allowed only to read.
fn search_partition(api: &str, is_safe: bool) -> Partition {
    let access = if is_safe { "read" } else { "write" };
    Partition::from_key_parts(&["operations", api, access])
}
