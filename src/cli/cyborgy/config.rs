//! `cyborgy config`, and the checks on an address that is to be saved.

use clap::Subcommand;
use serde_json::json;

use crate::backend::AppContext;
use crate::backend::login::{self, Credential, TokenStore};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::sys::config::Config;
use crate::sys::env;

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

pub fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    let format = match command {
        Command::Show(format) => format,
        Command::SetUrl { url, allow_http } => {
            let address = url.parse()?;
            validate_address(&address, allow_http, true, site)?;
            Config::save_server(&site.dirs, Some((&address, allow_http)))?;
            let next = if TokenStore::new(&site.dirs).get(&address)?.is_some() {
                ""
            } else {
                " Run `cyborgy login`, or set CYBORGY_TOKEN."
            };
            ui.status(format!("Commands now go to {address}.{next}"));
            warn_if_env_overrides(&address, site, ui);
            return Ok(());
        }
    };
    let (config, remote) =
        (Config::read(&site.dirs)?, login::configured_server(&site.env, &site.dirs, site.profile)?);
    let chosen_by = remote.as_ref().map(|_| match login::saved_address(&config, site.profile) {
        _ if site.env.var(env::API_URL).is_some() => env::API_URL,
        Ok(Some(_)) => "config.toml",
        _ => env::TOKEN,
    });
    let token = remote.as_ref().and_then(|remote| match remote.credential {
        Credential::Explicit(_) => Some(env::TOKEN),
        Credential::Saved(_) => remote.credential.token(&remote.address).ok().map(|_| "saved"),
    });
    let (server, store) = (
        remote.as_ref().map(|remote| remote.address.to_string()),
        site.dirs.store_path().display().to_string(),
    );
    let report = json!({
        "name": site.profile.name(),
        "config": config.path.to_string_lossy(),
        "store": store,
        "server": server,
        "chosen_by": chosen_by,
        "token": token,
    });
    ui.show(format, &report, |_| {
        ui.fields(&[
            ("Profile", site.profile.name().to_owned()),
            ("Config", config.path.display().to_string()),
            ("Store", if server.is_none() { store.clone() } else { String::new() }),
            (
                "Server",
                server
                    .as_ref()
                    .zip(chosen_by)
                    .map(|(server, by)| format!("{server}, by {by}"))
                    .unwrap_or_default(),
            ),
            ("Token", server.as_ref().map_or("", |_| token.unwrap_or("none")).to_owned()),
        ])
    })
}

pub fn validate_address(
    address: &ServerAddress,
    allows_http: bool,
    is_to_save: bool,
    site: &AppContext,
) -> Result<()> {
    let other = site.profile.other();
    if is_to_save && address.is_default_for(other) {
        return Err(Error::usage(format!(
            "{address} is the address of the {} profile, and would be ignored if it were saved",
            other.name()
        ))
        .hint(format!("use {}, or set {}", other.program(), env::API_URL)));
    }
    login::require_secure_transport(address, allows_http, &site.env)
}

pub fn warn_if_env_overrides(address: &ServerAddress, site: &AppContext, ui: &Ui) {
    if login::address_from_env(&site.env)
        .is_ok_and(|other| other.is_some_and(|other| other != *address))
    {
        ui.warn(format!("{} names another server, and wins while it is set", env::API_URL));
    } else if site.env.var(env::TOKEN).is_some() {
        ui.warn(format!("{} is used in place of a saved token while it is set", env::TOKEN));
    }
}
