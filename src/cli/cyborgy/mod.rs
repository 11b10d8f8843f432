//! Defines the `cyborgy` command line and dispatches its subcommands.

mod apis;
mod completions;
mod config;
mod cybo;
mod direct_store;
mod doctor;
mod dump;
mod files;
mod history;
mod init;
mod instructions;
mod login;
mod mcp;
mod memory;
mod models;
mod notify;
mod project_local;
mod roles;
mod self_cmd;
mod serve;
mod sessions;
mod setup;
mod skills;
mod tokens;
mod trust;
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

use self::wrapper::WrapperOptions;
use super::ui::OutputFormat;
use super::{ENTRY_POINTS, Exit, Ui, help, parse_matches};
use crate::agent::{self, Agent, AgentArgs, Prober};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::duration;
use crate::model::name::Name;

/// The options of this program that may come before an agent's name. Each of them takes a value.
const LAUNCH_OPTIONS: [&str; 3] = ["--role", "--cybo", "--from"];

/// The smallest value that `--timeout` accepts.
const MIN_PROBE_TIMEOUT: Duration = Duration::from_millis(10);

/// The largest value that `--timeout` accepts.
const MAX_PROBE_TIMEOUT: Duration = Duration::from_secs(60 * 60);

#[derive(Debug, Subcommand)]
#[command(defer = true)]
enum Commands {
    /// Bring in your agents' skills, instructions, notes and MCP servers, for all of them
    Setup(setup::SetupArgs),
    /// Write cyborgy.toml, which gives every clone this workspace's role, skills and MCP servers
    Init(init::InitArgs),
    /// Show what this project or its role would run or fetch, and agree to it
    Trust(trust::TrustArgs),
    /// Store and search notes
    #[command(subcommand)]
    Memory(memory::Command),
    /// Search every agent's conversations, and see what they cost
    #[command(subcommand)]
    History(history::Command),
    /// Install and edit skills
    #[command(subcommand)]
    Skills(skills::Command),
    /// Give every agent your standing instructions
    #[command(subcommand)]
    Instructions(instructions::Command),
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
    /// Be told when a session or a run needs you, finishes or fails
    #[command(subcommand)]
    Notify(notify::Command),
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
    /// Share MCP servers among all agents, or register or run Cyborgy's own
    #[command(subcommand)]
    Mcp(mcp::Command),
    /// Show the models that the installed agents offer
    #[command(subcommand)]
    Models(models::Command),
    /// Show how much of its quota each installed agent has left
    Usage(usage::UsageArgs),
    /// Check the agents, the store and the MCP servers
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
    #[arg(long, value_name = "SECONDS", value_parser = parse_probe_timeout)]
    timeout: Option<Duration>,
}

impl ProbeTimeoutArgs {
    /// Returns a prober that uses the timeout from `--timeout`, or else the default timeout.
    fn prober(self, app: &AppContext) -> Prober<'_> {
        let mut prober = Prober::new(&app.env, &app.dirs);
        if let Some(timeout) = self.timeout {
            prober.timeout = timeout;
        }
        prober
    }
}

/// Builds the clap definition of the `cyborgy` command line. Besides the fixed subcommands, it has
/// one for each agent, which starts that agent.
pub fn command() -> Command {
    let agent_commands = agent::ALL_AGENTS.map(|agent| {
        let about =
            format!("Start {} with this workspace's memory, skills and role", agent.display_name);
        Command::new(agent.name)
            .about(about)
            .arg(Arg::new("ARGS").num_args(0..).help("Passed on to the agent"))
    });
    let role_option = Arg::new("role")
        .long("role")
        .value_name("ROLE")
        .value_parser(clap::value_parser!(Name))
        .help("Use this role in place of the workspace's");
    let cybo_option = Arg::new("cybo")
        .long("cybo")
        .value_name("SLUG")
        .value_parser(clap::value_parser!(Name))
        .help("Start the agent as this cybo");
    let from_help =
        "Have the agent carry on this conversation of any agent: `last`, or an id from `history`";
    let from_option = Arg::new("from")
        .long("from")
        .value_name("ID")
        .value_parser(parse_conversation_id)
        .help(from_help);
    let options = [role_option, cybo_option, from_option];
    let root = Command::default().args(options).subcommands(agent_commands);
    let add_examples = |subcommand: Command| {
        let name = subcommand.get_name().to_owned();
        // The command `cybo` is not the program of that name.
        if name == "cybo" { subcommand } else { help::with_examples(subcommand, &name) }
    };
    Commands::augment_subcommands(root)
        .mut_subcommands(add_examples)
        .about("The same memory, skills and roles for every coding agent")
        .subcommand_required(true)
        .arg_required_else_help(true)
}

/// Refuses an agent's name as the value of `--from`, which shows that the id was left out.
fn parse_conversation_id(id: &str) -> Result<String> {
    if agent::find_by_name(id).is_some() {
        return Err(Error::usage(format!("name the conversation first, as in `--from last {id}`")));
    }
    Ok(id.to_owned())
}

