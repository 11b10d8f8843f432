//! Brings the workspace to an agent: for one launch in overlays, or for good in its own files.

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
use crate::backend::{AppContext, RemoteBackend};
use crate::error::{Error, ErrorKind, Result};
use crate::model::brief::{self, SkillCatalog};
use crate::ops::workspace::{Briefing, GetBriefing};
use crate::sys::env::{self, Env};
use crate::sys::{fs, git, guard, stable_path};

/// An agent may start another through us, but not this often in a row.
const MAX_DEPTH: u32 = 8;

/// Builds the overlays, which stay for as long as this process, or what it execs, lives.
pub async fn prepare_invocation(
    site: &AppContext,
    agent: &Agent,
    args: AgentArgs,
    persona: String,
    driven: Option<&DriverOptions>,
) -> Result<Invocation> {
    let folder = driven.map_or_else(
        || agent.working_dir(&args, &site.env),
        |options| Ok(options.working_dir.clone()),
    )?;
    let client = site.client_in(&folder)?;
    let overlays = session_overlays(site, &client.caller.workspace.id)?;
    let briefing = client.call_or_cached(GetBriefing).await?;
    let mut lacks =
        briefing.is_none().then_some("without the notes, skills and role that it has there");
    let Briefing { role, mut catalog, notes, unmerged_workspaces: left_behind } =
        briefing.unwrap_or_default();
    let (mut outage, plugin) = match build_plugin(&client, &overlays, &catalog.listed).await {
        Err(error) if error.kind == ErrorKind::Unavailable => {
            (catalog, lacks) = (SkillCatalog::default(), Some("without its skills"));
            (Some(error), build_plugin(&client, &overlays, &[]).await?)
        }
        plugin => (None, plugin?),
    };
    outage = outage.or(site.backend.remote().and_then(RemoteBackend::recent_outage));

    let kit = LaunchContext {
        env: &site.env,
        dirs: &site.dirs,
        working_dir: &folder,
        mcp_server: mcp_server(site, agent)?,
        notes: brief::render_notes(&notes),
        role_instructions: role.as_ref().map(brief::render_role).unwrap_or_default(),
        persona,
        driver_options: driven,
        plugin_dir: plugin.clone(),
        skill_catalog: catalog,
        overlays_dir: &overlays.folder(),
        publish_overlay: &|files| overlays.publish(&files, None),
        publish_plugin_overlay: &|files| overlays.publish(&files, Some(&plugin)),
        is_mcp_registered: &|| is_registered(site, agent, &folder),
    };
    let mut invocation = (agent.build_invocation)(&kit, args)?;
    invocation.env_vars.push((env::AGENT, agent.name.into()));
    if client.caller.workspace.id_changed_recently {
        invocation.warnings.extend(
            left_behind.iter().map(|left| site.profile.rewrite_commands(&left.merge_notice())),
        );
    }
    invocation.env_vars.extend(client.caller.role.map(|role| (env::ROLE, role.as_str().into())));
    if let Some(outage) = outage {
        let how = lacks.unwrap_or("with the notes, skills and role of its last launch here");
        invocation.warnings.push(format!(
            "{}. {} starts {how}, and its tools will work when the server does",
            outage.message, agent.display_name
        ));
        invocation.env_vars.push((env::STALE_CACHE, "1".into()));
    }
    // The MCP server may start in another folder, where a relative path would mean another place.
    for name in [env::CYBORGY_HOME, env::CYBORGY_DATA_HOME, env::CYBORGY_CACHE_HOME] {
        invocation.env_vars.extend(site.env.var_path(name).map(|path| (name, path.into())));
    }
    overlays.collect_garbage();
    Ok(invocation)
}

/// Starts an agent for the driver, with all that a wrapper would give it.
pub async fn start_conversation(
    site: &AppContext,
    engine: Engine,
    persona: String,
    options: &DriverOptions,
) -> Result<Conversation> {
    let Engine::Agent(agent) = engine else {
        return Ok(Conversation::mock(options, site.env.secrets()));
    };
    let program = agent.find_executable(&site.env)?;
    agent.sync_home(&site.dirs).iter().for_each(|news| tracing::warn!(news));
    let args = AgentArgs((agent.driver.build_args)(options)?.into_iter().map(Into::into).collect());
    let mut invocation = prepare_invocation(site, agent, args, persona, Some(options)).await?;
    register_if_needed(site, agent)?;

    let warnings = std::mem::take(&mut invocation.warnings);
    let epitaph = invocation.exit_marker.take();
    let mcp_server = invocation.mcp_server.take();
    let mut options = DriverOptions {
        protocol_instructions: invocation.rules.take(),
        preface: invocation.preface.take(),
        ..options.clone()
    };
    let mut command = complete(guard::command(&program), &site.env, &program, invocation)?;
    command.current_dir(&options.working_dir).env_remove(env::VERIFIER_KEY);
    if options.approval == ApprovalPolicy::Ask {
        agent.driver.auto_approve_env_vars.iter().fold(&mut command, Command::env_remove);
    }
    options.mcp_server = mcp_server.map(|server| server.to_acp_json(&command));
    let mut conversation =
        Conversation::start(&agent.driver, command, epitaph, &options, site.env.secrets())?;
    for warning in warnings {
        conversation.emit_notice(warning);
    }
    Ok(conversation)
}

