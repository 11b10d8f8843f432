//! Implements `cyborgy models`, which lists the models that the installed agents offer.

use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};
use serde_json::json;

use super::ProbeTimeoutArgs;
use crate::agent::{self, ModelSourceKind};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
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

/// Asks the selected agents for their models in parallel, and prints the catalog of each.
pub fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    let Command::List(args) = command;
    let agents = match agent::find_by_name(&args.tool) {
        Some(agent) => vec![agent],
        // The only other value that clap accepts is `all`.
        None => agent::ALL_AGENTS.to_vec(),
    };
    let mut excluded_sources = Vec::new();
    if args.no_fallback {
        excluded_sources.push(ModelSourceKind::Fallback);
    }
    if args.no_interactive_probe {
        excluded_sources.push(ModelSourceKind::Interactive);
    }
    let catalogs = args.timeout.prober(app).map_parallel(&agents, |prober, agent| {
        if args.cached {
            prober.cached_models(agent, &excluded_sources)
        } else {
            prober.fetch_models(agent, &excluded_sources)
        }
    });

    ui.show(args.format, &json!({"catalogs": catalogs}), |_| {
        let mut missing_agents = Vec::new();
        for catalog in &catalogs {
            if catalog.status == ModelCatalogStatus::Unavailable {
                missing_agents.push(&*catalog.tool);
            } else {
                print_catalog(catalog, ui)?;
            }
        }
        super::report_missing_agents(ui, missing_agents);
        Ok(())
    })
}

/// Prints a heading for one agent, followed by a line for each of its models.
fn print_catalog(catalog: &ModelCatalog, ui: &Ui) -> Result<()> {
    ui.line(catalog_heading(catalog))?;
    let id_width =
        catalog.models.iter().map(|model| model.id.chars().count()).max().unwrap_or_default();
    for model in &catalog.models {
        let name = if model.display_name == model.id { "" } else { &model.display_name };
        ui.line(format!("  {:id_width$}  {name}", model.id).trim_end())?;
    }
    Ok(())
}

/// Returns a line that names the agent, and says where its models come from or why they are
/// unknown.
fn catalog_heading(catalog: &ModelCatalog) -> String {
    let agent_name = &catalog.tool;
    let source = catalog.source.as_deref().unwrap_or_default();
    let reason = catalog.reason.as_deref().unwrap_or_default();
    match catalog.status {
        ModelCatalogStatus::Ok => format!("{agent_name}, from {source}"),
        ModelCatalogStatus::Fallback => {
            // A fallback may have no reason, in which case the empty parentheses are removed.
            format!("{agent_name}, a fallback from {source} ({reason})").replace(" ()", "")
        }
        ModelCatalogStatus::Unknown | ModelCatalogStatus::Unavailable => {
            format!("{agent_name}: unknown, as {reason}")
        }
        ModelCatalogStatus::Error => format!("{agent_name}: failed ({reason})"),
    }
}
