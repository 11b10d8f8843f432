//! Builds the HTTP request for an operation from a caller's inputs. No input can make the request
//! go to a path other than the operation's own.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Map, Value};
use url::{Url, form_urlencoded};

use super::{ApiOperation, InputLocation, OperationInput, ParamStyle, schema};
use crate::error::{Error, Result};

/// The characters that are percent-encoded in a path parameter: all but the unreserved ones.
const PATH_PARAM_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The maximum total size of the names in one input once it is flattened, as in a form. Each nested
/// value repeats the names of its parents, so a small input can otherwise expand enormously.
const MAX_FLATTENED_NAMES_BYTES: usize = 32 << 20;
/// The size of the brackets around a nested name, as in `filter[size]`.
const BRACKETS_BYTES: usize = 2;

/// The URL, headers and body for one call to an API. It does not include the credential.
#[derive(Debug, PartialEq)]
pub struct ApiRequest {
    pub url: Url,
    pub headers: Vec<(String, String)>,
    pub body: Option<String>,
}

/// A way to encode a request body. The variants are in order of preference, with the best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyEncoding {
    Json,
    /// The body is a URL-encoded form.
    Form,
    /// The caller supplies the body as a string, which is sent unchanged.
    Text,
}

impl BodyEncoding {
    /// Returns the encoding for a media type, or `None` if that type is not supported.
    pub fn from_media_type(media_type: &str) -> Option<Self> {
        // Parameters such as `; charset=utf-8` do not affect the encoding.
        let name = media_type.split(';').next()?.trim().to_lowercase();
        if name.ends_with("/json") || name.ends_with("+json") || name == "*/*" {
            Some(Self::Json)
        } else if name == "application/x-www-form-urlencoded" {
            Some(Self::Form)
        } else if name.starts_with("text/") || name.ends_with("xml") || name.ends_with("json") {
            // This includes types such as `application/x-ndjson`, which are not one JSON value.
            Some(Self::Text)
        } else {
            None
        }
    }
}

/// The parts of a request that are filled in from the inputs, one input at a time.
struct RequestParts {
    /// The operation's path, in which the placeholders are replaced by their values.
    path: String,
    query: Vec<(String, String)>,
    headers: Vec<(String, String)>,
    body: Option<String>,
}

impl ApiOperation {
    /// Validates `values`, which maps each input's key to its value, and builds the request. A null
    /// value counts as an input that was not given.
    pub fn build_request(&self, base_url: &Url, values: &Map<String, Value>) -> Result<ApiRequest> {
        let mut parts = self.build_parts(values).map_err(|cause| {
            Error::invalid(cause)
                .with_context(&self.id)
                .hint("search for the operation to see its inputs")
        })?;
        // Some servers reject these methods without a content length, even if there is no body.
        if parts.body.is_none() && matches!(self.method.as_str(), "POST" | "PUT" | "PATCH") {
            parts.headers.push(("content-length".to_owned(), "0".to_owned()));
        }

        let mut url = base_url.clone();
        url.set_path(&format!("{}{}", base_url.path().trim_end_matches('/'), parts.path));
        if parts.query.is_empty() {
            url.set_query(None);
        } else {
            url.set_query(Some(&urlencode(parts.query)));
        }
        Ok(ApiRequest { url, headers: parts.headers, body: parts.body })
    }

    /// Writes each value to its part of the request. The error says what is wrong with the values.
    fn build_parts(&self, values: &Map<String, Value>) -> Result<RequestParts, String> {
        self.reject_unknown_keys(values)?;
        let mut parts = RequestParts {
            path: self.path.clone(),
            query: Vec::new(),
            headers: Vec::new(),
            body: None,
        };
        for input in &self.inputs {
            match values.get(&input.key) {
                Some(value) if !value.is_null() => parts.add_input(input, value)?,
                _ if input.is_required => return Err(format!("`{}` is missing", input.key)),
                _ => {}
            }
        }
        // Values that are harmless alone can still combine with their neighbours in the path.
        validate_path(&parts.path)?;
        Ok(parts)
    }

    fn reject_unknown_keys(&self, values: &Map<String, Value>) -> Result<(), String> {
        let is_known = |key: &str| self.inputs.iter().any(|input| input.key == key);
        let Some(unknown) = values.keys().find(|key| !is_known(key)) else {
            return Ok(());
        };
        let known_keys: Vec<_> = self.inputs.iter().map(|input| input.key.as_str()).collect();
        Err(format!(
            "the operation has no input `{unknown}`; its inputs are [{}]",
            known_keys.join(", ")
        ))
    }
}

