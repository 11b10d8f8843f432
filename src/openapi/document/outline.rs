//! Walks through a document's operations, and gives each in the shape that OpenAPI 3 has.

use std::collections::BTreeSet;

use serde_json::Value;

use super::source::{Members, Part, Source, in_document_order};
use super::swagger;
use crate::error::{Error, Result};
use crate::model::{limits, text};
use crate::openapi::operation::to_unquoted_string;
use crate::openapi::schema::array_items;

const METHODS: [&str; 8] = ["get", "head", "post", "put", "patch", "delete", "options", "trace"];
/// The fields of an operation that are needed. Its responses, which are most of a document, are not.
const OPERATION_FIELDS: [&str; 7] =
    ["operationId", "summary", "description", "tags", "deprecated", "requestBody", "servers"];
/// The fields that an operation takes from the document, unless it has its own.
const INHERITED_FIELDS: [&str; 3] = ["security", "consumes", "produces"];
/// The fields of the document that are needed. The last four are those of Swagger 2.
const DOCUMENT_FIELDS: [&str; 7] =
    ["openapi", "info", "servers", "swagger", "schemes", "host", "basePath"];
/// The length at which the path of an operation that is left out, and the cause, are cut.
const MAX_REPORTED_CHARS: usize = 300;
/// The number of parameters that one operation may have.
const MAX_PARAMETERS: usize = 2000;

/// What a document says outside its operations, and where those are.
pub struct Outline {
    /// An object with the [`DOCUMENT_FIELDS`], and with `securitySchemes`.
    pub document: Value,
    members: Members,
    paths: Vec<(String, Part)>,
}

/// One operation as the document has it.
pub struct RawOperation<'a> {
    pub method: &'a str,
    pub path: &'a str,
    /// An object with the [`OPERATION_FIELDS`] and the [`INHERITED_FIELDS`].
    pub fields: Value,
    /// Its own parameters and those of its path, with no references among them.
    pub parameters: Vec<Value>,
    pub responses: Option<Part>,
}

/// What has become of one operation.
pub enum Visit {
    Kept,
    /// It cannot be called, for this reason.
    LeftOut(String),
}

/// An operation that cannot be called. If `method` is empty, it stands for all those of its path.
pub struct LeftOut {
    pub method: String,
    pub path: String,
    pub cause: String,
}

impl LeftOut {
    fn new(method: &str, path: &str, cause: &str) -> Self {
        let shorten = |text| text::one_line(&text::truncate(text, MAX_REPORTED_CHARS));
        Self { method: method.to_uppercase(), path: shorten(path), cause: shorten(cause) }
    }

    pub fn name(&self) -> String {
        format!("{} {}", self.method, self.path).trim_start().to_owned()
    }
}

impl Outline {
    pub fn read(source: &mut Source<'_>, root: Part) -> Result<Self> {
        let outline = Self::read_parts(source, root);
        source.check_limits()?;
        let outline =
            outline.map_err(|cause| Error::invalid(cause).hint("correct the document"))?;
        let is_version_3 = to_unquoted_string(&outline.document["openapi"]).starts_with('3');
        if !is_version_3 && !swagger::is_swagger(&outline.document) {
            return Err(Error::invalid("the document is neither OpenAPI 3 nor Swagger 2").hint(
                "give the path or URL of the JSON or YAML file, not of a documentation page",
            ));
        }
        Ok(outline)
    }

    fn read_parts(source: &mut Source<'_>, root: Part) -> Result<Self, String> {
        let members = source.members(root)?;
        let mut document = read_fields(source, &members, &DOCUMENT_FIELDS)?;
        let mut members_of = |key: &str| members.get(key).map(|part| source.members(*part));
        let paths = members_of("paths").transpose()?.unwrap_or_default();
        let components = members_of("components").transpose()?.unwrap_or_default();

        let mut schemes = source.member_value(&components, "securitySchemes")?;
        for scheme in schemes.as_object_mut().into_iter().flat_map(|map| map.values_mut()) {
            *scheme = source.resolve(scheme.take())?;
        }
        document["securitySchemes"] = schemes;
        if swagger::is_swagger(&document) {
            let definitions = source.member_value(&members, "securityDefinitions")?;
            swagger::convert_document(&mut document, definitions);
        }
        let mut paths = in_document_order(paths);
        // A key that starts with `x-` is a vendor's extension, and not a path.
        paths.retain(|(path, _)| !path.starts_with("x-"));
        Ok(Self { document, members, paths })
    }

    /// Calls `visit` for each operation. Returns those that cannot be read, or that it leaves out.
    pub fn visit_operations(
        &self,
        source: &mut Source<'_>,
        mut visit: impl FnMut(&mut Source<'_>, RawOperation<'_>) -> Result<Visit>,
    ) -> Result<Vec<LeftOut>> {
        let mut left_out = Vec::new();
        let mut count = 0;
        for (path, part) in &self.paths {
            source.begin_item();
            let path_item = source.members(*part).unwrap_or_else(|cause| {
                left_out.push(LeftOut::new("", path, &cause));
                Members::new()
            });
            for method in METHODS.into_iter().filter(|method| path_item.contains_key(*method)) {
                count += 1;
                limits::OPERATIONS_PER_API.check(count)?;
                let outcome = match self.read_operation(source, path, &path_item, method) {
                    Ok(operation) => visit(source, operation)?,
                    Err(cause) => Visit::LeftOut(cause),
                };
                if let Visit::LeftOut(cause) = outcome {
                    left_out.push(LeftOut::new(method, path, &cause));
                }
            }
            limits::OPERATIONS_PER_API.check(left_out.len())?;
            source.check_limits()?;
        }
        Ok(left_out)
    }

    fn read_operation<'a>(
        &self,
        source: &mut Source<'_>,
        path: &'a str,
        path_item: &Members,
        method: &'a str,
    ) -> Result<RawOperation<'a>, String> {
        source.begin_item();
        let members = source.members(path_item[method])?;
        let mut fields = read_fields(source, &members, &OPERATION_FIELDS)?;
        if array_items(&fields["servers"]).is_empty() {
            fields["servers"] = source.member_value(path_item, "servers")?;
        }
        for key in INHERITED_FIELDS {
            let parent = if members.contains_key(key) { &members } else { &self.members };
            fields[key] = source.member_value(parent, key)?;
        }

        // An operation's parameter overrides a parameter of its path that has the same location
        // and name, so the operation's parameters are read first.
        let mut parameters = Vec::new();
        let mut seen = BTreeSet::new();
        for parent in [&members, path_item] {
            let Value::Array(list) = source.member_value(parent, "parameters")? else { continue };
            if list.len() > MAX_PARAMETERS {
                return Err(format!("it has more than {MAX_PARAMETERS} parameters"));
            }
            for parameter in list {
                let parameter = source.resolve(parameter)?;
                let identity = (parameter["in"].to_string(), parameter["name"].to_string());
                if parameter.is_object() && seen.insert(identity) {
                    parameters.push(parameter);
                }
            }
        }
        if swagger::is_swagger(&self.document) {
            swagger::convert_operation(&mut fields, &mut parameters);
        }
        let responses = members.get("responses").copied();
        Ok(RawOperation { method, path, fields, parameters, responses })
    }
}

/// Returns an object with each of `keys`.
fn read_fields(source: &mut Source<'_>, members: &Members, keys: &[&str]) -> Result<Value, String> {
    keys.iter().map(|key| Ok((*key, source.member_value(members, key)?))).collect()
}
