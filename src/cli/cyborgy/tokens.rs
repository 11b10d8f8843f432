//! `cyborgy tokens`.

use clap::{Args, Subcommand};

use super::direct_store::DirectStoreArgs;
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::access::TokenGrant;
use crate::model::name::Name;
use crate::model::workspace;
use crate::ops::accounts::tokens::{CreateToken, ListTokens, RevokeToken};

#[derive(Debug, Args)]
pub struct TokensArgs {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    direct: DirectStoreArgs,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Print a new token of yours, for CYBORGY_TOKEN
    Create {
        /// What it is for
        name: Name,
        /// Limit it to the workspace with this id or Git address; `.` is this one
        #[arg(long, value_name = "ID")]
        workspace: Option<String>,
        /// Limit it to this role
        #[arg(long)]
        role: Option<Name>,
        /// Let it manage tokens, sharing and, for an owner, users
        #[arg(long, conflicts_with_all = ["workspace", "role"])]
        full: bool,
        /// Have it expire after this many days
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=3650))]
        days: Option<u32>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List your tokens, logins and browser sessions
    List(OutputFormat),
    /// End one of them, at once and everywhere
    Revoke {
        /// Its name or id
        token: String,
    },
}

pub async fn run(args: TokensArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let site = &args.direct.context_for_existing_store(site)?;
    match args.command {
        Command::Create { name, workspace, role, full, days, format } => {
            let workspace = match workspace.as_deref() {
                Some(".") => Some(site.client()?.caller.workspace.id),
                Some(path) if path.starts_with(['.', '/']) => {
                    return Err(Error::usage(format!("{path} is a folder, not a workspace's id"))
                        .hint("run this there, with `--workspace .`"));
                }
                named => named.map(workspace::normalize_id),
            };
            let grant = TokenGrant { is_full: full, workspace, role, session: None };
            let new = site.call(CreateToken { name, grant: grant.clone(), days }).await?;
            ui.status(format!(
                "Created the token {} ({}). It is shown only this once.",
                new.name,
                grant.describe_rights()
            ));
            ui.show(format, &new, |new| ui.line(&new.token))
        }
        Command::List(format) => ui.show(format, &site.call(ListTokens).await?, |tokens| {
            let rows = tokens.iter().map(|token| {
                let [created, expires] = [Some(token.created_at), token.expires_at].map(|time| {
                    time.map_or("never".to_owned(), |time| time.strftime("%F").to_string())
                });
                [
                    token.id.clone(),
                    token.name.clone(),
                    token.kind.name().to_owned(),
                    created,
                    expires,
                    token.grant.describe_rights(),
                ]
            });
            ui.table(
                ["ID", "NAME", "KIND", "CREATED", "EXPIRES", "RIGHTS"],
                rows,
                "No tokens. Make one with `cyborgy tokens create NAME`.",
            )
        }),
        Command::Revoke { token } => {
            let revoked = site.call(RevokeToken { token }).await?;
            ui.status(format!("Revoked {} ({}).", revoked.name, revoked.id));
            Ok(())
        }
    }
}
