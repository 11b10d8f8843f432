//! `cyborgy AGENT`.

use crate::agent::{Agent, Args, Invocation};
use crate::backend::Site;
use crate::cli::{Exit, Ui};
use crate::cybo::named;
use crate::error::Result;
use crate::launch;
use crate::model::name::Name;
use crate::sys::process::OneCore;

pub async fn run(
    agent: &Agent,
    args: Args,
    cybo: Option<&Name>,
    site: &Site,
    ui: &Ui,
) -> Result<Exit> {
    // A launch is mostly a dialogue with SQLite's thread, and a fifth shorter on one core.
    let _core = OneCore::keep();
    let program = agent.locate(&site.env)?;
    agent.settle(&site.dirs).iter().for_each(|news| ui.warn(news));
    let invocation = if agent.starts_conversation(&args) {
        let persona = match cybo {
            Some(slug) => named(slug, site).await?.prompt(),
            None => String::new(),
        };
        let prepared = launch::prepare(site, agent, args, persona, None).await?;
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
                agent.title
            )),
        }
        prepared
    } else {
        Invocation::new([], args)
    };
    Ok(Exit::Exec(Box::new(launch::command(&site.env, &program, invocation)?)))
}
