//! What `--project-local` writes, and how that is reported.

use crate::agent::Agent;
use crate::backend::Site;
use crate::cli::Ui;
use crate::error::Result;
use crate::launch::{Change, Project, Registration, Touched};
use crate::model::name::Name;
use crate::model::skill::Via;
use crate::ops::workspace::GetWorkspace;

/// Makes the project's files match the workspace. The user's global skills are not the project's.
pub async fn sync(site: &Site, agent: &Agent, ui: &Ui) -> Result<Vec<Touched>> {
    let project = Project::here(site, agent)?;
    let mut skills = site.call(GetWorkspace).await?.skills;
    skills.retain(|skill| skill.via != Via::Global);

    let registration = Registration::for_project(site, agent, &project.root)?;
    let change =
        if registration.install(Project::COMMAND)? { Change::Written } else { Change::Unchanged };
    let mut touched = vec![project.touched(&registration.path, change)];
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
    site: &Site,
    agent: &Agent,
    skills: impl IntoIterator<Item = (&Name, &str)>,
    ui: &Ui,
) -> Result<()> {
    let project = Project::here(site, agent)?;
    for (name, version) in skills {
        report(&project.write_skill(name, version).await?, ui);
    }
    Ok(())
}

fn report(touched: &[Touched], ui: &Ui) {
    for Touched { name, change } in touched {
        let name = name.display();
        match change {
            Change::Written => ui.status(format!("Wrote {name}")),
            Change::Unchanged => ui.status(format!("Unchanged {name}")),
            Change::Removed => ui.status(format!("Removed {name}")),
            Change::Kept => ui.warn(format!(
                "left {name} as it is: it was edited, or another tool wrote it; remove it if you \
                 do not need it"
            )),
            Change::LeftOut => ui.warn(format!("left out {name}, which may hold secrets")),
        }
    }
}
