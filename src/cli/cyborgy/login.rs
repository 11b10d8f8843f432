//! `cyborgy login`, `logout`, `whoami` and `config`.

use std::io::{self, IsTerminal};

use clap::{Args, Subcommand};
use serde_json::json;

use super::dump;
use crate::backend::login::{self, Credential, Tokens};
use crate::backend::{Backend, Database, Remote, Site, device_flow};
use crate::cli::ui::{Format, Ui};
use crate::error::{Error, Kind, Result};
use crate::model::address::Address;
use crate::ops::accounts::tokens::{LogOut, WhoAmI};
use crate::ops::dump::Count;
use crate::sys::config::Config;
use crate::sys::env;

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

#[derive(Debug, Subcommand)]
pub enum ConfigCommand {
    /// Show which store or server is in use, and why
    Show(Format),
    /// Use this server from now on; `logout` returns to the embedded store
    SetUrl {
        /// The server
        url: String,
        /// Accept plain HTTP to another machine
        #[arg(long)]
        allow_http: bool,
    },
}

pub async fn login(args: LoginArgs, site: &Site, ui: &Ui) -> Result<()> {
    let (built_in, saved) = (
        Address::built_in(site.profile),
        login::saved_address(&Config::read(&site.dirs)?, site.profile)?,
    );
    let in_variable = login::address_in_variable(&site.env)?;
    let typed = args.url.as_deref().map(str::parse).transpose()?;
    let address = typed
        .or(in_variable.clone())
        .or(saved.clone().map(|(address, _)| address))
        .unwrap_or(built_in.clone());
    let allows_http = args.allow_http || saved == Some((address.clone(), true));
    // An address that came from the variable keeps coming from there.
    let is_to_save = args.url.is_some() || in_variable.is_none();
    check(&address, allows_http, is_to_save, site)?;

    let with = |credential| Remote::new(address.clone(), credential, &site.dirs);
    let remote = with(Credential::Saved(Tokens::of(&site.dirs)));
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let authorization = device_flow::begin(&remote, &name).await.map_err(|error| match error.kind {
        Kind::Unavailable if address == built_in && saved.is_none() && in_variable.is_none() => Error::not_found(format!("there is no server at {address}, and on your own you need none: local use needs no login"))
            .hint("for a team's server, run `cyborgy login URL`; to start one, `cyborgy serve`"),
        Kind::Unavailable => error.hint("check the address; `cyborgy logout --force` returns to the embedded store"),
        _ => error,
    })?;
    ui.status(format!(
        "Open {}\nand approve the code {}. Waiting…",
        authorization.verification_uri_complete, authorization.user_code
    ));
    let token = device_flow::finish(&remote, &authorization).await?;

    let (tokens, site_with) =
        (Tokens::of(&site.dirs), |remote| site.with_backend(Backend::Remote(remote)));
    let earlier = tokens.get(&address)?;
    tokens.set(&address, Some(token))?;
    if is_to_save {
        Config::save_server(&site.dirs, Some((&address, allows_http)))?;
    }
    if let Some(earlier) = earlier {
        // It may be the very reason for this login that the server no longer knows it.
        let _ = site_with(with(Credential::Given(earlier))).call(LogOut).await;
    }
    let server = site_with(remote);
    ui.status(format!("Logged in to {address} as {}.", server.call(WhoAmI).await?.user));
    warn_of_variables(&address, site, ui);
    if args.no_copy { Ok(()) } else { offer_copy(args.copy, &server, ui).await }
}

async fn offer_copy(is_agreed: bool, server: &Site, ui: &Ui) -> Result<()> {
    if !server.dirs.store().exists() {
        return Ok(());
    }
    let local =
        server.with_backend(Backend::direct(Database::Sqlite(server.dirs.store()), &server.env));
    let held = local.call(Count).await?;
    if held.is_empty() {
        return Ok(());
    }
    ui.status(format!(
        "The embedded store, which is not used while you are logged in, holds {}.",
        dump::counted(&held)
    ));
    let asks = || {
        ui.aside("Copy that to the server? Notes stay private to you; skills, roles and cybos become the team's. [y/N] ");
        let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
        ["y", "yes"].contains(&&*answer.trim().to_lowercase())
    };
    if is_agreed || (io::stdin().is_terminal() && asks()) {
        return dump::copy(&local, server, ui).await;
    }
    ui.status("To copy it later, run `cyborgy export --direct | cyborgy import -`.");
    Ok(())
}

