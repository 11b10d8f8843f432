//! From inputs to a request, which no input can take off its operation's path.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Map, Value};
use url::{Url, form_urlencoded};

use super::{ApiOperation, InputLocation, OperationInput, ParamStyle, schema};
use crate::error::{Error, Result};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const SPELLED_OUT_BYTES: usize = 32 << 20;

#[derive(Debug, PartialEq)]
pub struct ApiRequest {
    pub url: Url,
    pub headers: Vec<(String, String)>,
    pub body: Option<String>,
}

/// The one that we prefer first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyEncoding {
    Json,
    Form,
    Text,
}

impl BodyEncoding {
    pub fn from_media_type(media_type: &str) -> Option<Self> {
        let kind = media_type.split(';').next()?.trim().to_lowercase();
        if kind.ends_with("/json") || kind.ends_with("+json") || kind == "*/*" {
            Some(Self::Json)
        } else if kind == "application/x-www-form-urlencoded" {
            Some(Self::Form)
        } else {
            (kind.starts_with("text/") || kind.ends_with("xml") || kind.ends_with("json"))
                .then_some(Self::Text)
        }
    }
}

impl ApiOperation {
    pub fn build_request(&self, base: &Url, given: &Map<String, Value>) -> Result<ApiRequest> {
        let refusal = |cause: String| {
            Error::invalid(cause)
                .with_context(&self.id)
                .hint("follow the inputs that a search for it shows")
        };
        if let Some(unknown) =
            given.keys().find(|key| !self.inputs.iter().any(|input| input.key == **key))
        {
            let keys = Vec::from_iter(self.inputs.iter().map(|input| &*input.key));
            return Err(refusal(format!(
                "it has no input `{unknown}`; it has [{}]",
                keys.join(", ")
            )));
        }
        let (mut path, mut query) = (self.path.clone(), Vec::new());
        let mut request = ApiRequest { url: base.clone(), headers: Vec::new(), body: None };
        for input @ OperationInput { key, location: place, is_required, .. } in &self.inputs {
            let Some(value) = given.get(key).filter(|value| !value.is_null()) else {
                if *is_required {
                    return Err(refusal(format!("`{key}` is missing")));
                }
                continue;
            };
            if spelled_out(value, key.len()) > SPELLED_OUT_BYTES {
                return Err(refusal(format!("`{key}` has too many values under long names")));
            }
            let schema = &input.schema();
            schema::validate(schema, value, key).map_err(refusal)?;
            match place {
                InputLocation::Path(name) => {
                    // A server may decode a slash before it chooses the route.
                    let text = joined(value, ',');
                    let decoded = percent_decode_str(&text).decode_utf8_lossy();
                    let parts = || decoded.split(['/', '\\']);
                    if parts().all(str::is_empty) || parts().any(is_relative) {
                        return Err(refusal(format!(
                            "`{key}` would lead off the operation's path"
                        )));
                    }
                    path = path.replace(
                        &format!("{{{name}}}"),
                        &utf8_percent_encode(&text, RESERVED).to_string(),
                    );
                }
                InputLocation::Header(name) => {
                    let text =
                        Some(joined(value, ',')).filter(|text| !text.contains(char::is_control));
                    request.headers.push((
                        name.clone(),
                        text.ok_or_else(|| refusal(format!("`{key}` has to be one line")))?,
                    ));
                }
                InputLocation::Query { name, style } => {
                    query.extend(pairs(name, value, *style, schema))
                }
                InputLocation::Body { media_type, styles } => {
                    request.headers.push(("content-type".to_owned(), media_type.clone()));
                    request.body = Some(encode(value, media_type, styles));
                }
            }
        }
        validate_path(&path).map_err(refusal)?;
        if request.body.is_none() && ["POST", "PUT", "PATCH"].contains(&&*self.method) {
            request.headers.push(("content-length".to_owned(), "0".to_owned()));
        }
        request.url.set_path(&format!("{}{path}", base.path().trim_end_matches('/')));
        request.url.set_query((!query.is_empty()).then(|| form(query)).as_deref());
        Ok(request)
    }
}

