//! Writes lists and objects as the text of a query string, a header or a form.

use serde_json::Value;

use crate::openapi::operation::{ParamStyle, to_unquoted_string};

/// The size of the brackets around a nested name, as in `filter[size]`.
const BRACKETS_BYTES: usize = 2;

/// Estimates the total size of the names in `value` if each nested value is named by its full path,
/// as in `body[items][0]`. `name_bytes` is the length of the full name of `value` itself.
pub fn flattened_names_bytes(value: &Value, name_bytes: usize) -> usize {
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
pub fn join_items(value: &Value, separator: char) -> String {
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
/// `is_declared` says which fields of an object may become parameters under their own names. Any
/// other is written as `name[field]`.
pub fn flatten_to_pairs(
    name: &str,
    value: &Value,
    style: ParamStyle,
    is_declared: &dyn Fn(&str) -> bool,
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
                let is_own_parameter = style == ParamStyle::Repeated && is_declared(field);
                let field_name =
                    if is_own_parameter { field.clone() } else { format!("{name}[{field}]") };
                pairs.extend(flatten_to_pairs(&field_name, field_value, style, &|_| false));
            }
            pairs
        }
        (_, Value::Array(items)) => {
            let mut pairs = Vec::new();
            for (index, item) in items.iter().enumerate() {
                let item_name = format!("{name}[{index}]");
                pairs.extend(flatten_to_pairs(&item_name, item, style, &|_| false));
            }
            pairs
        }
        _ => vec![(name.to_owned(), to_unquoted_string(value))],
    }
}
