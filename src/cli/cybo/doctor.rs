//! Implements `cybo doctor`, which checks that a cybo (a saved persona) is able to run.

use super::CyboSelection;
use super::model::list_models;
use crate::agent::{self, Agent, Engine, Prober};
use crate::cli::checks::{self, Check};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::model_catalog::Model;

/// Checks the cybo's manifest, its agent, the agent's login and the model, and prints the results.
pub fn run(format: OutputFormat, selection: &CyboSelection<'_>, ui: &Ui) -> Result<()> {
    let load_result = selection.load_cybo();
    let description = load_result.clone().map(|folder| {
        format!("{} (@{}), in {}", folder.cybo.name, folder.cybo.slug, folder.path.display())
    });
    let mut checks = vec![Check::new("manifest", description, "correct cybo.json")];

    let cybo_folder = load_result.ok();
    if let Engine::Agent(agent) = selection.resolve_engine(cybo_folder.as_ref())? {
        let app = selection.app;
        let version = Prober::new(&app.env, &app.dirs)
            .version(agent)
            .map_err(|error| selection.suggest_installed_agent(error));
        let agent_works = version.is_ok();
        let fix = format!("reinstall it with `{}`", agent.install_command);
        checks.push(Check::new(agent.name, version, &fix));
        if agent_works {
            let model_choice = cybo_folder.map(|folder| folder.cybo.model).unwrap_or_default();
            checks.extend(check_login_and_model(selection, agent, &model_choice));
        }
    }
    checks::report(&checks, format, ui)
}

/// Checks that the agent is signed in to the chosen provider. If so, also checks that the agent
/// offers the chosen model.
fn check_login_and_model(
    selection: &CyboSelection<'_>,
    agent: &'static Agent,
    model_choice: &ModelChoice,
) -> Vec<Check> {
    // An agent with a fixed set of providers lists its models whether or not it is signed in, and
    // accepts model ids that it does not list. Its list therefore says nothing about either check.
    if !agent.driver.providers.is_empty() {
        let detail = format!("only a turn on {} can tell", agent.display_name);
        return vec![Check::absent("auth", &detail), Check::absent("model", &detail)];
    }

    let provider = agent::canonical_provider(model_choice);
    let login_fix = format!("run `{}` to sign in, or set the provider's API key", agent.name);
    let models = match list_provider_models(selection, agent, provider) {
        Ok(models) => models,
        Err(error) => return vec![Check::new("auth", Err(error), &login_fix)],
    };

    let login_detail = format!("signed in to {}", provider.unwrap_or("a provider"));
    let model_detail = describe_chosen_model(&models, agent, model_choice);
    let model_fix = "pick one from `cybo model list`, and run `cybo model set PROVIDER/MODEL`";
    vec![
        Check::new("auth", Ok(login_detail), &login_fix),
        Check::new("model", model_detail, model_fix),
    ]
}

/// Returns the agent's models from `provider`, or from every provider if that is `None`. Fails if
/// there are none, which means that the agent is not signed in.
fn list_provider_models(
    selection: &CyboSelection<'_>,
    agent: &'static Agent,
    provider: Option<&str>,
) -> Result<Vec<Model>> {
    let mut models = list_models(selection, Engine::Agent(agent))?;
    if provider.is_some() {
        models.retain(|model| model.provider.as_deref() == provider);
    }
    if models.is_empty() {
        return Err(Error::failed(format!(
            "{} has no login for provider `{}`",
            agent.display_name,
            provider.unwrap_or_default()
        )));
    }
    Ok(models)
}

/// Returns the full id of the chosen model, or a note that the choice is left to the agent. Fails
/// if the chosen model is not among `models`.
fn describe_chosen_model(
    models: &[Model],
    agent: &Agent,
    model_choice: &ModelChoice,
) -> Result<String> {
    let Some(chosen_id) = &model_choice.model else {
        return Ok("the agent picks the model".to_owned());
    };
    for model in models {
        let id_without_provider = model.id.split_once('/').map(|(_provider, id)| id);
        if model.id == *chosen_id || id_without_provider == Some(chosen_id.as_str()) {
            return Ok(model.id.clone());
        }
    }
    Err(Error::not_found(format!("{} does not list {}", agent.display_name, model_choice.label())))
}
