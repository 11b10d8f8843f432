//! Converts an operation's parameters to inputs.

use serde_json::{Value, json};

use super::security::Security;
use super::source::Source;
use crate::openapi::auth::{KeyPlace, is_plain_name};
use crate::openapi::operation::{
    ApiOperation, InputLocation, OperationInput, ParamStyle, to_unquoted_string,
};
use crate::openapi::route;
use crate::openapi::schema::{SchemaCollector, array_items};

/// The headers that are set without the caller, even if the document says that they are required.
const IGNORED_HEADERS: [&str; 4] = ["authorization", "content-length", "content-type", "host"];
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

/// Adds a parameter to `operation`, unless it is not offered to callers. Returns an error if the
/// operation cannot be called because of it.
pub fn add(
    operation: &mut ApiOperation,
    parameter: Value,
    source: &mut Source<'_>,
    security: &Security,
    schemas: &mut SchemaCollector,
) -> Result<(), String> {
    let name = to_unquoted_string(&parameter["name"]);
    let is_marked_required = parameter["required"] == true;
    if let Some(place) = key_place(&parameter, &name) {
        if security.is_scheme_place(&place) {
            return Ok(());
        }
        if security.key_parameter() == Some(&name) {
            operation.key_parameters.extend(is_marked_required.then_some(place));
            return Ok(());
        }
    }
    let Some(location) = parse_location(&parameter, &name, &operation.path)? else { return Ok(()) };

    let mut schema = content_definition(&parameter).unwrap_or(&parameter)["schema"].clone();
    if !schema.is_object() {
        schema = json!({});
    }
    for keyword in ["description", "example", "deprecated"] {
        if let Some(value) = parameter.get(keyword) {
            schema[keyword] = value.clone();
        }
    }
    let is_path = matches!(location, InputLocation::Path(_));
    let mut default = None;
    let is_accept_header =
        matches!(location, InputLocation::Header(_)) && name.eq_ignore_ascii_case("accept");
    if (is_marked_required && !is_path) || is_accept_header {
        let resolved = source.resolve(schema.clone()).unwrap_or_default();
        default = fixed_value(&resolved, &location, is_accept_header).cloned().map(Box::new);
    }
    let is_required = is_path || (is_marked_required && default.is_none());
    let schema = schemas.add_input_schema(&schema);
    operation.inputs.push(OperationInput { key: name, location, is_required, default, schema });
    Ok(())
}

fn key_place(parameter: &Value, name: &str) -> Option<KeyPlace> {
    match parameter["in"].as_str()? {
        "header" => Some(KeyPlace::Header(name.to_owned())),
        "query" => Some(KeyPlace::Query(name.to_owned())),
        "cookie" => Some(KeyPlace::Cookie(name.to_owned())),
        _ => None,
    }
}

/// Returns the value to send for a required parameter if the caller gives none, as for a version.
fn fixed_value<'a>(
    schema: &'a Value,
    location: &InputLocation,
    is_accept_header: bool,
) -> Option<&'a Value> {
    let only_choice = match array_items(&schema["enum"]) {
        [choice] => Some(choice),
        _ => schema.get("const"),
    };
    let is_header = matches!(location, InputLocation::Header(_));
    let default = schema.get("default").filter(|_| is_header);
    let example = schema.get("example").filter(|_| is_accept_header);
    only_choice.or(default).or(example).filter(|value| !value.is_null() && *value != "")
}

/// Returns where a parameter goes in the request, or `None` if it is not offered to callers.
fn parse_location(
    parameter: &Value,
    name: &str,
    path: &str,
) -> Result<Option<InputLocation>, String> {
    let style = &parameter["style"];
    match parameter["in"].as_str().unwrap_or_default() {
        "path" if style == "matrix" || style == "label" => {
            Err(format!("the path parameter `{name}` has the unsupported style {style}"))
        }
        "path" if route::placeholders(path).any(|placeholder| placeholder == name) => {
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
        "header" if IGNORED_HEADERS.contains(&name.to_lowercase().as_str()) => Ok(None),
        "header" if is_settable_header(name) => Ok(Some(InputLocation::Header(name.to_owned()))),
        // What remains is a cookie, a forbidden header or an unknown location.
        location if parameter["required"] == true => {
            Err(format!("the operation needs the {location} `{name}`, which a caller may not set"))
        }
        _ => Ok(None),
    }
}

/// Returns the definition of the first media type under a parameter's `content`. A parameter may
/// have `content` in place of a `schema` and a `style`, and the definition then holds the schema.
fn content_definition(parameter: &Value) -> Option<&Value> {
    parameter["content"].as_object()?.values().next()
}

/// Returns whether a caller may set the header. The name must not be reserved, and may contain only
/// ASCII letters, digits, `-`, `_` and `.`.
fn is_settable_header(name: &str) -> bool {
    // Some servers treat an underscore in a header's name as a hyphen.
    is_plain_name(name) && !is_reserved_header(&name.to_lowercase().replace('_', "-"))
}

/// Returns whether a lowercase header name matches one of the [`RESERVED_HEADERS`].
fn is_reserved_header(name: &str) -> bool {
    RESERVED_HEADERS.iter().any(|reserved| {
        let is_prefix = reserved.ends_with('-');
        name == *reserved || (is_prefix && name.starts_with(reserved))
    })
}

/// Converts the `style` and `explode` settings of a parameter or a form field to a [`ParamStyle`].
pub fn parse_style(settings: &Value) -> ParamStyle {
    // The arms' order matters: `deepObject` ignores `explode`, and `explode: true` overrides every
    // other style.
    match (settings["style"].as_str(), settings["explode"].as_bool()) {
        (Some("deepObject"), _) => ParamStyle::Brackets,
        // The default style is `form`, for which `explode` defaults to true.
        (_, Some(true)) | (None | Some("form"), None) => ParamStyle::Repeated,
        (Some("spaceDelimited"), _) => ParamStyle::JoinedBy(' '),
        (Some("tabDelimited"), _) => ParamStyle::JoinedBy('\t'),
        (Some("pipeDelimited"), _) => ParamStyle::JoinedBy('|'),
        _ => ParamStyle::JoinedBy(','),
    }
}
