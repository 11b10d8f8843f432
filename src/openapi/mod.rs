//! Represents an HTTP API as the operations in its OpenAPI document.
//!
//! `document` reads those operations, `ranking` orders them for a query, and `request` builds the
//! HTTP request for one. The schemas of their inputs are kept once for the whole API (`schema`).

mod auth;
mod document;
mod json_cut;
mod media_type;
mod operation;
mod paging;
mod ranking;
mod request;
mod route;
mod schema;
#[cfg(test)]
mod tests;

pub use self::auth::{Auth, AuthScheme, KeyPlace, Login, basic_header_value};
pub use self::document::{SpecOptions, parse_spec};
pub use self::json_cut::cut_json;
pub use self::operation::{ApiOperation, OperationSummary};
pub use self::paging::{NextPage, is_paging_or_rate_limit_header, next_page};
pub use self::ranking::{expand_query, indexed_text, score_operations};
pub use self::request::{ApiRequest, Files, FormPart, RequestBody, file_paths};
pub use self::route::{is_captured_by, validate_base_url};
pub use self::schema::{Definitions, StoredDefinitions};
