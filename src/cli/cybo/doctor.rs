//! `cybo doctor`.

use super::CyboSelection;
use super::model::list_models;
use crate::agent::{self, Agent, Engine, Prober};
use crate::cli::checks::{self, Check};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::model_catalog::Model;

pub fn run(format: OutputFormat, choice: &CyboSelection<'_>, ui: &Ui) -> Result<()> {
    let cybo = choice.load_cybo();
    let manifest = cybo.clone().map(|folder| {
        format!("{} (@{}), in {}", folder.cybo.name, folder.cybo.slug, folder.path.display())
    });
    let mut checks = vec![Check::new("manifest", manifest, "correct cybo.json")];

    let cybo = cybo.ok();
    if let Engine::Agent(agent) = choice.resolve_engine(cybo.as_ref())? {
        let version = Prober::new(&choice.site.env, &choice.site.dirs)
            .version(agent)
            .map_err(|error| choice.suggest_installed_agent(error));
        let runs = version.is_ok();
        checks.push(Check::new(
            agent.name,
            version,
            &format!("reinstall it with `{}`", agent.install_command),
        ));
        if runs {
            checks.extend(login_and_model(
                choice,
                agent,
                &cybo.map(|folder| folder.cybo.model).unwrap_or_default(),
            ));
        }
    }
    checks::report(&checks, format, ui)
}

fn login_and_model(
    choice: &CyboSelection<'_>,
    agent: &'static Agent,
    wanted: &ModelChoice,
) -> Vec<Check> {
    // The other agents list models whether or not they are signed in, and take ids that they do not list.
    if !agent.driver.providers.is_empty() {
        return ["auth", "model"]
            .map(|name| {
                Check::absent(name, &format!("only a turn on {} can tell", agent.display_name))
            })
            .into();
    }

    let provider = agent::canonical_provider(wanted);
    let of_provider = |models: Vec<Model>| {
        let models: Vec<_> = models
            .into_iter()
            .filter(|model| provider.is_none() || model.provider.as_deref() == provider)
            .collect();
        let none = || {
            Error::failed(format!(
                "{} has no login for provider `{}`",
                agent.display_name,
                provider.unwrap_or_default()
            ))
        };
        Some(models).filter(|models| !models.is_empty()).ok_or_else(none)
    };
    let models = list_models(choice, Engine::Agent(agent)).and_then(of_provider);
    let signed_in =
        models.clone().map(|_| format!("it has a login for {}", provider.unwrap_or("a provider")));
    let auth = Check::new(
        "auth",
        signed_in,
        &format!("run `{}` to sign in, or set the provider's API key", agent.name),
    );
    let Ok(models) = models else { return vec![auth] };

    let model = match &wanted.model {
        None => Ok("the agent picks it".to_owned()),
        Some(id) => {
            let listed = models.iter().find(|model| {
                model.id == *id || model.id.split_once('/').is_some_and(|(_, own)| own == id)
            });
            listed.map(|model| model.id.clone()).ok_or_else(|| {
                Error::not_found(format!("{} does not list {}", agent.display_name, wanted.label()))
            })
        }
    };
    vec![
        auth,
        Check::new(
            "model",
            model,
            "pick one from `cybo model list`, and run `cybo model set PROVIDER/MODEL`",
        ),
    ]
}