impl RequestParts {
    /// Validates the value of one input, and writes it to the input's location.
    fn add_input(&mut self, input: &OperationInput, value: &Value) -> Result<(), String> {
        let key = &input.key;
        if flattened_names_bytes(value, key.len()) > MAX_FLATTENED_NAMES_BYTES {
            return Err(format!("`{key}` has too many values under long names"));
        }
        let schema = input.schema();
        schema::validate(&schema, value, key)?;

        match &input.location {
            InputLocation::Path(name) => {
                let text = join_items(value, ',');
                if could_change_route(&text) {
                    return Err(format!("`{key}` would lead off the operation's path"));
                }
                let placeholder = format!("{{{name}}}");
                let encoded = utf8_percent_encode(&text, PATH_PARAM_ENCODE_SET).to_string();
                self.path = self.path.replace(&placeholder, &encoded);
            }
            InputLocation::Header(name) => {
                let text = join_items(value, ',');
                if text.contains(char::is_control) {
                    return Err(format!("`{key}` has to be one line"));
                }
                self.headers.push((name.clone(), text));
            }
            InputLocation::Query { name, style } => {
                self.query.extend(flatten_to_pairs(name, value, *style, &schema));
            }
            InputLocation::Body { media_type, styles } => {
                self.headers.push(("content-type".to_owned(), media_type.clone()));
                self.body = Some(encode_body(value, media_type, styles));
            }
        }
        Ok(())
    }
}

/// Returns whether a path parameter's value could make the server choose another route. This can
/// happen if the value is empty, consists only of slashes, or has a `.` or `..` segment.
fn could_change_route(value: &str) -> bool {
    // Encoding the value is not enough, because a server may decode a slash before it routes.
    let decoded = percent_decode_str(value).decode_utf8_lossy();
    let segments = || decoded.split(['/', '\\']);
    segments().all(str::is_empty) || segments().any(is_dot_segment)
}

/// Checks that an API's base URL is HTTP or HTTPS, and has no login, query, fragment or unexpanded
/// `{variable}`.
pub fn validate_base_url(url: &Url) -> Result<()> {
    let is_http = matches!(url.scheme(), "https" | "http");
    let has_login = !url.username().is_empty() || url.password().is_some();
    let has_query_or_fragment = url.query().is_some() || url.fragment().is_some();
    // The URL parser encodes an opening brace in a path as `%7B`.
    let has_variable = url.as_str().contains("%7B") || url.as_str().contains('{');
    if !is_http || has_login || has_query_or_fragment || has_variable {
        let message = "an API's address has to be http or https, with no login, query or variable";
        return Err(Error::invalid(message).hint("give `--base-url https://HOST/PATH`"));
    }
    Ok(())
}

/// Checks that an operation's path starts with a slash, and has no query, backslash, control
/// character, or `.` or `..` segment.
pub fn validate_path(path: &str) -> Result<(), String> {
    let has_forbidden_char = path.contains(['?', '\\']) || path.contains(char::is_control);
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let has_dot_segment = decoded.split('/').any(is_dot_segment);
    if !path.starts_with('/') || has_forbidden_char || has_dot_segment {
        let cause = "the path has to start with `/`, and have no `?`, backslash, \
                     control character, or `.` or `..` segment";
        return Err(cause.to_owned());
    }
    Ok(())
}

/// Returns whether a path segment is `.` or `..`. Anything after a semicolon is ignored, because
/// some servers drop it.
fn is_dot_segment(segment: &str) -> bool {
    matches!(segment.split(';').next(), Some("." | ".."))
}

/// Returns the name in each `{name}` placeholder of `path`.
pub fn placeholders(path: &str) -> impl Iterator<Item = &str> {
    path.split('{').skip(1).filter_map(|after_brace| {
        let (name, _) = after_brace.split_once('}')?;
        Some(name)
    })
}

/// Returns a string's own text without quotes, and any other value as JSON.
pub fn to_unquoted_string(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// Estimates the total size of the names in `value` if each nested value is named by its full path,
/// as in `body[items][0]`. `name_bytes` is the length of the full name of `value` itself.
fn flattened_names_bytes(value: &Value, name_bytes: usize) -> usize {
    let nested_name_bytes = name_bytes + BRACKETS_BYTES;
    let nested_total: usize = match value {
        Value::Array(items) => {
            items.iter().map(|item| flattened_names_bytes(item, nested_name_bytes)).sum()
        }
        Value::Object(fields) => fields
            .iter()
            .map(|(key, field)| flattened_names_bytes(field, nested_name_bytes + key.len()))
            .sum(),
        _ => 0,
    };
    name_bytes + nested_total
}

/// Joins an array's items, or an object's alternating keys and values, with `separator`. Any other
/// value is returned as text.
fn join_items(value: &Value, separator: char) -> String {
    let parts = match value {
        Value::Array(items) => items.iter().map(to_unquoted_string).collect(),
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, value)| [name.clone(), to_unquoted_string(value)])
            .collect(),
        _ => vec![to_unquoted_string(value)],
    };
    parts.join(&separator.to_string())
}

