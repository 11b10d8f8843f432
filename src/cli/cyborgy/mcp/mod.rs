//! Implements `cyborgy mcp`, which manages third-party MCP servers, and runs Cyborgy's own or
//! registers it in an agent's config.

mod check;
mod import;
mod servers;

use clap::{Args, Subcommand};
use serde_json::json;

pub use self::check::{check_servers, initialize};
pub use self::import::{FoundServer, find_user_servers};
pub use self::servers::describe_origin;
use super::agent_parser;
use crate::agent::Agent;
use crate::cli::Exit;
use crate::cli::mcp::{self as server, ServeArgs};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::launch::{McpRegistration, ProjectInstaller};
use crate::sys::{fs, stable_path};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Give a third-party MCP server to every agent
    Add(servers::AddArgs),
    /// List the third-party servers that agents get here
    List(OutputFormat),
    /// Undo `add`
    Remove(servers::RemoveArgs),
    /// Add the servers that your agents, or a config file, have
    Import(import::ImportArgs),
    /// Register Cyborgy's own server in an agent's config, so that it has our tools without a wrapper
    Install(TargetArgs),
    /// Undo `install`
    Uninstall(TargetArgs),
    /// Serve MCP on stdin and stdout, as `cyborgy-mcp` does
    Serve(ServeArgs),
}

#[derive(Debug, Args)]
pub struct TargetArgs {
    /// The agent
    #[arg(long, value_name = "AGENT", value_parser = agent_parser(), default_value = "claude")]
    target: &'static Agent,
    /// Use this project's config, which you can commit, in place of your own
    #[arg(long)]
    project_local: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// Runs a subcommand of `cyborgy mcp`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<Exit> {
    match command {
        Command::Add(args) => servers::add(args, app, ui).await?,
        Command::List(format) => servers::list(format, app, ui).await?,
        Command::Remove(args) => servers::remove(args, app, ui).await?,
        Command::Import(args) => import::run(args, app, ui).await?,
        Command::Install(args) => install(&args, app, ui)?,
        Command::Uninstall(args) => uninstall(&args, app, ui)?,
        Command::Serve(args) => return server::run(args, app).await,
    }
    Ok(Exit::SUCCESS)
}

/// Adds the MCP server to the agent's config.
fn install(args: &TargetArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let registration = sync_home_and_find_registration(args, app, ui)?;
    // A project's config may be committed, so it must not hold a path on this machine.
    let changed = if args.project_local {
        registration.install(ProjectInstaller::PORTABLE_COMMAND)?
    } else {
        let executable = stable_path::find_stable_path(&app.env)?;
        registration.install(fs::path_to_str(&executable)?)?
    };

    let path = registration.config_path.display();
    if changed {
        ui.status(format!("Registered the server for {} in {path}.", args.target.display_name));
    } else {
        ui.status(format!("{path} already has the server."));
    }
    print_json_if_requested(args, &registration, changed, ui)
}

/// Removes the MCP server from the agent's config.
fn uninstall(args: &TargetArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let agent = args.target;
    let registration = sync_home_and_find_registration(args, app, ui)?;
    registration.uninstall_other_servers(|_| true)?;
    let changed = registration.uninstall()?;

    let path = registration.config_path.display();
    if changed {
        ui.status(format!("Removed the server from {path}."));
    } else {
        ui.status(format!("{path} does not have the server."));
    }
    if changed && !args.project_local && agent.native_config.needs_registration {
        ui.status(format!(
            "`cyborgy {}` needs that entry, and adds it again when you run it.",
            agent.name
        ));
    }
    print_json_if_requested(args, &registration, changed, ui)
}

/// Brings the agent's own files up to date, and returns the registration in either the project's
/// config or the user's config.
fn sync_home_and_find_registration<'a>(
    args: &TargetArgs,
    app: &'a AppContext,
    ui: &Ui,
) -> Result<McpRegistration<'a>> {
    let agent = args.target;
    for warning in agent.sync_home(&app.dirs) {
        ui.warn(warning);
    }
    if args.project_local {
        let project = ProjectInstaller::for_current_dir(app, agent)?;
        McpRegistration::for_project(app, agent, &project.root)
    } else {
        McpRegistration::for_user(app, agent)
    }
}

fn print_json_if_requested(
    args: &TargetArgs,
    registration: &McpRegistration<'_>,
    changed: bool,
    ui: &Ui,
) -> Result<()> {
    let report = json!({
        "name": args.target.name,
        "path": registration.config_path.display().to_string(),
        "changed": changed,
    });
    ui.json_if_requested(args.format, &report)
}
