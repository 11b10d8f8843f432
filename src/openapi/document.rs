//! Parses an OpenAPI 3 document into operations. It is lenient, because real documents often depart
//! from the specification.

use std::collections::{BTreeMap, BTreeSet};

use heck::ToSnakeCase;
use serde_json::{Value, json};
use url::Url;

use super::request::{self, BodyEncoding, validate_base_url};
use super::schema::{self, resolve_ref};
use super::{ApiOperation, InputLocation, OperationInput, ParamStyle, syntax};
use crate::error::{Error, Result};
use crate::model::{limits, text};

const METHODS: [&str; 8] = ["get", "head", "post", "put", "patch", "delete", "options", "trace"];
const MAX_SUMMARY_CHARS: usize = 300;
const MAX_OPERATION_ID_CHARS: usize = 200;
const MAX_TAGS_PER_OPERATION: usize = 8;
/// The header parameters that the OpenAPI specification says to ignore.
const IGNORED_HEADERS: [&str; 3] = ["accept", "content-type", "authorization"];
/// The headers that a caller may not set, because they could change a request's routing, framing,
/// method or apparent sender, or the encoding of its response. An entry that ends in `-` is a
/// prefix.
const RESERVED_HEADERS: [&str; 15] = [
    "host",
    "cookie",
    "connection",
    "content-length",
    "transfer-encoding",
    "upgrade",
    "forwarded",
    "proxy-",
    "x-forwarded-",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "accept-encoding",
];

/// The parts of an OpenAPI document that are needed to call its API.
#[derive(Debug)]
pub struct ApiSpec {
    pub title: String,
    /// The URL to which each operation's path is appended.
    pub base_url: Url,
    /// The operations that can be called. There is always at least one.
    pub operations: Vec<ApiOperation>,
    /// One message for each operation or path that cannot be called, with the reason.
    pub skipped: Vec<String>,
}

/// A parser for the operations of one document.
///
/// Where a method's error is a `String`, it is the reason why one operation has to be skipped.
struct OperationParser<'a> {
    document: &'a Value,
    /// The header that carries the API's credential. Cyborgy fills it in, so it is not an input.
    auth_header: &'a str,
    /// The URL of the document's top-level server, or `None` if the user has overridden it.
    default_server: Option<String>,
}

/// Parses an OpenAPI 3 document that is written in JSON or YAML.
///
/// `document_url` is the address that the document was fetched from, and a relative server URL is
/// resolved against it. `base_url_override` is the user's replacement for the document's server.
/// `auth_header` is the name of the header that carries the credential.
pub fn parse_spec(
    source: &str,
    document_url: Option<&Url>,
    base_url_override: Option<&str>,
    auth_header: &str,
) -> Result<ApiSpec> {
    let document = &syntax::parse(source)?;
    check_openapi_version(document)?;

    let server_url = first_server_url(document).unwrap_or_else(|| "/".to_owned());
    let base_url = resolve_base_url(&server_url, document_url, base_url_override)?;
    validate_base_url(&base_url)?;

    let default_server = if base_url_override.is_none() { Some(server_url) } else { None };
    let parser = OperationParser { document, auth_header, default_server };
    let (operations, skipped) = parser.parse_paths()?;
    if operations.is_empty() {
        let example = skipped.first().map(|cause| format!(" ({cause})")).unwrap_or_default();
        let message = format!("the document has no operation that can be called{example}");
        return Err(Error::invalid(message).hint("check the document's `paths`"));
    }

    let title = schema::short_description(document["info"]["title"].as_str().unwrap_or_default());
    Ok(ApiSpec { title, base_url, operations, skipped })
}

/// Returns an error unless the document declares version 3 of OpenAPI.
fn check_openapi_version(document: &Value) -> Result<()> {
    if request::to_unquoted_string(&document["openapi"]).starts_with('3') {
        return Ok(());
    }
    let hint = if document["swagger"].is_null() {
        "give the path or URL of the JSON or YAML file, not of a documentation page"
    } else {
        "convert it from Swagger 2 first"
    };
    Err(Error::invalid("the document is not OpenAPI 3.0 or 3.1").hint(hint))
}

/// Returns the user's override if there is one, and otherwise the document's server URL.
fn resolve_base_url(
    server_url: &str,
    document_url: Option<&Url>,
    base_url_override: Option<&str>,
) -> Result<Url> {
    let invalid = |cause: &str| Error::invalid(cause).hint("give `--base-url https://HOST/PATH`");
    if let Some(base_url) = base_url_override {
        return Url::parse(base_url).map_err(|_| invalid("the base address is not a valid URL"));
    }
    Url::options()
        .base_url(document_url)
        .parse(server_url)
        .map_err(|_| invalid("the document does not give the API's host"))
}

