//! Parses an OpenAPI 3 or Swagger 2 document into operations. It is lenient, because real documents
//! often depart from the specification.

mod body;
mod operation;
mod outline;
mod parameters;
mod security;
mod servers;
mod source;
mod swagger;
mod syntax;

use std::collections::BTreeSet;

use serde_json::Value;
use url::Url;

use self::outline::{LeftOut, Outline, Visit};
use self::security::SecuritySurvey;
use self::servers::Servers;
use self::source::{ReadFile, Source};
use super::auth::Auth;
use super::operation::ApiOperation;
use super::schema::{SchemaCollector, StoredDefinitions, array_items};
use crate::error::{Error, Result};
use crate::model::{limits, text};

const MAX_TITLE_CHARS: usize = 120;

/// The parts of an OpenAPI document that are needed to call its API.
#[derive(Debug)]
pub struct ApiSpec {
    pub title: String,
    /// The URL to which each operation's path is appended.
    pub base_url: Url,
    pub auth: Auth,
    /// The other ways to send the credential that the document offers.
    pub other_auths: Vec<Auth>,
    /// The operations that can be called, of which there is at least one, and then the others.
    pub operations: Vec<ApiOperation>,
    pub definitions: StoredDefinitions,
    /// One message for each operation or path that cannot be called, with the reason.
    pub skipped: Vec<String>,
    /// One message for each reason why a schema could not be read. Such a schema allows any value.
    pub unread_schemas: BTreeSet<String>,
}

/// The user's choices for an API. This does not implement `Debug`, which would show the credential.
#[derive(Default)]
pub struct SpecOptions<'a> {
    /// The replacement for the document's server.
    pub base_url: Option<&'a str>,
    /// The replacement for the document's security schemes.
    pub auth: Option<Auth>,
    /// The credential, whose form decides among those schemes.
    pub credential: Option<&'a str>,
}

/// Parses a document in JSON or YAML, which was read from `url`. `read_file` is called for each
/// other file that it needs, and decides which those may be.
pub fn parse_spec<'a>(
    text: String,
    url: Url,
    read_file: &'a mut ReadFile<'a>,
    options: SpecOptions<'_>,
) -> Result<ApiSpec> {
    let (mut source, root) = Source::new(url.clone(), text, read_file)?;
    let outline = Outline::read(&mut source, root)?;

    // The inputs of each operation depend on what all of them have in common.
    let mut survey = SecuritySurvey::default();
    let mut has_chosen_server = false;
    let mut default_servers = outline.document["servers"].clone();
    outline.visit_operations(&mut source, |_, operation| {
        survey.add(&operation);
        has_chosen_server |= servers::is_listed(options.base_url, &operation.fields["servers"]);
        if array_items(&default_servers).is_empty() && !operation.fields["servers"].is_null() {
            default_servers = operation.fields["servers"].clone();
        }
        Ok(Visit::Kept)
    })?;
    let servers = Servers::new(&default_servers, &url, options.base_url, has_chosen_server)?;
    let schemes = &outline.document["securitySchemes"];
    let security = survey.finish(schemes, &servers, options.auth, options.credential);

    let mut operations = Vec::new();
    let mut schemas = SchemaCollector::default();
    let mut taken_ids = BTreeSet::new();
    let mut operation_bytes = 0;
    let left_out = outline.visit_operations(&mut source, |source, raw| {
        let parsed = servers
            .check_operation(&raw.fields["servers"])
            .and_then(|()| operation::parse(source, raw, &security, &mut schemas));
        let mut operation = match parsed {
            Ok(operation) => operation,
            Err(cause) => return Ok(Visit::LeftOut(cause)),
        };
        operation_bytes += serde_json::to_vec(&operation)?.len();
        limits::OPENAPI_EXPANDED_BYTES.check(operation_bytes + schemas.stored_bytes())?;
        operation.id = operation::claim_unique_name(&mut taken_ids, &operation.id);
        operations.push(operation);
        Ok(Visit::Kept)
    })?;
    let describe = |one: &LeftOut| format!("{}: {}", one.name(), one.cause);
    let skipped: Vec<_> = left_out.iter().map(describe).collect();
    if operations.is_empty() {
        let example = skipped.first().map(|cause| format!(" ({cause})")).unwrap_or_default();
        let message = format!("the document has no operation that can be called{example}");
        return Err(Error::invalid(message).hint("check the document's `paths`"));
    }
    for one in left_out {
        operations.push(ApiOperation {
            id: operation::claim_unique_name(&mut taken_ids, &one.name().replace('\0', "")),
            path: one.path.split(['?', '#', '\0']).next().unwrap_or_default().to_owned(),
            method: one.method,
            left_out_because: Some(one.cause),
            ..ApiOperation::default()
        });
    }
    let unread_schemas = read_definitions(&mut source, &mut schemas, operation_bytes)?;

    let title = outline.document["info"]["title"].as_str().unwrap_or_default();
    Ok(ApiSpec {
        title: text::one_line(&text::truncate(title.trim(), MAX_TITLE_CHARS)),
        base_url: servers.base_url,
        auth: security.auth,
        other_auths: security.alternatives,
        operations,
        definitions: schemas.finish(),
        skipped,
        unread_schemas,
    })
}

/// Reads every schema that an input refers to. Returns the reasons why some could not be read.
fn read_definitions(
    source: &mut Source<'_>,
    schemas: &mut SchemaCollector,
    operation_bytes: usize,
) -> Result<BTreeSet<String>> {
    let mut causes = BTreeSet::new();
    while let Some((reference, name)) = schemas.next_pending() {
        source.begin_item();
        let schema = source.look_up(&reference).unwrap_or_else(|cause| {
            causes.insert(cause);
            Value::Null
        });
        schemas.define(name, &schema);
        source.check_limits()?;
        limits::OPENAPI_EXPANDED_BYTES.check(operation_bytes + schemas.stored_bytes())?;
    }
    Ok(causes)
}
