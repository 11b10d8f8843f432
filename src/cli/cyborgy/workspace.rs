//! `cyborgy workspace`.

use clap::Subcommand;
use serde::Serialize;

use super::{agent_parser, comma_separated, project_files};
use crate::agent::{self, Agent, Args};
use crate::backend::Site;
use crate::cli::ui::{Format, Ui};
use crate::error::Result;
use crate::launch;
use crate::model::brief::Catalog;
use crate::model::workspace::Workspace;
use crate::ops::workspace::GetWorkspace;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show this workspace's identity, role and skills
    Show(Format),
    /// Build the overlays now, as each launch does by itself
    Sync {
        /// Build for this agent, and not for all that are installed
        #[arg(long, value_name = "AGENT", value_parser = agent_parser())]
        target: Option<&'static Agent>,
        /// Instead write that agent's own MCP config and skills into the project, fit to commit
        #[arg(long, requires = "target")]
        project_local: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Serialize)]
struct Synced {
    name: &'static str,
    plugin: String,
    listed_skills: usize,
    unlisted_skills: usize,
}

pub async fn run(command: Command, site: &Site, ui: &Ui) -> Result<()> {
    match command {
        Command::Show(format) => {
            ui.show(format, &site.call(GetWorkspace).await?, |workspace| show(workspace, ui))
        }
        Command::Sync { target: Some(agent), project_local: true, format } => {
            ui.show(format, &project_files::sync(site, agent, ui).await?, |_| Ok(()))
        }
        Command::Sync { target, format, .. } => {
            let installed = agent::ALL.into_iter().filter(|agent| agent.locate(&site.env).is_ok());
            let mut report = Vec::new();
            for agent in target.map_or_else(|| installed.collect(), |agent| vec![agent]) {
                let prepared = launch::prepare(site, agent, Args::default()).await?;
                report.push(Synced {
                    name: agent.name,
                    plugin: prepared.plugin.display().to_string(),
                    listed_skills: prepared.catalog.listed.len(),
                    unlisted_skills: prepared.catalog.unlisted,
                });
            }
            ui.show(format, &report, |report| {
                let rows = report.iter().map(|synced| {
                    [
                        synced.name.to_owned(),
                        synced.listed_skills.to_string(),
                        synced.plugin.clone(),
                    ]
                });
                ui.table(["AGENT", "SKILLS", "PLUGIN"], rows, "No agent is installed.")
            })
        }
    }
}

fn show(workspace: &Workspace, ui: &Ui) -> Result<()> {
    let Catalog { listed, unlisted } = Catalog::within_budget(&workspace.skills);
    let mut skills = comma_separated(
        listed.iter().map(|skill| format!("{} ({})", skill.name, skill.via.label())),
    );
    if unlisted > 0 {
        skills += &format!(", and {unlisted} more that agents find by searching");
    }
    ui.fields(&[
        ("Workspace", workspace.id.clone()),
        ("Role", workspace.role.as_ref().map_or("none".to_owned(), |role| role.name.to_string())),
        ("Skills", if skills.is_empty() { "none".to_owned() } else { skills }),
    ])
}
