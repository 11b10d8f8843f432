//! `cybervisor init` and `cybervisor use`.

use clap::Args;
use serde_json::json;

use crate::agent::Engine;
use crate::backend::AppContext;
use crate::cli::engine_parser;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::pipeline;
use crate::pipeline::scaffold::Scaffold;

#[derive(Debug, Args)]
pub struct InitArgs {
    /// By default `speckit` if there is a .specify folder, and otherwise `standalone`
    #[arg(long)]
    template: Option<Scaffold>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct UseArgs {
    /// The agent
    #[arg(value_parser = engine_parser())]
    agent: Engine,
}

pub fn init(args: InitArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let project = site.env.cwd()?;
    let scaffold = args.template.unwrap_or_else(|| Scaffold::detect(project));
    let files = scaffold.write(project)?;
    let listed: Vec<_> =
        files.iter().map(|(path, is_new)| json!({"name": path, "created": is_new})).collect();
    ui.show(args.format, &listed, |_| {
        files.iter().try_for_each(|(path, is_new)| {
            ui.line(format!("{} {}", if *is_new { "created" } else { "kept   " }, path.display()))
        })
    })?;
    let kind = if scaffold == Scaffold::Speckit { "Spec Kit" } else { "standalone" };
    ui.status(format!(
        "This is the {kind} pipeline. Try it with `cybervisor --agent mock \"the task\"`, then \
         leave out `--agent mock`."
    ));
    Ok(())
}

pub fn set_default_agent(
    UseArgs { agent: engine }: UseArgs,
    site: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let (file, outranking) = pipeline::set_default_agent(&site.env, engine)?;
    ui.status(format!(
        "Stages now run on {} by default, as {} says.",
        engine.name(),
        file.display()
    ));
    if let Some(file) = outranking {
        ui.warn(format!("in this folder, {} decides instead", file.display()));
    }
    if let Engine::Agent(agent) = engine
        && let Err(missing) = agent.find_executable(&site.env)
    {
        ui.warn(missing);
    }
    Ok(())
}
