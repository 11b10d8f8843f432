//! `cyborgy`.

mod apis;
mod completions;
mod config;
mod cybo;
mod direct_store;
mod doctor;
mod dump;
mod files;
mod login;
mod mcp;
mod memory;
mod models;
mod project_files;
mod roles;
mod self_cmd;
mod serve;
mod sessions;
mod skills;
mod tokens;
mod tunnel;
mod usage;
mod users;
mod worker;
mod workspace;
mod wrapper;

use std::ffi::OsString;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Command, Subcommand};

use super::ui::OutputFormat;
use super::{ENTRY_POINTS, Exit, Ui, parse_matches};
use crate::agent::{self, Agent, AgentArgs, Prober};
use crate::backend::AppContext;
use crate::error::{Error, Result};
use crate::model::duration;
use crate::model::name::Name;

/// Our options that may come before an agent's name. Each takes a value.
const LAUNCH_OPTIONS: [&str; 2] = ["--role", "--cybo"];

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
    /// Keep cybos in the store, and spawn them on a worker
    #[command(subcommand)]
    Cybo(cybo::Command),
    /// Run agents on your workers, and follow and steer them
    #[command(subcommand)]
    Sessions(sessions::Command),
    /// Fetch the files that agents have sent you
    #[command(subcommand)]
    Files(files::Command),
    /// Register HTTP APIs for agents to call, and call them
    #[command(subcommand)]
    Apis(apis::Command),
    /// Show a port of this machine through the server, for a while
    #[command(subcommand)]
    Tunnel(tunnel::Command),
    /// Run sessions on this machine
    #[command(subcommand)]
    Worker(worker::Command),
    /// The same as `cybo spawn`
    #[command(name = "cybo:spawn", hide = true)]
    CyboSpawn(sessions::start::SpawnArgs),
    /// Register the MCP server with an agent, or run it
    #[command(subcommand)]
    Mcp(mcp::Command),
    /// Show the models that the installed agents offer
    #[command(subcommand)]
    Models(models::Command),
    /// Show how much of its quota each installed agent has left
    Usage(usage::UsageArgs),
    /// Check the agents, the store and the MCP server
    Doctor(doctor::DoctorArgs),
    /// Serve the store to a team
    Serve(serve::ServeArgs),
    /// Use a team's server from this machine
    Login(login::LoginArgs),
    /// Revoke this machine's token, and return to the embedded store
    Logout(login::LogoutArgs),
    /// Show who the server takes you for
    Whoami(OutputFormat),
    /// Invite and remove a server's users
    Users(users::UsersArgs),
    /// Make and revoke tokens, for CI and for agents elsewhere
    Tokens(tokens::TokensArgs),
    /// Show or choose the server
    #[command(subcommand)]
    Config(config::Command),
    /// Write the store as a dump: a backup, or the way to another store
    Export(dump::ExportArgs),
    /// Add what a dump holds to the store
    Import(dump::ImportArgs),
    /// Print a shell's completions for every entry point
    Completions(completions::CompletionsArgs),
    /// Verify, install, update or remove this program
    #[command(subcommand, name = "self")]
    SelfCmd(self_cmd::Command),
    /// Act as another entry point, where a link to this program is awkward
    RunAs {
        #[arg(value_parser = ENTRY_POINTS.map(|(program, profile)| program.name(profile)))]
        name: String,
        /// Its arguments
        args: Vec<OsString>,
    },
}

#[derive(Debug, Clone, Copy, clap::Args)]
struct ProbeTimeoutArgs {
    /// Give up on an agent after this many seconds [default: 45]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    timeout: Option<Duration>,
}

impl ProbeTimeoutArgs {
    fn prober(self, site: &AppContext) -> Prober<'_> {
        let usual = Prober::new(&site.env, &site.dirs);
        Prober { timeout: self.timeout.unwrap_or(usual.timeout), ..usual }
    }
}