/// Flattens `value` into the name and value pairs of a query string or a form.
///
/// `schema` decides which fields of an object may become parameters under their own names. If it is
/// null, every field is written as `name[field]`.
fn flatten_to_pairs(
    name: &str,
    value: &Value,
    style: ParamStyle,
    schema: &Value,
) -> Vec<(String, String)> {
    match (style, value) {
        (ParamStyle::Json, _) => vec![(name.to_owned(), value.to_string())],
        (_, Value::Null) => vec![(name.to_owned(), String::new())],
        (ParamStyle::JoinedBy(separator), _) => {
            vec![(name.to_owned(), join_items(value, separator))]
        }
        (ParamStyle::Repeated, Value::Array(items)) if !items.iter().any(Value::is_object) => {
            items.iter().map(|item| (name.to_owned(), to_unquoted_string(item))).collect()
        }
        (_, Value::Object(fields)) => {
            let mut pairs = Vec::new();
            for (field, field_value) in fields {
                // Only a field that the document declares may be a parameter of its own. Otherwise
                // a caller could add any parameter to the request.
                let is_own_parameter =
                    style == ParamStyle::Repeated && schema::has_field(schema, field);
                let field_name =
                    if is_own_parameter { field.clone() } else { format!("{name}[{field}]") };
                pairs.extend(flatten_to_pairs(&field_name, field_value, style, &Value::Null));
            }
            pairs
        }
        (_, Value::Array(items)) => {
            let mut pairs = Vec::new();
            for (index, item) in items.iter().enumerate() {
                let item_name = format!("{name}[{index}]");
                pairs.extend(flatten_to_pairs(&item_name, item, style, &Value::Null));
            }
            pairs
        }
        _ => vec![(name.to_owned(), to_unquoted_string(value))],
    }
}

/// Serializes a request body for `media_type`. `styles` has the style of a form's fields, by name.
fn encode_body(body: &Value, media_type: &str, styles: &BTreeMap<String, ParamStyle>) -> String {
    match (BodyEncoding::from_media_type(media_type), body) {
        (Some(BodyEncoding::Form), Value::Object(fields)) => {
            let pairs = fields.iter().flat_map(|(name, value)| {
                let style = styles.get(name).copied().unwrap_or(ParamStyle::Repeated);
                flatten_to_pairs(name, value, style, &Value::Null)
            });
            urlencode(pairs)
        }
        (Some(BodyEncoding::Form | BodyEncoding::Text), _) => to_unquoted_string(body),
        _ => body.to_string(),
    }
}

/// Encodes name and value pairs as `application/x-www-form-urlencoded` text.
fn urlencode(pairs: impl IntoIterator<Item = (String, String)>) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::openapi::document::{ApiSpec, parse_spec};

    /// A document with one operation that can be called, and two that have to be skipped.
    const PETS_DOCUMENT: &str = "
openapi: 3.1.0
servers: [{url: '/{version}', variables: {version: {default: v1}}}]
paths:
  /pets/{id}/{a}{b}:
    parameters: [{name: id, in: path}, {name: X-Trace, in: header}, {name: Host, in: header}]
    put:
      parameters:
        - {name: id, in: query, schema: {type: array}}
        - {name: filter, in: query, style: deepObject}
        - {name: country, in: query, schema: {enum: [no, se]}}
      requestBody: {content: {application/xml: {}, application/json: {schema: {$ref: \
                            '#/components/schemas/Pet'}}}}
      responses: {200: {description: ok}}
    post: {requestBody: {content: {multipart/form-data: {}}}}
    get: {parameters: [{$ref: 'other.yaml#/p'}]}
components:
  schemas:
    Pet:
      type: object
      required: [id, name]
      properties: {id: {readOnly: true}, name: {type: string, nullable: true}, parent: {$ref: \
                            '#/components/schemas/Pet'}}
