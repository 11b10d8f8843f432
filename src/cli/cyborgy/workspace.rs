//! Implements `cyborgy workspace`, which shows, merges, shares and syncs workspaces.

use std::path::PathBuf;

use clap::Subcommand;
use serde::Serialize;
use serde_json::json;

use super::{agent_parser, comma_separated, mcp, project_local};
use crate::agent::{ALL_AGENTS, Agent, PLUGIN_NAME};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::launch;
use crate::model::name::Name;
use crate::model::text;
use crate::model::workspace::{Workspace, WorkspaceSummary};
use crate::model::workspace_id::{self, LOCAL_ID_PREFIX};
use crate::ops::instructions::ListInstructions;
use crate::ops::workspace::{
    GetSharers, GetWorkspace, ListUnmergedWorkspaces, MergeWorkspace, ShareWorkspace,
    SummarizeWorkspaces,
};
use crate::project::{FILE_NAME, Project};
use crate::prompt::brief::SkillCatalog;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show what agents get here, and where each thing comes from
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
        /// The agent to build the overlay, or to write project files, for [default: claude]
        #[arg(long, value_name = "AGENT", value_parser = agent_parser())]
        target: Option<&'static Agent>,
        /// Instead write that agent's own MCP config and skills into the project, fit to commit
        #[arg(long, requires = "target")]
        project_local: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
}

/// Runs a subcommand of `cyborgy workspace`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Show(format) => show(format, app, ui).await,
        Command::List(format) => {
            let current_id = app.client()?.caller.workspace.id;
            let summaries = app.call(SummarizeWorkspaces).await?;
            ui.show(format, &summaries, |summaries| print_table(summaries, &current_id, ui))
        }
        Command::Merge { old, publish, format } => merge(&old, publish, format, app, ui).await,
        Command::Share => set_sharing(ShareWorkspace { is_shared: true }, app, ui).await,
        Command::Unshare => set_sharing(ShareWorkspace { is_shared: false }, app, ui).await,
        Command::Sync { target: Some(agent), project_local: true, format } => {
            let report = project_local::sync(app, agent, ui).await?;
            ui.json_if_requested(format, &report)
        }
        Command::Sync { target, format, .. } => {
            build_overlay(target.unwrap_or(ALL_AGENTS[0]), format, app, ui).await
        }
    }
}

/// Prints the current workspace. Also warns about each workspace that this folder belonged to
/// earlier, and that has not been merged into the current one.
async fn show(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let client = app.client()?;
    let project = Project::find(app, app.env.cwd()?)?;
    let (workspace, mut problems) = project.workspace(&client).await?;
    let details = Details::gather(&project, &workspace, app).await?;
    let mut report = serde_json::to_value(Report { workspace: &workspace, details: &details })?;
    for error in problems.take_errors() {
        ui.warn(error);
    }
    for warning in problems.warnings {
        ui.warn(warning);
    }
    let unmerged = app.call(ListUnmergedWorkspaces).await?;
    report["left_behind"] = json!(unmerged);
    for old_workspace in unmerged {
        ui.warn(old_workspace.merge_notice());
    }
    ui.show(format, &report, |_| details.print(&workspace, &project, ui))
}

/// Moves the user's notes, skills and role from another workspace into the current one. `old` is
/// the id or the Git address of the other workspace.
async fn merge(
    old: &str,
    publish: bool,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let merged = app.call(MergeWorkspace { old: workspace_id::normalize_id(old), publish }).await?;
    let current = app.call(GetWorkspace).await?;
    ui.status(format!(
        "Merged {} ({}) into {}.",
        merged.id,
        merged.describe_contents(),
        current.id
    ));
    if let Some(current_role) = &current.role
        && let Some(old_role) = &merged.role
        && old_role != current_role.name.as_str()
    {
        ui.status(format!("This workspace keeps its own role, {}.", current_role.name));
    }
    ui.json_if_requested(format, &merged)
}

/// Shares the user's notes in the current workspace with the other users, or makes them private.
async fn set_sharing(request: ShareWorkspace, app: &AppContext, ui: &Ui) -> Result<()> {
    let is_shared = request.is_shared;
    let id = app.client()?.caller.workspace.id;
    let note_count = app.call(request).await?;
    let notes = text::plural(note_count, "note");
    let readers = if !is_shared {
        "you alone".to_owned()
    } else if let Some(remote) = app.backend.remote() {
        format!("every user of {}", remote.address)
    } else {
        "every user of this store, once `cyborgy serve` serves it".to_owned()
    };
    ui.status(format!("What you write in {id}, {notes} so far, can now be read by {readers}."));
    if is_shared && id.starts_with(LOCAL_ID_PREFIX) {
        ui.warn(
            "this project has no origin, so no other checkout is this workspace; add one, and \
             share again",
        );
    }
    Ok(())
}

/// Builds the overlay (a generated folder outside the repository) that gives agents this
/// workspace's skills, and prints its path.
async fn build_overlay(
    agent: &Agent,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let (plugin_dir, catalog) = launch::sync_skills(app, agent).await?;
    let listed_count = catalog.listed.len();
    ui.status(format!("Built the overlay, with {}.", text::plural(listed_count, "skill")));
    let report = json!({
        "name": PLUGIN_NAME,
        "plugin": plugin_dir.to_string_lossy(),
        "listed_skills": listed_count,
        "unlisted_skills": catalog.unlisted,
    });
    ui.show(format, &report, |_| ui.line(plugin_dir.display()))
}

