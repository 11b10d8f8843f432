//! Chooses the media type of a request's body by the shape of its value, and encodes that value.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use super::flatten::flatten_to_pairs;
use crate::openapi::media_type::BodyEncoding;
use crate::openapi::operation::{InputLocation, OperationInput, ParamStyle, to_unquoted_string};
use crate::openapi::schema::{self, Definitions, Notation};

/// The form field with which many servers let a POST stand for another method.
const METHOD_OVERRIDE_FIELD: &str = "_method";

/// The content of each file that a call's inputs name, by its path there.
pub type Files = BTreeMap<String, Vec<u8>>;

/// The body of a request.
#[derive(Debug, Clone, PartialEq)]
pub enum RequestBody {
    Bytes {
        media_type: String,
        bytes: Vec<u8>,
    },
    /// A URL-encoded form.
    Form(Vec<(String, String)>),
    Multipart(Vec<FormPart>),
}

/// One field of a multipart form.
#[derive(Debug, Clone, PartialEq)]
pub struct FormPart {
    pub name: String,
    pub file_name: Option<String>,
    pub media_type: Option<String>,
    pub bytes: Vec<u8>,
}

/// One of the formats in which an operation takes its body.
struct Format<'a> {
    media_type: &'a str,
    encoding: BodyEncoding,
    styles: &'a BTreeMap<String, ParamStyle>,
    schema: Value,
}

/// Returns the path of each `{"$file": PATH}` in `value`.
pub fn file_paths(value: &Value) -> Vec<&str> {
    if let Some(path) = schema::file_path(value) {
        return vec![path];
    }
    match value {
        Value::Array(items) => items.iter().flat_map(file_paths).collect(),
        Value::Object(fields) => fields.values().flat_map(file_paths).collect(),
        _ => Vec::new(),
    }
}

/// Validates and encodes `value`. `formats` are the operation's bodies, the preferred one first.
pub fn encode(
    formats: Vec<&OperationInput>,
    chosen_media_type: Option<&str>,
    value: &Value,
    files: &Files,
    definitions: &Definitions,
) -> Result<RequestBody, String> {
    let formats: Vec<_> = formats.into_iter().filter_map(Format::new).collect();
    // Models often write a body as JSON inside a string.
    let parsed = value.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    let takes_text = |format: &Format<'_>| {
        format.encoding.takes_raw_body() || definitions.is_string(&format.schema)
    };
    let parsed = parsed.filter(|json| {
        (json.is_object() || json.is_array()) && !formats.first().is_some_and(takes_text)
    });
    let value = parsed.as_ref().filter(|_| chosen_media_type.is_none()).unwrap_or(value);

    let is_wanted = |format: &&Format<'_>| match chosen_media_type {
        Some(media_type) => format.media_type == media_type,
        None => format.suits(value),
    };
    let mut wanted: Vec<_> = formats.iter().filter(is_wanted).collect();
    // A list is meant as a JSON Patch, even if plain JSON is offered too.
    wanted.sort_by_key(|format| format.encoding != BodyEncoding::JsonPatch);
    let format = wanted.first().copied().or(formats.first());
    let format = format.ok_or("the operation takes no body")?;
    definitions.validate(&format.schema, value, "body", format.notation())?;
    format.encode(value, files, definitions)
}

impl<'a> Format<'a> {
    fn new(input: &'a OperationInput) -> Option<Self> {
        let InputLocation::Body { media_type, styles } = &input.location else { return None };
        let encoding = BodyEncoding::of(media_type);
        Some(Self { media_type, encoding, styles, schema: input.schema() })
    }

    fn notation(&self) -> Notation {
        match self.encoding {
            encoding if encoding.is_form() => Notation::Text,
            encoding if encoding.is_merge_patch() => Notation::MergePatch,
            _ => Notation::Json,
        }
    }

    /// Returns whether a body of this shape is meant for this format.
    fn suits(&self, value: &Value) -> bool {
        if schema::file_path(value).is_some() {
            return self.encoding.takes_raw_body();
        }
        if !file_paths(value).is_empty() {
            return self.encoding == BodyEncoding::Multipart;
        }
        match self.encoding {
            BodyEncoding::JsonPatch => value.is_array(),
            BodyEncoding::OwnMergePatch | BodyEncoding::MergePatch => !value.is_array(),
            _ => true,
        }
    }

