//! Prepares the command for a driven agent, which a session runner talks to instead of a person.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::inputs::{LaunchInputs, LaunchMode};
use super::{apply_invocation, build_invocation, register_if_needed};
use crate::agent::{Agent, AgentArgs, ApprovalPolicy, Conversation, DriverOptions};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::mask::Secrets;
use crate::sys::access_policy::Access;
use crate::sys::{self, env, fs, guard};

/// A driven agent that is ready to be spawned.
pub struct DrivenCommand {
    agent: &'static Agent,
    command: Command,
    /// The caller's options, plus the instructions and the MCP servers that the driver has to send
    /// through the agent's protocol.
    options: DriverOptions,
    /// A file that the driver creates once the agent has exited. Later launches read it to learn
    /// that they may clean up this launch's files.
    exit_marker: Option<PathBuf>,
    warnings: Vec<String>,
}

/// Returns the command that starts `program` as a driven agent, with the environment of `app`.
pub fn prepare_driven_agent(
    app: &AppContext,
    agent: &'static Agent,
    program: &Path,
    inputs: &LaunchInputs,
    persona: String,
    options: &DriverOptions,
) -> Result<DrivenCommand> {
    let mut app = app.clone();
    if inputs.mode == LaunchMode::Bare {
        // The user's own config may start our MCP server too, so the server is told to offer no
        // tools.
        app.env.set(env::NO_TOOLS, "1");
    }
    for warning in agent.sync_home(&app.dirs) {
        tracing::warn!("{warning}");
    }
    let is_sandboxed = app.env.access_policy.is_some();
    let options = &DriverOptions { is_sandboxed, ..options.clone() };
    let driver_args = (agent.driver.build_args)(options)?;
    let args = AgentArgs(driver_args.into_iter().map(Into::into).collect());
    let mut invocation = build_invocation(&app, agent, args, inputs, persona, Some(options))?;
    register_if_needed(&app, agent, None)?;

    let warnings = std::mem::take(&mut invocation.warnings);
    let exit_marker = invocation.exit_marker.take();
    let mcp_servers = std::mem::take(&mut invocation.mcp_servers);
    let mut options = DriverOptions {
        protocol_instructions: invocation.protocol_instructions.take(),
        preface: invocation.preface.take(),
        has_third_party_servers: !inputs.briefing.mcp_servers.is_empty(),
        ..options.clone()
    };

    if let Some(policy) = &mut app.env.access_policy {
        let overlays = (inputs.overlays.folder(), Access::Read);
        for (dir, access) in invocation.needed_dirs.iter().chain([&overlays]) {
            policy.allow(fs::canonicalize_lenient(dir), *access);
        }
    }
    let command = guard::command_in(&app.env, program);
    let mut command = apply_invocation(command, &app.env, program, invocation)?;
    command.current_dir(&options.working_dir);
    if options.approval == ApprovalPolicy::Ask {
        for name in agent.driver.auto_approve_env_vars {
            command.env_remove(name);
        }
    }
    options.mcp_servers = mcp_servers.iter().map(|server| server.to_acp_json(&command)).collect();
    Ok(DrivenCommand { agent, command, options, exit_marker, warnings })
}

impl DrivenCommand {
    /// Starts the agent. `secrets` are masked in all of the conversation's events.
    pub async fn spawn(self, secrets: Secrets) -> Result<Conversation> {
        let Self { agent, command, options, exit_marker, warnings } = self;
        // The agent runs under a guard, a process that ends the agent when the spawning thread
        // exits. An agent that is kept between turns outlives the thread of its first turn, so it
        // is spawned from a task on the async runtime's long-lived thread.
        let start = async move {
            Conversation::start(&agent.driver, command, exit_marker, &options, secrets)
        };
        let mut conversation = sys::run_detached(start).await?;
        for warning in warnings {
            conversation.emit_notice(warning);
        }
        Ok(conversation)
    }
}
