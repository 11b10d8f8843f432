//! Implements `cyborgy apis add` and `set-key`.

use std::io::{self, IsTerminal};

use clap::Args;
use serde_json::json;

use crate::cli::stdin;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::client::openapi::{ApiRegistration, LoadedApi};
use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::{limits, text};
use crate::openapi::{ApiOperation, Auth, AuthScheme};
use crate::ops::apis::{Api, ListApis, SetApiKey};

/// The largest number of problems of one kind that get a warning of their own.
const MAX_WARNINGS: usize = 20;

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
    /// Send the credential this way, and not as the document says: bearer, basic, header:NAME, query:NAME, cookie:NAME or oauth:TOKEN_URL; join several with +
    #[arg(long, value_name = "SCHEME")]
    auth: Option<String>,
    /// The same as `--auth header:NAME`; '' means a bearer token
    #[arg(long, value_name = "NAME", conflicts_with = "auth")]
    header: Option<String>,
    /// Read the credential from stdin: a key, USER:PASSWORD, or ID:SECRET for OAuth
    #[arg(long)]
    secret_stdin: bool,
    /// Replace the API of this name; it keeps its grants, and the address, scheme and credential that you leave out
    #[arg(long)]
    force: bool,
    /// Send the credential over plain HTTP to another machine
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    format: OutputFormat,
}

impl AddArgs {
    /// Returns the way to send the credential that the options name, if they name one.
    fn chosen_auth(&self) -> Result<Option<Auth>> {
        match self.header.as_deref() {
            Some("") => Ok(Some(Auth::default())),
            Some(name) => format!("header:{name}").parse().map(Some).map_err(|_| {
                Error::usage("`--header` takes just a header's name")
                    .hint("write it as in X-Api-Key")
            }),
            None => self.auth.as_deref().map(str::parse).transpose(),
        }
    }
}

/// Registers an API from its OpenAPI document. With `--force`, replaces an API of the same name.
pub async fn add(args: AddArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let chosen_auth = args.chosen_auth()?;
    let AddArgs { name, spec, base_url, secret_stdin, force, allow_http, format, .. } = args;
    let secret = if secret_stdin { Some(read_credential(ui)?) } else { None };

    // A replaced API keeps its stored address and scheme. Those in the new document may point to
    // another host, which must not receive the credential unless the user says so.
    let replaced_api = if force { find_api(&name, app).await? } else { None };
    let stored_auth = replaced_api.as_ref().map(Api::parse_auth).transpose()?;
    let keeps_credential = replaced_api.as_ref().is_some_and(|api| api.has_credential);
    let stored_auth = stored_auth.filter(|auth| keeps_credential || *auth != Auth::default());
    let registration = ApiRegistration {
        name: name.clone(),
        base_url: base_url.or(replaced_api.map(|api| api.base_url)),
        auth: chosen_auth.or(stored_auth),
        secret: secret.clone(),
        force,
        allows_http: allow_http,
    };
    let LoadedApi { add, other_auths, skipped, unread_schemas } = if spec.contains("://") {
        registration.load_url(&spec).await?
    } else {
        registration.load_file(&app.env.cwd()?.join(spec)).await?
    };
    let operation_count = ApiOperation::count_callable(&add.operations);
    let key_parameter = add.key_parameter().map(str::to_owned);
    let base_url = add.base_url.clone();
    let auth = add.auth.clone();
    app.call(add).await?;

    warn_about_each("left out", &skipped, ui);
    let unread_schemas = Vec::from_iter(unread_schemas);
    warn_about_each("a schema is not shown or checked, because", &unread_schemas, ui);
    let operations = text::plural(operation_count, "operation");
    ui.status(format!("Added {name}: {operations} at {base_url}"));
    if secret.is_some() || keeps_credential {
        ui.status(format!("The credential is sent {}.", auth.describe()));
    } else {
        ui.status(format!(
            "The API has no credential. One from `--secret-stdin` or `cyborgy apis set-key {name}` is \
             sent {}.",
            auth.describe()
        ));
    }
    if let Some(name) = key_parameter {
        ui.status(format!(
            "It is also sent in the parameter `{name}`, where the document requires that."
        ));
    }
    if !other_auths.is_empty() {
        let as_option = |auth: &Auth| format!("`--auth {}`", text::shell_quote(&auth.to_string()));
        let options: Vec<_> = other_auths.iter().map(as_option).collect();
        ui.status(format!("The document also offers {}.", options.join(", ")));
    }
    warn_if_incomplete(&auth, secret.as_deref().unwrap_or_default(), ui);
    ui.status(format!(
        "Agents with no role may read it. Grant all of it with `cyborgy roles create ROLE --api \
         {name}`, or with `roles edit`."
    ));
    let report = json!({
        "name": name,
        "base_url": base_url,
        "auth": auth.to_string(),
        "operations": operation_count,
        "skipped": skipped,
        "unread_schemas": unread_schemas,
    });
    ui.json_if_requested(format, &report)
}

async fn find_api(name: &Name, app: &AppContext) -> Result<Option<Api>> {
    let apis = app.call(ListApis).await?;
    Ok(apis.into_iter().find(|api| api.name == name.as_str()))
}

fn warn_about_each(opening: &str, problems: &[String], ui: &Ui) {
    for problem in problems.iter().take(MAX_WARNINGS) {
        ui.warn(format!("{opening} {problem}"));
    }
    if problems.len() > MAX_WARNINGS {
        ui.warn(format!("and {} more, which `--json` lists", problems.len() - MAX_WARNINGS));
    }
}

/// Warns of a key that can be sent as it is, but that probably lacks a part.
fn warn_if_incomplete(auth: &Auth, secret: &str, ui: &Ui) {
    for (scheme, key) in auth.split_credential(secret).unwrap_or_default() {
        match scheme {
            AuthScheme::Basic if !key.contains([':', ' ']) => {
                ui.warn(
                    "the credential has no colon, so it is sent as a user's name with no password",
                );
            }
            AuthScheme::Header(name)
                if name.eq_ignore_ascii_case("authorization") && !key.contains(' ') =>
            {
                ui.warn(
                    "the credential is sent with no word before it; if the API wants one, such as \
                     `Bearer` or `Token`, make that part of the credential",
                );
            }
            AuthScheme::Bearer if !is_bearer_token(scheme.bare_key(key)) => {
                ui.warn(
                    "a bearer token has no space, quote, colon or name before it; pipe in just the \
                     token, or choose another `--auth`",
                );
            }
            _ => {}
        }
    }
}

fn is_bearer_token(key: &str) -> bool {
    !key.trim_end_matches('=').contains([' ', '"', '\'', ':', '='])
}

/// Replaces the credential of an API with the one on stdin.
pub async fn set_key(name: Name, allows_http: bool, app: &AppContext, ui: &Ui) -> Result<()> {
    let secret = read_credential(ui)?;
    let change = SetApiKey { name: name.clone(), secret: secret.clone(), allows_http };
    let (base_url, auth) = app.call(change).await?;
    ui.status(format!("Changed the credential of {name}, at {base_url}"));
    ui.status(format!("The credential is sent {}.", auth.describe()));
    warn_if_incomplete(&auth, &secret, ui);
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