    fn encode(
        &self,
        value: &Value,
        files: &Files,
        definitions: &Definitions,
    ) -> Result<RequestBody, String> {
        let has_files = !file_paths(value).is_empty();
        let is_form = self.encoding.is_form();
        if let Some(path) = schema::file_path(value) {
            if is_form {
                return Err("the body is a form, so a file goes in one of its fields".to_owned());
            }
            return Ok(self.with_bytes(path, file_content(files, path)?));
        }
        let Some(fields) = value.as_object().filter(|_| is_form) else {
            if has_files {
                return Err(format!("a body of type {} cannot hold a file", self.media_type));
            }
            if self.encoding == BodyEncoding::Raw && !self.media_type.starts_with("text/") {
                reject_file_name(value, "body")?;
            }
            if is_form {
                return Err("`body` has to be of type object".to_owned());
            }
            let text =
                if self.encoding.is_json() { value.to_string() } else { to_unquoted_string(value) };
            return Ok(self.with_bytes("", text.into_bytes()));
        };

        if fields.contains_key(METHOD_OVERRIDE_FIELD)
            && definitions.field_schema(&self.schema, METHOD_OVERRIDE_FIELD).is_none()
        {
            return Err(format!("`body.{METHOD_OVERRIDE_FIELD}` could choose another operation"));
        }
        // Only a multipart form can hold a file, even if the document names just the other kind.
        if self.encoding == BodyEncoding::Multipart || has_files {
            return self.encode_multipart(fields, files, definitions);
        }
        let pairs = fields.iter().flat_map(|(name, value)| {
            let style = self.styles.get(name).copied().unwrap_or(ParamStyle::Repeated);
            flatten_to_pairs(name, value, style, &|_| false)
        });
        Ok(RequestBody::Form(pairs.collect()))
    }

    /// Returns a body of `bytes`. If the document's media type has a wildcard, which cannot be sent,
    /// the type comes from the name of the file.
    fn with_bytes(&self, path: &str, bytes: Vec<u8>) -> RequestBody {
        let has_wildcard = self.media_type.contains('*');
        let media_type =
            if has_wildcard { media_type_of(path) } else { self.media_type.to_owned() };
        RequestBody::Bytes { media_type, bytes }
    }

    fn encode_multipart(
        &self,
        fields: &Map<String, Value>,
        files: &Files,
        definitions: &Definitions,
    ) -> Result<RequestBody, String> {
        let mut parts = Vec::new();
        for (name, value) in fields {
            let style = self.styles.get(name).filter(|_| file_paths(value).is_empty());
            if let Some(style) = style {
                let pairs = flatten_to_pairs(name, value, *style, &|_| false);
                parts.extend(pairs.into_iter().map(|(name, text)| FormPart::text(name, text)));
                continue;
            }
            let field_schema = definitions.field_schema(&self.schema, name).unwrap_or_default();
            let takes_file = definitions.is_file(&field_schema);
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            for item in items {
                parts.push(FormPart::new(name, item, takes_file, files)?);
            }
        }
        // A server that stores a file as it arrives needs the other fields first.
        parts.sort_by_key(|part| part.file_name.is_some());
        Ok(RequestBody::Multipart(parts))
    }
}

impl FormPart {
    /// Returns a field that is plain text.
    pub fn text(name: String, text: String) -> Self {
        Self { name, file_name: None, media_type: None, bytes: text.into_bytes() }
    }

    fn new(name: &str, value: &Value, takes_file: bool, files: &Files) -> Result<Self, String> {
        let mut part = Self::text(name.to_owned(), to_unquoted_string(value));
        if let Some(path) = schema::file_path(value) {
            let file_name = Path::new(path).file_name().unwrap_or_default();
            part.file_name = Some(file_name.to_string_lossy().into_owned());
            part.media_type = Some(media_type_of(path));
            part.bytes = file_content(files, path)?;
        } else if !file_paths(value).is_empty() {
            return Err(format!("`body.{name}` has a file inside another value"));
        } else if value.is_object() || value.is_array() {
            part.media_type = Some(crate::openapi::media_type::JSON.to_owned());
        } else if value.is_null() {
            part.bytes.clear();
        } else if takes_file {
            reject_file_name(value, &format!("body.{name}"))?;
            // A server takes a field for a file only if it has a file's name.
            part.file_name = Some(name.to_owned());
        }
        Ok(part)
    }
}

/// Fails if the text that would be sent as a file's content is probably just that file's name.
fn reject_file_name(value: &Value, name: &str) -> Result<(), String> {
    let Some(text) = value.as_str() else { return Ok(()) };
    if text.contains('\n') || mime_guess::from_path(text).is_empty() {
        return Ok(());
    }
    let file = serde_json::json!({schema::FILE_FIELD: text});
    Err(format!("`{name}` is a file's content, and not its name; to send that file, write {file}"))
}

fn file_content(files: &Files, path: &str) -> Result<Vec<u8>, String> {
    files.get(path).cloned().ok_or_else(|| format!("the file `{path}` cannot be read from here"))
}

fn media_type_of(path: &str) -> String {
    mime_guess::from_path(path).first_or_octet_stream().to_string()
}
