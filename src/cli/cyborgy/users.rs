//! Implements `cyborgy users`, with which an owner manages a server's users, and any user changes
//! their own password.

use std::io::{self, IsTerminal};
use std::path::Path;

use clap::{Args, Subcommand};
use serde_json::json;

use super::direct_store::DirectStoreArgs;
use crate::cli::stdin;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::address::ServerAddress;
use crate::model::limits;
use crate::model::name::Name;
use crate::ops::accounts::auth::ChangePassword;
use crate::ops::accounts::users::{
    InviteUser, LINK_LIFETIME_DAYS, ListUsers, PasswordLink, RemoveUser, ResetUser, User,
    UserStatus,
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
    /// Change your own password; stdin can have the old and the new one, a line each
    Password,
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

/// Runs a subcommand of `cyborgy users`.
pub async fn run(args: UsersArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let app = &args.direct.context_for_existing_store(app)?;
    match args.command {
        Command::Invite { name, owner, format } => {
            let link = app.call(InviteUser { name: name.clone(), is_owner: owner }).await?;
            print_password_link(&name, link, format, app, ui)
        }
        Command::Reset { name, format } => {
            let link = app.call(ResetUser { name: name.clone(), refuses_removed: false }).await?;
            ui.status(format!(
                "The password and all tokens of {name} have ended, so their workers need a new \
                 login."
            ));
            print_password_link(&name, link, format, app, ui)
        }
        Command::Password => {
            app.call(read_passwords(ui)?).await?;
            ui.status(
                "Changed your password. Your browsers are signed out, and tokens keep working.",
            );
            Ok(())
        }
        Command::List(format) => {
            let users = app.call(ListUsers).await?;
            ui.show(format, &users, |users| print_table(users, ui))
        }
        Command::Remove { name, unshare } => {
            app.call(RemoveUser { name: name.clone(), unshare }).await?;
            let notes_status =
                if unshare { "are private again" } else { "stay shared; `--unshare` ends that" };
            ui.status(format!(
                "Removed {name}, whose password and tokens no longer work. Shared notes \
                 {notes_status}."
            ));
            Ok(())
        }
    }
}

fn read_passwords(ui: &Ui) -> Result<ChangePassword> {
    if !io::stdin().is_terminal() {
        let input = stdin::read_text(ui, limits::PROMPT_BYTES)?;
        let [old_password, new_password] = input.lines().collect::<Vec<_>>()[..] else {
            return Err(Error::usage("stdin does not have two lines")
                .hint("give the current password on the first, and the new one on the second"));
        };
        return Ok(ChangePassword {
            old_password: old_password.into(),
            new_password: new_password.into(),
        });
    }
    let ask =
        |prompt| rpassword::prompt_password(prompt).io_context("read", Path::new("the terminal"));
    let old_password = ask("Current password: ")?;
    let new_password = ask("New password: ")?;
    if ask("New password again: ")? != new_password {
        return Err(Error::invalid("the two new passwords differ").hint("try again"));
    }
    Ok(ChangePassword { old_password, new_password })
}

/// Prints the full URL at which the user `name` can choose a password.
///
/// The URL starts with the address of the server that this command is connected to. If the store
/// was opened directly, it starts with the address that the server last started with, or else with
/// the profile's default address.
fn print_password_link(
    name: &Name,
    link: PasswordLink,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let server = match app.backend.remote() {
        Some(remote) => remote.address.to_string(),
        None => link.server.unwrap_or_else(|| {
            ui.warn(
                "this link is for a store on which no server has run yet; for your team's server, \
                 first run `cyborgy login URL`",
            );
            ServerAddress::default_for(app.profile).to_string()
        }),
    };
    let url = format!("{server}{}", link.path);
    ui.status(format!(
        "Give this link to {name} alone. It works once, within {LINK_LIFETIME_DAYS} days."
    ));
    ui.show(format, &json!({"name": name, "link": url}), |_| ui.line(&url))
}

fn print_table(users: &[User], ui: &Ui) -> Result<()> {
    let rows = users.iter().map(|user| {
        let kind = if user.is_owner { "owner" } else { "member" };
        let status = match user.status {
            UserStatus::Invited => "no password yet",
            UserStatus::Active => "active",
            UserStatus::Removed => "removed",
        };
        [user.name.as_str(), kind, status].map(str::to_owned)
    });
    ui.table(["NAME", "KIND", "STATUS"], rows, "")
}
