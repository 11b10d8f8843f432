//! Implements `cyborgy apis`, which registers, searches and calls the HTTP APIs that agents use.

use std::io::{self, IsTerminal};
use std::ops::Range;

use clap::{Args, Subcommand};
use serde_json::json;

use super::comma_separated;
use crate::cli::stdin;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::client::openapi::ApiRegistration;
use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::{limits, text};
use crate::ops::apis::{
    Api, CallApi, ListApiCalls, ListApis, OperationMatch, RemoveApi, SearchApis, SetApiKey,
};

/// The largest number of skipped operations that get a warning of their own when an API is added.
const MAX_SKIPPED_WARNINGS: usize = 20;

/// The length at which the input names of an operation are truncated in search results.
const MAX_INPUT_NAMES_CHARS: usize = 40;

/// The HTTP status codes for which a call counts as successful.
const SUCCESS_STATUSES: Range<u16> = 200..300;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Register an API from its OpenAPI 3 document
    Add(AddArgs),
    /// Replace an API's credential with the one on stdin, and change nothing else
    SetKey {
        /// The API's name
        name: Name,
        /// Send the credential over plain HTTP to another machine
        #[arg(long)]
        allow_http: bool,
    },
    /// List the APIs, and what your role may do with each
    List(OutputFormat),
    /// Find operations that your role may call; `--json` has their inputs in full
    Search {
        /// What it should do
        #[arg(required = true)]
        query: Vec<String>,
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 10)]
        limit: u32,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Call an operation and print its answer; exit 1 unless its status is 2xx
    Call {
        /// The API's name
        api: Name,
        /// The operation's name, as a search shows it
        operation: String,
        /// A JSON object of its parameters by name, and `body`; `-` reads it from stdin
        inputs: Option<String>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List the calls that were made or refused, the latest first
    Log {
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Delete an API, with its credential and its grants
    Remove {
        /// The API's name
        name: Name,
    },
}

#[derive(Debug, Args)]
pub struct AddArgs {
    /// What agents will call it
    name: Name,
    /// Its document, in JSON or YAML
    #[arg(long, value_name = "FILE|URL")]
    spec: String,
    /// Its address, in place of the document's first server
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// Send the credential as this header; '' means a bearer token, which is the default
    #[arg(long, value_name = "NAME")]
    header: Option<String>,
    /// Read the credential from stdin
    #[arg(long)]
    secret_stdin: bool,
    /// Replace the API of this name; it keeps its grants, and the address, header and credential that you leave out
    #[arg(long)]
    force: bool,
    /// Send the credential over plain HTTP to another machine
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// Runs a subcommand of `cyborgy apis`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Add(args) => add(args, app, ui).await,
        Command::SetKey { name, allow_http } => set_key(name, allow_http, app, ui).await,
        Command::List(format) => list(format, app, ui).await,
        Command::Search { query, limit, format } => search(&query, limit, format, app, ui).await,
        Command::Call { api, operation, inputs, format } => {
            call(api, operation, inputs, format, app, ui).await
        }
        Command::Log { limit, format } => print_call_log(limit, format, app, ui).await,
        Command::Remove { name } => {
            app.call(RemoveApi { name: name.clone() }).await?;
            ui.status(format!("Removed {name}."));
            Ok(())
        }
    }
}

/// Registers an API from its OpenAPI document. With `--force`, replaces an API of the same name.
async fn add(args: AddArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let AddArgs { name, spec, base_url, header, secret_stdin, force, allow_http, format } = args;
    if header.is_some() && !secret_stdin && !force {
        return Err(Error::usage("`--header` names the header of a credential, and none is given")
            .hint("pipe it in, with `--secret-stdin`"));
    }
    let secret = if secret_stdin { Some(read_credential(ui)?) } else { None };

    // A replaced API keeps its stored address. The address in the new document may point to
    // another host, which must not receive the credential unless the user passes `--base-url`.
    let replaced_api = if force { find_api(&name, app).await? } else { None };
    let stored_base_url = replaced_api.as_ref().map(|api| api.base_url.clone());
    let stored_header = replaced_api.and_then(|api| api.header);
    // An empty header name selects the default, which is a bearer token.
    let auth_header = header.or(stored_header).filter(|header| !header.is_empty());
    let credential_notice = describe_credential(auth_header.as_deref(), secret_stdin, force);

    let registration = ApiRegistration {
        name: name.clone(),
        base_url: base_url.or(stored_base_url),
        auth_header,
        secret,
        force,
        allows_http: allow_http,
    };
    let (add_api, skipped) = if spec.contains("://") {
        registration.load_url(&spec).await?
    } else {
        registration.load_file(&app.env.cwd()?.join(spec))?
    };
    let operation_count = add_api.operations.len();
    let base_url = add_api.base_url.clone();
    app.call(add_api).await?;

    warn_about_skipped_operations(&skipped, ui);
    let operations = text::plural(operation_count, "operation");
    ui.status(format!("Added {name}: {operations} at {base_url}"));
    ui.status(credential_notice);
    ui.status(format!(
        "Agents with no role may read it. Grant all of it with `cyborgy roles edit ROLE --api \
         {name}`."
    ));
    let report = json!({
        "name": name,
        "base_url": base_url,
        "operations": operation_count,
        "skipped": skipped,
    });
    ui.json_if_requested(format, &report)
}

