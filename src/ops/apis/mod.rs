//! Extension APIs: registering and finding them. [`call`] has the calls, and [`log`] their record.

mod call;
mod log;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::FromRow;
use url::Url;

pub use self::call::{ApiResponse, CallApi};
pub use self::log::{ApiCallRecord, ListApiCalls};
use super::{Op, OpContext, now_micros, roles};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::openapi::{self, ApiOperation};
use crate::model::{limits, text};
use crate::store::search::{self, Partition};
use crate::store::{Db, bulk_query};

#[derive(Debug, Clone, FromRow, Serialize, Deserialize)]
pub struct ApiRow {
    pub name: String,
    pub title: String,
    pub base_url: String,
    pub header: Option<String>,
    pub sealed: Option<String>,
    pub operations: i64,
    pub updated_at: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Api {
    pub name: String,
    pub title: String,
    pub base_url: String,
    pub operations: usize,
    pub has_credential: bool,
    /// The header of the credential, if it is no bearer token.
    pub header: Option<String>,
    /// Those that it is granted to.
    pub roles: Vec<String>,
    /// What the caller may do with it.
    pub allows: ApiPermission,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApiPermission {
    Nothing,
    Reading,
    Everything,
}

/// It has no `Debug`, which would show the credential.
#[derive(Serialize, Deserialize)]
pub struct AddApi {
    pub name: Name,
    pub title: String,
    pub base_url: Url,
    pub header: Option<String>,
    pub secret: Option<String>,
    pub operations: Vec<ApiOperation>,
    /// Replace the one of this name. Its grants stay.
    pub force: bool,
    pub allows_http: bool,
}

impl Op for AddApi {
    const NAME: &'static str = "apis/add";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let Self { name, title, base_url, header, secret, operations, force, allows_http } = self;
        openapi::validate_base_url(&base_url)?;
        let mut row = ApiRow {
            name: name.to_string(),
            title,
            base_url: base_url.to_string(),
            header,
            sealed: None,
            operations: 0,
            updated_at: now_micros(),
        };
        let mut db = cx.store.write().await?;
        let old = find(&mut db, &name).await?;
        if let Some(secret) = secret {
            let had_key_here = old
                .as_ref()
                .is_some_and(|old| old.sealed.is_some() && old.base_url == row.base_url);
            row.seal(cx, &secret, allows_http || had_key_here)?;
        }
        match old {
            Some(_) if !force => {
                return Err(Error::conflict(format!("an API named `{name}` exists"))
                    .hint("add `--force` to replace it"));
            }
            // Only at the same address, or a new document could send it anywhere.
            Some(old)
                if row.sealed.is_none()
                    && old.sealed.is_some()
                    && old.credential_scope() != row.credential_scope() =>
            {
                return Err(Error::conflict(format!(
                    "`{name}` has a credential for another address or header"
                ))
                .hint("give the credential again, or remove the API first"));
            }
            Some(old) => row.sealed = row.sealed.or(old.sealed),
            None => {}
        }
        save(&mut db, row, &operations).await?;
        Ok(db.commit().await?)
    }
}

/// Replaces an API's credential, and nothing else. It has no `Debug`, which would show that.
#[derive(Serialize, Deserialize)]
pub struct SetApiKey {
    pub name: Name,
    pub secret: String,
    pub allows_http: bool,
}

impl Op for SetApiKey {
    const NAME: &'static str = "apis/set-key";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    /// The address to which the credential goes.
    type Output = String;

