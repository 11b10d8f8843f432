//! `cyborgy`.

mod memory;
mod memory_import;
mod roles;
mod skills;
mod skills_edit;
mod skills_install;
mod workspace;
mod wrapper;

use std::ffi::OsString;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Command, Subcommand};

use super::{ENTRY_POINTS, Exit, Ui, mcp, parsed};
use crate::agent::{self, Agent, Args};
use crate::backend::Site;
use crate::error::{Error, Result};
use crate::model::name::Name;

/// Our options that may come before an agent's name. Each takes a value.
const LAUNCH_OPTIONS: [&str; 1] = ["--role"];

#[derive(Debug, Subcommand)]
#[command(defer = true)]
enum Commands {
    /// Store and search notes
    #[command(subcommand)]
    Memory(memory::Command),
    /// Install and edit skills
    #[command(subcommand)]
    Skills(skills::Command),
    /// Define roles, and assign one to this workspace
    #[command(subcommand)]
    Roles(roles::Command),
    /// Show or prepare what agents get in this folder
    #[command(subcommand)]
    Workspace(workspace::Command),
    /// Run the MCP server
    #[command(subcommand)]
    Mcp(McpCommand),
    /// Act as another entry point, where a link to this program is awkward
    RunAs {
        #[arg(value_parser = ENTRY_POINTS.map(|(program, profile)| program.name(profile)))]
        name: String,
        /// Its arguments
        args: Vec<OsString>,
    },
}

#[derive(Debug, Subcommand)]
#[command(defer = true)]
enum McpCommand {
    /// Serve MCP on stdin and stdout, as `cyborgy-mcp` does
    Serve(mcp::ServeArgs),
}

pub fn command() -> Command {
    let wrappers = agent::ALL.map(|agent| {
        Command::new(agent.name)
            .about(format!("Start {} with this workspace's memory, skills and role", agent.title))
            .arg(Arg::new("ARGS").num_args(0..).help("Passed on to the agent"))
    });
    let role = Arg::new("role")
        .long("role")
        .value_name("ROLE")
        .value_parser(clap::value_parser!(Name))
        .help("Use this role in place of the workspace's");
    Commands::augment_subcommands(Command::default().arg(role).subcommands(wrappers))
        .about("The same memory, skills and roles for every coding agent")
        .subcommand_required(true)
        .arg_required_else_help(true)
}

/// Takes away what follows an agent's name, so that clap never sees, drops or answers any of it.
pub fn split_off_agent_args(args: &mut Vec<OsString>) -> Vec<OsString> {
    let mut index = 1;
    while let Some(arg) = args.get(index).map(|arg| arg.to_string_lossy()) {
        if agent::named(&arg).is_some() {
            return args.split_off(index + 1);
        }
        if !arg.starts_with('-') {
            break;
        }
        index += if LAUNCH_OPTIONS.contains(&&*arg) { 2 } else { 1 };
    }
    Vec::new()
}

pub async fn run(
    matches: &ArgMatches,
    agent_args: Vec<OsString>,
    site: &Site,
    ui: &Ui,
) -> Result<Exit> {
    if let Some(agent) = matches.subcommand_name().and_then(agent::named) {
        return wrapper::run(agent, Args(agent_args), site).await;
    }
    match parsed(matches)? {
        Commands::Memory(command) => memory::run(command, site, ui).await?,
        Commands::Skills(command) => skills::run(command, site, ui).await?,
        Commands::Roles(command) => roles::run(command, site, ui).await?,
        Commands::Workspace(command) => workspace::run(command, site, ui).await?,
        Commands::Mcp(McpCommand::Serve(args)) => return mcp::run(args, site).await,
        Commands::RunAs { name, .. } => {
            return Err(Error::usage("`run-as` has to come first")
                .hint(format!("run `cyborgy run-as {name} …`")));
        }
    }
    Ok(Exit::SUCCESS)
}

fn agent_parser() -> impl TypedValueParser<Value = &'static Agent> {
    PossibleValuesParser::new(agent::ALL.map(|agent| agent.name))
        .try_map(|name| agent::named(&name).ok_or("no such agent"))
}

fn comma_separated(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
