//! Converts one operation of a document to the form in which it is stored.

use std::collections::BTreeSet;

use heck::ToSnakeCase;
use serde_json::Value;
use url::form_urlencoded;

use super::outline::RawOperation;
use super::security::Security;
use super::source::Source;
use super::{body, parameters};
use crate::model::text;
use crate::openapi::media_type::BodyEncoding;
use crate::openapi::operation::{ApiOperation, InputLocation, OperationInput, ParamStyle};
use crate::openapi::route;
use crate::openapi::schema::{SchemaCollector, array_items};

const MAX_SUMMARY_CHARS: usize = 300;
const MAX_DESCRIPTION_CHARS: usize = 2000;
const MAX_OPERATION_ID_CHARS: usize = 200;
const MAX_TAGS_PER_OPERATION: usize = 8;
const MAX_TAG_CHARS: usize = 120;
const MAX_PATH_BYTES: usize = 1000;
/// The tags of the HTML in which many documents write their descriptions.
const HTML_TAGS: [&str; 8] = ["<p>", "</p>", "<code>", "</code>", "<b>", "</b>", "<br>", "<br/>"];

/// Returns the operation, or the reason why it cannot be called.
pub fn parse(
    source: &mut Source<'_>,
    raw: RawOperation<'_>,
    security: &Security,
    schemas: &mut SchemaCollector,
) -> Result<ApiOperation, String> {
    // A fragment is never sent to the server, so it is dropped from the path.
    let address = raw.path.split('#').next().unwrap_or_default();
    let (path, query) = address.split_once('?').unwrap_or((address, ""));
    route::validate_path(path)?;
    if address.len() > MAX_PATH_BYTES {
        return Err(format!("its path is longer than {MAX_PATH_BYTES} bytes"));
    }
    // The response to TRACE echoes the request, which would reveal the credential.
    if raw.method == "trace" {
        return Err("a TRACE response would reveal the credential".to_owned());
    }

    let (summary, description) = describe(&raw.fields);
    let mut operation = ApiOperation {
        id: operation_id(&raw.fields, raw.method, path),
        method: raw.method.to_uppercase(),
        path: path.to_owned(),
        summary,
        description,
        tags: operation_tags(&raw.fields),
        is_deprecated: raw.fields["deprecated"] == true,
        answer_type: answer_type(source, &raw),
        scopes: security.scopes(&raw),
        ..ApiOperation::default()
    };
    let RawOperation { mut fields, parameters, .. } = raw;
    let choice_of_body = body::add(&mut operation, fields["requestBody"].take(), security, schemas);
    for parameter in parameters {
        parameters::add(&mut operation, parameter, source, security, schemas)?;
    }
    add_undeclared_inputs(&mut operation, query);
    operation.inputs.extend(choice_of_body);

    let mut taken_keys = BTreeSet::new();
    for input in &mut operation.inputs {
        input.key = claim_unique_name(&mut taken_keys, &input.key);
    }
    Ok(operation)
}

/// Adds a name to `taken` and returns it. The name is `preferred` unless `taken` already has it, in
/// which case a number is appended.
pub fn claim_unique_name(taken: &mut BTreeSet<String>, preferred: &str) -> String {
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

/// Adds what the document has written into the path, or into the `query` after it, without declaring
/// it as a parameter. A placeholder becomes a required input that accepts any value.
fn add_undeclared_inputs(operation: &mut ApiOperation, query: &str) {
    let any_value =
        |name: &str, location| OperationInput::new(name, location, true, "{}".to_owned());
    for name in route::placeholders(&operation.path) {
        let location = InputLocation::Path(name.to_owned());
        if !operation.inputs.iter().any(|input| input.location == location) {
            operation.inputs.push(any_value(name, location));
        }
    }
    for (name, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
        let is_same = |input: &OperationInput| matches!(&input.location, InputLocation::Query { name: own, .. } if *own == name);
        if !value.contains('{') {
            // An input for the same parameter could choose another operation.
            operation.inputs.retain(|input| !is_same(input));
            operation.fixed_query.push((name, value));
        } else if !operation.inputs.iter().any(is_same) {
            let location = InputLocation::Query { name: name.clone(), style: ParamStyle::Repeated };
            operation.inputs.push(any_value(&name, location));
        }
    }
}

/// Returns the media type to ask for, if the operation's first success is not offered as plain JSON.
fn answer_type(source: &mut Source<'_>, raw: &RawOperation<'_>) -> Option<String> {
    let produced = array_items(&raw.fields["produces"]).iter().filter_map(Value::as_str);
    let mut media_types: Vec<_> = produced.map(str::to_owned).collect();
    if media_types.is_empty() {
        let responses = source.members(raw.responses?).ok()?;
        let (_, success) = responses.iter().find(|(status, _)| status.starts_with('2'))?;
        let content = *source.members(*success).ok()?.get("content")?;
        media_types.extend(source.members(content).ok()?.into_keys());
    }
    let best = media_types.into_iter().min_by_key(|name| BodyEncoding::of(name))?;
    let is_particular = best != crate::openapi::media_type::JSON && !best.contains('*');
    let is_sendable = best.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
    (is_particular && is_sendable && best.contains('/')).then_some(best)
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

/// Returns the operation's summary and the start of its description, on one line. Also returns more
/// of the description, if that does not fit.
fn describe(operation: &Value) -> (String, Option<String>) {
    let [summary, description] = ["summary", "description"].map(|key| {
        let text = text::truncate(non_blank_text(&operation[key])?, MAX_DESCRIPTION_CHARS);
        Some(HTML_TAGS.iter().fold(text.into_owned(), |text, tag| text.replace(tag, "")))
    });
    let whole = match (summary, &description) {
        (Some(summary), Some(description)) if *description != summary => {
            format!("{}. {description}", summary.trim_end_matches('.'))
        }
        (summary, description) => summary.or(description.clone()).unwrap_or_default(),
    };
    let shortened = text::truncate(&whole, MAX_SUMMARY_CHARS);
    (text::one_line(&shortened), description.filter(|_| shortened != whole))
}

fn operation_tags(operation: &Value) -> Vec<String> {
    let tags = array_items(&operation["tags"]).iter().filter_map(non_blank_text);
    let tags = tags.take(MAX_TAGS_PER_OPERATION);
    tags.map(|tag| text::one_line(&text::truncate(tag, MAX_TAG_CHARS))).collect()
}

/// Returns the trimmed text of `value`, or `None` if it is blank or is not a string.
fn non_blank_text(value: &Value) -> Option<&str> {
    value.as_str().map(str::trim).filter(|text| !text.is_empty())
}