/// Returns the URL of the first server that `parent` lists, with each `{variable}` replaced by its
/// default. `parent` is the document, a path item or an operation.
fn first_server_url(parent: &Value) -> Option<String> {
    let server = &parent["servers"][0];
    let mut pieces = server["url"].as_str()?.split('{');
    let mut url = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}').unwrap_or_default();
        // Repeated variables could make the URL enormous, so expansion stops at the size limit for
        // a path. An unknown or unexpanded `{variable}` stays in the URL, and `validate_base_url`
        // then rejects the URL.
        if url.len() < limits::PATH_BYTES.max
            && let Some(variable) = server["variables"].get(name)
        {
            url.push_str(&request::to_unquoted_string(&variable["default"]));
            url.push_str(rest);
        } else {
            url.push('{');
            url.push_str(piece);
        }
    }
    Some(url)
}

/// Adds a name to `taken` and returns it. The name is `preferred` unless `taken` already has it, in
/// which case a number is appended.
fn claim_unique_name(taken: &mut BTreeSet<String>, preferred: &str) -> String {
    let mut name = preferred.to_owned();
    // Starting from the size of the set usually finds a free number at once. Counting from 1 would
    // take quadratic time if many names were the same.
    let mut number = taken.len();
    while taken.contains(&name) {
        name = format!("{preferred}_{number}");
        number += 1;
    }
    taken.insert(name.clone());
    name
}

