//! Reads an OpenAPI 3 document, as leniently as real ones need.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use url::Url;

use super::request::{self, validate_base_url};
use super::schema::{self, resolve_ref};
use super::{ApiOperation, InputLocation, OperationInput, ParamStyle, syntax};
use crate::error::{Error, Result};
use crate::model::{limits, text};

const METHODS: [&str; 8] = ["get", "head", "post", "put", "patch", "delete", "options", "trace"];
const SUMMARY_CHARS: usize = 300;
const ID_CHARS: usize = 200;
/// The specification has a parameter of these names ignored.
const IGNORED_HEADERS: [&str; 3] = ["accept", "content-type", "authorization"];
/// They could change a request's way, its method or its sender. One that ends in `-` is a prefix.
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

#[derive(Debug)]
pub struct ApiSpec {
    pub title: String,
    pub base_url: Url,
    pub operations: Vec<ApiOperation>,
    /// Each operation that we cannot call, and why.
    pub skipped: Vec<String>,
}

struct Reader<'a> {
    document: &'a Value,
    /// The header of the credential, which is ours to fill in.
    header: &'a str,
    /// The document's own server, unless the user has named another.
    server: Option<String>,
}

/// `place` is the address that it was fetched from, and `base` the user's choice in place of its server.
pub fn parse_spec(
    source: &str,
    place: Option<&Url>,
    base: Option<&str>,
    header: &str,
) -> Result<ApiSpec> {
    let document = &syntax::parse(source)?;
    if !request::to_unquoted_string(&document["openapi"]).starts_with('3') {
        let hint = if document["swagger"].is_null() {
            "name the document itself, not a page about it"
        } else {
            "convert it from Swagger 2 first"
        };
        return Err(Error::invalid("it is no OpenAPI 3.0 or 3.1 document").hint(hint));
    }
    let own = server(document).unwrap_or("/".to_owned());
    let address = base
        .map_or_else(|| Url::options().base_url(place).parse(&own), Url::parse)
        .map_err(|_| {
            let cause = if base.is_some() {
                "the base address is no URL"
            } else {
                "it does not say at which host the API is"
            };
            Error::invalid(cause).hint("give `--base-url https://HOST/PATH`")
        })?;
    validate_base_url(&address)?;

    let reader = Reader { document, header, server: base.is_none().then_some(own) };
    let (mut operations, mut skipped, mut ids) = (Vec::new(), Vec::new(), BTreeSet::new());
    let mut bytes = 0;
    for (path, item) in document["paths"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(path, _)| !path.starts_with("x-"))
    {
        let Some(item) = resolve_ref(document, item) else {
            skipped.push(format!("{path}: its `$ref` leads outside the document"));
            continue;
        };
        for method in METHODS.into_iter().filter(|method| item[method].is_object()) {
            match reader.operation(path, item, method) {
                Ok(operation) => {
                    bytes += serde_json::to_vec(&operation)?.len();
                    limits::OPENAPI_EXPANDED_BYTES.check(bytes)?;
                    operations
                        .push(ApiOperation { id: unused(&mut ids, &operation.id), ..operation })
                }
                Err(cause) => skipped.push(format!("{} {path}: {cause}", method.to_uppercase())),
            }
            limits::OPERATIONS_PER_API.check(operations.len())?;
        }
    }
    if operations.is_empty() {
        let example = skipped.first().map(|cause| format!(" ({cause})")).unwrap_or_default();
        return Err(Error::invalid(format!("it has no operation that can be called{example}"))
            .hint("check its `paths`"));
    }
    Ok(ApiSpec {
        title: schema::short_description(document["info"]["title"].as_str().unwrap_or_default()),
        base_url: address,
        operations,
        skipped,
    })
}

/// The first, with its variables at their defaults.
fn server(holder: &Value) -> Option<String> {
    let server = &holder["servers"][0];
    let mut pieces = server["url"].as_str()?.split('{');
    let mut url = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}').unwrap_or_default();
        // It is no address any more, which a variable left in it shows.
        let variable = server["variables"].get(name).filter(|_| url.len() < limits::PATH_BYTES.max);
        match variable {
            Some(variable) => {
                url.extend([&request::to_unquoted_string(&variable["default"]), rest])
            }
            None => url.extend(["{", piece]),
        }
    }
    Some(url)
}

fn unused(taken: &mut BTreeSet<String>, wanted: &str) -> String {
    let name = if taken.contains(wanted) {
        (taken.len()..)
            .map(|number| format!("{wanted}_{number}"))
            .find(|name| !taken.contains(name))
    } else {
        None
    };
    let name = name.unwrap_or(wanted.to_owned());
    taken.insert(name.clone());
    name
}

