//! Gives a run a Git worktree and a branch of its own, and commits its work there.

use std::path::{Path, PathBuf};

use super::plan::RunPlan;
use crate::checkpoint::{Change, ChangeKind};
use crate::error::{Error, Result};
use crate::model::{session, text};
use crate::pipeline::inspection::is_source_code;
use crate::pipeline::run_dir::record::{RunRecord, RunWorktree};
use crate::pipeline::run_dir::{self};
use crate::pipeline::stored_run;
use crate::session::Worktree;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, GitRunner, Repository};

const BRANCH_PREFIX: &str = "cybervisor/";
/// The length to which the words of the task are cut for the name of the branch.
const MAX_SLUG_BYTES: usize = 40;
/// The length to which the task is cut for the body of the commit message.
const MAX_MESSAGE_TASK_CHARS: usize = 4000;
/// The identity of the commit if Git knows none, as in a fresh container.
const DEFAULT_IDENTITY: [&str; 2] = ["user.name=cybervisor", "user.email=cybervisor@localhost"];

/// Creates a worktree for the run from the `HEAD` of the current folder, and makes `plan` work
/// there. Returns warnings for the user.
pub async fn create(plan: &mut RunPlan, record: &mut RunRecord) -> Result<Vec<String>> {
    let app = plan.app.clone();
    let source_dir = app.env.cwd()?;
    let Some(repository) = Repository::discover(source_dir) else {
        let message = format!("{} is not in a Git repository", source_dir.display());
        return Err(Error::invalid(message).hint("leave out `--worktree`"));
    };
    // Two runs would otherwise choose one name, and Git fails on another's half-made worktree.
    let _lock = fs::lock_dir(&run_dir::data_dir(&app, &repository.common_dir))?;
    let git = GitRunner::for_repository(&app.env, &repository, &repository.root).await?;
    let branch =
        choose_branch(&git, &app.env.secrets().masked(&record.objective), &record.id).await?;

    let worktree = Worktree::new(&app, &record.id, branch.clone());
    let created = worktree.create(source_dir, plan.pipeline.worktree_setup.as_deref()).await;
    if created.is_err() {
        let force = true;
        let _ = worktree.remove(source_dir, force).await;
    }
    let mut warnings = created?;
    let base_commit =
        git.first_line(&["rev-parse", "--verify", &format!("refs/heads/{branch}")]).await?;
    let work_dir = worktree.ensure_working_dir(source_dir)?;
    stored_run::register_worktree_run(&app, &record.id, &work_dir)?;
    if !git.run(&["status", "--porcelain", "--untracked-files=no"]).await?.is_empty() {
        warnings.push(
            "the worktree starts from the last commit, without your uncommitted changes".to_owned(),
        );
    }

    plan.app = app.in_folder(&work_dir, app.role.clone());
    record.worktree = Some(RunWorktree {
        source_dir: source_dir.to_owned(),
        branch,
        base_commit,
        is_committed: false,
    });
    Ok(warnings)
}

/// Returns an unused branch name that starts with the first words of `objective`.
async fn choose_branch(git: &GitRunner<'_>, objective: &str, run_id: &str) -> Result<String> {
    let mut words = slug::slugify(session::title_from_prompt(objective));
    if words.len() > MAX_SLUG_BYTES {
        // A slug is ASCII, so it can be cut anywhere.
        words.truncate(words[..=MAX_SLUG_BYTES].rfind('-').unwrap_or(MAX_SLUG_BYTES));
    }
    let base_name = format!("{BRANCH_PREFIX}{}", if words.is_empty() { run_id } else { &words });
    let list_branches = ["for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads"];
    let branches = git.lines(&list_branches).await?;

    let mut name = base_name.clone();
    let mut number = 1;
    while branches.contains(&name) {
        number += 1;
        name = format!("{base_name}-{number}");
    }
    Ok(name)
}

/// Commits the run's `changes` in its worktree, which is the current folder of `env`, and puts the
/// run's branch at that commit. Returns warnings for the user.
pub(super) async fn commit(
    env: &Env,
    record: &RunRecord,
    changes: &[Change],
) -> Result<Vec<String>> {
    let Some(RunWorktree { branch, .. }) = &record.worktree else { return Ok(Vec::new()) };
    let Some(repository) = Repository::discover(env.cwd()?) else {
        return Err(Error::failed("the worktree has lost its repository, so nothing is committed"));
    };
    let root = &repository.root;
    let mut git = GitRunner::for_repository(env, &repository, root).await?;

    let is_nested =
        |change: &&Change| git::project_root(&root.join(change.path.with_file_name(""))) != *root;
    let (nested_changes, own_changes): (Vec<&Change>, Vec<&Change>) =
        changes.iter().partition(is_nested);
    let by_products = record.check_by_products();
    let is_new_work = |change: &&Change| {
        let path = &change.path;
        // A file's name alone does not show that it is build output: a test may read `a.log`.
        let is_build_output = by_products.contains(path) && !is_source_code(path);
        change.kind == ChangeKind::Added && !is_build_output
    };
    let new_files: Vec<&Path> =
        own_changes.into_iter().filter(is_new_work).map(|change| &*change.path).collect();
    git.run(&["add", "--update"]).await?;
    git.run_for_paths(&["--literal-pathspecs", "add", "--force"], &new_files).await?;

    if !git.run(&["diff", "--cached", "--name-only"]).await?.is_empty() {
        if git.run(&["-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT"]).await.is_err()
        {
            DEFAULT_IDENTITY.into_iter().for_each(|setting| git.override_config(setting));
        }
        // The message goes in a file, as other users can read a command's arguments.
        let message_path = repository.git_dir.join("CYBERVISOR_MSG");
        fs::write_atomic(&message_path, commit_message(env, record).as_bytes())?;
        // Nobody is there to unlock a signing key.
        git.run(&[
            "commit",
            "--quiet",
            "--no-gpg-sign",
            "--cleanup=whitespace",
            "--file",
            fs::path_to_str(&message_path)?,
        ])
        .await?;
    }
    // A stage may have switched to a branch of its own, as Spec Kit does.
    git.run(&["update-ref", &format!("refs/heads/{branch}"), "HEAD"]).await?;

    if nested_changes.is_empty() {
        return Ok(Vec::new());
    }
    let paths: Vec<PathBuf> =
        nested_changes.iter().map(|change| change.path.to_path_buf()).collect();
    Ok(vec![format!(
        "these files are in a submodule, where they may have yet to be committed: {}",
        text::format_paths(&paths)
    )])
}

/// Returns a message that has the task and the verdict, so that a branch never looks better than
/// its run was.
fn commit_message(env: &Env, record: &RunRecord) -> String {
    let objective = env.secrets().masked(&record.objective).replace('\0', "");
    let first_line = objective.lines().next().unwrap_or("The work of a pipeline run");
    let subject = session::title_from_prompt(first_line);
    let mut paragraphs = vec![subject.clone()];
    if subject != objective {
        paragraphs.push(text::truncate(&objective, MAX_MESSAGE_TASK_CHARS).into_owned());
    }
    paragraphs.extend(record.result.iter().flat_map(|result| result.summary.clone()));
    paragraphs.push(format!("Cybervisor-Run: {}\n", record.id));
    paragraphs.join("\n\n")
}
