//! Gives an agent the workspace's memory, skills and role.
//!
//! For a single launch, they go into overlays, which are generated folders outside the repository.
//! For a permanent installation, the skills and the MCP server go into the agent's own files.

mod overlay;
mod ownership_marker;
mod plugin;
mod project;
mod registration;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use self::overlay::OverlayStore;
use self::plugin::build_plugin;
pub use self::plugin::{materialize_skill, sync_skills};
pub use self::project::{FileChange, FileChangeKind, ProjectInstaller};
pub use self::registration::McpRegistration;
use crate::agent::{
    Agent, AgentArgs, ApprovalPolicy, Conversation, DriverOptions, Engine, Invocation,
    LaunchContext, McpServerConfig,
};
use crate::client::{AppContext, RemoteBackend};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::workspace::{Briefing, GetBriefing};
use crate::prompt::brief::{self, SkillCatalog};
use crate::sys::env::{self, Env};
use crate::sys::{fs, git, guard, stable_path};

/// The maximum number of nested launches. An agent may start another agent through Cyborgy, and
/// this limit stops an endless chain of them.
const MAX_WRAPPER_DEPTH: u32 = 8;

/// Builds the overlays for a launch, and returns the agent's arguments and environment variables.
///
/// The overlays are kept for as long as this process lives, even after it execs the agent. If the
/// server is unavailable, the launch goes ahead with what is cached, and has a warning about that.
pub async fn prepare_invocation(
    app: &AppContext,
    agent: &Agent,
    args: AgentArgs,
    persona: String,
    driver_options: Option<&DriverOptions>,
) -> Result<Invocation> {
    let working_dir = match driver_options {
        Some(options) => options.working_dir.clone(),
        None => agent.working_dir(&args, &app.env)?,
    };
    let client = app.client_in(&working_dir)?;
    let overlays = session_overlays(app, &client.caller.workspace.id)?;

    let briefing = client.call_or_cached(GetBriefing).await?;
    // If there is an outage, the warning uses this phrase to say how the agent starts.
    let mut outage_effect = if briefing.is_some() {
        "with the notes, skills and role of its last launch here"
    } else {
        "without the notes, skills and role that it has there"
    };
    let Briefing { role, mut catalog, notes, unmerged_workspaces } = briefing.unwrap_or_default();

    let mut plugin_outage = None;
    let plugin_dir = match build_plugin(&client, &overlays, &catalog.listed).await {
        Ok(plugin_dir) => plugin_dir,
        Err(error) if error.kind == ErrorKind::Unavailable => {
            catalog = SkillCatalog::default();
            outage_effect = "without its skills";
            plugin_outage = Some(error);
            build_plugin(&client, &overlays, &[]).await?
        }
        Err(error) => return Err(error),
    };
    let recent_outage = app.backend.remote().and_then(RemoteBackend::recent_outage);
    let outage = plugin_outage.or(recent_outage);

    let launch = LaunchContext {
        env: &app.env,
        dirs: &app.dirs,
        working_dir: &working_dir,
        mcp_server: mcp_server_config(app, agent)?,
        notes: brief::render_notes(&notes),
        role_instructions: role.as_ref().map(brief::render_role).unwrap_or_default(),
        persona,
        driver_options,
        plugin_dir: plugin_dir.clone(),
        skill_catalog: catalog,
        overlays_dir: &overlays.folder(),
        publish_overlay: &|files| overlays.publish(&files, None),
        publish_plugin_overlay: &|files| overlays.publish(&files, Some(&plugin_dir)),
        is_mcp_registered: &|| is_mcp_registered(app, agent, &working_dir),
    };
    let mut invocation = (agent.build_invocation)(&launch, args)?;

    invocation.env_vars.push((env::AGENT, agent.name.into()));
    if client.caller.workspace.id_changed_recently {
        for workspace in &unmerged_workspaces {
            invocation.warnings.push(app.profile.rewrite_commands(&workspace.merge_notice()));
        }
    }
    if let Some(role) = &client.caller.role {
        invocation.env_vars.push((env::ROLE, role.as_str().into()));
    }
    if let Some(outage) = outage {
        invocation.warnings.push(format!(
            "{}. {} starts {outage_effect}, and its tools will work when the server does",
            outage.message, agent.display_name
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

/// Starts an agent that the driver talks to instead of a person. The agent gets the same memory,
/// skills and role as it does under a wrapper command.
pub async fn start_conversation(
    app: &AppContext,
    engine: Engine,
    persona: String,
    options: &DriverOptions,
) -> Result<Conversation> {
    let Engine::Agent(agent) = engine else {
        return Ok(Conversation::mock(options, app.env.secrets()));
    };
    let program = agent.find_executable(&app.env)?;
    for warning in agent.sync_home(&app.dirs) {
        tracing::warn!(news = warning);
    }
    let driver_args = (agent.driver.build_args)(options)?;
    let args = AgentArgs(driver_args.into_iter().map(Into::into).collect());
    let mut invocation = prepare_invocation(app, agent, args, persona, Some(options)).await?;
    register_if_needed(app, agent)?;

    let warnings = std::mem::take(&mut invocation.warnings);
    let exit_marker = invocation.exit_marker.take();
    let mcp_server = invocation.mcp_server.take();
    let mut options = DriverOptions {
        protocol_instructions: invocation.rules.take(),
        preface: invocation.preface.take(),
        ..options.clone()
    };

    let mut command = apply_invocation(guard::command(&program), &app.env, &program, invocation)?;
    command.current_dir(&options.working_dir);
    command.env_remove(env::VERIFIER_KEY);
    if options.approval == ApprovalPolicy::Ask {
        for name in agent.driver.auto_approve_env_vars {
            command.env_remove(name);
        }
    }
    options.mcp_server = mcp_server.map(|server| server.to_acp_json(&command));

    let mut conversation =
        Conversation::start(&agent.driver, command, exit_marker, &options, app.env.secrets())?;
    for warning in warnings {
        conversation.emit_notice(warning);
    }
    Ok(conversation)
}

/// Releases the overlays of the session that `app`'s environment names, so that garbage collection
/// may remove them.
pub fn release_overlays(app: &AppContext) -> Result<()> {
    let client = app.client()?;
    session_overlays(app, &client.caller.workspace.id)?.release();
    Ok(())
}

/// Removes the copies of notes that earlier launches have left in this machine's cache.
pub fn discard_cached_notes(app: &AppContext) -> Result<()> {
    let client = app.client()?;
    session_overlays(app, &client.caller.workspace.id)?.discard_unused_prompts()?;
    if let Some(remote) = app.backend.remote() {
        remote.clear_cache()?;
    }
    Ok(())
}

/// Returns the workspace's overlay store, scoped to the session that `app`'s environment names, if
/// it names one.
fn session_overlays(app: &AppContext, workspace_id: &str) -> Result<OverlayStore> {
    let overlays = OverlayStore::new(&app.dirs, workspace_id)?;
    Ok(overlays.for_session(app.env.var_string(env::SESSION)))
}

/// Adds Cyborgy's MCP server to the user's config, for an agent that cannot be given a server in
/// any other way. Returns the path of the config file if it was changed.
pub fn register_if_needed(app: &AppContext, agent: &Agent) -> Result<Option<PathBuf>> {
    if !agent.native_config.needs_registration {
        return Ok(None);
    }
    let registration = McpRegistration::for_user(app, agent)?;
    let current_binary = app.env.executable()?;
    if let Some(program) = registration.registered_program()?
        && (program == current_binary || stable_path::is_stable(&app.env, &program))
    {
        return Ok(None);
    }

    // If Cyborgy has no stable path, the entry points to whichever binary launched the agent last.
    let command =
        stable_path::find_executable(&app.env).unwrap_or_else(|_| current_binary.to_owned());
    let has_changed = registration.install(fs::path_to_str(&command)?)?;
    Ok(has_changed.then_some(registration.config_path))
}

/// Returns whether the agent's user config or project config starts Cyborgy's MCP server. A config
/// that cannot be read is ignored, because reporting it is up to the agent.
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

/// Returns the arguments that make Cyborgy's binary run as the MCP server for `agent`.
fn mcp_server_args(app: &AppContext, agent: &Agent) -> Vec<String> {
    vec![
        "run-as".to_owned(),
        app.profile.mcp_program().to_owned(),
        format!("--agent={}", agent.name),
    ]
}

/// Returns the description of how `agent` starts Cyborgy's MCP server.
fn mcp_server_config(app: &AppContext, agent: &Agent) -> Result<McpServerConfig> {
    let mut forwarded = BTreeSet::from([env::AGENT, env::ROLE]);
    forwarded.extend(app.env.var_names().filter(|name| configures_mcp_server(name)));
    // The server can redact a secret from a note only if it knows the secret's value.
    forwarded.extend(app.env.secret_names().filter(|name| is_portable_var_name(name)));
    if app.backend.remote().is_some() {
        forwarded.insert(env::STALE_CACHE);
    }

    Ok(McpServerConfig {
        name: app.profile.program(),
        command: fs::path_to_str(app.env.executable()?)?.to_owned(),
        args: mcp_server_args(app, agent),
        forwarded_env_vars: forwarded.into_iter().map(str::to_owned).collect(),
    })
}

/// Returns whether the environment variable of this name affects how the MCP server behaves.
fn configures_mcp_server(var_name: &str) -> bool {
    var_name.starts_with("CYBORGY_")
        || var_name.starts_with("XDG_")
        || var_name.to_uppercase().ends_with("_PROXY")
        || ["SSL_CERT_FILE", "RUST_LOG"].contains(&var_name)
}

fn is_portable_var_name(var_name: &str) -> bool {
    var_name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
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
    command.env_clear().envs(env.vars()).env_remove(env::INSTRUCTIONS_FILE);
    command
        .args(invocation.args)
        .envs(invocation.env_vars)
        .env(env::WRAPPER_DEPTH, (depth + 1).to_string());
    tracing::debug!(program = %program.display(), "starting the agent");
    Ok(command)
}