impl Reader<'_> {
    fn operation(&self, path: &str, item: &Value, method: &str) -> Result<ApiOperation, String> {
        let (operation, path) = (&item[method], path.split('#').next().unwrap_or_default());
        request::validate_path(path)?;
        if method == "trace" {
            return Err("its answer would be the credential".to_owned());
        }
        if server(operation)
            .or(server(item))
            .zip(self.server.as_ref())
            .is_some_and(|(own, usual)| own.trim_end_matches('/') != usual.trim_end_matches('/'))
        {
            return Err("it is on another server".to_owned());
        }
        let mut found = Vec::<OperationInput>::from_iter(self.body(&operation["requestBody"])?);
        // An operation's own parameters replace those of its path.
        let (mut seen, parameters) =
            (BTreeSet::new(), [operation, item].map(|holder| holder["parameters"].as_array()));
        for parameter in parameters.into_iter().flatten().flatten() {
            let parameter = resolve_ref(self.document, parameter)
                .ok_or("a parameter's `$ref` leads outside the document")?;
            if seen.insert([&parameter["in"], &parameter["name"]].map(ToString::to_string)) {
                found.extend(self.parameter(parameter, path)?);
            }
        }
        for name in request::placeholders(path) {
            let place = InputLocation::Path(name.to_owned());
            if !found.iter().any(|input| input.location == place) {
                found.push(OperationInput {
                    key: name.to_owned(),
                    location: place,
                    is_required: true,
                    schema: "{}".to_owned(),
                });
            }
        }
        let mut keys = BTreeSet::new();
        found.iter_mut().for_each(|input| input.key = unused(&mut keys, &input.key));

        let words =
            |key: &str| operation[key].as_str().map(str::trim).filter(|text| !text.is_empty());
        let derived = || {
            heck::ToSnakeCase::to_snake_case(&*format!("{method} {}", path.replace('{', " by ")))
        };
        let summary = Vec::from_iter(
            [words("summary"), words("description")]
                .into_iter()
                .flatten()
                .map(|text| text::truncate(text, SUMMARY_CHARS)),
        )
        .join(". ");
        Ok(ApiOperation {
            id: text::truncate(
                &words("operationId").map_or_else(derived, text::one_line),
                ID_CHARS,
            )
            .replace('\0', ""),
            method: method.to_uppercase(),
            path: path.to_owned(),
            summary: text::one_line(&text::truncate(&summary, SUMMARY_CHARS)),
            tags: operation["tags"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .take(8)
                .map(schema::short_description)
                .collect(),
            inputs: found,
        })
    }

    fn parameter(&self, parameter: &Value, path: &str) -> Result<Option<OperationInput>, String> {
        let (name, is_required) =
            (request::to_unquoted_string(&parameter["name"]), parameter["required"] == true);
        let (lowercase, content) = (
            name.to_lowercase(),
            parameter["content"].as_object().and_then(|types| types.values().next()),
        );
        let is_header =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
                && !is_reserved(&lowercase.replace('_', "-"));
        let place = match parameter["in"].as_str().unwrap_or_default() {
            "path" if parameter["style"] == "matrix" || parameter["style"] == "label" => {
                return Err(format!(
                    "we do not write `{name}` in the style {}",
                    parameter["style"]
                ));
            }
            "path" if request::placeholders(path).any(|used| used == name) => {
                InputLocation::Path(name.clone())
            }
            "path" => return Ok(None),
            "query" => InputLocation::Query {
                name: name.clone(),
                style: if content.is_some() { ParamStyle::Json } else { style(parameter) },
            },
            "header"
                if IGNORED_HEADERS.contains(&&*lowercase)
                    || self.header.eq_ignore_ascii_case(&name) =>
            {
                return Ok(None);
            }
            "header" if is_header => InputLocation::Header(name.clone()),
            place if is_required => {
                return Err(format!("it needs the {place} `{name}`, which a caller may not set"));
            }
            _ => return Ok(None),
        };
        let mut schema = schema::compact(self.document, &content.unwrap_or(parameter)["schema"]);
        if let Some(description) = parameter["description"].as_str() {
            schema["description"] = schema::short_description(description).into();
        }
        Ok(Some(OperationInput {
            key: name,
            is_required: is_required || matches!(place, InputLocation::Path(_)),
            location: place,
            schema: schema.to_string(),
        }))
    }

    fn body(&self, body: &Value) -> Result<Option<OperationInput>, String> {
        let body = resolve_ref(self.document, body)
            .ok_or("its body's `$ref` leads outside the document")?;
        let Some(types) = body["content"].as_object().filter(|types| !types.is_empty()) else {
            return Ok(None);
        };
        let best = types
            .iter()
            .filter_map(|(kind, media)| {
                Some((request::BodyEncoding::from_media_type(kind)?, kind, media))
            })
            .min_by_key(|(encoding, ..)| *encoding);
        let Some((encoding, kind, media)) = best else {
            return Err(format!(
                "its body has to be {}",
                Vec::from_iter(types.keys().map(String::as_str)).join(" or ")
            ));
        };
        let media_type = if kind.contains('*') { "application/json" } else { kind }.to_owned();
        let schema = if encoding == request::BodyEncoding::Text {
            json!({"type": "string"})
        } else {
            schema::compact(self.document, &media["schema"])
        };
        let fields = media["encoding"].as_object().into_iter().flatten();
        let styles = fields.map(|(field, how)| (field.clone(), style(how))).collect();
        Ok(Some(OperationInput {
            key: "body".to_owned(),
            location: InputLocation::Body { media_type, styles },
            is_required: body["required"] == true,
            schema: schema.to_string(),
        }))
    }
}

fn is_reserved(header: &str) -> bool {
    RESERVED_HEADERS
        .iter()
        .any(|name| header == *name || (name.ends_with('-') && header.starts_with(name)))
}

fn style(parameter: &Value) -> ParamStyle {
    match (parameter["style"].as_str(), parameter["explode"].as_bool()) {
        (Some("deepObject"), _) => ParamStyle::Brackets,
        (_, Some(true)) | (None | Some("form"), None) => ParamStyle::Repeated,
        (Some("spaceDelimited"), _) => ParamStyle::JoinedBy(' '),
        (Some("pipeDelimited"), _) => ParamStyle::JoinedBy('|'),
        _ => ParamStyle::JoinedBy(','),
    }
}