";

    /// Builds a request for the one callable operation in [`PETS_DOCUMENT`].
    fn build_put_request(inputs: Value) -> Result<ApiRequest> {
        let document_url = Url::parse("https://api.example/docs/openapi.yaml").unwrap();
        let spec = parse_spec(PETS_DOCUMENT, Some(&document_url), None, "")?;
        let operation = &spec.operations[0];
        assert_eq!(operation.id, "put_pets_by_id_by_a_by_b");
        assert_eq!(spec.skipped.len(), 2);
        operation.build_request(&spec.base_url, inputs.as_object().unwrap())
    }

    #[test]
    fn inputs_are_validated_and_written_to_their_locations() -> Result<()> {
        let build_with = |overrides: Value| {
            // The path's `id` has the key `id_4`, because the query parameter took the key `id`.
            let mut inputs = json!({"id_4": "a/b c", "a": 1, "b": 2});
            for (key, value) in overrides.as_object().unwrap() {
                inputs[key] = value.clone();
            }
            build_put_request(inputs)
        };
        let request = build_with(json!({
            "id": [1, "&"],
            "filter": {"x": 1},
            "country": "no",
            "X-Trace": "t",
            "body": {"name": null, "parent": {}},
        }))?;
        assert_eq!(
            request.url.as_str(),
            "https://api.example/v1/pets/a%2Fb%20c/12?id=1&id=%26&filter%5Bx%5D=1&country=no"
        );
        assert_eq!(request.headers.len(), 2);
        assert_eq!(request.body.as_deref(), Some(r#"{"name":null,"parent":{}}"#));

        for (overrides, cause) in [
            (json!({"Host": "x"}), "no input `Host`"),
            (json!({"X-Trace": "a\r\nHost: x"}), "one line"),
            (json!({"a": null}), "`a` is missing"),
            (json!({"body": {}}), "`body.name` is missing"),
            (json!({"body": {"name": "", "parent": 1}}), "`body.parent` has to be of type object"),
            (json!({"country": "dk"}), "one of"),
        ] {
            let result = build_with(overrides);
            assert!(result.is_err_and(|error| error.message.contains(cause)), "{cause}");
        }
        Ok(())
    }

    /// A document with the irregularities that occur in real ones.
    const QUIRKY_DOCUMENT: &str = "
openapi: 3.1.0
x-odd: {sha: 553e7981, card: 89014103211118510720, most: .inf, null: ~}
paths:
  /form:
    post:
      requestBody:
        content: {application/x-www-form-urlencoded: {encoding: {expand: {style: deepObject}}}}
  /lines: {post: {requestBody: {content: {application/x-ndjson: {}}}}}
  /find/{url}:
    post:
      parameters:
        - {name: f, in: query, schema: {allOf: [{properties: {page: {enum: [01, 1.10]}}}]}}
        - {name: Connection-Id, in: header, required: true}
  /pets:
    post:
      requestBody:
        content:
          application/json:
            schema:
              required: [id, born, name]
              properties:
                id: {$ref: '#/text', readOnly: true}
                born: {allOf: [{$ref: '#/given'}]}
                name: {$ref: '#/text', nullable: true}
text: {type: string}
given: {readOnly: true}
";

    #[test]
    fn requests_are_built_correctly_from_a_quirky_document() -> Result<()> {
        let ApiSpec { base_url, operations, .. } =
            parse_spec(QUIRKY_DOCUMENT, None, Some("https://a.example"), "")?;
        let build = |operation_index: usize, inputs: Value| {
            operations[operation_index].build_request(&base_url, &serde_json::from_value(inputs)?)
        };

        let form_inputs = json!({
            "body": {"expand": ["a"], "ids": [1, 2], "items": [{"n": 1}], "note": null},
        });
        let form_body = build(0, form_inputs)?.body.unwrap_or_default();
        assert_eq!(
            percent_decode_str(&form_body).decode_utf8_lossy(),
            "expand[0]=a&ids=1&ids=2&items[0][n]=1&note="
        );

        let lines_request = build(1, json!({"body": "{}\n"}))?;
        assert_eq!(lines_request.body.as_deref(), Some("{}\n"));

        for page in ["01", "1.10"] {
            let inputs = json!({"url": "a://b", "f": {"page": page}, "Connection-Id": 1});
            let find_request = build(2, inputs)?;
            assert_eq!(
                find_request.url.as_str(),
                format!("https://a.example/find/a%3A%2F%2Fb?page={page}")
            );
            assert_eq!(find_request.headers[1], ("content-length".to_owned(), "0".to_owned()));
        }

        // The read-only `id` and `born` are not required, and `name` may be null.
        build(3, json!({"body": {"name": null}}))?;
        Ok(())
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_input_leaves_the_path(
            values in prop::array::uniform3(r"(\.|\.\.|/|\\|%2e|%2F|\?|#|@|;|\{a\}|\t|x){0,4}"),
        ) {
            let inputs = json!({"id_4": values[0], "a": values[1], "b": values[2]});
            if let Ok(ApiRequest { url, .. }) = build_put_request(inputs) {
                prop_assert!(url.as_str().starts_with("https://api.example/v1/pets/"));
                prop_assert!(url.query().is_none());
                prop_assert!(url.fragment().is_none());
                prop_assert_eq!(url.path().matches('/').count(), 4);
                let decoded_path = percent_decode_str(url.path()).decode_utf8_lossy();
                prop_assert!(!decoded_path.split(['/', '\\']).any(|segment| segment == ".."));
            }
        }
    }
}
