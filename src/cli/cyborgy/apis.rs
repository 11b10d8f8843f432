//! `cyborgy apis`.

use std::io::{self, IsTerminal};

use clap::{Args, Subcommand};
use serde_json::json;

use super::comma_separated;
use crate::backend::AppContext;
use crate::backend::openapi::ApiRegistration;
use crate::cli::stdin;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::text;
use crate::ops::apis::{CallApi, ListApiCalls, ListApis, RemoveApi, SearchApis, SetApiKey};

const SKIPPED_SHOWN: usize = 20;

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

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Add(args) => add(args, site, ui).await,
        Command::SetKey { name, allow_http } => {
            let set = SetApiKey {
                name: name.clone(),
                secret: read_credential(ui)?,
                allows_http: allow_http,
            };
            let address = site.call(set).await?;
            ui.status(format!("Changed the credential of {name}, which goes to {address}"));
            Ok(())
        }
        Command::List(format) => ui.show(format, &site.call(ListApis).await?, |apis| {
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
        }),
        Command::Search { query, limit, format } => ui.show(
            format,
            &site.call(SearchApis { query: query.join(" "), limit }).await?,
            |found| {
                let rows = found.iter().map(|found| {
                    let inputs = comma_separated(
                        found.inputs["properties"]
                            .as_object()
                            .into_iter()
                            .flat_map(|inputs| inputs.keys()),
                    );
                    [
                        found.api.clone(),
                        found.operation.clone(),
                        found.method.clone(),
                        text::truncate(&inputs, 40).into_owned(),
                        found.summary.clone(),
                    ]
                });
                ui.table(
                    ["API", "OPERATION", "METHOD", "INPUTS", "SUMMARY"],
                    rows,
                    "Nothing that you may call matches. `cyborgy apis list` shows what you may.",
                )
            },
        ),
        Command::Call { api, operation, inputs, format } => {
            let inputs = if inputs.as_deref() == Some("-") {
                stdin::read_text(ui, limits::API_INPUT_BYTES)?
            } else {
                inputs.unwrap_or("{}".to_owned())
            };
            let inputs = serde_json::from_str(&inputs).map_err(|error| {
                Error::usage(format!("the inputs are no JSON object: {error}"))
                    .hint("write them as in '{\"id\": 7}'")
            })?;
            let answer =
                site.call(CallApi { api, operation, inputs, is_unapproved: false }).await?;
            ui.show(format, &answer, |answer| ui.line(answer.text()))?;
            if answer.is_cut {
                ui.warn("the answer is longer, and was cut");
            }
            let redirect =
                answer.location.map(|target| format!(", for {target}")).unwrap_or_default();
            (200..300).contains(&answer.status).then_some(()).ok_or_else(|| {
                Error::failed(format!("the API answered {}{redirect}", answer.status))
            })
        }
        Command::Log { limit, format } => {
            ui.show(format, &site.call(ListApiCalls { limit }).await?, |calls| {
                let rows = calls.iter().map(|call| {
                    let (time, what) = (
                        call.called_at.strftime("%F %T").to_string(),
                        format!("{} {}", call.api, call.operation),
                    );
                    [
                        time,
                        call.user.clone(),
                        comma_separated(&call.agent),
                        comma_separated(&call.role),
                        call.result.clone(),
                        what,
                    ]
                });
                ui.table(
                    ["TIME (UTC)", "USER", "AGENT", "ROLE", "RESULT", "CALL"],
                    rows,
                    "No calls yet.",
                )
            })
        }
        Command::Remove { name } => site
            .call(RemoveApi { name: name.clone() })
            .await
            .map(|()| ui.status(format!("Removed {name}."))),
    }
}

fn read_credential(ui: &Ui) -> Result<String> {
    if io::stdin().is_terminal() {
        return Err(Error::usage("a terminal would show the credential")
            .hint("pipe it in, with `printenv API_KEY |` before the command"));
    }
    Ok(stdin::read_text(ui, limits::CREDENTIAL_BYTES)?.trim().to_owned())
}

async fn add(args: AddArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let AddArgs { name, spec, base_url, header, secret_stdin, force, allow_http, format } = args;
    if header.is_some() && !secret_stdin && !force {
        return Err(Error::usage("`--header` names the header of a credential, and none is given")
            .hint("pipe it in, with `--secret-stdin`"));
    }
    let secret = secret_stdin.then(|| read_credential(ui)).transpose()?;
    // A document's own address may be another host, which must not get the credential unasked.
    let mut stored = if force { site.call(ListApis).await? } else { Vec::new() };
    let stored = stored.extract_if(.., |api| api.name == name.as_str()).next();
    let base_url = base_url.or(stored.as_ref().map(|api| api.base_url.clone()));
    let header = header.or(stored.and_then(|api| api.header)).filter(|header| !header.is_empty());
    let credential = match (&header, secret_stdin) {
        (_, false) if force => "It keeps any credential that it had.".to_owned(),
        (_, false) => "It has no credential. `--secret-stdin` takes one.".to_owned(),
        (Some(header), true) => format!("Its credential goes as the header {header}."),
        (None, true) => {
            "Its credential goes as a bearer token. `--header` names another way.".to_owned()
        }
    };
    let registration = ApiRegistration {
        name: name.clone(),
        base_url,
        auth_header: header,
        secret,
        force,
        allows_http: allow_http,
    };
    let (add, skipped) = if spec.contains("://") {
        registration.load_url(&spec).await
    } else {
        registration.load_file(&site.env.cwd()?.join(spec))
    }?;
    let (count, base) = (add.operations.len(), add.base_url.clone());
    site.call(add).await?;

    skipped.iter().take(SKIPPED_SHOWN).for_each(|cause| ui.warn(format!("left out {cause}")));
    if skipped.len() > SKIPPED_SHOWN {
        ui.warn(format!("and {} more, which `--json` lists", skipped.len() - SKIPPED_SHOWN));
    }
    ui.status(format!("Added {name}: {} at {base}", text::plural(count, "operation")));
    ui.status(credential);
    ui.status(format!(
        "Agents with no role may read it. Grant all of it with `cyborgy roles edit ROLE --api \
         {name}`."
    ));
    ui.json_if_requested(
        format,
        &json!({"name": name, "base_url": base, "operations": count, "skipped": skipped}),
    )
}
