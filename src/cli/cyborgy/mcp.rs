//! `cyborgy mcp`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::agent_parser;
use crate::agent::Agent;
use crate::backend::Site;
use crate::cli::mcp::{self as server, ServeArgs};
use crate::cli::ui::{Format, Ui};
use crate::error::Result;
use crate::launch::{Project, Registration};
use crate::sys::{fs, lasting};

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
    format: Format,
}

pub async fn run(command: Command, site: &Site, ui: &Ui) -> Result<()> {
    let (args, installs) = match command {
        Command::Install(args) => (args, true),
        Command::Uninstall(args) => (args, false),
        Command::Serve(args) => return server::run(args, site).await,
    };
    let TargetArgs { target: agent, project_local, format } = args;
    agent.settle(&site.dirs).iter().for_each(|news| ui.warn(news));
    let registration = if project_local {
        Registration::for_project(site, agent, &Project::here(site, agent)?.root)?
    } else {
        Registration::for_user(site, agent)?
    };

    let changed = match (installs, project_local) {
        (true, true) => registration.install(Project::COMMAND)?,
        (true, false) => registration.install(fs::utf8(&lasting::path(&site.env)?)?)?,
        (false, _) => registration.uninstall()?,
    };
    let (title, path) = (agent.title, registration.path.display());
    ui.status(match (installs, changed) {
        (true, true) => format!("Registered the server for {title} in {path}."),
        (true, false) => format!("{path} already has the server."),
        (false, true) => format!("Removed the server from {path}."),
        (false, false) => format!("{path} does not have the server."),
    });
    if !installs && changed && !project_local && agent.native.needs_entry {
        ui.status(format!(
            "`cyborgy {}` needs that entry, and adds it again when you run it.",
            agent.name
        ));
    }
    ui.json(format, &json!({"name": agent.name, "path": path.to_string(), "changed": changed}))
}
