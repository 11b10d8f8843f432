//! Implements `cybervisor init` and `cybervisor use`.

use clap::Args;
use serde_json::json;

use crate::agent::Engine;
use crate::cli::engine_parser;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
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

/// Writes a starter pipeline into the current directory, and lists the files that were created or
/// already existed.
pub fn init(args: InitArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let project_dir = app.env.cwd()?;
    let scaffold = args.template.unwrap_or_else(|| Scaffold::detect(project_dir));
    let files = scaffold.write(project_dir)?;

    let report: Vec<_> =
        files.iter().map(|(path, is_new)| json!({"name": path, "created": is_new})).collect();
    ui.show(args.format, &report, |_| {
        for (path, is_new) in &files {
            let action = if *is_new { "created" } else { "kept   " };
            ui.line(format!("{action} {}", path.display()))?;
        }
        Ok(())
    })?;

    let template_name = if scaffold == Scaffold::Speckit { "Spec Kit" } else { "standalone" };
    ui.status(format!(
        "This is the {template_name} pipeline. Try it with `cybervisor --agent mock \"the task\"`, \
         then leave out `--agent mock`."
    ));
    Ok(())
}

/// Saves the default agent in the user's config. Warns if the project's config overrides that
/// choice, or if the agent is not installed.
pub fn set_default_agent(args: UseArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let engine = args.agent;
    let (user_config, project_override) = pipeline::set_default_agent(&app.env, engine)?;
    ui.status(format!(
        "Stages now run on {} by default, as {} says.",
        engine.name(),
        user_config.display()
    ));
    if let Some(project_config) = project_override {
        ui.warn(format!("in this folder, {} decides instead", project_config.display()));
    }
    if let Engine::Agent(agent) = engine
        && let Err(error) = agent.find_executable(&app.env)
    {
        ui.warn(error);
    }
    Ok(())
}
