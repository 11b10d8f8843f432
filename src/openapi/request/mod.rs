//! Builds the HTTP request for an operation from a caller's inputs.

mod body;
mod flatten;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};
use url::Url;

pub use self::body::{Files, FormPart, RequestBody, file_paths};
use self::flatten::{flatten_to_pairs, flattened_names_bytes, join_items};
use super::operation::{ApiOperation, InputLocation, OperationInput};
use super::route;
use super::schema::{Definitions, Notation};
use crate::error::{Error, Result};
use crate::model::text;

/// The characters that are percent-encoded in a path parameter: all but the unreserved ones.
const PATH_PARAM_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The maximum total size of the names in one input once it is flattened, as in a form. Each nested
/// value repeats the names of its parents, so a small input can otherwise expand enormously.
const MAX_FLATTENED_NAMES_BYTES: usize = 32 << 20;
/// The length at which a list of input names in an error is cut.
const MAX_LISTED_NAMES_CHARS: usize = 1000;

/// One call to an API. It does not include the credential.
#[derive(Debug, PartialEq)]
pub struct ApiRequest {
    /// The operation's path, in which the placeholders are replaced by their values.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub headers: Vec<(String, String)>,
    pub body: Option<RequestBody>,
}

impl ApiOperation {
    /// Validates `values`, which maps each input's key to its value, and builds the request. A null
    /// value counts as an input that was not given.
    pub fn build_request(
        &self,
        values: &Map<String, Value>,
        files: &Files,
        definitions: &Definitions,
    ) -> Result<ApiRequest> {
        self.write_inputs(values, files, definitions)
            .map_err(|cause| Error::invalid(cause).with_context(&self.id))
    }

    /// Writes each value to its part of the request. The error says what is wrong with the values.
    fn write_inputs(
        &self,
        values: &Map<String, Value>,
        files: &Files,
        definitions: &Definitions,
    ) -> Result<ApiRequest, String> {
        self.reject_unknown_keys(values)?;
        let mut request = ApiRequest {
            path: self.path.clone(),
            query: self.fixed_query.clone(),
            headers: Vec::new(),
            body: None,
        };
        let value_of = |input: &OperationInput| values.get(&input.key).filter(|v| !v.is_null());
        for input in &self.inputs {
            let key = &input.key;
            let Some(value) = value_of(input).or(input.default.as_deref()) else {
                if input.is_required {
                    return Err(format!("`{key}` is missing"));
                }
                continue;
            };
            if flattened_names_bytes(value, key.len()) > MAX_FLATTENED_NAMES_BYTES {
                return Err(format!("`{key}` has too many values under long names"));
            }
            if let InputLocation::Body { .. } = input.location {
                let choice =
                    self.inputs.iter().find(|one| one.location == InputLocation::MediaType);
                let media_type = choice.and_then(value_of).and_then(Value::as_str);
                let formats = std::iter::once(input).chain(&self.other_bodies).collect();
                request.body = Some(body::encode(formats, media_type, value, files, definitions)?);
            } else {
                self.write_parameter(&mut request, input, value, definitions)?;
            }
        }
        // Values that are harmless alone can still combine with their neighbours in the path.
        route::validate_path(&request.path)?;
        Ok(request)
    }

    fn reject_unknown_keys(&self, values: &Map<String, Value>) -> Result<(), String> {
        let is_known = |key: &str| self.inputs.iter().any(|input| input.key == key);
        let Some(unknown) = values.keys().find(|key| !is_known(key)) else {
            return Ok(());
        };
        let known_keys: Vec<_> = self.inputs.iter().map(|input| input.key.as_str()).collect();
        let known_keys = known_keys.join(", ");
        let known_keys = text::truncate(&known_keys, MAX_LISTED_NAMES_CHARS);
        let mut cause =
            format!("the operation has no input `{unknown}`; its inputs are [{known_keys}]");
        if is_known("body") {
            cause += ", and the fields of the body go inside `body`";
        }
        Err(cause)
    }

    /// Validates the value of one parameter, and writes it to the parameter's location.
    fn write_parameter(
        &self,
        request: &mut ApiRequest,
        input: &OperationInput,
        value: &Value,
        definitions: &Definitions,
    ) -> Result<(), String> {
        let key = &input.key;
        if !file_paths(value).is_empty() {
            return Err(format!("`{key}` cannot be a file; only the body can have one"));
        }
        let schema = input.schema();
        definitions.validate(&schema, value, key, Notation::Text)?;

        match &input.location {
            InputLocation::Path(name) => {
                let text = join_items(value, ',');
                let placeholder = format!("{{{name}}}");
                // An empty last part names the top of a tree, such as a repository's root folder.
                let is_top = text.is_empty() && self.is_safe() && self.path.ends_with(&placeholder);
                if route::could_shorten_path(&text) && !is_top {
                    return Err(format!("`{key}` would lead off the operation's path"));
                }
                let encoded = utf8_percent_encode(&text, PATH_PARAM_ENCODE_SET).to_string();
                request.path = request.path.replace(&placeholder, &encoded);
            }
            InputLocation::Header(name) => {
                let text = join_items(value, ',');
                if text.contains(char::is_control) {
                    return Err(format!("`{key}` has to be one line"));
                }
                request.headers.push((name.clone(), text));
            }
            InputLocation::Query { name, style } => {
                let is_declared = |field: &str| definitions.field_schema(&schema, field).is_some();
                request.query.extend(flatten_to_pairs(name, value, *style, &is_declared));
            }
            InputLocation::Body { .. } | InputLocation::MediaType => {}
        }
        Ok(())
    }
}

impl ApiRequest {
    /// Returns the request's URL for an API at `base_url`.
    pub fn url(&self, base_url: &Url) -> Url {
        let mut url = base_url.clone();
        url.set_path(&format!("{}{}", base_url.path().trim_end_matches('/'), self.path));
        if !self.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&self.query);
        }
        url
    }
}
