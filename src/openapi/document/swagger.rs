//! Converts the parts of a Swagger 2 document to those of OpenAPI 3. Schemas need no conversion.

use serde_json::{Map, Value, json};

use crate::openapi::media_type::{self, BodyEncoding};
use crate::openapi::operation::to_unquoted_string;
use crate::openapi::schema::array_items;

/// The number of media types that are used, as each gets a copy of the schema of the body.
const MAX_MEDIA_TYPES: usize = 8;

pub fn is_swagger(document: &Value) -> bool {
    document["openapi"].is_null() && to_unquoted_string(&document["swagger"]).starts_with('2')
}

/// Sets the document's `servers` and `securitySchemes`.
pub fn convert_document(document: &mut Value, mut security_definitions: Value) {
    let base_path = document["basePath"].as_str().unwrap_or_default().trim_start_matches('/');
    let schemes = array_items(&document["schemes"]);
    let has_only_http = schemes.contains(&json!("http")) && !schemes.contains(&json!("https"));
    let scheme = if has_only_http { "http" } else { "https" };
    let url = match document["host"].as_str().filter(|host| !host.is_empty()) {
        Some(host) => format!("{scheme}://{host}/{base_path}"),
        None => format!("/{base_path}"),
    };
    document["servers"] = json!([{"url": url}]);

    let definitions = security_definitions.as_object_mut().into_iter();
    for definition in definitions.flat_map(Map::values_mut) {
        if definition["type"] == "basic" {
            *definition = json!({"type": "http", "scheme": "basic"});
        } else if definition["flow"] == "application" {
            let flow = json!({"tokenUrl": definition["tokenUrl"]});
            definition["flows"] = json!({"clientCredentials": flow});
        }
    }
    document["securitySchemes"] = security_definitions;
}

/// Gives each parameter a `schema` and a `style`, and moves those in the body to `requestBody`.
pub fn convert_operation(fields: &mut Value, parameters: &mut Vec<Value>) {
    for parameter in parameters.iter_mut().filter(|parameter| parameter["in"] != "body") {
        convert_parameter(parameter);
    }
    let consumed = array_items(&fields["consumes"]).iter().filter_map(Value::as_str);
    let mut media_types: Vec<_> = consumed.collect();

    let form_fields: Vec<_> = parameters.extract_if(.., |one| one["in"] == "formData").collect();
    let bodies: Vec<_> = parameters.extract_if(.., |one| one["in"] == "body").collect();
    if let Some(body) = bodies.first() {
        if media_types.is_empty() {
            media_types.push(media_type::JSON);
        }
        let content = media_types.iter().map(|name| (*name, json!({"schema": body["schema"]})));
        let content = Value::from_iter(content.take(MAX_MEDIA_TYPES));
        fields["requestBody"] = json!({"required": body["required"], "content": content});
    } else if !form_fields.is_empty() {
        fields["requestBody"] = form_body(&form_fields, &media_types);
    }
}

fn convert_parameter(parameter: &mut Value) {
    if parameter["schema"].is_null() {
        parameter["schema"] = parameter.clone();
    }
    if parameter["type"] != "array" {
        return;
    }
    let (style, explode) = match parameter["collectionFormat"].as_str() {
        Some("multi") => ("form", true),
        Some("ssv") => ("spaceDelimited", false),
        Some("tsv") => ("tabDelimited", false),
        Some("pipes") => ("pipeDelimited", false),
        _ => ("form", false),
    };
    parameter["style"] = style.into();
    parameter["explode"] = explode.into();
}

fn form_body(form_fields: &[Value], media_types: &[&str]) -> Value {
    let name = |field: &Value| to_unquoted_string(&field["name"]);
    let properties = form_fields.iter().map(|field| (name(field), field["schema"].clone()));
    let required = form_fields.iter().filter(|field| field["required"] == true).map(name);
    let required: Vec<_> = required.collect();
    let styles = form_fields.iter().filter(|field| !field["style"].is_null());
    let styles = styles.map(|field| (name(field), field.clone()));

    let takes = |encoding| media_types.iter().any(|name| BodyEncoding::of(name) == encoding);
    let has_file = form_fields.iter().any(|field| field["type"] == "file");
    let is_multipart = has_file || (takes(BodyEncoding::Multipart) && !takes(BodyEncoding::Form));
    let media_type = if is_multipart { media_type::MULTIPART_FORM } else { media_type::FORM };
    let schema =
        json!({"type": "object", "properties": Value::from_iter(properties), "required": required});
    let definition = json!({"schema": schema, "encoding": Value::from_iter(styles)});
    json!({"required": !required.is_empty(), "content": {media_type: definition}})
}