/// Removes and returns the arguments that follow an agent's name. They belong to the agent, so clap
/// must not get the chance to drop any of them or to act on one such as `--help`.
pub fn split_off_agent_args(args: &mut Vec<OsString>) -> Vec<OsString> {
    // The argument at index 0 is the program's name.
    let mut index = 1;
    while let Some(arg) = args.get(index).map(|arg| arg.to_string_lossy()) {
        if agent::find_by_name(&arg).is_some() {
            return args.split_off(index + 1);
        }
        if !arg.starts_with('-') {
            break;
        }
        // An option's value is skipped, because it could be the same word as an agent's name.
        let takes_value = LAUNCH_OPTIONS.contains(&&*arg);
        index += if takes_value { 2 } else { 1 };
    }
    Vec::new()
}

/// Runs the chosen subcommand. A subcommand named after an agent starts it with `agent_args`.
pub async fn run(
    matches: &ArgMatches,
    agent_args: Vec<OsString>,
    app: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    if let Some(agent) = matches.subcommand_name().and_then(agent::find_by_name) {
        let options =
            WrapperOptions { cybo: matches.get_one("cybo"), from: matches.get_one("from") };
        return wrapper::run(agent, AgentArgs(agent_args), options, app, ui).await;
    }
    if matches.contains_id("from") {
        return Err(Error::usage("`--from` goes only before an agent's name")
            .hint("to carry a conversation on in a session, run `cyborgy sessions adopt ID`"));
    }
    if matches.contains_id("cybo") {
        return Err(Error::usage("`--cybo` goes only before an agent's name")
            .hint("to start a session as a cybo, run `cyborgy cybo spawn SLUG`"));
    }
    match parse_matches(matches)? {
        Commands::Setup(args) => setup::run(args, app, ui).await?,
        Commands::Init(args) => init::run(args, app, ui).await?,
        Commands::Trust(args) => trust::run(args, app, ui).await?,
        Commands::Instructions(command) => instructions::run(command, app, ui).await?,
        Commands::Memory(command) => memory::run(command, app, ui).await?,
        Commands::History(command) => history::run(command, app, ui)?,
        Commands::Skills(command) => skills::run(command, app, ui).await?,
        Commands::Roles(command) => roles::run(command, app, ui).await?,
        Commands::Workspace(command) => workspace::run(command, app, ui).await?,
        Commands::Cybo(command) => return cybo::run(command, app, ui).await,
        Commands::CyboSpawn(args) => return sessions::start::spawn(args, app, ui).await,
        Commands::Sessions(command) => return sessions::run(command, app, ui).await,
        Commands::Worker(command) => return worker::run(command, app, ui).await,
        Commands::Notify(command) => notify::run(command, app, ui).await?,
        Commands::Files(command) => files::run(command, app, ui).await?,
        Commands::Apis(command) => apis::run(command, app, ui).await?,
        Commands::Tunnel(command) => tunnel::run(command, app, ui).await?,
        Commands::Mcp(command) => return mcp::run(command, app, ui).await,
        Commands::Models(command) => models::run(command, app, ui)?,
        Commands::Usage(args) => usage::run(args, app, ui)?,
        Commands::Doctor(args) => doctor::run(args, app, ui).await?,
        Commands::Serve(args) => serve::run(args, app, ui).await?,
        Commands::Login(args) => login::login(args, app, ui).await?,
        Commands::Logout(args) => login::logout(args, app, ui).await?,
        Commands::Whoami(format) => login::whoami(format, app, ui).await?,
        Commands::Users(args) => users::run(args, app, ui).await?,
        Commands::Tokens(args) => tokens::run(args, app, ui).await?,
        Commands::Config(command) => config::run(command, app, ui)?,
        Commands::Export(args) => dump::export(args, app, ui).await?,
        Commands::Import(args) => dump::import(args, app, ui).await?,
        Commands::Completions(args) => completions::run(args, ui)?,
        Commands::SelfCmd(command) => self_cmd::run(command, app, ui).await?,
        Commands::RunAs { name, .. } => {
            // As the first argument, `run-as` is handled before the command line is parsed.
            return Err(Error::usage("`run-as` has to come first")
                .hint(format!("run `cyborgy run-as {name} …`")));
        }
    }
    Ok(Exit::SUCCESS)
}

/// Returns a clap value parser that accepts the name of any supported agent.
fn agent_parser() -> impl TypedValueParser<Value = &'static Agent> {
    PossibleValuesParser::new(agent::ALL_AGENTS.map(|agent| agent.name))
        .try_map(|name| agent::find_by_name(&name).ok_or("no such agent"))
}

fn comma_separated(items: impl IntoIterator<Item = impl ToString>) -> String {
    let texts: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    texts.join(", ")
}

fn parse_probe_timeout(text: &str) -> Result<Duration, &'static str> {
    match duration::parse(text) {
        Ok(timeout) if (MIN_PROBE_TIMEOUT..=MAX_PROBE_TIMEOUT).contains(&timeout) => Ok(timeout),
        _ => Err("write it as 45 or 2m, up to an hour"),
    }
}

/// Prints the names of the agents that are not installed, if there are any.
fn report_missing_agents<'a>(ui: &Ui, agent_names: impl IntoIterator<Item = &'a str>) {
    let missing = comma_separated(agent_names);
    if !missing.is_empty() {
        ui.status(format!("Not installed: {missing}"));
    }
}
