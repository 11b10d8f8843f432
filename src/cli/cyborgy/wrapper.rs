//! `cyborgy AGENT`.

use crate::agent::{Agent, AgentArgs, Invocation};
use crate::backend::AppContext;
use crate::cli::{Exit, Ui};
use crate::cybo::find_by_slug;
use crate::error::Result;
use crate::launch;
use crate::model::name::Name;
use crate::sys::process::CpuPinGuard;

pub async fn run(
    agent: &Agent,
    args: AgentArgs,
    cybo: Option<&Name>,
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    // A launch is mostly a dialogue with SQLite's thread, and a fifth shorter on one core.
    let _core = CpuPinGuard::pin_to_current_cpu();
    let program = agent.find_executable(&site.env)?;
    agent.sync_home(&site.dirs).iter().for_each(|news| ui.warn(news));
    let invocation = if agent.starts_conversation(&args) {
        let persona = match cybo {
            Some(slug) => find_by_slug(slug, site).await?.prompt(),
            None => String::new(),
        };
        let prepared = launch::prepare_invocation(site, agent, args, persona, None).await?;
        for warning in &prepared.warnings {
            ui.warn(warning);
        }
        match launch::register_if_needed(site, agent) {
            Ok(Some(config)) => ui.status(format!(
                "Added our MCP server to {}; `cyborgy mcp uninstall --target {}` removes it.",
                config.display(),
                agent.name
            )),
            Ok(None) => {}
            // The role, skills and the agent itself are still worth having.
            Err(error) => ui.warn(format!(
                "{} starts without memory and our other tools: {error}",
                agent.display_name
            )),
        }
        prepared
    } else {
        Invocation::new([], args)
    };
    Ok(Exit::Exec(Box::new(launch::build_command(&site.env, &program, invocation)?)))
}
