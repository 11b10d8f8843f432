//! Defines the operation that calls an extension API.
//!
//! The API's credential is added to the request here, and is redacted from the response and from
//! any error, so that the caller never sees the credential.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::credential::Credential;
use super::log::{self, ApiCallRecord};
use super::permission::{self, ApiPermission};
use super::response::{self, ApiResponse};
use super::send;
use super::table::{self, ApiRow};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::file_content::FileContent;
use crate::model::name::Name;
use crate::model::{limits, text};
use crate::openapi::{self, ApiOperation, ApiRequest, Files};
use crate::ops::effective_role::effective_role_name;
use crate::ops::{Op, OpContext};
use crate::store::Db;
use crate::sys;

/// The time allowed for a whole call, including all its retries and redirects.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The time allowed for a call that uploads files.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);
/// The size of the definitions against which inputs are checked. The API judges what lies beyond.
const MAX_DEFINITION_BYTES: usize = 512 << 10;
/// The length at which the message of an error is cut, as it may quote a server.
const MAX_ERROR_BYTES: usize = 1000;

/// An operation that calls an extension API and records the call in the log.
#[derive(Serialize, Deserialize)]
pub struct CallApi {
    pub api: Name,
    /// The id of the API operation to call, or its method and path.
    pub operation: String,
    /// The operation's parameters and request body, by name.
    pub inputs: Map<String, Value>,
    /// The content of each file that `inputs` name, by its path there.
    #[serde(default)]
    pub files: BTreeMap<String, FileContent>,
    /// Whether the call comes from an agent that could not ask its user for approval. Such a call
    /// may only read.
    #[serde(default)]
    pub is_unapproved: bool,
}

impl Op for CallApi {
    const NAME: &'static str = "apis/call";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ApiResponse;

    fn max_wait(&self) -> Duration {
        if self.files.is_empty() { CALL_TIMEOUT } else { UPLOAD_TIMEOUT }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<ApiResponse> {
        limits::PATH_BYTES.check(self.operation.len())?;
        limits::API_INPUT_BYTES.check(serde_json::to_string(&self.inputs)?.len())?;
        limits::API_FILE_BYTES.check(self.uploaded_bytes())?;
        let mut db = cx.store.read().await?;
        let role = effective_role_name(&mut db, cx).await?;
        drop(db);

        // The record is saved before the call is made, so that no call is missing from the log.
        let mut record = ApiCallRecord::begin(cx, &self, role.clone())?;
        log::save(cx, &record).await?;

        let result = self.authorize_and_call(cx, role.as_ref()).await;

        // The API may already have acted, so the caller must get the result even if the log cannot
        // be updated.
        record.set_result(&result);
        if let Err(error) = log::save(cx, &record).await {
            tracing::error!(error = error.message, "cannot record how a call ended");
        }
        result
    }
}

impl CallApi {
    /// Returns the paths of the files that `inputs` name. A file may be named more than once.
    pub fn file_paths(inputs: &Map<String, Value>) -> Vec<&str> {
        inputs.values().flat_map(openapi::file_paths).collect()
    }

    fn uploaded_bytes(&self) -> usize {
        let files =
            Self::file_paths(&self.inputs).into_iter().filter_map(|path| self.files.get(path));
        files.map(|FileContent(bytes)| bytes.len()).sum()
    }

