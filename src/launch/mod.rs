//! Brings the workspace to an agent: for one launch in overlays, or for good in its own files.

mod overlay;
mod plugin;
mod project;
mod receipt;
mod registration;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use self::overlay::Overlays;
use self::plugin::plugin;
pub use self::plugin::{skill_folder, sync};
pub use self::project::{Change, Project, Touched};
pub use self::registration::Registration;
use crate::agent::{
    Agent, Approval, Args, Conversation, Engine, Invocation, Kit, McpServer, Options,
};
use crate::backend::{Remote, Site};
use crate::error::{Error, Kind, Result};
use crate::model::brief::{self, Catalog};
use crate::ops::workspace::{Briefing, GetBriefing};
use crate::sys::env::{self, Env};
use crate::sys::{fs, git, guard, lasting};

/// An agent may start another through us, but not this often in a row.
const MAX_DEPTH: u32 = 8;

/// Builds the overlays, which stay for as long as this process, or what it execs, lives.
pub async fn prepare(
    site: &Site,
    agent: &Agent,
    args: Args,
    persona: String,
    driven: Option<&Options>,
) -> Result<Invocation> {
    let folder = driven
        .map_or_else(|| agent.folder(&args, &site.env), |options| Ok(options.folder.clone()))?;
    let client = site.client_in(&folder)?;
    let overlays = overlays(site, &client.caller.workspace.id)?;
    let briefing = client.call_for_launch(GetBriefing).await?;
    let mut lacks =
        briefing.is_none().then_some("without the notes, skills and role that it has there");
    let Briefing { role, mut catalog, notes, left_behind } = briefing.unwrap_or_default();
    let (mut outage, plugin) = match plugin(&client, &overlays, &catalog.listed).await {
        Err(error) if error.kind == Kind::Unavailable => {
            (catalog, lacks) = (Catalog::default(), Some("without its skills"));
            (Some(error), plugin(&client, &overlays, &[]).await?)
        }
        plugin => (None, plugin?),
    };
    outage = outage.or(site.backend.remote().and_then(Remote::outage));

    let kit = Kit {
        env: &site.env,
        dirs: &site.dirs,
        folder: &folder,
        mcp: mcp_server(site, agent)?,
        notes: brief::notes(&notes),
        role: role.as_ref().map(brief::role).unwrap_or_default(),
        persona,
        driven,
        plugin: plugin.clone(),
        catalog,
        overlays: &overlays.folder(),
        publish: &|files| overlays.publish(&files, None),
        extend_plugin: &|files| overlays.publish(&files, Some(&plugin)),
        is_registered: &|| is_registered(site, agent, &folder),
    };
    let mut invocation = (agent.equip)(&kit, args)?;
    invocation.vars.push((env::AGENT, agent.name.into()));
    if client.caller.workspace.has_changed_lately {
        invocation
            .warnings
            .extend(left_behind.iter().map(|left| site.profile.respell(&left.notice())));
    }
    invocation.vars.extend(client.caller.role.map(|role| (env::ROLE, role.as_str().into())));
    if let Some(outage) = outage {
        let how = lacks.unwrap_or("with the notes, skills and role of its last launch here");
        invocation.warnings.push(format!(
            "{}. {} starts {how}, and its tools will work when the server does",
            outage.message, agent.title
        ));
        invocation.vars.push((env::STALE, "1".into()));
    }
    // The MCP server may start in another folder, where a relative path would mean another place.
    for name in [env::HOME, env::DATA_HOME, env::CACHE_HOME] {
        invocation.vars.extend(site.env.path(name).map(|path| (name, path.into())));
    }
    overlays.collect();
    Ok(invocation)
}

/// Starts an agent for the driver, with all that a wrapper would give it.
pub async fn converse(
    site: &Site,
    engine: Engine,
    persona: String,
    options: &Options,
) -> Result<Conversation> {
    let Engine::Agent(agent) = engine else {
        return Ok(Conversation::mock(options, site.env.secrets()));
    };
    let program = agent.locate(&site.env)?;
    agent.settle(&site.dirs).iter().for_each(|news| tracing::warn!(news));
    let args = Args((agent.driver.args)(options)?.into_iter().map(Into::into).collect());
    let mut invocation = prepare(site, agent, args, persona, Some(options)).await?;
    register_if_needed(site, agent)?;

    let warnings = std::mem::take(&mut invocation.warnings);
    let epitaph = invocation.epitaph.take();
    let mcp_server = invocation.mcp_server.take();
    let mut options = Options {
        rules: invocation.rules.take(),
        preface: invocation.preface.take(),
        ..options.clone()
    };
    let mut command = complete(guard::command(&program), &site.env, &program, invocation)?;
    command.current_dir(&options.folder).env_remove(env::VERIFIER_KEY);
    if options.approval == Approval::Ask {
        agent.driver.unset.iter().fold(&mut command, Command::env_remove);
    }
    options.mcp_server = mcp_server.map(|server| server.for_acp(&command));
    let mut conversation =
        Conversation::start(&agent.driver, command, epitaph, &options, site.env.secrets())?;
    for warning in warnings {
        conversation.notify(warning);
    }
    Ok(conversation)
}

