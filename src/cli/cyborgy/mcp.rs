//! `cyborgy mcp`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::agent_parser;
use crate::agent::Agent;
use crate::backend::AppContext;
use crate::cli::mcp::{self as server, ServeArgs};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::launch::{McpRegistration, ProjectInstaller};
use crate::sys::{fs, stable_path};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Register the server in an agent's config, so that it has our tools without a wrapper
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

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    let (args, installs) = match command {
        Command::Install(args) => (args, true),
        Command::Uninstall(args) => (args, false),
        Command::Serve(args) => return server::run(args, site).await,
    };
    let TargetArgs { target: agent, project_local, format } = args;
    agent.sync_home(&site.dirs).iter().for_each(|news| ui.warn(news));
    let registration = if project_local {
        McpRegistration::for_project(
            site,
            agent,
            &ProjectInstaller::for_current_dir(site, agent)?.root,
        )?
    } else {
        McpRegistration::for_user(site, agent)?
    };

    let changed = match (installs, project_local) {
        (true, true) => registration.install(ProjectInstaller::PORTABLE_COMMAND)?,
        (true, false) => {
            registration.install(fs::path_to_str(&stable_path::find_executable(&site.env)?)?)?
        }
        (false, _) => registration.uninstall()?,
    };
    let (title, path) = (agent.display_name, registration.config_path.display());
    ui.status(match (installs, changed) {
        (true, true) => format!("Registered the server for {title} in {path}."),
        (true, false) => format!("{path} already has the server."),
        (false, true) => format!("Removed the server from {path}."),
        (false, false) => format!("{path} does not have the server."),
    });
    if !installs && changed && !project_local && agent.native_config.needs_registration {
        ui.status(format!(
            "`cyborgy {}` needs that entry, and adds it again when you run it.",
            agent.name
        ));
    }
    ui.json_if_requested(
        format,
        &json!({"name": agent.name, "path": path.to_string(), "changed": changed}),
    )
}
