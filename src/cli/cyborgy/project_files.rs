//! What `--project-local` writes, and how that is reported.

use crate::agent::Agent;
use crate::backend::AppContext;
use crate::cli::Ui;
use crate::error::Result;
use crate::launch::{FileChange, FileChangeKind, McpRegistration, ProjectInstaller};
use crate::model::name::Name;
use crate::model::skill::EnabledBy;
use crate::ops::workspace::GetWorkspace;

/// Makes the project's files match the workspace. The user's global skills are not the project's.
pub async fn sync(site: &AppContext, agent: &Agent, ui: &Ui) -> Result<Vec<FileChange>> {
    let project = ProjectInstaller::for_current_dir(site, agent)?;
    let mut skills = site.call(GetWorkspace).await?.skills;
    skills.retain(|skill| skill.enabled_by != EnabledBy::Global);

    let registration = McpRegistration::for_project(site, agent, &project.root)?;
    let change = if registration.install(ProjectInstaller::PORTABLE_COMMAND)? {
        FileChangeKind::Written
    } else {
        FileChangeKind::Unchanged
    };
    let mut touched = vec![project.file_change(&registration.config_path, change)];
    for skill in &skills {
        touched.extend(project.write_skill(&skill.name, &skill.version).await?);
    }
    touched.extend(
        project.remove_other_skills(&skills.iter().map(|skill| &skill.name).collect::<Vec<_>>())?,
    );
    report(&touched, ui);
    Ok(touched)
}

pub async fn write_skills(
    site: &AppContext,
    agent: &Agent,
    skills: impl IntoIterator<Item = (&Name, &str)>,
    ui: &Ui,
) -> Result<()> {
    let project = ProjectInstaller::for_current_dir(site, agent)?;
    for (name, version) in skills {
        report(&project.write_skill(name, version).await?, ui);
    }
    Ok(())
}

fn report(touched: &[FileChange], ui: &Ui) {
    for FileChange { name, change } in touched {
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
