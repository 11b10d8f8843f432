//! `cyborgy AGENT`.

use crate::agent::{Agent, Args, Invocation};
use crate::backend::Site;
use crate::cli::Exit;
use crate::error::Result;
use crate::launch;

pub async fn run(agent: &Agent, args: Args, site: &Site) -> Result<Exit> {
    let program = agent.locate(&site.env)?;
    let invocation = if agent.starts_conversation(&args) {
        launch::prepare(site, agent, args).await?.invocation
    } else {
        Invocation::new([], args)
    };
    Ok(Exit::Exec(Box::new(launch::command(&site.env, &program, invocation)?)))
}
