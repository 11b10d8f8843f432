//! Implements `cyborgy AGENT`, which starts an agent with the workspace's memory, skills and role.
//!
//! This command is called the wrapper, because it stands in for the agent's own command.

use std::ffi::OsString;

use super::history;
use crate::agent::{Agent, AgentArgs, Invocation};
use crate::cli::{Exit, Ui};
use crate::client::AppContext;
use crate::cybo::{describe_difference, find_by_slug};
use crate::error::Result;
use crate::launch;
use crate::model::name::Name;
use crate::prompt::handover::CONTINUE_PROMPT;
use crate::sys::process::CpuPinGuard;

/// The options of `cyborgy` that come before an agent's name.
pub struct WrapperOptions<'a> {
    pub cybo: Option<&'a Name>,
    /// The conversation to carry on: `last`, or an id.
    pub from: Option<&'a String>,
}

/// Prepares the agent's command line, and returns it as the command that replaces this process.
///
/// Arguments that start no conversation, such as `--version`, are passed on with nothing added.
pub async fn run(
    agent: &Agent,
    mut args: AgentArgs,
    options: WrapperOptions<'_>,
    app: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    let program = agent.find_executable(&app.env)?;
    let mut handover = String::new();
    if let Some(name) = options.from {
        handover = history::hand_over(name, agent, &args, app, ui)?;
        if let Some(position) = position_of_missing_prompt(agent, &args) {
            args.0.insert(position, CONTINUE_PROMPT.into());
        }
    }
    // A launch spends most of its time exchanging messages with SQLite's thread. It takes a fifth
    // less time when both threads are on the same core.
    let _cpu_pin = CpuPinGuard::pin_to_current_cpu();
    for warning in agent.sync_home(&app.dirs) {
        ui.warn(warning);
    }
    let invocation = if agent.starts_conversation(&args) {
        prepare_conversation(agent, args, options.cybo, handover, app, ui).await?
    } else {
        let added_args = [];
        Invocation::new(added_args, args)
    };
    let command = launch::build_command(&app.env, &program, invocation)?;
    Ok(Exit::Exec(Box::new(command)))
}

/// Returns where the prompt belongs in `args`, if they ask for a headless run and plainly have none.
fn position_of_missing_prompt(agent: &Agent, args: &AgentArgs) -> Option<usize> {
    let is_option = |arg: &OsString| arg.len() > 1 && arg.as_encoded_bytes().starts_with(b"-");
    let position = args.0.iter().position(|arg| arg == agent.headless_arg)? + 1;
    let starts_with_prompt = position > 1 && !is_option(&args.0[0]);
    (!starts_with_prompt && args.0[position..].iter().all(is_option)).then_some(position)
}

/// Builds an invocation that gives the agent its role, its skills and the MCP server, and the
/// saved persona `cybo` if one is given. Also registers the server in the user's config, for an
/// agent that can get it in no other way.
async fn prepare_conversation(
    agent: &Agent,
    args: AgentArgs,
    cybo: Option<&Name>,
    handover: String,
    app: &AppContext,
    ui: &Ui,
) -> Result<Invocation> {
    let mut persona = String::new();
    if let Some(slug) = cybo {
        let cybo = find_by_slug(slug, app).await?;
        if let Some(warning) = describe_difference(&cybo, app) {
            ui.warn(warning);
        }
        persona = cybo.prompt();
    }
    let invocation = launch::prepare_wrapper(app, agent, args, persona, handover).await?;
    for warning in &invocation.warnings {
        ui.warn(warning);
    }
    match launch::register_if_needed(app, agent, None) {
        Ok(Some(config_path)) => ui.status(format!(
            "Added our MCP server to {}; `cyborgy mcp uninstall --target {}` removes it.",
            config_path.display(),
            agent.name
        )),
        Ok(None) => {}
        // The launch goes ahead without the MCP server, because the agent is still useful with only
        // its role and skills.
        Err(error) => ui.warn(format!(
            "{} starts without memory and our other tools: {error}",
            agent.display_name
        )),
    }
    Ok(invocation)
}