pub async fn logout(args: LogoutArgs, site: &Site, ui: &Ui) -> Result<()> {
    let saved =
        login::saved_address(&Config::read(&site.dirs)?, site.profile)?.map(|(address, _)| address);
    let Some(address) = login::address_in_variable(&site.env)?.or(saved.clone()) else {
        ui.status("You are not logged in, and the embedded store is in use.");
        return Ok(());
    };
    let (tokens, remote) = (
        Tokens::of(&site.dirs),
        Remote::new(address.clone(), Credential::Saved(Tokens::of(&site.dirs)), &site.dirs),
    );
    remote.forget_answers()?;
    match site.with_backend(Backend::Remote(remote)).call(LogOut).await {
        Ok(()) => ui.status(format!("Logged out of {address}, and revoked the token.")),
        Err(error) if error.kind == Kind::Unauthenticated => {
            ui.status(format!("There was no saved token for {address} left to revoke."))
        }
        Err(error) if args.force => {
            ui.warn(format!("the token is forgotten, but still valid: {}", error.message))
        }
        Err(error) => {
            return Err(error.within("the token is not revoked").hint(
                "try again, or add `--force` and later run `cyborgy tokens revoke` elsewhere",
            ));
        }
    }
    tokens.set(&address, None)?;
    if saved == Some(address) {
        Config::save_server(&site.dirs, None)?;
    }
    match [env::API_URL, env::TOKEN].into_iter().find(|name| site.env.var(name).is_some()) {
        Some(name) => ui.warn(format!("{name} is set, so commands still go to a server")),
        None => ui.status("The embedded store is in use again."),
    }
    Ok(())
}

pub async fn whoami(format: Format, site: &Site, ui: &Ui) -> Result<()> {
    let (principal, server) =
        (site.call(WhoAmI).await?, site.backend.remote().map(|remote| remote.address.to_string()));
    let report = json!({"name": principal.user, "is_owner": principal.is_owner, "server": server, "token": principal.token, "grant": principal.grant});
    ui.show(format, &report, |_| {
        ui.fields(&[
            (
                "User",
                format!(
                    "{} ({})",
                    principal.user,
                    if principal.is_owner { "owner" } else { "member" }
                ),
            ),
            (
                "Server",
                server
                    .clone()
                    .unwrap_or_else(|| "none: the embedded store needs no login".to_owned()),
            ),
            (
                "Token",
                principal
                    .token
                    .as_ref()
                    .map(|id| format!("{id} ({})", principal.grant.rights()))
                    .unwrap_or_default(),
            ),
        ])
    })
}

pub fn config(command: ConfigCommand, site: &Site, ui: &Ui) -> Result<()> {
    let format = match command {
        ConfigCommand::Show(format) => format,
        ConfigCommand::SetUrl { url, allow_http } => {
            let address = url.parse()?;
            check(&address, allow_http, true, site)?;
            Config::save_server(&site.dirs, Some((&address, allow_http)))?;
            let next = if Tokens::of(&site.dirs).get(&address)?.is_some() {
                ""
            } else {
                " Run `cyborgy login`, or set CYBORGY_TOKEN."
            };
            ui.status(format!("Commands now go to {address}.{next}"));
            warn_of_variables(&address, site, ui);
            return Ok(());
        }
    };
    let (config, remote) =
        (Config::read(&site.dirs)?, login::chosen_server(&site.env, &site.dirs, site.profile)?);
    let chosen_by = remote.as_ref().map(|_| match login::saved_address(&config, site.profile) {
        _ if site.env.var(env::API_URL).is_some() => env::API_URL,
        Ok(Some(_)) => "config.toml",
        _ => env::TOKEN,
    });
    let token = remote.as_ref().and_then(|remote| match remote.credential {
        Credential::Given(_) => Some(env::TOKEN),
        Credential::Saved(_) => remote.credential.token(&remote.address).ok().map(|_| "saved"),
    });
    let (server, store) = (
        remote.as_ref().map(|remote| remote.address.to_string()),
        site.dirs.store().display().to_string(),
    );
    let report = json!({"name": site.profile.name(), "config": config.path.to_string_lossy(), "store": store, "server": server, "chosen_by": chosen_by, "token": token});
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

fn check(address: &Address, allows_http: bool, is_to_save: bool, site: &Site) -> Result<()> {
    let other = site.profile.other();
    if is_to_save && address.is_built_in(other) {
        return Err(Error::usage(format!(
            "{address} is the address of the {} profile, and would be ignored if it were saved",
            other.name()
        ))
        .hint(format!("use {}, or set {}", other.program(), env::API_URL)));
    }
    login::require_safe(address, allows_http, &site.env)
}

fn warn_of_variables(address: &Address, site: &Site, ui: &Ui) {
    if login::address_in_variable(&site.env)
        .is_ok_and(|other| other.is_some_and(|other| other != *address))
    {
        ui.warn(format!("{} names another server, and wins while it is set", env::API_URL));
    } else if site.env.var(env::TOKEN).is_some() {
        ui.warn(format!("{} is used in place of a saved token while it is set", env::TOKEN));
    }
}
