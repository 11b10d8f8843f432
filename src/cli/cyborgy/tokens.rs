//! Implements `cyborgy tokens`, which creates, lists and revokes the user's access tokens.

use clap::{Args, Subcommand};

use super::direct_store::DirectStoreArgs;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::access::TokenGrant;
use crate::model::name::Name;
use crate::model::workspace_id;
use crate::ops::accounts::tokens::{CreateToken, ListTokens, RevokeToken, Token};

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

/// Runs a subcommand of `cyborgy tokens`.
pub async fn run(args: TokensArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let app = &args.direct.context_for_existing_store(app)?;
    match args.command {
        Command::Create { name, workspace, role, full, days, format } => {
            let workspace = match workspace {
                Some(argument) => Some(resolve_workspace_id(&argument, app)?),
                None => None,
            };
            let grant = TokenGrant { is_full: full, workspace, role };
            let created = app.call(CreateToken { name, grant: grant.clone(), days }).await?;
            ui.status(format!(
                "Created the token {} ({}). It is shown only this once.",
                created.name,
                grant.describe_rights()
            ));
            ui.show(format, &created, |created| ui.line(&created.token))
        }
        Command::List(format) => {
            let tokens = app.call(ListTokens).await?;
            ui.show(format, &tokens, |tokens| print_table(tokens, ui))
        }
        Command::Revoke { token } => {
            let revoked = app.call(RevokeToken { token }).await?;
            ui.status(format!("Revoked {} ({}).", revoked.name, revoked.id));
            Ok(())
        }
    }
}

/// Converts the value of `--workspace` to a workspace id. A `.` stands for the current workspace,
/// and any other path is refused.
fn resolve_workspace_id(argument: &str, app: &AppContext) -> Result<String> {
    if argument == "." {
        return Ok(app.client()?.caller.workspace.id);
    }
    if argument.starts_with(['.', '/']) {
        return Err(Error::usage(format!("{argument} is a folder, not a workspace's id"))
            .hint("run this there, with `--workspace .`"));
    }
    Ok(workspace_id::normalize_id(argument))
}

fn print_table(tokens: &[Token], ui: &Ui) -> Result<()> {
    let rows = tokens.iter().map(|token| {
        let created = token.created_at.strftime("%F").to_string();
        let expires = match token.expires_at {
            Some(time) => time.strftime("%F").to_string(),
            None => "never".to_owned(),
        };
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
}