impl OperationParser<'_> {
    /// Returns the operations that can be called, and a message for each one that is skipped.
    fn parse_paths(&self) -> Result<(Vec<ApiOperation>, Vec<String>)> {
        let mut operations = Vec::new();
        let mut skipped = Vec::new();
        let Some(paths) = self.document["paths"].as_object() else {
            return Ok((operations, skipped));
        };

        let mut taken_ids = BTreeSet::new();
        // This is the total size of the operations as JSON, with their `$ref`s expanded.
        let mut expanded_bytes = 0;
        for (path, path_item) in paths {
            // A key that starts with `x-` is a vendor extension, not a path.
            if path.starts_with("x-") {
                continue;
            }
            let Some(path_item) = resolve_ref(self.document, path_item) else {
                skipped.push(format!("{path}: its `$ref` leads outside the document"));
                continue;
            };
            for method in METHODS.into_iter().filter(|method| path_item[method].is_object()) {
                match self.parse_operation(path, path_item, method) {
                    Ok(mut operation) => {
                        expanded_bytes += serde_json::to_vec(&operation)?.len();
                        limits::OPENAPI_EXPANDED_BYTES.check(expanded_bytes)?;
                        operation.id = claim_unique_name(&mut taken_ids, &operation.id);
                        operations.push(operation);
                    }
                    Err(cause) => {
                        skipped.push(format!("{} {path}: {cause}", method.to_uppercase()));
                    }
                }
                limits::OPERATIONS_PER_API.check(operations.len())?;
            }
        }
        Ok((operations, skipped))
    }

    /// Parses the operation for `method`. `path_item` is the document's entry for `path`.
    fn parse_operation(
        &self,
        path: &str,
        path_item: &Value,
        method: &str,
    ) -> Result<ApiOperation, String> {
        let operation = &path_item[method];
        // A fragment is never sent to the server, so it is dropped from the path.
        let path = path.split('#').next().unwrap_or_default();
        request::validate_path(path)?;
        // The response to TRACE echoes the request, which would reveal the credential.
        if method == "trace" {
            return Err("a TRACE response would reveal the credential".to_owned());
        }
        if self.is_on_another_server(operation, path_item) {
            return Err("the operation is on another server".to_owned());
        }
        let inputs = self.parse_inputs(operation, path_item, path)?;
        Ok(ApiOperation {
            id: operation_id(operation, method, path),
            method: method.to_uppercase(),
            path: path.to_owned(),
            summary: operation_summary(operation),
            tags: operation_tags(operation),
            inputs,
        })
    }

    /// Returns whether an operation or its path names a server other than the document's default.
    /// If the user has overridden the base URL, every operation uses it and this returns false.
    fn is_on_another_server(&self, operation: &Value, path_item: &Value) -> bool {
        let Some(default_server) = &self.default_server else {
            return false;
        };
        let server = first_server_url(operation).or_else(|| first_server_url(path_item));
        server.is_some_and(|server| {
            server.trim_end_matches('/') != default_server.trim_end_matches('/')
        })
    }

    /// Returns an operation's body and parameters as inputs, each with a unique key.
    fn parse_inputs(
        &self,
        operation: &Value,
        path_item: &Value,
        path: &str,
    ) -> Result<Vec<OperationInput>, String> {
        let mut inputs = Vec::new();
        if let Some(body) = self.parse_body(&operation["requestBody"])? {
            inputs.push(body);
        }

        // An operation's parameter overrides a parameter of its path that has the same location
        // and name, so the operation's parameters are read first.
        let parameters = schema::array_items(&operation["parameters"])
            .iter()
            .chain(schema::array_items(&path_item["parameters"]));
        let mut seen = BTreeSet::new();
        for parameter in parameters {
            let parameter = resolve_ref(self.document, parameter)
                .ok_or("a parameter's `$ref` leads outside the document")?;
            let is_new = seen.insert((parameter["in"].to_string(), parameter["name"].to_string()));
            if is_new && let Some(input) = self.parse_parameter(parameter, path)? {
                inputs.push(input);
            }
        }
        add_undeclared_path_inputs(&mut inputs, path);

        let mut taken_keys = BTreeSet::new();
        for input in &mut inputs {
            input.key = claim_unique_name(&mut taken_keys, &input.key);
        }
        Ok(inputs)
    }

    /// Converts a parameter to an input. Returns `None` if the parameter is not offered to callers.
    fn parse_parameter(
        &self,
        parameter: &Value,
        path: &str,
    ) -> Result<Option<OperationInput>, String> {
        let name = request::to_unquoted_string(&parameter["name"]);
        let Some(location) = self.parameter_location(parameter, &name, path)? else {
            return Ok(None);
        };

        let schema_parent = content_definition(parameter).unwrap_or(parameter);
        let mut schema = schema::compact(self.document, &schema_parent["schema"]);
        if let Some(description) = parameter["description"].as_str() {
            schema["description"] = schema::short_description(description).into();
        }
        let is_required =
            parameter["required"] == true || matches!(location, InputLocation::Path(_));
        Ok(Some(OperationInput { key: name, location, is_required, schema: schema.to_string() }))
    }

    /// Returns where a parameter goes in the request, or `None` if it is not offered to callers.
    /// Returns an error if the operation cannot be called because of this parameter.
    fn parameter_location(
        &self,
        parameter: &Value,
        name: &str,
        path: &str,
    ) -> Result<Option<InputLocation>, String> {
        let style = &parameter["style"];
        match parameter["in"].as_str().unwrap_or_default() {
            "path" if style == "matrix" || style == "label" => {
                Err(format!("the path parameter `{name}` has the unsupported style {style}"))
            }
            "path" if request::placeholders(path).any(|placeholder| placeholder == name) => {
                Ok(Some(InputLocation::Path(name.to_owned())))
            }
            "path" => Ok(None),
            "query" => {
                let style = match content_definition(parameter) {
                    Some(_) => ParamStyle::Json,
                    None => parse_style(parameter),
                };
                Ok(Some(InputLocation::Query { name: name.to_owned(), style }))
            }
            "header" if self.is_ignored_header(name) => Ok(None),
            "header" if is_settable_header(name) => {
                Ok(Some(InputLocation::Header(name.to_owned())))
            }
            // What remains is a cookie, a forbidden header or an unknown location.
            location if parameter["required"] == true => Err(format!(
                "the operation needs the {location} `{name}`, which a caller may not set"
            )),
            _ => Ok(None),
        }
    }

    /// Returns whether a header parameter is dropped even if the document says that it is required.
    fn is_ignored_header(&self, name: &str) -> bool {
        IGNORED_HEADERS.contains(&name.to_lowercase().as_str())
            || self.auth_header.eq_ignore_ascii_case(name)
    }

    /// Converts a request body to an input. Returns `None` if the operation takes no body.
    fn parse_body(&self, body: &Value) -> Result<Option<OperationInput>, String> {
        let body = resolve_ref(self.document, body)
            .ok_or("its body's `$ref` leads outside the document")?;
        let Some(content) = body["content"].as_object().filter(|content| !content.is_empty())
        else {
            return Ok(None);
        };

        // `BodyEncoding` is ordered by preference, so the minimum is the best supported encoding.
        let preferred = content
            .iter()
            .filter_map(|(media_type, definition)| {
                let encoding = BodyEncoding::from_media_type(media_type)?;
                Some((encoding, media_type, definition))
            })
            .min_by_key(|(encoding, ..)| *encoding);
        let Some((encoding, media_type, definition)) = preferred else {
            let media_types: Vec<_> = content.keys().map(String::as_str).collect();
            return Err(format!(
                "the request body has an unsupported type: {}",
                media_types.join(" or ")
            ));
        };

        // A wildcard cannot be sent as a content type.
        let media_type = if media_type.contains('*') { "application/json" } else { media_type };
        let schema = if encoding == BodyEncoding::Text {
            json!({"type": "string"})
        } else {
            schema::compact(self.document, &definition["schema"])
        };
        let mut styles = BTreeMap::new();
        if let Some(field_encodings) = definition["encoding"].as_object() {
            for (field, field_encoding) in field_encodings {
                styles.insert(field.clone(), parse_style(field_encoding));
            }
        }
        Ok(Some(OperationInput {
            key: "body".to_owned(),
            location: InputLocation::Body { media_type: media_type.to_owned(), styles },
            is_required: body["required"] == true,
            schema: schema.to_string(),
        }))
    }
}

