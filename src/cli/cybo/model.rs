//! `cybo model`.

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

pub fn run(args: ModelArgs, choice: &CyboSelection<'_>, ui: &Ui) -> Result<()> {
    match args.command {
        None => {
            ui.show(args.format, &choice.load_cybo()?.cybo.model, |model| ui.line(model.label()))
        }
        Some(Command::List(format)) => {
            // This is also how people pick a model before they have a cybo.
            let cybo = if choice.slug.is_some() {
                Some(choice.load_cybo()?)
            } else {
                choice.load_cybo().ok()
            };
            let models = list_models(choice, choice.resolve_engine(cybo.as_ref())?)?;
            ui.show(format, &models, |models| {
                ui.table(
                    ["MODEL", "NAME"],
                    models.iter().map(|model| [model.id.clone(), model.display_name.clone()]),
                    "It offers no models.",
                )
            })
        }
        Some(Command::Set { model }) => {
            let cybo = choice.load_cybo()?;
            cybo.set_model(&model)?;
            let (name, label) = (&cybo.cybo.name, model.label());
            ui.status(match model.model {
                Some(_) => format!("{name} now uses {label}."),
                None => format!(
                    "{name} now uses provider {label}, and no particular model. For a model, give \
                     PROVIDER/MODEL."
                ),
            });
            Ok(())
        }
    }
}

/// The engine's models, each as `model set` takes it.
pub fn list_models(choice: &CyboSelection<'_>, engine: Engine) -> Result<Vec<Model>> {
    let Engine::Agent(agent) = engine else { return Ok(Vec::new()) };
    agent
        .find_executable(&choice.site.env)
        .map_err(|error| choice.suggest_installed_agent(error))?;
    let catalog = Prober::new(&choice.site.env, &choice.site.dirs).fetch_models(agent, &[]);
    if !matches!(catalog.status, ModelCatalogStatus::Ok | ModelCatalogStatus::Fallback) {
        return Err(Error::failed(format!(
            "{} gave no models ({})",
            agent.display_name,
            catalog.reason.unwrap_or_default()
        ))
        .hint(format!("run `{}` to sign in, or set its API key", agent.name)));
    }
    let prefix =
        agent.driver.providers.first().map(|provider| format!("{provider}/")).unwrap_or_default();
    Ok(catalog
        .models
        .into_iter()
        .map(|model| Model { id: format!("{prefix}{}", model.id), ..model })
        .collect())
}

pub fn parse_model_choice(text: &str) -> Result<ModelChoice> {
    ModelChoice::parse(text).ok_or_else(|| {
        Error::invalid(format!("`{text}` is not PROVIDER or PROVIDER/MODEL"))
            .hint("run `cybo model list` to see yours")
    })
}
