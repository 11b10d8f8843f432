//! `cyborgy login`, `logout` and `whoami`.

use std::io::{self, IsTerminal};

use clap::Args;
use serde_json::json;

use super::config::{validate_address, warn_if_env_overrides};
use super::dump;
use crate::backend::login::{self, Credential, TokenStore};
use crate::backend::{AppContext, Backend, DatabaseLocation, RemoteBackend, device_flow};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;
use crate::ops::accounts::tokens::{LogOut, WhoAmI};
use crate::ops::dump::CountRecords;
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

pub async fn login(args: LoginArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let (built_in, saved) = (
        ServerAddress::default_for(site.profile),
        login::saved_address(&Config::read(&site.dirs)?, site.profile)?,
    );
    let in_variable = login::address_from_env(&site.env)?;
    let typed = args.url.as_deref().map(str::parse).transpose()?;
    let address = typed
        .or(in_variable.clone())
        .or(saved.clone().map(|(address, _)| address))
        .unwrap_or(built_in.clone());
    let allows_http = args.allow_http || saved == Some((address.clone(), true));
    // An address that came from the variable keeps coming from there.
    let is_to_save = args.url.is_some() || in_variable.is_none();
    validate_address(&address, allows_http, is_to_save, site)?;

    let with = |credential| RemoteBackend::new(address.clone(), credential, &site.dirs);
    let remote = with(Credential::Saved(TokenStore::new(&site.dirs)));
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let authorization =
        device_flow::request_authorization(&remote, &name).await.map_err(|error| {
            match error.kind {
            ErrorKind::Unavailable
                if address == built_in && saved.is_none() && in_variable.is_none() =>
            {
                Error::not_found(format!(
                    "there is no server at {address}, and on your own you need none: local use \
                     needs no login"
                ))
                .hint("for a team's server, run `cyborgy login URL`; to start one, `cyborgy serve`")
            }
            ErrorKind::Unavailable => error
                .hint("check the address; `cyborgy logout --force` returns to the embedded store"),
            _ => error,
        }
        })?;
    ui.status(format!(
        "Open {}\nand approve the code {}. Waiting…",
        authorization.verification_uri_complete, authorization.user_code
    ));
    let token = device_flow::poll_for_token(&remote, &authorization).await?;

    let (tokens, site_with) =
        (TokenStore::new(&site.dirs), |remote| site.with_backend(Backend::Remote(remote)));
    let earlier = tokens.get(&address)?;
    tokens.set(&address, Some(token))?;
    if is_to_save {
        Config::save_server(&site.dirs, Some((&address, allows_http)))?;
    }
    if let Some(earlier) = earlier {
        // It may be the very reason for this login that the server no longer knows it.
        let _ = site_with(with(Credential::Explicit(earlier))).call(LogOut).await;
    }
    let server = site_with(remote);
    ui.status(format!("Logged in to {address} as {}.", server.call(WhoAmI).await?.user));
    warn_if_env_overrides(&address, site, ui);
    if args.no_copy { Ok(()) } else { offer_copy(args.copy, &server, ui).await }
}

async fn offer_copy(is_agreed: bool, server: &AppContext, ui: &Ui) -> Result<()> {
    if !server.dirs.store_path().exists() {
        return Ok(());
    }
    let local = server.with_backend(Backend::local(
        DatabaseLocation::Sqlite(server.dirs.store_path()),
        &server.env,
    ));
    let held = local.call(CountRecords).await?;
    if held.is_empty() {
        return Ok(());
    }
    ui.status(format!(
        "The embedded store, which is not used while you are logged in, holds {}.",
        dump::format_counts(&held)
    ));
    let asks = || {
        ui.write_stderr(
            "Copy that to the server? Notes stay private to you; skills, roles and cybos become \
             the team's. [y/N] ",
        );
        let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
        ["y", "yes"].contains(&&*answer.trim().to_lowercase())
    };
    if is_agreed || (io::stdin().is_terminal() && asks()) {
        return dump::copy_personal_data(&local, server, ui).await;
    }
    ui.status("To copy it later, run `cyborgy export --direct | cyborgy import -`.");
    Ok(())
}

pub async fn logout(args: LogoutArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let saved =
        login::saved_address(&Config::read(&site.dirs)?, site.profile)?.map(|(address, _)| address);
    let Some(address) = login::address_from_env(&site.env)?.or(saved.clone()) else {
        ui.status("You are not logged in, and the embedded store is in use.");
        return Ok(());
    };
    let (tokens, remote) = (
        TokenStore::new(&site.dirs),
        RemoteBackend::new(
            address.clone(),
            Credential::Saved(TokenStore::new(&site.dirs)),
            &site.dirs,
        ),
    );
    remote.clear_cache()?;
    match site.with_backend(Backend::Remote(remote)).call(LogOut).await {
        Ok(()) => ui.status(format!("Logged out of {address}, and revoked the token.")),
        Err(error) if error.kind == ErrorKind::Unauthenticated => {
            ui.status(format!("There was no saved token for {address} left to revoke."))
        }
        Err(error) if args.force => {
            ui.warn(format!("the token is forgotten, but still valid: {}", error.message))
        }
        Err(error) => {
            return Err(error.with_context("the token is not revoked").hint(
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

pub async fn whoami(format: OutputFormat, site: &AppContext, ui: &Ui) -> Result<()> {
    let (principal, server) =
        (site.call(WhoAmI).await?, site.backend.remote().map(|remote| remote.address.to_string()));
    let report = json!({
        "name": principal.user,
        "is_owner": principal.is_owner,
        "server": server,
        "token": principal.token,
        "grant": principal.grant,
    });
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
                    .map(|id| format!("{id} ({})", principal.grant.describe_rights()))
                    .unwrap_or_default(),
            ),
        ])
    })
}