    async fn run(self, cx: &OpContext<'_>) -> Result<String> {
        let mut db = cx.store.write().await?;
        let mut row = get(&mut db, &self.name).await?;
        row.seal(cx, &self.secret, self.allows_http || row.sealed.is_some())?;
        let update = sqlx::query("UPDATE apis SET sealed = $2, updated_at = $3 WHERE name = $1");
        update.bind(&row.name).bind(&row.sealed).bind(now_micros()).execute(&mut *db).await?;
        db.commit().await?;
        Ok(row.base_url)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListApis;

impl Op for ListApis {
    const NAME: &'static str = "apis/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Api>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Api>> {
        list(&mut *cx.store.read().await?, cx).await
    }
}

/// The operations that the caller may call, the best first.
#[derive(Debug, Serialize, Deserialize)]
pub struct SearchApis {
    pub query: String,
    pub limit: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OperationMatch {
    pub api: String,
    pub operation: String,
    pub method: String,
    pub path: String,
    pub summary: String,
    pub inputs: Value,
}

impl Op for SearchApis {
    const NAME: &'static str = "apis/search";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<OperationMatch>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<OperationMatch>> {
        limits::SEARCH_RESULTS.check(self.limit as usize)?;
        let (mut db, mut found) = (cx.store.read().await?, Vec::new());
        let apis = list(&mut db, cx).await?;
        let open = apis.iter().flat_map(|api| {
            [true, false]
                .into_iter()
                .filter(|is_safe| api.allows.permits(*is_safe))
                .map(|is_safe| shelf(&api.name, is_safe))
        });
        let shelves = Vec::from_iter(open);
        for document in search::rank(&mut db, &shelves, &self.query, self.limit).await? {
            let (api, id) = document.split_once(' ').unwrap_or_default();
            let operation = get_operation(&mut db, api, id).await?;
            let (inputs, ApiOperation { id, method, path, summary, .. }) =
                (operation.input_schema(), operation);
            found.push(OperationMatch {
                api: api.to_owned(),
                operation: id,
                method,
                path,
                summary,
                inputs,
            });
        }
        Ok(found)
    }
}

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
        get(&mut db, &self.name).await?;
        clear(&mut db, self.name.as_str()).await?;
        sqlx::query("DELETE FROM apis WHERE name = $1")
            .bind(self.name.as_str())
            .execute(&mut *db)
            .await?;
        Ok(db.commit().await?)
    }
}

