//! `cyborgy AGENT`.

use crate::agent::{Agent, Args, Invocation};
use crate::backend::Site;
use crate::cli::{Exit, Ui};
use crate::error::Result;
use crate::launch;

pub async fn run(agent: &Agent, args: Args, site: &Site, ui: &Ui) -> Result<Exit> {
    let program = agent.locate(&site.env)?;
    let invocation = if agent.starts_conversation(&args) {
        let prepared = launch::prepare(site, agent, args).await?;
        if let Some(config) = launch::register_if_needed(site, agent)? {
            ui.status(format!(
                "Added our MCP server to {}; `cyborgy mcp uninstall --target {}` removes it.",
                config.display(),
                agent.name
            ));
        }
        prepared.invocation
    } else {
        Invocation::new([], args)
    };
    Ok(Exit::Exec(Box::new(launch::command(&site.env, &program, invocation)?)))
}
