//! Defines the operations on extension APIs, which are HTTP APIs that agents call through Cyborgy.
//!
//! Here an "operation" is mostly one of such an API's endpoints.

mod call;
mod credential;
mod log;
mod oauth;
mod permission;
mod read;
mod redact;
mod register;
mod response;
mod search;
mod send;
pub(super) mod table;

pub use self::call::CallApi;
pub(super) use self::log::purge_old_calls;
pub use self::log::{ApiCallRecord, ListApiCalls};
pub use self::permission::ApiPermission;
pub(super) use self::permission::set_role_grants;
pub use self::read::{Api, GetApi, GetApiOperation, ListApis, OperationDetails};
pub use self::register::{AddApi, RemoveApi, SetApiKey};
pub use self::response::ApiResponse;
pub use self::search::SearchApis;
