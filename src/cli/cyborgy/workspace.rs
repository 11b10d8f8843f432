//! `cyborgy workspace`.

use clap::Subcommand;
use serde_json::json;

use super::{agent_parser, comma_separated, project_files};
use crate::agent::{Agent, PLUGIN_NAME};
use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::launch;
use crate::model::brief::SkillCatalog;
use crate::model::text;
use crate::model::workspace::{self, LOCAL_ID_PREFIX, Workspace, WorkspaceSummary};
use crate::ops::workspace::{
    GetSharers, GetWorkspace, ListUnmergedWorkspaces, MergeWorkspace, ShareWorkspace,
    SummarizeWorkspaces,
};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show this workspace's identity, role and skills
    Show(OutputFormat),
    /// List the workspaces in which you have notes, skills or a role
    List(OutputFormat),
    /// Move your notes, skills and role here from another workspace, as after a change of origin
    Merge {
        /// Its id, as `list` shows it, or its Git address
        old: String,
        /// Move private notes even if you share this workspace, so that the team reads them
        #[arg(long)]
        publish: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Let the others on your server read your notes in this workspace, also later ones
    Share,
    /// Make them private again
    Unshare,
    /// Build the overlay with the skills now, as a launch does by itself, and print where it is
    Sync {
        /// The agent to write project files for; the overlay serves every agent
        #[arg(long, value_name = "AGENT", value_parser = agent_parser())]
        target: Option<&'static Agent>,
        /// Instead write that agent's own MCP config and skills into the project, fit to commit
        #[arg(long, requires = "target")]
        project_local: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
}

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Show(format) => {
            let (workspace, sharers) =
                (site.call(GetWorkspace).await?, site.call(GetSharers).await?);
            let mut report = serde_json::to_value(&workspace)?;
            report["shared_by"] = json!(sharers);
            let left_behind = site.call(ListUnmergedWorkspaces).await?;
            report["left_behind"] = json!(left_behind);
            for workspace in left_behind {
                ui.warn(workspace.merge_notice());
            }
            ui.show(format, &report, |_| show(&workspace, &sharers, ui))
        }
        Command::List(format) => {
            let current = site.client()?.caller.workspace.id;
            let summaries = site.call(SummarizeWorkspaces).await?;
            ui.show(format, &summaries, |summaries| list(summaries, &current, ui))
        }
        Command::Merge { old, publish, format } => {
            let merged =
                site.call(MergeWorkspace { old: workspace::normalize_id(&old), publish }).await?;
            let current = site.call(GetWorkspace).await?;
            ui.status(format!(
                "Merged {} ({}) into {}.",
                merged.id,
                merged.describe_contents(),
                current.id
            ));
            let role = current.role.map(|role| role.name.to_string());
            if let Some(role) =
                role.filter(|role| merged.role.as_ref().is_some_and(|old| old != role))
            {
                ui.status(format!("This workspace keeps its own role, {role}."));
            }
            ui.json_if_requested(format, &merged)
        }
        Command::Share | Command::Unshare => {
            let (is_shared, id) =
                (matches!(command, Command::Share), site.client()?.caller.workspace.id);
            let notes = text::plural(site.call(ShareWorkspace { is_shared }).await?, "note");
            let who = match (is_shared, site.backend.remote()) {
                (true, Some(remote)) => format!("every user of {}", remote.address),
                (true, None) => {
                    "every user of this store, once `cyborgy serve` serves it".to_owned()
                }
                (false, _) => "you alone".to_owned(),
            };
            ui.status(format!("What you write in {id}, {notes} so far, can now be read by {who}."));
            if is_shared && id.starts_with(LOCAL_ID_PREFIX) {
                ui.warn(
                    "this project has no origin, so no other checkout is this workspace; add one, \
                     and share again",
                );
            }
            Ok(())
        }
        Command::Sync { target: Some(agent), project_local: true, format } => {
            ui.json_if_requested(format, &project_files::sync(site, agent, ui).await?)
        }
        Command::Sync { format, .. } => {
            let (plugin, SkillCatalog { listed, unlisted }) = launch::sync_skills(site).await?;
            ui.status(format!("Built the overlay, with {}.", text::plural(listed.len(), "skill")));
            let synced = json!({
                "name": PLUGIN_NAME,
                "plugin": plugin.to_string_lossy(),
                "listed_skills": listed.len(),
                "unlisted_skills": unlisted,
            });
            ui.show(format, &synced, |_| ui.line(plugin.display()))
        }
    }
}

/// Warns if the folder has lately changed its workspace, and left something in the old one.
pub async fn warn_if_workspace_changed(site: &AppContext, ui: &Ui) -> Result<()> {
    let client = site.client()?;
    let identity = &client.caller.workspace;
    if identity.id_changed_recently && !identity.previous_ids.is_empty() {
        for workspace in client.call(ListUnmergedWorkspaces).await? {
            ui.warn(workspace.merge_notice());
        }
    }
    Ok(())
}

fn list(summaries: &[WorkspaceSummary], current: &str, ui: &Ui) -> Result<()> {
    let rows = summaries.iter().map(|summary| {
        [
            summary.notes.to_string(),
            summary.skills.to_string(),
            summary.role.clone().unwrap_or_default(),
            if summary.is_shared { "yes" } else { "no" }.to_owned(),
            format!("{}{}", summary.id, if summary.id == current { " (this one)" } else { "" }),
        ]
    });
    ui.table(
        ["NOTES", "SKILLS", "ROLE", "SHARED", "WORKSPACE"],
        rows,
        "No workspace has anything yet.",
    )
}

fn show(workspace: &Workspace, sharers: &[String], ui: &Ui) -> Result<()> {
    let SkillCatalog { listed, unlisted } = SkillCatalog::within_budget(&workspace.skills);
    let mut skills = comma_separated(
        listed.iter().map(|skill| format!("{} ({})", skill.name, skill.enabled_by.label())),
    );
    if unlisted > 0 {
        skills += &format!(", and {unlisted} more that agents find by searching");
    }
    ui.fields(&[
        ("Workspace", workspace.id.clone()),
        ("Role", workspace.role.as_ref().map_or("none".to_owned(), |role| role.name.to_string())),
        ("Skills", if skills.is_empty() { "none".to_owned() } else { skills }),
        ("Shared by", comma_separated(sharers)),
    ])
}
