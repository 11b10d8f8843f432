//! Gives an agent the workspace's memory, skills and role.
//!
//! For a single launch, they go into overlays, which are generated folders outside the repository.
//! For a permanent installation, the skills and the MCP server go into the agent's own files.

mod driven;
mod inputs;
mod instructions;
mod overlay;
mod ownership_marker;
mod plugin;
mod project;
mod registration;
mod servers;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

pub use self::driven::prepare_driven_agent;
pub use self::inputs::{LaunchInputs, LaunchMode, refresh_cache};
pub use self::instructions::read_instructions;
use self::overlay::OverlayStore;
pub use self::plugin::materialize_skill;
pub use self::project::{FileChange, FileChangeKind, ProjectInstaller};
pub use self::registration::McpRegistration;
pub use self::servers::{definition_file_name, definition_files};
use crate::agent::{Agent, AgentArgs, DriverOptions, Invocation, LaunchContext, PromptHook};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::prompt::brief::{self, SkillCatalog};
use crate::sys::env::{self, Env};
use crate::sys::{fs, git, stable_path};

/// The maximum number of nested launches. An agent may start another agent through Cyborgy, and
/// this limit stops an endless chain of them.
const MAX_WRAPPER_DEPTH: u32 = 8;

/// Builds the overlays for a wrapper command (`cyborgy AGENT`), and returns the agent's arguments
/// and environment variables.
///
/// `handover` is the record of a conversation for the agent to carry on, or an empty string.
///
/// The overlays are kept for as long as this process lives, even after it execs the agent. If the
/// server is unavailable, the launch goes ahead with cached data, and the result has a warning.
pub async fn prepare_wrapper(
    app: &AppContext,
    agent: &Agent,
    args: AgentArgs,
    persona: String,
    handover: String,
) -> Result<Invocation> {
    let working_dir = agent.working_dir(&args, &app.env)?;
    let is_headless = args.has_any(&[agent.headless_arg]) && !io::stdin().is_terminal();
    let mode = if is_headless { LaunchMode::Headless } else { LaunchMode::Interactive };
    let inputs = LaunchInputs::for_wrapper(app, agent, &working_dir, mode).await?;
    let inputs = LaunchInputs { handover, ..inputs };
    let driver_options = None;
    build_invocation(app, agent, args, &inputs, persona, driver_options)
}

/// Builds the plugin that `agent` would get in the current folder, which is the expensive part of a
/// launch. Returns the plugin's folder and the catalog.
pub async fn sync_skills(app: &AppContext, agent: &Agent) -> Result<(PathBuf, SkillCatalog)> {
    let mode = LaunchMode::Unattended { server_timeout: Duration::ZERO };
    let inputs = LaunchInputs::for_wrapper(app, agent, app.env.cwd()?, mode).await?;
    inputs.overlays.collect_garbage();
    Ok((inputs.plugin_dir, inputs.briefing.catalog))
}

/// Turns `inputs` into the arguments and environment variables that this agent needs. Also removes
/// old overlays.
fn build_invocation(
    app: &AppContext,
    agent: &Agent,
    args: AgentArgs,
    inputs: &LaunchInputs,
    persona: String,
    driver_options: Option<&DriverOptions>,
) -> Result<Invocation> {
    let LaunchInputs {
        mode,
        working_dir,
        caller,
        overlays,
        briefing,
        team_notes,
        notes_from_files: _,
        instructions,
        plugin_dir,
        handover,
        outage,
        warnings,
    } = inputs;
    let mut notes = brief::render_notes(&briefing.notes);
    if !handover.is_empty() {
        // A conversation is as private as the notes, so it takes their way to the agent.
        notes = brief::join_sections([handover.as_str(), &notes]);
    }
    let other_servers =
        briefing.mcp_servers.iter().map(|server| servers::other_server_config(app, agent, server));
    let other_servers = other_servers.collect::<Result<Vec<_>>>()?;
    let executable = fs::path_to_str(app.env.executable()?)?;
    let hook_words = [executable, "run-as", app.profile.program(), "memory", "hook"];
    let launch = LaunchContext {
        prompt_hook: driver_options
            .is_none()
            .then(|| PromptHook(hook_words.map(str::to_owned).into())),
        env: &app.env,
        dirs: &app.dirs,
        working_dir,
        mcp_server: servers::own_server_config(app, agent)?,
        other_servers: &other_servers,
        memory_guide: if *mode == LaunchMode::Bare {
            brief::NO_MEMORY
        } else {
            brief::MEMORY_GUIDE
        },
        notes,
        standing_instructions: brief::join_sections([team_notes.as_str(), instructions]),
        persona,
        driver_options,
        plugin_dir: plugin_dir.clone(),
        skill_catalog: &briefing.catalog,
        overlays_dir: &overlays.folder(),
        publish_overlay: &|files| overlays.publish(&files, None),
        publish_plugin_overlay: &|files| overlays.publish(&files, Some(plugin_dir)),
        is_mcp_registered: &|| is_mcp_registered(app, agent, working_dir),
    };
    let mut invocation = (agent.build_invocation)(&launch, args)?;

    invocation.env_vars.push((env::AGENT, agent.name.into()));
    if driver_options.is_none() {
        invocation.env_vars.push((env::BRIEFED_NOTES, inputs.briefed_notes().to_string().into()));
        invocation.env_vars.push((env::LAUNCH_DIR, working_dir.into()));
    }
    invocation
        .warnings
        .extend(warnings.iter().map(|warning| app.profile.rewrite_commands(warning)));
    if !briefing.mcp_servers.is_empty() {
        let dir = overlays.publish(&definition_files(&briefing.mcp_servers)?, None)?;
        invocation.env_vars.push((env::MCP_SERVERS_DIR, dir.into()));
    }
    for server in briefing.mcp_servers.iter().filter(|_| agent.native_config.needs_registration) {
        match register_if_needed(app, agent, Some(&server.name)) {
            Ok(None) => {}
            Ok(Some(path)) => invocation.warnings.push(format!(
                "{} takes MCP servers only from {}, so that now has an entry for {}, which \
                 does nothing in other launches",
                agent.display_name,
                path.display(),
                server.name
            )),
            Err(error) => invocation
                .warnings
                .push(format!("the MCP server {} is left out: {}", server.name, error.message)),
        }
    }
    if caller.workspace.id_changed_recently {
        for workspace in &briefing.unmerged_workspaces {
            invocation.warnings.push(app.profile.rewrite_commands(&workspace.merge_notice()));
        }
    }
    if let Some(role) = &caller.role {
        invocation.env_vars.push((env::ROLE, role.as_str().into()));
    }
    if let Some(outage) = outage {
        invocation.warnings.push(format!(
            "{}. {} starts {}, and its tools will work when the server does",
            outage.error.message, agent.display_name, outage.effect
        ));
        invocation.env_vars.push((env::STALE_CACHE, "1".into()));
    }
    // Pass these paths on in absolute form, because the MCP server may start in another directory.
    for name in [env::CYBORGY_HOME, env::CYBORGY_DATA_HOME, env::CYBORGY_CACHE_HOME] {
        if let Some(path) = app.env.var_path(name) {
            invocation.env_vars.push((name, path.into()));
        }
    }

    overlays.collect_garbage();
    Ok(invocation)
}

