//! Defines the operations that list the APIs, and that show one API or one of its operations.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::permission::{self, ApiPermission};
use super::table::{self, ApiRow};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::limits;
use crate::model::name::Name;
use crate::openapi::{ApiOperation, Auth, AuthScheme, OperationSummary};
use crate::ops::effective_role::effective_role_name;
use crate::ops::{Op, OpContext};
use crate::store::Db;

/// The largest size that a caller can ask an operation to be shown in.
const MAX_SHOWN_BYTES: usize = 1 << 20;
/// Definitions have longer descriptions than are shown, so this many times as much is loaded.
const LOADED_PER_SHOWN_BYTE: usize = 4;
/// The size of the definitions that are searched for one field.
const FIELD_SEARCH_BYTES: usize = 256 << 10;

/// The description of an API that is shown to a caller. It does not include the credential.
#[derive(Debug, Serialize, Deserialize)]
pub struct Api {
    pub name: String,
    pub title: String,
    pub base_url: String,
    /// The number of operations that the API has.
    pub operations: usize,
    pub has_credential: bool,
    /// How the credential is sent, in the form that `--auth` takes.
    pub auth: String,
    /// The name of the header that carries the credential as it is, if that is how it is sent.
    pub header: Option<String>,
    /// The names of the roles that the API is granted to.
    pub roles: Vec<String>,
    /// The operations of the API that the caller may call.
    pub allows: ApiPermission,
}

impl Api {
    pub fn parse_auth(&self) -> Result<Auth> {
        self.auth.parse()
    }

    async fn from_row(db: &mut Db, row: ApiRow, role: Option<&Name>) -> Result<Self> {
        let roles = permission::granted_roles(db, &row.name).await?;
        let auth = row.auth()?;
        let is_one_header = matches!(auth.0.as_slice(), [AuthScheme::Header(_)]);
        Ok(Self {
            name: row.name,
            title: row.title,
            base_url: row.base_url,
            operations: row.operations as usize,
            has_credential: row.sealed.is_some(),
            auth: auth.to_string(),
            header: row.stored_auth.filter(|_| is_one_header),
            allows: ApiPermission::for_role(role, &roles),
            roles,
        })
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
        let role = effective_role_name(&mut db, cx).await?;
        list(&mut db, role.as_ref()).await
    }
}

/// Returns all APIs by name, each with what a caller with `role` may do with it.
pub(super) async fn list(db: &mut Db, role: Option<&Name>) -> Result<Vec<Api>> {
    let rows = sqlx::query_as("SELECT * FROM apis ORDER BY name").fetch_all(&mut *db).await?;
    let mut apis = Vec::new();
    for row in rows {
        apis.push(Api::from_row(db, row, role).await?);
    }
    Ok(apis)
}

/// An operation that returns one API, with all its operations in the order of their paths. A caller
/// who may call none of those is given none.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetApi {
    pub name: Name,
}

impl Op for GetApi {
    const NAME: &'static str = "apis/get";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = (Api, Vec<OperationSummary>);

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let mut db = cx.store.read().await?;
        let role = effective_role_name(&mut db, cx).await?;
        let row = table::get(&mut db, &self.name).await?;
        let api = Api::from_row(&mut db, row, role.as_ref()).await?;
        if api.allows == ApiPermission::Nothing {
            return Ok((api, Vec::new()));
        }
        let mut operations: Vec<OperationSummary> =
            table::list_operations(&mut db, &api.name).await?;
        operations.retain(|operation| operation.left_out_because.is_none());
        operations.sort_by(|a, b| a.path.cmp(&b.path));
        Ok((api, operations))
    }
}

/// An operation that returns one operation of an API, in as much detail as fits.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetApiOperation {
    pub api: Name,
    /// The operation's id, or its method and path.
    pub operation: String,
    /// The path of one input or of a field in it, such as `body.items`, if only that is wanted.
    pub field: Option<String>,
    /// The size that the result may have as JSON.
    pub max_bytes: usize,
}

