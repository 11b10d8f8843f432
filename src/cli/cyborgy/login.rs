//! `cyborgy login`, `logout` and `whoami`.

use std::io::{self, IsTerminal};

use clap::Args;
use serde_json::json;

use super::config::{check, warn_of_variables};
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
    let authorization =
        device_flow::begin(&remote, &name).await.map_err(|error| match error.kind {
            Kind::Unavailable
                if address == built_in && saved.is_none() && in_variable.is_none() =>
            {
                Error::not_found(format!(
                    "there is no server at {address}, and on your own you need none: local use \
                     needs no login"
                ))
                .hint("for a team's server, run `cyborgy login URL`; to start one, `cyborgy serve`")
            }
            Kind::Unavailable => error
                .hint("check the address; `cyborgy logout --force` returns to the embedded store"),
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
        ui.aside(
            "Copy that to the server? Notes stay private to you; skills, roles and cybos become \
             the team's. [y/N] ",
        );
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
                    .map(|id| format!("{id} ({})", principal.grant.rights()))
                    .unwrap_or_default(),
            ),
        ])
    })
}