pub fn command() -> Command {
    let wrappers = agent::ALL_AGENTS.map(|agent| {
        Command::new(agent.name)
            .about(format!(
                "Start {} with this workspace's memory, skills and role",
                agent.display_name
            ))
            .arg(Arg::new("ARGS").num_args(0..).help("Passed on to the agent"))
    });
    let role = Arg::new("role")
        .long("role")
        .value_name("ROLE")
        .value_parser(clap::value_parser!(Name))
        .help("Use this role in place of the workspace's");
    let cybo = Arg::new("cybo")
        .long("cybo")
        .value_name("SLUG")
        .value_parser(clap::value_parser!(Name))
        .help("Start the agent as this cybo");
    Commands::augment_subcommands(Command::default().args([role, cybo]).subcommands(wrappers))
        .about("The same memory, skills and roles for every coding agent")
        .subcommand_required(true)
        .arg_required_else_help(true)
}

/// Takes away what follows an agent's name, so that clap never sees, drops or answers any of it.
pub fn split_off_agent_args(args: &mut Vec<OsString>) -> Vec<OsString> {
    let mut index = 1;
    while let Some(arg) = args.get(index).map(|arg| arg.to_string_lossy()) {
        if agent::find_by_name(&arg).is_some() {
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
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    if let Some(agent) = matches.subcommand_name().and_then(agent::find_by_name) {
        return wrapper::run(agent, AgentArgs(agent_args), matches.get_one("cybo"), site, ui).await;
    }
    if matches.contains_id("cybo") {
        return Err(Error::usage("`--cybo` goes only before an agent's name")
            .hint("to start a session as a cybo, run `cyborgy cybo spawn SLUG`"));
    }
    match parse_matches(matches)? {
        Commands::Memory(command) => memory::run(command, site, ui).await?,
        Commands::Skills(command) => skills::run(command, site, ui).await?,
        Commands::Roles(command) => roles::run(command, site, ui).await?,
        Commands::Workspace(command) => workspace::run(command, site, ui).await?,
        Commands::Cybo(command) => return cybo::run(command, site, ui).await,
        Commands::CyboSpawn(args) => return sessions::start::spawn(args, site, ui).await,
        Commands::Sessions(command) => return sessions::run(command, site, ui).await,
        Commands::Worker(command) => return worker::run(command, site, ui).await,
        Commands::Files(command) => files::run(command, site, ui).await?,
        Commands::Apis(command) => apis::run(command, site, ui).await?,
        Commands::Tunnel(command) => tunnel::run(command, site, ui).await?,
        Commands::Mcp(command) => mcp::run(command, site, ui).await?,
        Commands::Models(command) => models::run(command, site, ui)?,
        Commands::Usage(args) => usage::run(args, site, ui)?,
        Commands::Doctor(args) => doctor::run(args, site, ui).await?,
        Commands::Serve(args) => serve::run(args, site, ui).await?,
        Commands::Login(args) => login::login(args, site, ui).await?,
        Commands::Logout(args) => login::logout(args, site, ui).await?,
        Commands::Whoami(format) => login::whoami(format, site, ui).await?,
        Commands::Users(args) => users::run(args, site, ui).await?,
        Commands::Tokens(args) => tokens::run(args, site, ui).await?,
        Commands::Config(command) => config::run(command, site, ui)?,
        Commands::Export(args) => dump::export(args, site, ui).await?,
        Commands::Import(args) => dump::import(args, site, ui).await?,
        Commands::Completions(args) => completions::run(args, ui)?,
        Commands::SelfCmd(command) => self_cmd::run(command, site, ui).await?,
        Commands::RunAs { name, .. } => {
            return Err(Error::usage("`run-as` has to come first")
                .hint(format!("run `cyborgy run-as {name} …`")));
        }
    }
    Ok(Exit::SUCCESS)
}

fn agent_parser() -> impl TypedValueParser<Value = &'static Agent> {
    PossibleValuesParser::new(agent::ALL_AGENTS.map(|agent| agent.name))
        .try_map(|name| agent::find_by_name(&name).ok_or("no such agent"))
}

fn comma_separated(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    duration::parse(text)
        .ok()
        .filter(|time| allowed.contains(time))
        .ok_or("write it as 45 or 2m, up to an hour")
}

fn report_missing_agents<'a>(ui: &Ui, agents: impl IntoIterator<Item = &'a str>) {
    let missing = comma_separated(agents);
    if !missing.is_empty() {
        ui.status(format!("Not installed: {missing}"));
    }
}
