//! Implements `cyborgy login`, `cyborgy logout` and `cyborgy whoami`.

use clap::Args;
use serde_json::json;

use super::config::{validate_address, warn_if_env_overrides};
use super::dump;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::credential::{Credential, TokenStore};
use crate::client::dump::format_counts;
use crate::client::{
    AppContext, Backend, CERTIFICATE_HINT, DatabaseLocation, RemoteBackend, device_flow, login,
};
use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;
use crate::ops::accounts::tokens::{LogOut, WhoAmI};
use crate::ops::dump::CountRecords;
use crate::sys::config::Config;
use crate::sys::{self, env};

#[derive(Debug, Args)]
pub struct LoginArgs {
    /// The server [default: the one in use, or else this profile's on this machine]
    url: Option<String>,
    /// Accept plain HTTP to another machine
    #[arg(long)]
    allow_http: bool,
    /// Copy what the embedded store holds to the server, without asking
    #[arg(long)]
    copy: bool,
    /// Do not offer that
    #[arg(long, conflicts_with = "copy")]
    no_copy: bool,
}

#[derive(Debug, Args)]
pub struct LogoutArgs {
    /// Forget the token even if the server cannot be reached to revoke it
    #[arg(long)]
    force: bool,
}

/// The server to log in to, and what is known about the source of its address.
struct LoginTarget {
    address: ServerAddress,
    /// Whether plain HTTP is allowed, either by `--allow-http` or by the saved config.
    allows_http: bool,
    /// Whether the address is written to the config after the login.
    will_be_saved: bool,
    /// Whether this is the profile's default address, and neither the config nor the environment
    /// names a server.
    is_unconfigured_default: bool,
}

impl LoginTarget {
    /// Takes the address from the command line, the environment, the config or the profile's
    /// default, in that order of precedence.
    fn resolve(args: &LoginArgs, app: &AppContext) -> Result<Self> {
        let default_address = ServerAddress::default_for(app.profile);
        let saved = login::saved_address(&Config::read(&app.dirs)?, app.profile)?;
        let env_address = login::address_from_env(&app.env)?;
        let address = match (&args.url, &env_address, &saved) {
            (Some(url), _, _) => url.parse()?,
            (None, Some(env_address), _) => env_address.clone(),
            (None, None, Some((saved_address, _))) => saved_address.clone(),
            (None, None, None) => default_address.clone(),
        };

        let config_allows_http = saved
            .as_ref()
            .is_some_and(|(saved_address, allows_http)| *allows_http && *saved_address == address);
        let is_server_configured = saved.is_some() || env_address.is_some();
        Ok(Self {
            allows_http: args.allow_http || config_allows_http,
            // An address from the environment is not saved, so the variable stays its only source.
            will_be_saved: args.url.is_some() || env_address.is_none(),
            is_unconfigured_default: address == default_address && !is_server_configured,
            address,
        })
    }

    /// Adds advice to an `Unavailable` error, or replaces that error if no server was ever
    /// configured. Returns any other error unchanged.
    fn explain_unavailable(&self, error: Error) -> Error {
        let has_own_hint = error.hints.iter().any(|hint| hint == CERTIFICATE_HINT);
        if error.kind != ErrorKind::Unavailable || has_own_hint {
            return error;
        }
        if self.is_unconfigured_default {
            let message = format!(
                "there is no server at {}, and on your own you need none: local use needs no login",
                self.address
            );
            let hint =
                "for a team's server, run `cyborgy login URL`; to start one, `cyborgy serve`";
            return Error::not_found(message).hint(hint);
        }
        error.replace_hint(
            "check the address; `cyborgy logout --force` returns to the embedded store",
        )
    }
}

/// Logs in to a server with the device authorization flow, and saves the token. Then offers to copy
/// the embedded store to the server.
pub async fn login(args: LoginArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let target = LoginTarget::resolve(&args, app)?;
    let address = &target.address;
    validate_address(address, target.allows_http, target.will_be_saved, app)?;

    let remote = remote_with_saved_token(address, app);
    let hostname = sys::hostname();
    let authorization = device_flow::request_authorization(&remote, &hostname)
        .await
        .map_err(|error| target.explain_unavailable(error))?;
    ui.status(format!(
        "Open {}\nand approve the code {}. Waiting…",
        authorization.verification_uri_complete, authorization.user_code
    ));
    let token = device_flow::poll_for_token(&remote, &authorization).await?;

    let token_store = TokenStore::new(&app.dirs);
    let previous_token = token_store.get(address)?;
    token_store.set(address, Some(token))?;
    if target.will_be_saved {
        Config::save_server(&app.dirs, Some((address, target.allows_http)))?;
    }
    if let Some(previous_token) = previous_token {
        try_revoke_token(previous_token, address, app).await;
    }

    let server = app.with_backend(Backend::Remote(remote));
    let principal = server.call(WhoAmI).await?;
    ui.status(format!("Logged in to {address} as {}.", principal.user));
    warn_if_env_overrides(address, app, ui);
    if args.no_copy {
        return Ok(());
    }
    offer_to_copy_embedded_store(args.copy, &server, ui).await
}