/// Lets go of the overlays of the session that `site` names.
pub fn release_overlays(site: &AppContext) -> Result<()> {
    session_overlays(site, &site.client()?.caller.workspace.id).map(|overlays| overlays.release())
}

/// Removes the copies of notes that earlier launches have left in this machine's cache.
pub fn discard_cached_notes(site: &AppContext) -> Result<()> {
    session_overlays(site, &site.client()?.caller.workspace.id)?.discard_unused_prompts()?;
    site.backend.remote().map_or(Ok(()), RemoteBackend::clear_cache)
}

fn session_overlays(site: &AppContext, workspace: &str) -> Result<OverlayStore> {
    Ok(OverlayStore::new(&site.dirs, workspace)?.for_session(site.env.var_string(env::SESSION)))
}

/// Adds our entry to the user's config if this agent needs it, and answers the file that changed.
pub fn register_if_needed(site: &AppContext, agent: &Agent) -> Result<Option<PathBuf>> {
    if !agent.native_config.needs_registration {
        return Ok(None);
    }
    let registration = McpRegistration::for_user(site, agent)?;
    let (env, binary) = (&site.env, site.env.executable()?);
    if registration
        .registered_program()?
        .is_some_and(|program| program == binary || stable_path::is_stable(env, &program))
    {
        return Ok(None);
    }
    // Where no path lasts, the entry follows whichever binary launched last.
    let command = stable_path::find_executable(env).unwrap_or_else(|_| binary.to_owned());
    Ok(registration.install(fs::path_to_str(&command)?)?.then_some(registration.config_path))
}

/// A config that we cannot read is the agent's to report.
fn is_registered(site: &AppContext, agent: &Agent, folder: &Path) -> bool {
    let root = git::project_root(folder);
    let places =
        [McpRegistration::for_user(site, agent), McpRegistration::for_project(site, agent, &root)];
    places.into_iter().flatten().any(|place| matches!(place.registered_program(), Ok(Some(_))))
}

fn mcp_server_args(site: &AppContext, agent: &Agent) -> Vec<String> {
    vec![
        "run-as".to_owned(),
        site.profile.mcp_program().to_owned(),
        format!("--agent={}", agent.name),
    ]
}

fn mcp_server(site: &AppContext, agent: &Agent) -> Result<McpServerConfig> {
    let is_needed = |name: &&str| {
        name.starts_with("CYBORGY_")
            || name.starts_with("XDG_")
            || name.to_uppercase().ends_with("_PROXY")
            || ["SSL_CERT_FILE", "RUST_LOG"].contains(name)
    };
    let forwarded: BTreeSet<_> = site
        .env
        .var_names()
        .filter(is_needed)
        // The server can keep a secret out of a note only if it knows the value.
        .chain(
            site.env
                .secret_names()
                .filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')),
        )
        .chain([env::AGENT, env::ROLE])
        .chain(site.backend.remote().map(|_| env::STALE_CACHE))
        .collect();
    Ok(McpServerConfig {
        name: site.profile.program(),
        command: fs::path_to_str(site.env.executable()?)?.to_owned(),
        args: mcp_server_args(site, agent),
        forwarded_env_vars: forwarded.into_iter().map(str::to_owned).collect(),
    })
}

/// The command that starts the agent's program.
pub fn build_command(env: &Env, program: &Path, invocation: Invocation) -> Result<Command> {
    complete(Command::new(program), env, program, invocation)
}

fn complete(
    mut command: Command,
    env: &Env,
    program: &Path,
    invocation: Invocation,
) -> Result<Command> {
    let depth =
        env.var_string(env::WRAPPER_DEPTH).and_then(|depth| depth.parse().ok()).unwrap_or(0);
    if depth >= MAX_DEPTH {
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