pub fn validate_base_url(base: &Url) -> Result<()> {
    let is_plain = base.username().is_empty()
        && base.password().is_none()
        && base.query().is_none()
        && base.fragment().is_none();
    if ["https", "http"].contains(&base.scheme())
        && is_plain
        && !base.as_str().contains("%7B")
        && !base.as_str().contains('{')
    {
        return Ok(());
    }
    Err(Error::invalid(
        "an API's address has to be http or https, with no login, query or variable",
    )
    .hint("give `--base-url https://HOST/PATH`"))
}

pub fn validate_path(path: &str) -> Result<(), String> {
    let is_odd = path.contains(['?', '\\'])
        || path.contains(char::is_control)
        || percent_decode_str(path).decode_utf8_lossy().split('/').any(is_relative);
    if path.starts_with('/') && !is_odd {
        Ok(())
    } else {
        Err("its path is not a plain one".to_owned())
    }
}

/// Some servers drop what follows a semicolon.
fn is_relative(segment: &str) -> bool {
    matches!(segment.split(';').next(), Some("." | ".."))
}

pub fn placeholders(path: &str) -> impl Iterator<Item = &str> {
    path.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}

pub fn to_unquoted_string(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The bytes that the names of its values take, if each is given its whole path, as in a form.
fn spelled_out(value: &Value, name: usize) -> usize {
    name + match value {
        Value::Array(items) => items.iter().map(|item| spelled_out(item, name + 2)).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(key, item)| spelled_out(item, name + key.len() + 2)).sum()
        }
        _ => 0,
    }
}

fn joined(value: &Value, separator: char) -> String {
    let parts = match value {
        Value::Array(items) => items.iter().map(to_unquoted_string).collect(),
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, value)| [name.clone(), to_unquoted_string(value)])
            .collect(),
        value => vec![to_unquoted_string(value)],
    };
    parts.join(&separator.to_string())
}

fn pairs(name: &str, value: &Value, style: ParamStyle, schema: &Value) -> Vec<(String, String)> {
    match (style, value) {
        (ParamStyle::Json, _) => vec![(name.to_owned(), value.to_string())],
        (_, Value::Null) => vec![(name.to_owned(), String::new())],
        (ParamStyle::JoinedBy(separator), _) => vec![(name.to_owned(), joined(value, separator))],
        (ParamStyle::Repeated, Value::Array(items)) if !items.iter().any(Value::is_object) => {
            items.iter().map(|item| (name.to_owned(), to_unquoted_string(item))).collect()
        }
        // Only a field that the document names may stand alone, or a caller could add any parameter.
        (_, Value::Object(fields)) => {
            let stands_alone =
                |field: &str| style == ParamStyle::Repeated && schema::has_field(schema, field);
            let inner = |field: &str| {
                if stands_alone(field) { field.to_owned() } else { format!("{name}[{field}]") }
            };
            fields
                .iter()
                .flat_map(|(field, value)| pairs(&inner(field), value, style, &Value::Null))
                .collect()
        }
        (_, Value::Array(items)) => items
            .iter()
            .enumerate()
            .flat_map(|(at, item)| pairs(&format!("{name}[{at}]"), item, style, &Value::Null))
            .collect(),
        _ => vec![(name.to_owned(), to_unquoted_string(value))],
    }
}

fn encode(body: &Value, media_type: &str, styles: &BTreeMap<String, ParamStyle>) -> String {
    let style = |field: &str| styles.get(field).copied().unwrap_or(ParamStyle::Repeated);
    match (BodyEncoding::from_media_type(media_type), body) {
        (Some(BodyEncoding::Form), Value::Object(fields)) => form(
            fields.iter().flat_map(|(name, value)| pairs(name, value, style(name), &Value::Null)),
        ),
        (Some(BodyEncoding::Form | BodyEncoding::Text), _) => to_unquoted_string(body),
        _ => body.to_string(),
    }
}

