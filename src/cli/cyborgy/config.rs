//! Implements `cyborgy config`, and the checks on a server address that logging in also uses.

use clap::Subcommand;
use serde_json::json;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::credential::{Credential, TokenStore};
use crate::client::{AppContext, RemoteBackend, login};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::sandbox;
use crate::sys::config::Config;
use crate::sys::env;

use crate::worker::WorkerSettings;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show which store or server is in use, and why
    Show(OutputFormat),
    /// Use this server from now on; `logout` returns to the embedded store
    SetUrl {
        /// The server
        url: String,
        /// Accept plain HTTP to another machine
        #[arg(long)]
        allow_http: bool,
    },
}

/// Runs a subcommand of `cyborgy config`.
pub fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Show(format) => show(format, app, ui),
        Command::SetUrl { url, allow_http } => set_url(&url, allow_http, app, ui),
    }
}

/// Prints which store or server is in use, and which setting selects it.
fn show(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let config = Config::read(&app.dirs)?;
    check_all_tables(&config, app)?;
    let remote = login::configured_server(&app.env, &app.dirs, app.profile)?;
    let chosen_by = if remote.is_some() { Some(server_source(&config, app)) } else { None };
    let token = remote.as_ref().and_then(token_source);
    let server = remote.as_ref().map(|remote| remote.address.to_string());
    let store_path = app.dirs.store_path().display().to_string();

    let report = json!({
        "name": app.profile.name(),
        "config": config.path.to_string_lossy(),
        "store": store_path,
        "server": server,
        "chosen_by": chosen_by,
        "token": token,
    });
    ui.show(format, &report, |_| {
        // An empty field is not printed, so either the store or the server and token are shown.
        let store_field = if server.is_none() { store_path.clone() } else { String::new() };
        let server_field = match (&server, chosen_by) {
            (Some(server), Some(source)) => format!("{server}, by {source}"),
            _ => String::new(),
        };
        let token_field = if server.is_some() { token.unwrap_or("none") } else { "" };
        ui.fields(&[
            ("Profile", app.profile.name().to_owned()),
            ("Config", config.path.display().to_string()),
            ("Store", store_field),
            ("Server", server_field),
            ("Token", token_field.to_owned()),
        ])
    })
}

/// Fails if any table has an unknown key or an invalid value. Most commands check only the tables
/// that they use.
pub fn check_all_tables(config: &Config, app: &AppContext) -> Result<()> {
    config.server()?;
    config.release()?;
    config.history()?;
    config.memory()?;
    sandbox::machine_settings(app)?;
    WorkerSettings::read_section(config, app)?;
    Ok(())
}

/// Returns the name of the environment variable or file that selects the server in use.
fn server_source(config: &Config, app: &AppContext) -> &'static str {
    if app.env.var(env::API_URL).is_some() {
        return env::API_URL;
    }
    if let Ok(Some(_)) = login::saved_address(config, app.profile) {
        return "config.toml";
    }
    // When no address is set, a token in the environment selects the profile's default server.
    env::TOKEN
}

/// Returns where the token for this server comes from, or `None` if there is no usable token.
fn token_source(remote: &RemoteBackend) -> Option<&'static str> {
    match remote.credential {
        Credential::Explicit(_) => Some(env::TOKEN),
        Credential::Saved(_) if remote.credential.token(&remote.address).is_ok() => Some("saved"),
        Credential::Saved(_) => None,
    }
}

/// Saves `url` as the server that later commands use.
fn set_url(url: &str, allows_http: bool, app: &AppContext, ui: &Ui) -> Result<()> {
    let address = url.parse()?;
    let will_be_saved = true;
    validate_address(&address, allows_http, will_be_saved, app)?;
    Config::save_server(&app.dirs, Some((&address, allows_http)))?;

    let has_saved_token = TokenStore::new(&app.dirs).get(&address)?.is_some();
    let next_step =
        if has_saved_token { "" } else { " Run `cyborgy login`, or set CYBORGY_TOKEN." };
    ui.status(format!("Commands now go to {address}.{next_step}"));
    warn_if_env_overrides(&address, app, ui);
    Ok(())
}

/// Checks that a server address may be used.
///
/// Plain HTTP to another machine has to be allowed explicitly. An address that will be saved must
/// not be the default address of the other profile (production or development), because such an
/// address is ignored when the config is read.
pub fn validate_address(
    address: &ServerAddress,
    allows_http: bool,
    will_be_saved: bool,
    app: &AppContext,
) -> Result<()> {
    let other_profile = app.profile.other();
    if will_be_saved && address.is_default_for(other_profile) {
        let message = format!(
            "{address} is the address of the {} profile, and would be ignored if it were saved",
            other_profile.name()
        );
        let hint = format!("use {}, or set {}", other_profile.program(), env::API_URL);
        return Err(Error::usage(message).hint(hint));
    }
    login::require_secure_transport(address, allows_http, &app.env)
}

/// Warns if an environment variable takes precedence over `address` or over its saved token.
pub fn warn_if_env_overrides(address: &ServerAddress, app: &AppContext, ui: &Ui) {
    if let Ok(Some(env_address)) = login::address_from_env(&app.env)
        && env_address != *address
    {
        ui.warn(format!(
            "{} points to another server, and takes precedence while it is set",
            env::API_URL
        ));
    } else if app.env.var(env::TOKEN).is_some() {
        ui.warn(format!("{} is used in place of a saved token while it is set", env::TOKEN));
    }
}