    /// Looks up the API operation, checks that the caller may call it, and calls it.
    async fn authorize_and_call(
        mut self,
        cx: &OpContext<'_>,
        role: Option<&Name>,
    ) -> Result<ApiResponse> {
        let mut db = cx.store.read().await?;
        let api = table::get(&mut db, &self.api).await?;
        let operation = table::get_operation(&mut db, &api.name, &self.operation).await?;
        let granted_roles = permission::granted_roles(&mut db, &api.name).await?;
        if !ApiPermission::for_role(role, &granted_roles).permits(operation.is_safe()) {
            return Err(permission::not_granted_error(
                &api.name,
                &granted_roles,
                &operation.id,
                role,
            ));
        }
        if self.is_unapproved && !operation.is_safe() {
            return Err(unapproved_error(&operation));
        }
        let timeout = self.max_wait();
        let request = self.build_request(&mut db, &operation).await?;
        // The database connection must not be held while waiting for the API.
        drop(db);

        let mut credential = Credential::open(cx, &api, &operation)?;
        let exchange = self.exchange(&api, &operation, &request, &mut credential);
        let mut error = match tokio::time::timeout(timeout, exchange).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(error)) => error,
            Err(_) => {
                Error::failed(format!("no response came within {} seconds", timeout.as_secs()))
            }
        };
        let message = credential.redactor.redact_start(&error.message, MAX_ERROR_BYTES);
        error.message = format!("the API `{}`: {message}", api.name);
        if !error.hints.is_empty() {
            return Err(error);
        }
        let hint = if operation.is_safe() {
            "try again later"
        } else {
            "check whether the call took effect before you try again"
        };
        Err(error.hint(hint))
    }

    /// Validates the inputs, and returns the request for them.
    async fn build_request(&mut self, db: &mut Db, operation: &ApiOperation) -> Result<ApiRequest> {
        let api = self.api.as_str();
        let schema = operation.input_schema();
        let definitions = table::load_definitions(db, api, &schema, MAX_DEFINITION_BYTES).await?;
        let files = std::mem::take(&mut self.files).into_iter();
        let files: Files = files.map(|(path, FileContent(bytes))| (path, bytes)).collect();
        let request = operation.build_request(&self.inputs, &files, &definitions).map_err(|error| {
            let name = text::shell_quote(&operation.id);
            let arguments = json!({"api": api, "operation": operation.id});
            error.hint(format!(
                "`cyborgy apis show {api} {name}` has its inputs, as has `search_apis` with {arguments}"
            ))
        })?;

        if request.path == operation.path {
            return Ok(request);
        }
        for (other_id, other_path) in table::list_paths(db, api, &operation.method).await? {
            if other_path != operation.path
                && openapi::is_captured_by(&request.path, &operation.path, &other_path)
            {
                let message = format!(
                    "{}: these inputs give the path {}, which belongs to `{other_id}`",
                    operation.id, request.path
                );
                return Err(Error::invalid(message).hint("if you mean that operation, call it"));
            }
        }
        Ok(request)
    }

    /// Sends the request, and reads the response.
    async fn exchange(
        &self,
        api: &ApiRow,
        operation: &ApiOperation,
        request: &ApiRequest,
        credential: &mut Credential<'_>,
    ) -> Result<ApiResponse> {
        let base_url = api.parse_base_url()?;
        credential.prepare().await?;
        let http_response = send::send(operation, request, &base_url, credential).await?;
        let mut response = response::read(http_response, &credential.redactor).await?;
        if let Some(link_header) = response.headers.get("link") {
            let url = request.url(&base_url);
            let next_page = openapi::next_page(operation, &self.inputs, &url, link_header);
            response.set_next_page(next_page);
        }
        Ok(response)
    }
}

/// Returns the error for an operation that needs the user's approval when nobody can be asked.
fn unapproved_error(operation: &ApiOperation) -> Error {
    let message =
        format!("`{}` changes something, and nobody can be asked to approve it", operation.id);
    let hint = "the user can start the agent on a terminal, or through `cybo --approve all`";
    Error::new(ErrorKind::Forbidden, message).hint(hint)
}

impl ApiCallRecord {
    /// Creates the record for a call that is about to be made. Its result is `unfinished`.
    fn begin(cx: &OpContext<'_>, call: &CallApi, role: Option<Name>) -> Result<Self> {
        Ok(Self {
            id: sys::new_id()?,
            called_at: Timestamp::now(),
            user: cx.user.to_owned(),
            workspace: cx.workspace().to_owned(),
            role,
            agent: cx.caller.agent.clone(),
            session: cx.agent_lease().map(|lease| lease.session.clone()),
            api: call.api.clone(),
            operation: call.operation.clone(),
            result: "unfinished".to_owned(),
        })
    }

    /// Sets the record's result from the way in which the call ended.
    fn set_result(&mut self, result: &Result<ApiResponse>) {
        self.result = match result {
            Ok(response) => response.status.to_string(),
            Err(error) => match error.kind {
                ErrorKind::Forbidden => "refused".to_owned(),
                ErrorKind::Invalid | ErrorKind::NotFound => "invalid".to_owned(),
                _ => "failed".to_owned(),
            },
        };
    }
}
