//! `cyborgy users`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::direct_store::DirectStoreArgs;
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::address::ServerAddress;
use crate::model::name::Name;
use crate::ops::accounts::users::{
    InviteUser, LINK_LIFETIME_DAYS, ListUsers, PasswordLink, RemoveUser, ResetUser, UserStatus,
};

#[derive(Debug, Args)]
pub struct UsersArgs {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    direct: DirectStoreArgs,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Add a user, and print the link at which they choose a password
    Invite {
        /// Their name here
        name: Name,
        /// Let them manage users too
        #[arg(long)]
        owner: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List the users
    List(OutputFormat),
    /// End a user's password and tokens, and print a link at which they choose a new password
    Reset {
        /// The user
        name: Name,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Revoke a user's password and tokens; what they have shared stays
    Remove {
        /// The user
        name: Name,
        /// Make their shared notes private too
        #[arg(long)]
        unshare: bool,
    },
}

pub async fn run(args: UsersArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let site = &args.direct.context_for_existing_store(site)?;
    let show_link = |name: &Name, link: PasswordLink, format| {
        let server = site.backend.remote().map(|remote| remote.address.to_string()).or(link.server);
        let url = server.unwrap_or_else(|| ServerAddress::default_for(site.profile).to_string())
            + &link.path;
        ui.status(format!(
            "Give this link to {name} alone. It works once, within {LINK_LIFETIME_DAYS} days."
        ));
        ui.show(format, &json!({"name": name, "link": url}), |_| ui.line(&url))
    };
    match args.command {
        Command::Invite { name, owner, format } => show_link(
            &name,
            site.call(InviteUser { name: name.clone(), is_owner: owner }).await?,
            format,
        ),
        Command::Reset { name, format } => {
            let link = site.call(ResetUser { name: name.clone() }).await?;
            ui.status(format!("The password and all tokens of {name} have ended, so their workers need a new login."));
            show_link(&name, link, format)
        }
        Command::List(format) => ui.show(format, &site.call(ListUsers).await?, |users| {
            let rows = users.iter().map(|user| {
                let status = match user.status {
                    UserStatus::Invited => "no password yet",
                    UserStatus::Active => "active",
                    UserStatus::Removed => "removed",
                };
                [&*user.name, if user.is_owner { "owner" } else { "member" }, status]
                    .map(str::to_owned)
            });
            ui.table(["NAME", "KIND", "STATUS"], rows, "")
        }),
        Command::Remove { name, unshare } => {
            site.call(RemoveUser { name: name.clone(), unshare }).await?;
            let notes =
                if unshare { "are private again" } else { "stay shared; `--unshare` ends that" };
            ui.status(format!(
                "Removed {name}, whose password and tokens no longer work. Shared notes {notes}."
            ));
            Ok(())
        }
    }
}
