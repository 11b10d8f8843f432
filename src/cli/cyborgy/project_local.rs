//! Writes an agent's MCP config and skills into the project for `--project-local`, and reports each
//! change.

use crate::agent::Agent;
use crate::cli::Ui;
use crate::client::AppContext;
use crate::error::Result;
use crate::launch::{FileChange, FileChangeKind, McpRegistration, ProjectInstaller};
use crate::model::name::Name;
use crate::model::skill::EnabledBy;
use crate::ops::workspace::GetWorkspace;
use crate::project::Project;

/// Makes the project's files match the workspace, and prints and returns each file's change.
///
/// Registers the MCP server, writes the workspace's skills, and removes the unedited skills that
/// this device wrote earlier and the workspace no longer has.
pub async fn sync(app: &AppContext, agent: &Agent, ui: &Ui) -> Result<Vec<FileChange>> {
    let project = ProjectInstaller::for_current_dir(app, agent)?;
    let workspace = app.call(GetWorkspace).await?;
    // This fails if the chosen role does not exist.
    Project::find(app, &project.root)?
        .effective_role(app.client()?.caller.role.as_ref(), workspace.role)?;
    let mut skills = workspace.skills;
    // Globally enabled skills belong to the user rather than to the project.
    skills.retain(|skill| skill.enabled_by != EnabledBy::Global);

    let registration = McpRegistration::for_project(app, agent, &project.root)?;
    let config_change = if registration.install(ProjectInstaller::PORTABLE_COMMAND)? {
        FileChangeKind::Written
    } else {
        FileChangeKind::Unchanged
    };
    let mut changes = vec![project.file_change(&registration.config_path, config_change)];
    for skill in &skills {
        changes.extend(project.write_skill(&skill.name, &skill.version).await?);
    }
    let skill_names: Vec<_> = skills.iter().map(|skill| &skill.name).collect();
    changes.extend(project.remove_other_skills(&skill_names)?);
    print_changes(&changes, ui);
    Ok(changes)
}

/// Writes skills into the project, and prints what happened to each. Each skill is given as a name
/// and a version.
pub async fn write_skills(
    app: &AppContext,
    agent: &Agent,
    skills: impl IntoIterator<Item = (&Name, &str)>,
    ui: &Ui,
) -> Result<()> {
    let project = ProjectInstaller::for_current_dir(app, agent)?;
    for (name, version) in skills {
        let changes = project.write_skill(name, version).await?;
        print_changes(&changes, ui);
    }
    Ok(())
}

fn print_changes(changes: &[FileChange], ui: &Ui) {
    for FileChange { name, change } in changes {
        let name = name.display();
        match change {
            FileChangeKind::Written => ui.status(format!("Wrote {name}")),
            FileChangeKind::Unchanged => ui.status(format!("Unchanged {name}")),
            FileChangeKind::Removed => ui.status(format!("Removed {name}")),
            FileChangeKind::Kept => ui.warn(format!(
                "left {name} as it is: it was edited, or another tool wrote it; remove it if you \
                 do not need it"
            )),
            FileChangeKind::LeftOut => ui.warn(format!("left out {name}, which may hold secrets")),
        }
    }
}