async fn find_api(name: &Name, app: &AppContext) -> Result<Option<Api>> {
    let apis = app.call(ListApis).await?;
    Ok(apis.into_iter().find(|api| api.name == name.as_str()))
}

/// Returns a message that says whether an added API has a credential, and how a new one is sent.
fn describe_credential(auth_header: Option<&str>, has_new_secret: bool, force: bool) -> String {
    if !has_new_secret && force {
        return "The API keeps any credential that it had.".to_owned();
    }
    if !has_new_secret {
        return "The API has no credential. Add one with `--secret-stdin`.".to_owned();
    }
    match auth_header {
        Some(header) => format!("The credential is sent in the header {header}."),
        None => {
            "The credential is sent as a bearer token. Use `--header` to change that.".to_owned()
        }
    }
}

/// Warns about the operations in the document that were left out because they cannot be called.
fn warn_about_skipped_operations(skipped: &[String], ui: &Ui) {
    for description in skipped.iter().take(MAX_SKIPPED_WARNINGS) {
        ui.warn(format!("left out {description}"));
    }
    if skipped.len() > MAX_SKIPPED_WARNINGS {
        let remaining = skipped.len() - MAX_SKIPPED_WARNINGS;
        ui.warn(format!("and {remaining} more, which `--json` lists"));
    }
}

/// Replaces the credential of an API with the one on stdin.
async fn set_key(name: Name, allows_http: bool, app: &AppContext, ui: &Ui) -> Result<()> {
    let secret = read_credential(ui)?;
    let base_url = app.call(SetApiKey { name: name.clone(), secret, allows_http }).await?;
    ui.status(format!("Changed the credential of {name}, which goes to {base_url}"));
    Ok(())
}

/// Reads a credential from stdin. Fails if stdin is a terminal, which would echo the credential.
fn read_credential(ui: &Ui) -> Result<String> {
    if io::stdin().is_terminal() {
        return Err(Error::usage("a terminal would show the credential")
            .hint("pipe it in, with `printenv API_KEY |` before the command"));
    }
    let credential = stdin::read_text(ui, limits::CREDENTIAL_BYTES)?;
    Ok(credential.trim().to_owned())
}

async fn list(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let apis = app.call(ListApis).await?;
    ui.show(format, &apis, |apis| {
        let rows = apis.iter().map(|api| {
            [
                api.name.clone(),
                api.operations.to_string(),
                api.allows.label().to_owned(),
                comma_separated(&api.roles),
                api.base_url.clone(),
            ]
        });
        ui.table(
            ["NAME", "OPERATIONS", "YOU MAY", "GRANTED TO", "ADDRESS"],
            rows,
            "No APIs. Add one with `cyborgy apis add NAME --spec FILE`.",
        )
    })
}

async fn search(
    query_words: &[String],
    limit: u32,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let operations = app.call(SearchApis { query: query_words.join(" "), limit }).await?;
    ui.show(format, &operations, |operations| {
        ui.table(
            ["API", "OPERATION", "METHOD", "INPUTS", "SUMMARY"],
            operations.iter().map(search_result_row),
            "Nothing that you may call matches. `cyborgy apis list` shows your access.",
        )
    })
}

fn search_result_row(result: &OperationMatch) -> [String; 5] {
    let input_names = match result.inputs["properties"].as_object() {
        Some(properties) => comma_separated(properties.keys()),
        None => String::new(),
    };
    [
        result.api.clone(),
        result.operation.clone(),
        result.method.clone(),
        text::truncate(&input_names, MAX_INPUT_NAMES_CHARS).into_owned(),
        result.summary.clone(),
    ]
}

/// Calls an operation and prints the response. Fails unless the response has a 2xx status.
async fn call(
    api: Name,
    operation: String,
    inputs: Option<String>,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let inputs_json = if inputs.as_deref() == Some("-") {
        stdin::read_text(ui, limits::API_INPUT_BYTES)?
    } else {
        inputs.unwrap_or("{}".to_owned())
    };
    let inputs = serde_json::from_str(&inputs_json).map_err(|error| {
        Error::usage(format!("the inputs are not a JSON object: {error}"))
            .hint("write them as in '{\"id\": 7}'")
    })?;

    // An agent that we run without a terminal is not given the key to the stored credentials. If
    // such an agent ran this command, send the call through its runner, which has the key.
    let app = app.through_runner();
    let response = app.call(CallApi { api, operation, inputs, is_unapproved: false }).await?;
    ui.show(format, &response, |response| ui.line(response.text()))?;
    if response.is_cut {
        ui.warn("the response was too long, and was truncated");
    }
    if SUCCESS_STATUSES.contains(&response.status) {
        return Ok(());
    }
    let redirect =
        response.location.map(|target| format!(", redirecting to {target}")).unwrap_or_default();
    Err(Error::failed(format!("the API responded with status {}{redirect}", response.status)))
}

/// Prints the most recent API calls, including those that were refused.
async fn print_call_log(limit: u32, format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let calls = app.call(ListApiCalls { limit }).await?;
    ui.show(format, &calls, |calls| {
        let rows = calls.iter().map(|call| {
            [
                call.called_at.strftime("%F %T").to_string(),
                call.user.clone(),
                comma_separated(&call.agent),
                comma_separated(&call.role),
                call.result.clone(),
                format!("{} {}", call.api, call.operation),
            ]
        });
        ui.table(["TIME (UTC)", "USER", "AGENT", "ROLE", "RESULT", "CALL"], rows, "No calls yet.")
    })
}
