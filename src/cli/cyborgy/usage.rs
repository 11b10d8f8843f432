//! `cyborgy usage`.

use clap::Args;

use super::{Timeout, agent_parser};
use crate::agent::{self, Agent};
use crate::backend::Site;
use crate::cli::ui::{Format, Ui};
use crate::error::Result;
use crate::model::quota::{Status, Usage};
use crate::model::text;

#[derive(Debug, Args)]
pub struct UsageArgs {
    /// Ask only this agent
    #[arg(long, value_name = "AGENT", value_parser = agent_parser())]
    tool: Option<&'static Agent>,
    #[command(flatten)]
    timeout: Timeout,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: UsageArgs, site: &Site, ui: &Ui) -> Result<()> {
    let agents = args.tool.map_or(agent::ALL.to_vec(), |agent| vec![agent]);
    let report = args.timeout.survey(site).each(&agents, |survey, agent| survey.usage(agent));
    ui.show(args.format, &report, |report| {
        let (missing, installed): (Vec<_>, Vec<_>) =
            report.iter().partition(|usage| usage.status == Status::Unavailable);
        ui.table(
            ["AGENT", "WINDOW", "USED", "LEFT", "RESETS"],
            installed.iter().flat_map(|usage| rows(usage)),
            "No agent to ask.",
        )?;
        for usage in installed {
            usage.reason.iter().for_each(|reason| ui.status(format!("{}: {reason}", usage.name)));
        }
        super::report_missing(ui, missing.iter().map(|usage| &*usage.name));
        Ok(())
    })
}

fn rows(usage: &Usage) -> Vec<[String; 5]> {
    const UNKNOWN: &str = "unknown";
    if usage.windows.is_empty() {
        return vec![[&usage.name, "-", UNKNOWN, UNKNOWN, UNKNOWN].map(str::to_owned)];
    }
    let rows = usage.windows.iter().map(|window| {
        let exact = window.resets_at.map(text::time);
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
