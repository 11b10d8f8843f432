//! Does what a page has asked for in a folder of this machine.

use std::path::Path;

use super::context::WorkerContext;
use super::own_command::{OwnCommand, Printed};
use super::run_control;
use crate::error::Result;
use crate::model::folder_task::FolderTask;
use crate::model::source::SkillSource;
use crate::ops::sessions::MaintenanceReport;
use crate::project::{Project, TrustItem};
use crate::session;

pub async fn perform(
    worker: &WorkerContext,
    folder: &str,
    task: &FolderTask,
) -> Result<MaintenanceReport> {
    let dir = &worker.settings.resolve_allowed_dir(Path::new(folder))?;
    let mut report = MaintenanceReport::default();
    match task {
        FolderTask::Check { needs_repository } => {
            if *needs_repository {
                session::require_repository(dir)?;
            }
        }
        FolderTask::StartRun(run) => return run_control::start(worker, dir, run).await,
        FolderTask::InstallSkills { source, global, force } => {
            let source = resolve_skill_source(worker, dir, source)?;
            let mut args = vec!["skills", "install"];
            args.extend(global.then_some("--global"));
            args.extend(force.then_some("--force"));
            args.extend(["--", &source]);
            report.notices.push(run_cyborgy(worker, dir, &args).await?.stderr);
        }
        FolderTask::UpdateSkill { name, force } => {
            let mut args = vec!["skills", "update", name.as_str()];
            args.extend(force.then_some("--force"));
            report.notices.push(run_cyborgy(worker, dir, &args).await?.stderr);
        }
        FolderTask::AdoptConversation { id } => {
            let printed = run_cyborgy(worker, dir, &["sessions", "adopt", "--", id]).await?;
            report.new_session = printed.stdout.parse().ok();
            report.notices.push(printed.stderr);
        }
        FolderTask::Trust { .. } | FolderTask::RevokeTrust => {
            return change_trust(worker, dir, task).await;
        }
    }
    Ok(report)
}

async fn run_cyborgy(worker: &WorkerContext, dir: &Path, args: &[&str]) -> Result<Printed> {
    let mut cyborgy = OwnCommand::new(worker, dir, worker.app.profile.program(), "")?;
    cyborgy.command.args(args);
    cyborgy.run().await
}

/// Returns `source` as `skills install` is to get it. Anything but the address of a remote repository
/// has to be a folder in which this worker may work.
fn resolve_skill_source(worker: &WorkerContext, dir: &Path, source: &str) -> Result<String> {
    let path = dir.join(worker.app.env.expand_home(source)?);
    let is_remote = SkillSource::parse_git(source).is_some_and(|source| !source.is_on_disk());
    if is_remote && !path.exists() {
        return Ok(source.to_owned());
    }
    Ok(worker.settings.resolve_allowed_dir(&path)?.to_string_lossy().into_owned())
}

/// Gives or withdraws trust as `task` says, and reports all that needs trust in `dir`.
async fn change_trust(
    worker: &WorkerContext,
    dir: &Path,
    task: &FolderTask,
) -> Result<MaintenanceReport> {
    let app = worker.app_for(dir).in_folder(dir, None);
    let project = Project::find(&app, dir)?;
    let items = project.list_trust_items(&app.client()?).await?;
    let mut report = MaintenanceReport::default();
    if let FolderTask::Trust { digests } = task {
        // An item that has changed since the page showed it has another digest.
        for item in items.iter().filter(|item| digests.contains(&item.digest)) {
            item.record()?;
        }
        if !digests.is_empty() && items.iter().all(TrustItem::is_recorded) {
            let errors = project.fetch_all_skills().await;
            report.notices.extend(errors.into_iter().map(|error| error.message));
        }
    } else {
        project.revoke_trust(&items)?;
    }
    report.trust_items = items.iter().map(TrustItem::to_summary).collect();
    Ok(report)
}
