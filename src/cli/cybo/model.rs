//! `cybo model`.

use clap::{Args, Subcommand};

use super::Choice;
use crate::agent::{Engine, Survey};
use crate::cli::ui::{Format, Ui};
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::models::{Model, Status};

#[derive(Debug, Args)]
pub struct ModelArgs {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List the models that the engine offers
    List(Format),
    /// Change the model in cybo.json
    Set {
        /// With a provider alone, the engine picks the model
        #[arg(value_name = "PROVIDER[/MODEL]", value_parser = model_choice)]
        model: ModelChoice,
    },
}

pub fn run(args: ModelArgs, choice: &Choice<'_>, ui: &Ui) -> Result<()> {
    match args.command {
        None => ui.show(args.format, &choice.cybo()?.cybo.model, |model| ui.line(model.label())),
        Some(Command::List(format)) => {
            // This is also how people pick a model before they have a cybo.
            let cybo =
                if choice.slug.is_some() { Some(choice.cybo()?) } else { choice.cybo().ok() };
            let models = offered(choice, choice.engine(cybo.as_ref())?)?;
            ui.show(format, &models, |models| {
                ui.table(
                    ["MODEL", "NAME"],
                    models.iter().map(|model| [model.id.clone(), model.display_name.clone()]),
                    "It offers no models.",
                )
            })
        }
        Some(Command::Set { model }) => {
            let cybo = choice.cybo()?;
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
pub fn offered(choice: &Choice<'_>, engine: Engine) -> Result<Vec<Model>> {
    let Engine::Agent(agent) = engine else { return Ok(Vec::new()) };
    agent.locate(&choice.site.env).map_err(|error| choice.with_alternatives(error))?;
    let catalog = Survey::of(&choice.site.env, &choice.site.dirs).models(agent, &[]);
    if !matches!(catalog.status, Status::Ok | Status::Fallback) {
        return Err(Error::failed(format!(
            "{} gave no models ({})",
            agent.title,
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

pub fn model_choice(text: &str) -> Result<ModelChoice> {
    ModelChoice::parse(text).ok_or_else(|| {
        Error::invalid(format!("`{text}` is not PROVIDER or PROVIDER/MODEL"))
            .hint("run `cybo model list` to see yours")
    })
}
