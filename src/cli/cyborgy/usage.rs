//! `cyborgy usage`.

use clap::Args;

use super::{ProbeTimeoutArgs, agent_parser};
use crate::agent::{self, Agent};
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::quota::{QuotaStatus, QuotaUsage};
use crate::model::text;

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

pub fn run(args: UsageArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let agents = args.tool.map_or(agent::ALL_AGENTS.to_vec(), |agent| vec![agent]);
    let report =
        args.timeout.prober(site).map_parallel(&agents, |survey, agent| survey.fetch_usage(agent));
    ui.show(args.format, &report, |report| {
        let (missing, installed): (Vec<_>, Vec<_>) =
            report.iter().partition(|usage| usage.status == QuotaStatus::Unavailable);
        ui.table(
            ["AGENT", "WINDOW", "USED", "LEFT", "RESETS"],
            installed.iter().flat_map(|usage| rows(usage)),
            "No agent to ask.",
        )?;
        for usage in installed {
            usage.reason.iter().for_each(|reason| ui.status(format!("{}: {reason}", usage.name)));
        }
        super::report_missing_agents(ui, missing.iter().map(|usage| &*usage.name));
        Ok(())
    })
}

fn rows(usage: &QuotaUsage) -> Vec<[String; 5]> {
    const UNKNOWN: &str = "unknown";
    if usage.windows.is_empty() {
        return vec![[&usage.name, "-", UNKNOWN, UNKNOWN, UNKNOWN].map(str::to_owned)];
    }
    let rows = usage.windows.iter().map(|window| {
        let exact = window.resets_at.map(text::format_time);
        [
            usage.name.clone(),
            window.name.clone(),
            format!("{}%", window.used_percent),
            format!("{}%", window.remaining_percent),
            exact.or(window.resets.clone()).unwrap_or(UNKNOWN.to_owned()),
        ]
    });
    rows.collect()
}