/// Returns a client for the server at `address`, which reads the saved token for each call.
fn remote_with_saved_token(address: &ServerAddress, app: &AppContext) -> RemoteBackend {
    let credential = Credential::Saved(TokenStore::new(&app.dirs));
    RemoteBackend::new(address.clone(), credential, &app.dirs)
}

/// Asks the server to revoke a token that a new login has replaced.
async fn try_revoke_token(token: String, address: &ServerAddress, app: &AppContext) {
    let remote = RemoteBackend::new(address.clone(), Credential::Explicit(token), &app.dirs);
    // A failure is ignored. The user may be logging in precisely because the server no longer
    // accepts this token.
    let _ = app.with_backend(Backend::Remote(remote)).call(LogOut).await;
}

/// Copies the user's data from the embedded store to the server, if there is such data and the
/// user agrees. Asks on the terminal unless `is_confirmed` is set.
async fn offer_to_copy_embedded_store(
    is_confirmed: bool,
    server: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let store_path = server.dirs.store_path();
    if !store_path.exists() {
        return Ok(());
    }
    let database = DatabaseLocation::Sqlite(store_path);
    let embedded = server.with_backend(Backend::local(database, &server.env, &server.dirs));
    let record_counts = embedded.call(CountRecords).await?;
    if record_counts.is_empty() {
        return Ok(());
    }
    ui.status(format!(
        "The embedded store, which is not used while you are logged in, holds {}.",
        format_counts(&record_counts)
    ));
    let question = "Copy that to the server? Notes stay private to you; skills, roles and cybos become \
                    the team's.";
    if is_confirmed || ui.confirm(question) {
        return dump::copy_personal_data(&embedded, server, ui).await;
    }
    ui.status("To copy it later, run `cyborgy export --direct | cyborgy import -`.");
    Ok(())
}

/// Revokes and deletes the saved token, and removes its server from the config.
pub async fn logout(args: LogoutArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let saved = login::saved_address(&Config::read(&app.dirs)?, app.profile)?;
    let saved_address = saved.map(|(address, _)| address);
    let Some(address) = login::address_from_env(&app.env)?.or(saved_address.clone()) else {
        ui.status("You are not logged in, and the embedded store is in use.");
        return Ok(());
    };

    let remote = remote_with_saved_token(&address, app);
    remote.clear_cache()?;
    match app.with_backend(Backend::Remote(remote)).call(LogOut).await {
        Ok(()) => ui.status(format!("Logged out of {address}, and revoked the token.")),
        Err(error) if error.kind == ErrorKind::Unauthenticated => {
            ui.status(format!("There was no saved token for {address} left to revoke."))
        }
        Err(error) if args.force => {
            ui.warn(format!("the token is forgotten, but still valid: {}", error.message))
        }
        Err(error) => {
            let hint =
                "try again, or add `--force` and later run `cyborgy tokens revoke` elsewhere";
            return Err(error.with_context("the token is not revoked").replace_hint(hint));
        }
    }
    TokenStore::new(&app.dirs).set(&address, None)?;
    if saved_address == Some(address) {
        Config::save_server(&app.dirs, None)?;
    }

    let server_variable =
        [env::API_URL, env::TOKEN].into_iter().find(|name| app.env.var(name).is_some());
    match server_variable {
        Some(name) => ui.warn(format!("{name} is set, so commands still go to a server")),
        None => ui.status("The embedded store is in use again."),
    }
    Ok(())
}

/// Prints the current user, the server, and the id and rights of the token.
pub async fn whoami(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let principal = app.call(WhoAmI).await?;
    let server = app.backend.server_address()?.map(ToString::to_string);
    let report = json!({
        "name": principal.user,
        "is_owner": principal.is_owner,
        "server": server,
        "token": principal.token,
        "grant": principal.grant,
    });
    ui.show(format, &report, |_| {
        let membership = if principal.is_owner { "owner" } else { "member" };
        let server_field = server.as_deref().unwrap_or("none: the embedded store needs no login");
        let token_field = match &principal.token {
            Some(token_id) => format!("{token_id} ({})", principal.grant.describe_rights()),
            None => String::new(),
        };
        ui.fields(&[
            ("User", format!("{} ({membership})", principal.user)),
            ("Server", server_field.to_owned()),
            ("Token", token_field),
        ])
    })
}