impl ApiRow {
    fn seal(&mut self, cx: &OpContext<'_>, secret: &str, allows_http: bool) -> Result<()> {
        call::credential_header(self, secret)?;
        if call::origin_address(&self.url()?)?.is_insecure() && !allows_http {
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

    fn url(&self) -> Result<Url> {
        self.base_url.parse().map_err(|_| Error::failed("the API's address is damaged"))
    }

    /// Where its credential may go.
    fn credential_scope(&self) -> String {
        format!(
            "{} {} {}",
            self.name,
            self.base_url,
            self.header.as_deref().unwrap_or_default().to_lowercase()
        )
    }
}

impl ApiPermission {
    /// The one rule: a role has just what it is granted, and with no role all may be read.
    fn for_role(role: Option<&Name>, granted_to: &[String]) -> Self {
        match role {
            None => Self::Reading,
            Some(role) if granted_to.iter().any(|granted| granted == role.as_str()) => {
                Self::Everything
            }
            Some(_) => Self::Nothing,
        }
    }

    fn permits(self, is_safe: bool) -> bool {
        self == Self::Everything || (self == Self::Reading && is_safe)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Nothing => "nothing",
            Self::Reading => "reading",
            Self::Everything => "everything",
        }
    }
}

pub(super) async fn save(db: &mut Db, row: ApiRow, operations: &[ApiOperation]) -> Result<()> {
    limits::OPERATIONS_PER_API.check(operations.len()).and(text::reject_nul(&row.title))?;
    sqlx::query(
        "INSERT INTO apis (name, title, base_url, header, sealed, operations, updated_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7)
         ON CONFLICT (name) DO UPDATE
         SET title = $2, base_url = $3, header = $4, sealed = $5, operations = $6, updated_at = $7",
    )
    .bind(&row.name)
    .bind(row.title)
    .bind(row.base_url)
    .bind(row.header)
    .bind(row.sealed)
    .bind(operations.len() as i64)
    .bind(row.updated_at)
    .execute(&mut *db)
    .await?;
    clear(db, &row.name).await?;
    let stored =
        operations.iter().map(|operation| Ok((&operation.id, serde_json::to_string(operation)?)));
    let stored = stored.collect::<Result<Vec<_>>>()?;
    let sql = "INSERT INTO api_operations (api, id, operation) VALUES (?, ?, ?)";
    bulk_query(db, sql, &stored, |query, (id, operation)| {
        query.bind(&row.name).bind(*id).bind(operation)
    })
    .await?;
    for is_safe in [true, false] {
        let named = |text: &str| format!("{} {text}", row.name);
        let kind = operations.iter().filter(|operation| operation.is_safe() == is_safe);
        let texts = Vec::from_iter(
            kind.map(|operation| (named(&operation.id), named(&operation.searchable_text()))),
        );
        search::add(db, shelf(&row.name, is_safe), texts).await?;
    }
    Ok(())
}

/// Makes `apis` all that the role is granted.
pub(super) async fn set_role_grants(db: &mut Db, role: &Name, apis: &BTreeSet<Name>) -> Result<()> {
    sqlx::query("DELETE FROM role_apis WHERE role = $1")
        .bind(role.as_str())
        .execute(&mut *db)
        .await?;
    for api in apis {
        get(db, api).await?;
        sqlx::query("INSERT INTO role_apis (role, api) VALUES ($1, $2)")
            .bind(role.as_str())
            .bind(api.as_str())
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

pub(super) async fn find(db: &mut Db, name: &Name) -> Result<Option<ApiRow>> {
    Ok(sqlx::query_as("SELECT * FROM apis WHERE name = $1")
        .bind(name.as_str())
        .fetch_optional(db)
        .await?)
}

pub(super) async fn list_operations(db: &mut Db, api: &str) -> Result<Vec<ApiOperation>> {
    let rows: Vec<String> =
        sqlx::query_scalar("SELECT operation FROM api_operations WHERE api = $1 ORDER BY id")
            .bind(api)
            .fetch_all(db)
            .await?;
    rows.iter().map(|row| Ok(serde_json::from_str(row)?)).collect()
}

async fn get(db: &mut Db, name: &Name) -> Result<ApiRow> {
    find(db, name).await?.ok_or_else(|| {
        Error::not_found(format!("no API is named `{name}`"))
            .hint("run `cyborgy apis list` to see them")
    })
}

async fn get_operation(db: &mut Db, api: &str, id: &str) -> Result<ApiOperation> {
    text::reject_nul(id)?;
    let query = sqlx::query_scalar::<_, String>(
        "SELECT operation FROM api_operations WHERE api = $1 AND id = $2",
    );
    let missing = || {
        Error::not_found(format!("`{api}` has no operation `{id}`"))
            .hint("search for it, and give its name exactly")
    };
    Ok(serde_json::from_str(
        &query.bind(api).bind(id).fetch_optional(db).await?.ok_or_else(missing)?,
    )?)
}

async fn granted_roles(db: &mut Db, api: &str) -> Result<Vec<String>> {
    Ok(sqlx::query_scalar("SELECT role FROM role_apis WHERE api = $1 ORDER BY role")
        .bind(api)
        .fetch_all(db)
        .await?)
}

async fn list(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Api>> {
    let (role, mut apis) = (roles::effective_role_name(db, cx).await?, Vec::new());
    for row in
        sqlx::query_as::<_, ApiRow>("SELECT * FROM apis ORDER BY name").fetch_all(&mut *db).await?
    {
        let (ApiRow { name, title, base_url, header, sealed, operations, .. }, roles) =
            (row.clone(), granted_roles(db, &row.name).await?);
        let (allows, operations) =
            (ApiPermission::for_role(role.as_ref(), &roles), operations as usize);
        apis.push(Api {
            name,
            title,
            base_url,
            operations,
            has_credential: sealed.is_some(),
            header,
            roles,
            allows,
        });
    }
    Ok(apis)
}

async fn clear(db: &mut Db, api: &str) -> Result<()> {
    sqlx::query("DELETE FROM api_operations WHERE api = $1").bind(api).execute(&mut *db).await?;
    search::clear(db, shelf(api, true)).await?;
    search::clear(db, shelf(api, false)).await
}

/// Reading has a shelf of its own, as a caller may be allowed no more.
fn shelf(api: &str, is_safe: bool) -> Partition {
    Partition::from_key_parts(&["operations", api, if is_safe { "read" } else { "write" }])
}