fn form(pairs: impl IntoIterator<Item = (String, String)>) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::model::openapi::{ApiSpec, parse_spec};

    const DOCUMENT: &str = "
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

    fn build(inputs: Value) -> Result<ApiRequest> {
        let document = parse_spec(
            DOCUMENT,
            Some(&"https://api.example/docs/openapi.yaml".parse().map_err(|_| Error::failed(""))?),
            None,
            "",
        )?;
        assert_eq!(
            (&*document.operations[0].id, document.skipped.len()),
            ("put_pets_by_id_by_a_by_b", 2)
        );
        document.operations[0]
            .build_request(&document.base_url, inputs.as_object().unwrap_or(&Map::new()))
    }

    #[test]
    fn inputs_are_checked_and_each_goes_to_its_place() -> Result<()> {
        let with = |more: Value| {
            let mut inputs = json!({"id_4": "a/b c", "a": 1, "b": 2});
            more.as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, value)| inputs[key] = value.clone());
            build(inputs)
        };
        let request = with(json!({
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
        assert_eq!(
            (request.headers.len(), request.body.as_deref()),
            (2, Some(r#"{"name":null,"parent":{}}"#))
        );
        for (more, cause) in [
            (json!({"Host": "x"}), "no input `Host`"),
            (json!({"X-Trace": "a\r\nHost: x"}), "one line"),
            (json!({"a": null}), "`a` is missing"),
            (json!({"body": {}}), "`body.name` is missing"),
            (json!({"body": {"name": "", "parent": 1}}), "`body.parent` has to be of type object"),
            (json!({"country": "dk"}), "one of"),
        ] {
            assert!(with(more).is_err_and(|error| error.message.contains(cause)), "{cause}");
        }
        Ok(())
    }

    const AS_THEY_COME: &str = "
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
    fn requests_are_written_as_real_documents_ask() -> Result<()> {
        let ApiSpec { base_url: base, operations, .. } =
            parse_spec(AS_THEY_COME, None, Some("https://a.example"), "")?;
        let build = |at: usize, inputs: Value| {
            operations[at].build_request(&base, &serde_json::from_value(inputs)?)
        };
        let form =
            json!({"body": {"expand": ["a"], "ids": [1, 2], "items": [{"n": 1}], "note": null}});
        assert_eq!(
            percent_decode_str(&build(0, form)?.body.unwrap_or_default()).decode_utf8_lossy(),
            "expand[0]=a&ids=1&ids=2&items[0][n]=1&note="
        );
        assert_eq!(build(1, json!({"body": "{}\n"}))?.body.as_deref(), Some("{}\n"));
        for page in ["01", "1.10"] {
            let find = build(2, json!({"url": "a://b", "f": {"page": page}, "Connection-Id": 1}))?;
            assert_eq!(
                find.url.as_str(),
                format!("https://a.example/find/a%3A%2F%2Fb?page={page}")
            );
            assert_eq!(find.headers[1], ("content-length".to_owned(), "0".to_owned()));
        }
        build(3, json!({"body": {"name": null}})).map(drop)
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_input_leaves_the_path(parts in prop::array::uniform3(
            r"(\.|\.\.|/|\\|%2e|%2F|\?|#|@|;|\{a\}|\t|x){0,4}"
        )) {
            if let Ok(ApiRequest { url, .. }) = build(json!({
                "id_4": parts[0],
                "a": parts[1],
                "b": parts[2],
            })) {
                prop_assert!(
                    url.as_str().starts_with(
                        "https://api.example/v1/pets/"
                    ) && url.query().is_none() && url.fragment().is_none()
                );
                prop_assert_eq!(url.path().matches('/').count(), 4);
                prop_assert!(
                    !percent_decode_str(url.path()).decode_utf8_lossy().split(['/', '\\']).any(|part| part == "..")
                );
            }
        }
    }
}
