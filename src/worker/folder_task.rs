//! Does what a page has asked for in a folder of this machine.

use std::path::{Path, PathBuf};

use super::context::WorkerContext;
use super::own_command::{OwnCommand, Printed};
use super::run_control;
use crate::error::{IoContext, Result};
use crate::model::folder_task::FolderTask;
use crate::model::name::Name;
use crate::model::source::{SkillSource, SourceRoot};
use crate::ops::sessions::MaintenanceReport;
use crate::ops::skills::ListSkills;
use crate::project::{Project, TrustItem};
use crate::session;
use crate::sys::fs;

pub async fn perform(
    worker: &WorkerContext,
    folder: &str,
    task: &FolderTask,
) -> Result<MaintenanceReport> {
    let dir = &worker.settings.resolve_allowed_dir(Path::new(folder))?;
    let mut report =
        MaintenanceReport { folder: folder.to_owned(), ..MaintenanceReport::default() };
    match task {
        FolderTask::Check { needs_repository } => {
            if *needs_repository {
                session::require_repository(dir)?;
            }
        }
        FolderTask::StartRun(run) => return run_control::start(worker, dir, run).await,
        FolderTask::InstallSkills { source, name, global, force } => {
            let source = resolve_skill_source(worker, dir, source)?;
            let mut args = vec!["skills", "install"];
            args.extend(name.iter().flat_map(|name| ["--name", name.as_str()]));
            args.extend(global.then_some("--global"));
            args.extend(force.then_some("--force"));
            args.extend(["--", &source]);
            report.notices.push(run_cyborgy(worker, dir, &args).await?.stderr);
        }
        FolderTask::UpdateSkills { name, force } => {
            report.notices = update_skills(worker, name.as_ref(), *force).await?;
        }
        FolderTask::AdoptConversation { id, agent, approves_all } => {
            let mut args = vec!["sessions", "adopt"];
            args.extend(agent.iter().flat_map(|agent| ["--agent", agent]));
            args.extend(approves_all.then_some("--approve=all"));
            args.extend(["--", id]);
            let printed = run_cyborgy(worker, dir, &args).await?;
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
/// has to be in a folder in which this worker may work.
fn resolve_skill_source(worker: &WorkerContext, dir: &Path, source: &str) -> Result<String> {
    let path = dir.join(worker.app.env.expand_home(source)?);
    let is_remote = SkillSource::parse_git(source).is_some_and(|source| !source.is_on_disk());
    if is_remote && !path.exists() {
        return Ok(source.to_owned());
    }
    check_path_is_allowed(worker, &path)?;
    Ok(path.to_string_lossy().into_owned())
}

fn check_path_is_allowed(worker: &WorkerContext, path: &Path) -> Result<()> {
    let real_path = fs::canonicalize_lenient(path);
    let folder = real_path.parent().filter(|_| real_path.is_file()).unwrap_or(path);
    worker.settings.resolve_allowed_dir(folder)?;
    Ok(())
}

/// Fetches the stored skill `name`, or all of them, from their sources. Returns the messages.
async fn update_skills(
    worker: &WorkerContext,
    name: Option<&Name>,
    force: bool,
) -> Result<Vec<String>> {
    let mut skills = worker.client.as_client().call(ListSkills::default()).await?;
    skills.retain(|skill| name.is_none_or(|name| skill.name == *name));
    let mut notices = Vec::new();
    let mut names = Vec::new();
    for skill in &skills {
        let Some(source) = &skill.source else { continue };
        // Any user of the store may have chosen the source, and all of them can read the result.
        let check = source_path(source).map_or(Ok(()), |path| check_path_is_allowed(worker, &path));
        match check {
            Ok(()) => names.push(skill.name.as_str()),
            Err(error) if name.is_some() => return Err(error),
            Err(error) => notices.push(format!("Left out {}: {}", skill.name, error.message)),
        }
    }
    if names.is_empty() {
        notices.push(
            "No skill was updated, as none has a source that this worker may read.".to_owned(),
        );
        return Ok(notices);
    }
    // In a project, the command would move the pins of the project file's skills instead.
    let empty_dir = tempfile::tempdir().io_context("create", Path::new("a temporary folder"))?;
    let mut args = vec!["skills", "update"];
    args.extend(force.then_some("--force"));
    args.extend(names);
    notices.push(run_cyborgy(worker, empty_dir.path(), &args).await?.stderr);
    Ok(notices)
}

/// Returns the folder or the repository on this machine that `source` is in, if it is not remote.
fn source_path(source: &SkillSource) -> Option<PathBuf> {
    match &source.root {
        SourceRoot::Folder { folder } => Some(folder.clone()),
        SourceRoot::Git { git, .. } => {
            source.is_on_disk().then(|| git.trim_start_matches("file://").into())
        }
    }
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
    let folder = project.dir.to_string_lossy().into_owned();
    let mut report = MaintenanceReport { folder, ..MaintenanceReport::default() };
    if let FolderTask::Trust { digests } = task {
        if digests.iter().any(|digest| items.iter().all(|item| item.digest != *digest)) {
            let notice =
                "Something has changed since you looked, and was not trusted. Read it again.";
            report.notices.push(notice.to_owned());
        }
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