/// Removes the copies of notes that earlier launches have left in this machine's cache.
pub fn discard_cached_notes(app: &AppContext) -> Result<()> {
    let client = app.client()?;
    OverlayStore::new(&app.dirs, &client.caller.workspace.id)?.discard_unused_prompts()?;
    if let Some(remote) = app.backend.remote() {
        remote.clear_cache()?;
    }
    Ok(())
}

/// Adds the third-party server `other`, or else Cyborgy's MCP server, to the user's config, for an
/// agent that cannot be given a server in any other way. Returns the config's path if it was changed.
pub fn register_if_needed(
    app: &AppContext,
    agent: &Agent,
    other: Option<&Name>,
) -> Result<Option<PathBuf>> {
    if !agent.native_config.needs_registration {
        return Ok(None);
    }
    let registration = McpRegistration::for_user(app, agent)?.for_other_server(other.cloned());
    let current_binary = app.env.executable()?;
    if let Some(program) = registration.registered_program()?
        && (program == current_binary || stable_path::is_stable(&app.env, &program))
    {
        return Ok(None);
    }

    // If Cyborgy has no stable path, the entry points to whichever binary launched the agent last.
    let command =
        stable_path::find_stable_path(&app.env).unwrap_or_else(|_| current_binary.to_owned());
    let has_changed = registration.install(fs::path_to_str(&command)?)?;
    Ok(has_changed.then_some(registration.config_path))
}

/// Returns whether the agent's user config or project config starts Cyborgy's MCP server. A config
/// that cannot be read is ignored, because the agent reports its own config errors.
fn is_mcp_registered(app: &AppContext, agent: &Agent, working_dir: &Path) -> bool {
    let project_root = git::project_root(working_dir);
    let registrations = [
        McpRegistration::for_user(app, agent),
        McpRegistration::for_project(app, agent, &project_root),
    ];
    registrations
        .into_iter()
        .flatten()
        .any(|registration| matches!(registration.registered_program(), Ok(Some(_))))
}

/// Returns the command that starts the agent's `program` as `invocation` describes.
pub fn build_command(env: &Env, program: &Path, invocation: Invocation) -> Result<Command> {
    apply_invocation(Command::new(program), env, program, invocation)
}

/// Adds the invocation's arguments and environment to `command`, which runs `program`. Fails if the
/// launch is nested too deeply inside other launches.
fn apply_invocation(
    mut command: Command,
    env: &Env,
    program: &Path,
    invocation: Invocation,
) -> Result<Command> {
    let depth: u32 =
        env.var_string(env::WRAPPER_DEPTH).and_then(|depth| depth.parse().ok()).unwrap_or(0);
    if depth >= MAX_WRAPPER_DEPTH {
        return Err(Error::failed(format!("{} keeps starting Cyborgy again", program.display()))
            .hint("put the real agent first on PATH, and use a shell alias to wrap it"));
    }
    // Inherited instructions and servers belong to an outer launch, so this agent must not get them.
    command
        .env_clear()
        .envs(env.vars())
        .env_remove(env::INSTRUCTIONS_FILE)
        .env_remove(env::MCP_SERVERS_DIR);
    command
        .args(invocation.args)
        .envs(invocation.env_vars)
        .env(env::WRAPPER_DEPTH, (depth + 1).to_string());
    tracing::debug!(program = %program.display(), "starting the agent");
    Ok(command)
}
