//! Implements `cyborgy usage`, which shows how much of each agent's quota has been used.

use clap::Args;

use super::{ProbeTimeoutArgs, agent_parser};
use crate::agent::{self, Agent};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::quota::{QuotaStatus, QuotaUsage};
use crate::model::text;

/// The text of a table cell whose value the agent did not report.
const UNKNOWN: &str = "unknown";

#[derive(Debug, Args)]
pub struct UsageArgs {
    /// Ask only this agent
    #[arg(long, value_name = "AGENT", value_parser = agent_parser())]
    tool: Option<&'static Agent>,
    #[command(flatten)]
    timeout: ProbeTimeoutArgs,
    #[command(flatten)]
    format: OutputFormat,
}

/// Asks the agents for their quota usage in parallel, and prints the results.
pub fn run(args: UsageArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let agents = match args.tool {
        Some(agent) => vec![agent],
        None => agent::ALL_AGENTS.to_vec(),
    };
    let prober = args.timeout.prober(app);
    let usages = prober.map_parallel(&agents, |prober, agent| prober.fetch_usage(agent));
    ui.show(args.format, &usages, |usages| print_report(usages, ui))
}

/// Prints a table of the installed agents, then any reason that came with an agent's result, and
/// then the names of the agents that are not installed.
fn print_report(usages: &[QuotaUsage], ui: &Ui) -> Result<()> {
    let (missing, installed): (Vec<_>, Vec<_>) =
        usages.iter().partition(|usage| usage.status == QuotaStatus::Unavailable);
    let rows = installed.iter().flat_map(|usage| table_rows(usage));
    ui.table(["AGENT", "WINDOW", "USED", "LEFT", "RESETS"], rows, "No agent to ask.")?;
    for usage in installed {
        if let Some(reason) = &usage.reason {
            ui.status(format!("{}: {reason}", usage.name));
        }
    }
    super::report_missing_agents(ui, missing.iter().map(|usage| usage.name.as_str()));
    Ok(())
}

/// Returns one row for each of an agent's quota windows, or a placeholder row if it reported none.
fn table_rows(usage: &QuotaUsage) -> Vec<[String; 5]> {
    if usage.windows.is_empty() {
        return vec![[&usage.name, "-", UNKNOWN, UNKNOWN, UNKNOWN].map(str::to_owned)];
    }
    let rows = usage.windows.iter().map(|window| {
        let resets = match (window.resets_at, &window.resets) {
            (Some(time), _) => text::format_time(time),
            (None, Some(description)) => description.clone(),
            (None, None) => UNKNOWN.to_owned(),
        };
        [
            usage.name.clone(),
            window.name.clone(),
            format!("{}%", window.used_percent),
            format!("{}%", window.remaining_percent),
            resets,
        ]
    });
    rows.collect()
}
