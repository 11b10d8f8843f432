//! Implements `cybo model`, which shows, lists and changes the model of a cybo (a saved persona).
//!
//! The available models depend on the engine, which is an agent CLI or the mock.

use clap::{Args, Subcommand};

use super::CyboSelection;
use crate::agent::{Engine, Prober};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::model_catalog::{Model, ModelCatalogStatus};

#[derive(Debug, Args)]
pub struct ModelArgs {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List the models that the engine offers
    List(OutputFormat),
    /// Change the model in cybo.json
    Set {
        /// With a provider alone, the engine picks the model
        #[arg(value_name = "PROVIDER[/MODEL]", value_parser = parse_model_choice)]
        model: ModelChoice,
    },
}

/// Runs the chosen subcommand, or prints the cybo's current model if there is none.
pub fn run(args: ModelArgs, selection: &CyboSelection<'_>, ui: &Ui) -> Result<()> {
    match args.command {
        None => {
            let cybo = selection.load_cybo()?.cybo;
            ui.show(args.format, &cybo.model, |model| ui.line(model.label()))
        }
        Some(Command::List(format)) => print_available_models(format, selection, ui),
        Some(Command::Set { model }) => set_model(&model, selection, ui),
    }
}

fn print_available_models(
    format: OutputFormat,
    selection: &CyboSelection<'_>,
    ui: &Ui,
) -> Result<()> {
    // People also use this list to pick a model before they have a cybo, so failing to load the
    // cybo is an error only if the user gave a slug.
    let cybo_folder = if selection.slug.is_some() {
        Some(selection.load_cybo()?)
    } else {
        selection.load_cybo().ok()
    };
    let engine = selection.resolve_engine(cybo_folder.as_ref())?;
    let models = list_models(selection, engine)?;
    ui.show(format, &models, |models| {
        let rows = models.iter().map(|model| [model.id.clone(), model.display_name.clone()]);
        ui.table(["MODEL", "NAME"], rows, "The engine offers no models.")
    })
}

fn set_model(model_choice: &ModelChoice, selection: &CyboSelection<'_>, ui: &Ui) -> Result<()> {
    let cybo_folder = selection.load_cybo()?;
    cybo_folder.set_model(model_choice)?;

    let name = &cybo_folder.cybo.name;
    let label = model_choice.label();
    if model_choice.model.is_some() {
        ui.status(format!("{name} now uses {label}."));
    } else {
        ui.status(format!(
            "{name} now uses provider {label}, and no particular model. For a model, give \
             PROVIDER/MODEL."
        ));
    }
    Ok(())
}

/// Returns the models that the engine offers, with ids in the form that `cybo model set` accepts.
pub fn list_models(selection: &CyboSelection<'_>, engine: Engine) -> Result<Vec<Model>> {
    let Engine::Agent(agent) = engine else { return Ok(Vec::new()) };
    let app = selection.app;
    agent.find_executable(&app.env).map_err(|error| selection.suggest_installed_agent(error))?;

    let excluded_sources = [];
    let catalog = Prober::new(&app.env, &app.dirs).fetch_models(agent, &excluded_sources);
    if !matches!(catalog.status, ModelCatalogStatus::Ok | ModelCatalogStatus::Fallback) {
        let reason = catalog.reason.unwrap_or_default();
        return Err(Error::failed(format!("{} gave no models ({reason})", agent.display_name))
            .hint(format!("run `{}` to sign in, or set its API key", agent.name)));
    }

    // An agent with a fixed set of providers lists bare ids, so add its first provider to each.
    let mut models = catalog.models;
    if let Some(provider) = agent.driver.providers.first() {
        for model in &mut models {
            model.id = format!("{provider}/{}", model.id);
        }
    }
    Ok(models)
}

/// Parses an argument of the form `PROVIDER` or `PROVIDER/MODEL`.
pub fn parse_model_choice(text: &str) -> Result<ModelChoice> {
    ModelChoice::parse(text).ok_or_else(|| {
        Error::invalid(format!("`{text}` is not PROVIDER or PROVIDER/MODEL"))
            .hint("run `cybo model list` to see yours")
    })
}