/// Adds a required input that accepts any value for each placeholder in `path` that the document
/// does not declare as a parameter.
fn add_undeclared_path_inputs(inputs: &mut Vec<OperationInput>, path: &str) {
    for name in request::placeholders(path) {
        let location = InputLocation::Path(name.to_owned());
        if !inputs.iter().any(|input| input.location == location) {
            inputs.push(OperationInput {
                key: name.to_owned(),
                location,
                is_required: true,
                schema: "{}".to_owned(),
            });
        }
    }
}

/// Returns the operation's `operationId`. If it has none, an id is derived from the method and the
/// path, so that `get` on `/pets/{id}` becomes `get_pets_by_id`.
fn operation_id(operation: &Value, method: &str, path: &str) -> String {
    let id = match non_blank_text(&operation["operationId"]) {
        Some(id) => text::one_line(id),
        None => format!("{method} {}", path.replace('{', " by ")).to_snake_case(),
    };
    // The id is stored as text, and PostgreSQL cannot store a NUL character.
    text::truncate(&id, MAX_OPERATION_ID_CHARS).replace('\0', "")
}

/// Returns the operation's summary followed by its description, shortened to one line.
fn operation_summary(operation: &Value) -> String {
    let parts: Vec<_> = ["summary", "description"]
        .into_iter()
        .filter_map(|key| non_blank_text(&operation[key]))
        .map(|part| text::truncate(part, MAX_SUMMARY_CHARS))
        .collect();
    text::one_line(&text::truncate(&parts.join(". "), MAX_SUMMARY_CHARS))
}

fn operation_tags(operation: &Value) -> Vec<String> {
    schema::array_items(&operation["tags"])
        .iter()
        .filter_map(Value::as_str)
        .take(MAX_TAGS_PER_OPERATION)
        .map(schema::short_description)
        .collect()
}

/// Returns the trimmed text of `value`, or `None` if it is blank or is not a string.
fn non_blank_text(value: &Value) -> Option<&str> {
    value.as_str().map(str::trim).filter(|text| !text.is_empty())
}

/// Returns the definition of the first media type under a parameter's `content`. A parameter may
/// have `content` in place of a `schema` and a `style`, and the definition then holds the schema.
fn content_definition(parameter: &Value) -> Option<&Value> {
    parameter["content"].as_object()?.values().next()
}

/// Returns whether a caller may set the header. The name must not be reserved, and may contain only
/// ASCII letters, digits, `-`, `_` and `.`.
fn is_settable_header(name: &str) -> bool {
    let has_only_safe_chars =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    // Some servers treat an underscore in a header's name as a hyphen.
    has_only_safe_chars && !is_reserved_header(&name.to_lowercase().replace('_', "-"))
}

/// Returns whether a lowercase header name matches one of the [`RESERVED_HEADERS`].
fn is_reserved_header(name: &str) -> bool {
    RESERVED_HEADERS.iter().any(|reserved| {
        let is_prefix = reserved.ends_with('-');
        name == *reserved || (is_prefix && name.starts_with(reserved))
    })
}

/// Converts the `style` and `explode` settings of a parameter or a form field to a [`ParamStyle`].
fn parse_style(settings: &Value) -> ParamStyle {
    // The arms' order matters: `deepObject` ignores `explode`, and `explode: true` overrides every
    // other style.
    match (settings["style"].as_str(), settings["explode"].as_bool()) {
        (Some("deepObject"), _) => ParamStyle::Brackets,
        // The default style is `form`, for which `explode` defaults to true.
        (_, Some(true)) | (None | Some("form"), None) => ParamStyle::Repeated,
        (Some("spaceDelimited"), _) => ParamStyle::JoinedBy(' '),
        (Some("pipeDelimited"), _) => ParamStyle::JoinedBy('|'),
        _ => ParamStyle::JoinedBy(','),
    }
}
