//! Implements `cyborgy serve`, which runs the server.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::Args;

use super::direct_store::resolve_database;
use crate::cli::Ui;
use crate::client::{AppContext, DatabaseLocation, SecretKey};
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::release_target::ReleaseTarget;
use crate::ops::accounts::users::LINK_LIFETIME_DAYS;
use crate::server::{Server, ServerSettings};
use crate::sys::env;

#[derive(Debug, Args)]
pub struct ServeArgs {
    /// The address and port to listen on [default: 127.0.0.1:7420, or 7421 for cyborgy-dev]
    #[arg(long, value_name = "ADDR", value_parser = parse_socket_address)]
    listen: Option<SocketAddr>,
    /// postgres://… or an SQLite file [default: $CYBORGY_DATABASE_URL, or else the embedded store]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// The address at which users reach it, such as that of a proxy
    #[arg(long, value_name = "URL")]
    public_url: Option<ServerAddress>,
    /// Serve TLS with this PEM certificate chain; SIGHUP reads it again
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Give each tunnel a subdomain of this [default: localhost, on a loopback server]
    #[arg(long, value_name = "DOMAIN")]
    tunnel_domain: Option<String>,
    /// Where other replicas reach this one, in plain HTTP, for its tunnels [default: its --listen]
    #[arg(
        long,
        value_name = "HOST:PORT",
        conflicts_with = "tls_cert",
        value_parser = parse_host_and_port
    )]
    advertise: Option<String>,
    /// Serve plain HTTP beyond this machine
    #[arg(long)]
    allow_http: bool,
    /// Stop advertising a release, so that workers return to their own binaries
    #[arg(long)]
    withdraw_release: bool,
}

/// Starts the server, prints how to reach it, and runs it until it stops.
pub async fn run(args: ServeArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let database = resolve_database(args.database, app)?;
    let release_target = ReleaseTarget::from_env(|name| app.env.var_string(name), app.profile)?;
    if release_target.is_some() && args.withdraw_release {
        let message =
            "the CYBORGY_CLI_ variables advertise a release, and `--withdraw-release` withdraws it";
        return Err(Error::usage(message).hint("leave out one of the two"));
    }
    let default_address = SocketAddr::from((Ipv4Addr::LOCALHOST, app.profile.default_port()));
    let is_embedded = database == DatabaseLocation::Sqlite(app.dirs.store_path());
    let settings = ServerSettings {
        listen: args.listen.unwrap_or(default_address),
        database: database.clone(),
        models_dir: app.dirs.models_dir(),
        secret_key: SecretKey(app.env.var_string(env::SECRET_KEY)),
        public_url: args.public_url,
        tls: args.tls_cert.zip(args.tls_key),
        allows_http: args.allow_http,
        tunnel_domain: args.tunnel_domain,
        replica_address: args.advertise,
        release_target,
        clears_release: args.withdraw_release,
        owners_machine: is_embedded.then(|| app.clone()),
        profile: app.profile,
    };
    let server = Server::open(settings).await?;

    // These lines go to stdout, because stderr is the server's log. The log must hold only JSON,
    // and no secret such as the sign-in link.
    ui.line(format!("Serving {database} at {}", server.address))?;
    if let Some(link) = &server.sign_in_link {
        ui.line(format!(
            "To sign in as its owner, open this link. It works once, within {LINK_LIFETIME_DAYS} \
             days:\n{link}"
        ))?;
    }
    if let Some(release_target) = &server.release_target {
        ui.line(format!("Advertising release {} to workers", release_target.release.version))?;
    } else if args.withdraw_release {
        ui.line("No release is advertised, so workers run their own binaries")?;
    }
    server.run().await
}

/// Resolves the value of `--listen`. If the host has several addresses, IPv4 is preferred.
fn parse_socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let expected = "write an address and a port, as in 127.0.0.1:7420";
    let addresses = text.to_socket_addrs().map_err(|_| expected)?;
    // `false` sorts before `true`, so the minimum is the first IPv4 address if there is one.
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or(expected)
}

/// Parses the value of `--advertise`. A leading `http://` and a trailing slash are removed.
fn parse_host_and_port(text: &str) -> Result<String, &'static str> {
    let address = text.trim_start_matches("http://").trim_end_matches('/');
    let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    if address.contains('/') || !has_port {
        return Err("write a host and a port, as in 10.0.0.2:7420");
    }
    Ok(address.to_owned())
}
