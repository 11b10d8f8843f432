//! `cyborgy models`.

use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};
use serde_json::json;

use super::ProbeTimeoutArgs;
use crate::agent::{self, ModelSourceKind};
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::model_catalog::{ModelCatalog, ModelCatalogStatus};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the models that each installed agent offers
    List(ListArgs),
}

#[derive(Debug, Args)]
pub struct ListArgs {
    /// Ask only this agent
    #[arg(long, value_name = "AGENT", default_value = "all",
        value_parser = PossibleValuesParser::new(
            agent::ALL_AGENTS.iter().map(|agent| agent.name).chain(["all"])
        ))]
    tool: String,
    /// Leave out fixed lists, which may not be what your account can use
    #[arg(long)]
    no_fallback: bool,
    /// Do not read an agent's `/model` selector in a hidden terminal
    #[arg(long)]
    no_interactive_probe: bool,
    /// Take an answer from the last 15 minutes, where there is one
    #[arg(long)]
    cached: bool,
    #[command(flatten)]
    timeout: ProbeTimeoutArgs,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn run(Command::List(args): Command, site: &AppContext, ui: &Ui) -> Result<()> {
    let agents =
        agent::find_by_name(&args.tool).map_or(agent::ALL_AGENTS.to_vec(), |agent| vec![agent]);
    let excluded = [
        (args.no_fallback, ModelSourceKind::Fallback),
        (args.no_interactive_probe, ModelSourceKind::Interactive),
    ];
    let excluded: Vec<_> = excluded
        .into_iter()
        .filter_map(|(is_excluded, kind)| is_excluded.then_some(kind))
        .collect();
    let catalogs = args.timeout.prober(site).map_parallel(&agents, |survey, agent| {
        if args.cached {
            survey.cached_models(agent, &excluded)
        } else {
            survey.fetch_models(agent, &excluded)
        }
    });

    ui.show(args.format, &json!({"catalogs": catalogs}), |_| {
        let (missing, installed): (Vec<_>, Vec<_>) =
            catalogs.iter().partition(|catalog| catalog.status == ModelCatalogStatus::Unavailable);
        installed.into_iter().try_for_each(|catalog| show(catalog, ui))?;
        super::report_missing_agents(ui, missing.iter().map(|catalog| &*catalog.tool));
        Ok(())
    })
}

fn show(catalog: &ModelCatalog, ui: &Ui) -> Result<()> {
    let ModelCatalog { tool, status, source, reason, models, .. } = catalog;
    let (source, reason) =
        (source.as_deref().unwrap_or_default(), reason.as_deref().unwrap_or_default());
    ui.line(match status {
        ModelCatalogStatus::Ok => format!("{tool}, from {source}"),
        ModelCatalogStatus::Fallback => {
            format!("{tool}, a fallback from {source} ({reason})").replace(" ()", "")
        }
        ModelCatalogStatus::Unknown | ModelCatalogStatus::Unavailable => {
            format!("{tool}: unknown, as {reason}")
        }
        ModelCatalogStatus::Error => format!("{tool}: failed ({reason})"),
    })?;
    let width = models.iter().map(|model| model.id.chars().count()).max().unwrap_or_default();
    for model in models {
        let name = if model.display_name == model.id { "" } else { &model.display_name };
        ui.line(format!("  {:width$}  {name}", model.id).trim_end())?;
    }
    Ok(())
}