/// An operation of an API, with the schema of its inputs.
#[derive(Debug, Serialize, Deserialize)]
pub struct OperationDetails {
    /// The name of the API.
    pub api: String,
    /// The id of the operation within that API.
    pub operation: String,
    pub method: String,
    pub path: String,
    pub summary: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_deprecated: bool,
    /// The JSON Schema of the operation's inputs, or of the one field that was asked for.
    pub inputs: Value,
    /// Whether a part of that schema was left out. Each such part has `"cut": true`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cut: bool,
    /// Why the caller may not call the operation, if that is so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl Op for GetApiOperation {
    const NAME: &'static str = "apis/get-operation";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = OperationDetails;

    async fn run(self, cx: &OpContext<'_>) -> Result<OperationDetails> {
        limits::PATH_BYTES.check(self.operation.len())?;
        let mut db = cx.store.read().await?;
        let role = effective_role_name(&mut db, cx).await?;
        let row = table::get(&mut db, &self.api).await?;
        let api = Api::from_row(&mut db, row, role.as_ref()).await?;
        if api.allows == ApiPermission::Nothing {
            return Err(permission::not_granted_error(
                &api.name,
                &api.roles,
                &self.operation,
                role.as_ref(),
            ));
        }

        let operation = table::get_operation(&mut db, &api.name, &self.operation).await?;
        let mut schema = operation.input_schema();
        if let Some(field) = &self.field {
            schema = find_field(&mut db, &api.name, schema, field).await?;
        }
        let mut details = OperationDetails::new(&api.name, &operation);
        details.description.clone_from(&operation.description);
        if !api.allows.permits(operation.is_safe()) {
            let error =
                permission::not_granted_error(&api.name, &api.roles, &operation.id, role.as_ref());
            details.note = Some(as_note("You may not call it", &error));
        }
        details.set_inputs(&mut db, &schema, self.max_bytes.min(MAX_SHOWN_BYTES)).await?;
        Ok(details)
    }
}

impl OperationDetails {
    /// Returns the details of `operation`, still without its inputs.
    pub(super) fn new(api: &str, operation: &ApiOperation) -> Self {
        Self {
            api: api.to_owned(),
            operation: operation.id.clone(),
            method: operation.method.clone(),
            path: operation.path.clone(),
            summary: operation.summary.clone(),
            description: None,
            is_deprecated: operation.is_deprecated,
            inputs: Value::Null,
            is_cut: true,
            note: None,
        }
    }

    /// Sets the inputs to as much of `schema` as keeps the whole within `max_bytes` of JSON.
    pub(super) async fn set_inputs(
        &mut self,
        db: &mut Db,
        schema: &Value,
        max_bytes: usize,
    ) -> Result<()> {
        let room = max_bytes.saturating_sub(serde_json::to_vec(self)?.len());
        let definitions =
            table::load_definitions(db, &self.api, schema, LOADED_PER_SHOWN_BYTE * room).await?;
        let shown = definitions.show(schema, room);
        self.inputs = shown.schema;
        self.is_cut = shown.is_cut;
        Ok(())
    }
}

/// Returns the sentences that tell a caller about a refusal which has not happened yet.
pub(super) fn as_note(opening: &str, error: &Error) -> String {
    let hints = error.joined_hints().unwrap_or_default();
    format!("{opening}: {}. To get access, {hints}.", error.message)
}

/// Returns the schema at a path such as `body.items[0].price` in the schema of all inputs.
async fn find_field(db: &mut Db, api: &str, mut schema: Value, path: &str) -> Result<Value> {
    limits::LABEL_BYTES.check(path.len())?;
    let is_index = |name: &&str| name.bytes().all(|byte| byte.is_ascii_digit());
    let mut names = path.split(['.', '[', ']']).filter(|name| !is_index(name));
    while let Some(first_part) = names.next() {
        let definitions = table::load_definitions(db, api, &schema, FIELD_SEARCH_BYTES).await?;
        let mut name = first_part.to_owned();
        schema = loop {
            if let Some(field) = definitions.field_schema(&schema, &name) {
                break field;
            }
            // The name of a field can have a dot in it.
            let Some(next_part) = names.next() else {
                return Err(Error::not_found(format!("the inputs have no field `{path}`")).hint(
                    "start from an input, and join the names with dots, as in `body.items`",
                ));
            };
            name = format!("{name}.{next_part}");
        };
    }
    Ok(schema)
}