/// Lets go of the overlays of the session that `site` names.
pub fn release(site: &Site) -> Result<()> {
    overlays(site, &site.client()?.caller.workspace.id).map(|overlays| overlays.release())
}

/// Removes the copies of notes that earlier launches have left in this machine's cache.
pub fn discard_cached_notes(site: &Site) -> Result<()> {
    overlays(site, &site.client()?.caller.workspace.id)?.discard_unused_prompts()?;
    site.backend.remote().map_or(Ok(()), Remote::forget_answers)
}

fn overlays(site: &Site, workspace: &str) -> Result<Overlays> {
    Ok(Overlays::new(&site.dirs, workspace)?.of_session(site.env.text(env::SESSION)))
}

/// Adds our entry to the user's config if this agent needs it, and answers the file that changed.
pub fn register_if_needed(site: &Site, agent: &Agent) -> Result<Option<PathBuf>> {
    if !agent.native.needs_entry {
        return Ok(None);
    }
    let registration = Registration::for_user(site, agent)?;
    let (env, binary) = (&site.env, site.env.executable()?);
    if registration
        .current_program()?
        .is_some_and(|program| program == binary || lasting::lasts(env, &program))
    {
        return Ok(None);
    }
    // Where no path lasts, the entry follows whichever binary launched last.
    let command = lasting::path(env).unwrap_or_else(|_| binary.to_owned());
    Ok(registration.install(fs::utf8(&command)?)?.then_some(registration.path))
}

/// A config that we cannot read is the agent's to report.
fn is_registered(site: &Site, agent: &Agent, folder: &Path) -> bool {
    let root = git::project_root(folder);
    let places =
        [Registration::for_user(site, agent), Registration::for_project(site, agent, &root)];
    places.into_iter().flatten().any(|place| matches!(place.current_program(), Ok(Some(_))))
}

fn server_args(site: &Site, agent: &Agent) -> Vec<String> {
    vec![
        "run-as".to_owned(),
        site.profile.mcp_program().to_owned(),
        format!("--agent={}", agent.name),
    ]
}

fn mcp_server(site: &Site, agent: &Agent) -> Result<McpServer> {
    let is_needed = |name: &&str| {
        name.starts_with("CYBORGY_")
            || name.starts_with("XDG_")
            || name.to_uppercase().ends_with("_PROXY")
            || ["SSL_CERT_FILE", "RUST_LOG"].contains(name)
    };
    let forwarded: BTreeSet<_> = site
        .env
        .names()
        .filter(is_needed)
        // The server can keep a secret out of a note only if it knows the value.
        .chain(
            site.env
                .secret_names()
                .filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')),
        )
        .chain([env::AGENT, env::ROLE])
        .chain(site.backend.remote().map(|_| env::STALE))
        .collect();
    Ok(McpServer {
        name: site.profile.program(),
        command: fs::utf8(site.env.executable()?)?.to_owned(),
        args: server_args(site, agent),
        forwarded: forwarded.into_iter().map(str::to_owned).collect(),
    })
}

/// The command that starts the agent's program.
pub fn command(env: &Env, program: &Path, invocation: Invocation) -> Result<Command> {
    complete(Command::new(program), env, program, invocation)
}

fn complete(
    mut command: Command,
    env: &Env,
    program: &Path,
    invocation: Invocation,
) -> Result<Command> {
    let depth = env.text(env::DEPTH).and_then(|depth| depth.parse().ok()).unwrap_or(0);
    if depth >= MAX_DEPTH {
        return Err(Error::failed(format!("{} keeps starting Cyborgy again", program.display()))
            .hint("put the real agent first on PATH, and use a shell alias to wrap it"));
    }
    command.env_clear().envs(env.vars()).env_remove(env::INSTRUCTIONS_FILE);
    command.args(invocation.args).envs(invocation.vars).env(env::DEPTH, (depth + 1).to_string());
    tracing::debug!(program = %program.display(), "starting the agent");
    Ok(command)
}