/// Warns if this folder's workspace id has changed recently, and the old workspace still holds
/// something that has not been merged.
pub async fn warn_if_workspace_changed(app: &AppContext, ui: &Ui) -> Result<()> {
    let client = app.client()?;
    let identity = &client.caller.workspace;
    if !identity.id_changed_recently || identity.previous_ids.is_empty() {
        return Ok(());
    }
    for old_workspace in client.call(ListUnmergedWorkspaces).await? {
        ui.warn(old_workspace.merge_notice());
    }
    Ok(())
}

fn print_table(summaries: &[WorkspaceSummary], current_id: &str, ui: &Ui) -> Result<()> {
    let rows = summaries.iter().map(|summary| {
        let shared = if summary.is_shared { "yes" } else { "no" };
        let current_marker = if summary.id == current_id { " (this one)" } else { "" };
        [
            summary.notes.to_string(),
            summary.skills.to_string(),
            summary.role.clone().unwrap_or_default(),
            shared.to_owned(),
            format!("{}{current_marker}", summary.id),
        ]
    });
    ui.table(
        ["NOTES", "SKILLS", "ROLE", "SHARED", "WORKSPACE"],
        rows,
        "No workspace has anything yet.",
    )
}

/// What `workspace show --json` prints.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    workspace: &'a Workspace,
    #[serde(flatten)]
    details: &'a Details,
}

/// What `workspace show` says beside the role and the skills.
#[derive(Serialize)]
struct Details {
    project_file: Option<PathBuf>,
    /// Why the role applies, and where it is defined if that is not the store.
    role_from: Option<String>,
    mcp_servers: Vec<Origin>,
    team_notes: Vec<String>,
    instructions: Vec<String>,
    shared_by: Vec<String>,
}

#[derive(Serialize)]
struct Origin {
    name: Name,
    from: String,
    is_trusted: bool,
}

impl Details {
    async fn gather(
        project: &Project<'_>,
        workspace: &Workspace,
        app: &AppContext,
    ) -> Result<Self> {
        let client = app.client()?;
        let is_assigned = client.call(GetWorkspace).await?.role.is_some();
        let role_from = workspace.role.as_ref().map(|role| {
            let reason = match (&client.caller.role, is_assigned) {
                (Some(_), _) => "chosen",
                (None, true) => "assigned",
                (None, false) => "default",
            };
            if project.has_role(&role.name) {
                format!("{reason}, {FILE_NAME}")
            } else {
                reason.to_owned()
            }
        });
        let servers = project.list_servers(&client).await?.into_iter();
        let origins = servers.filter(|listed| !listed.is_overridden).map(|listed| Origin {
            from: mcp::describe_origin(&listed),
            is_trusted: listed.is_trusted(),
            name: listed.server.name,
        });
        let instructions = client.call(ListInstructions).await?;
        Ok(Self {
            project_file: project.has_file.then(|| project.dir.join(FILE_NAME)),
            role_from,
            mcp_servers: origins.collect(),
            team_notes: project
                .note_files()?
                .iter()
                .map(|file| project.source_name(&file.path))
                .collect(),
            instructions: instructions.into_iter().map(|instructions| instructions.name).collect(),
            shared_by: client.call(GetSharers).await?,
        })
    }

    fn print(&self, workspace: &Workspace, project: &Project<'_>, ui: &Ui) -> Result<()> {
        let SkillCatalog { listed, unlisted } = SkillCatalog::within_budget(&workspace.skills);
        let skill_labels = listed.iter().map(|skill| {
            let from = if project.is_own_skill(workspace.role.as_ref(), skill) {
                FILE_NAME
            } else {
                skill.enabled_by.label()
            };
            format!("{} ({from})", skill.name)
        });
        let mut skills = comma_separated(skill_labels);
        if unlisted > 0 {
            skills += &format!(", and {unlisted} more that agents find by searching");
        }
        if skills.is_empty() {
            skills = "none".to_owned();
        }
        let role = match (&workspace.role, &self.role_from) {
            (Some(role), Some(from)) => format!("{} ({from})", role.name),
            _ => "none".to_owned(),
        };
        let servers = self.mcp_servers.iter().map(|Origin { name, from, is_trusted }| {
            format!("{name} ({from}{})", if *is_trusted { "" } else { ", not trusted" })
        });
        let mut fields = vec![
            ("Workspace", workspace.id.clone()),
            ("Project file", self.project_file.iter().map(|path| path.to_string_lossy()).collect()),
            ("Role", role),
            ("Skills", skills),
            ("MCP servers", comma_separated(servers)),
            ("Team notes", comma_separated(&self.team_notes)),
            ("Instructions", comma_separated(&self.instructions)),
            ("Shared by", comma_separated(&self.shared_by)),
        ];
        fields.retain(|(_, value)| !value.is_empty());
        ui.fields(&fields)
    }
}
