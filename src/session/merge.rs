//! Merges a session's worktree into the branch that the user has checked out.
//!
//! The merge is tried in the worktree, so that the user's own checkout only ever moves forward to a
//! finished commit. Git's hooks do not run, because the agent may have written them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::error::{Error, IoContext, Result};
use crate::model::run_handle::RunBranch;
use crate::model::{limits, text};
use crate::ops::sessions::MergeOutcome;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{GitRunner, Repository};

/// The entries of a Git directory that exist while a merge or the like is unfinished.
const UNFINISHED_MARKERS: [&str; 5] =
    ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];
const LIST_CONFLICTS: [&str; 4] = ["diff", "-z", "--name-only", "--diff-filter=U"];

/// Merges what is committed on `branch` into the branch of `source`. The work is done in a temporary
/// worktree, so it does not matter whether `branch` is checked out anywhere, or what is edited there.
pub async fn merge_branch(
    env: &Env,
    branch: &RunBranch,
    source: &Path,
    message: &str,
) -> Result<MergeOutcome> {
    let repository = Repository::discover(source).ok_or_else(|| no_repository_error(source))?;
    let git = GitRunner::for_repository(env, &repository, &repository.root).await?;
    let temp_dir = tempfile::tempdir().io_context("create", Path::new("a temporary folder"))?;
    let worktree = fs::path_to_str(temp_dir.path())?;
    let reference = format!("refs/heads/{}", branch.name);
    git.run(&["worktree", "add", "--quiet", "--detach", worktree, &reference])
        .await
        .map_err(|error| error.replace_hint(format!("check that {} still exists", branch.name)))?;
    let outcome = merge(env, temp_dir.path(), source, branch.base_commit.as_deref(), message).await;
    // The merge may have happened, so this must not fail it. Git prunes a worktree that is gone.
    let _ = git.run(&["worktree", "remove", "--force", worktree]).await;
    outcome
}

fn no_repository_error(path: &Path) -> Error {
    Error::conflict(format!("{} has no Git repository", path.display()))
}

/// Commits all changes in `worktree` with `message`, and merges them into the branch of `source`.
pub async fn merge(
    env: &Env,
    worktree: &Path,
    source: &Path,
    base_commit: Option<&str>,
    message: &str,
) -> Result<MergeOutcome> {
    let own = Repository::open(worktree).ok_or_else(|| no_repository_error(worktree))?;
    let target = Repository::discover(source).ok_or_else(|| no_repository_error(source))?;
    let own_git = GitRunner::for_repository(env, &own, &own.root).await?;
    let target_git = GitRunner::for_repository(env, &target, &target.root).await?;
    let into = checked_out_branch(&target_git, &target).await?;
    let target_commit = head_commit(&target_git).await?;
    if let Some(base) = base_commit
        && target_git
            .first_line(&["rev-list", "-1", &format!("{target_commit}..{base}")])
            .await?
            .is_some()
    {
        let message = format!(
            "nothing was merged: {into} lacks the commit {base:.8}, on which the session's work is \
             based, so it would get more than that work"
        );
        return Err(
            Error::conflict(message).hint("check out the branch that the session was started from")
        );
    }

    commit_all(&own_git, &own, message).await?;
    let work_commit = head_commit(&own_git).await?;
    let new_commits = format!("{target_commit}..{work_commit}");
    if own_git.first_line(&["rev-list", "-1", &new_commits]).await?.is_none() {
        return Ok(MergeOutcome::NothingToMerge { into, commit: work_commit });
    }

    let with_markers =
        ["diff", "-z", "--name-only", "--text", "-G^<<<<<<< ", &target_commit, &work_commit];
    ensure_no_conflict_markers(&own, own_git.paths(&with_markers).await?)?;

    // Moving forward to a commit of the agent's own merge would make its branch the first parent.
    let own_merge = own_git.first_line(&["rev-list", "-1", "--merges", &new_commits]).await?;
    let base = own_git.first_line(&["merge-base", &target_commit, &work_commit]).await?;
    let mut commit = work_commit.clone();
    if own_merge.is_some() || base.as_ref() != Some(&target_commit) {
        let tree = match merged_tree(&own_git, &own, &target_commit).await? {
            Ok(tree) => tree,
            Err(files) => return Ok(MergeOutcome::Conflict { into, files }),
        };
        let title = format!("Merge: {}", message.lines().next().unwrap_or_default());
        let args = ["commit-tree", "-p", &target_commit, "-p", &work_commit, "-m", &title, &tree];
        commit = own_git.first_line(&args).await?.unwrap_or_default();
    }

    ensure_no_uncommitted_overlap(&target_git, &target, &commit).await?;
    // The user's branch moves last, so that an error always means that it has not moved.
    own_git.run(&["merge", "--ff-only", &commit]).await?;
    let move_forward = ["merge", "--ff-only", "--no-autostash", "--no-overwrite-ignore", &commit];
    target_git
        .run(&move_forward)
        .await
        .map_err(|error| error.replace_hint("nothing was merged; mend that, and merge again"))?;
    Ok(MergeOutcome::Merged { into, commit })
}

async fn checked_out_branch(git: &GitRunner<'_>, repository: &Repository) -> Result<String> {
    let root = repository.root.display();
    if UNFINISHED_MARKERS.iter().any(|name| repository.git_dir.join(name).exists()) {
        return Err(Error::conflict(format!("{root} is in the middle of a merge or a rebase"))
            .hint("finish or abort that first"));
    }
    git.first_line(&["branch", "--show-current"]).await?.ok_or_else(|| {
        Error::conflict(format!("{root} is on no branch"))
            .hint("check out the branch to merge into")
    })
}

async fn head_commit(git: &GitRunner<'_>) -> Result<String> {
    git.head_commit().await?.ok_or_else(|| Error::conflict("the branch has no commit"))
}

/// Commits every change. That also concludes a merge whose conflicts the agent has resolved.
async fn commit_all(git: &GitRunner<'_>, repository: &Repository, message: &str) -> Result<()> {
    if repository.git_dir.join("rebase-merge").exists() {
        return Err(
            Error::conflict("the agent has left a rebase unfinished").hint("ask it to finish that")
        );
    }
    ensure_no_conflict_markers(repository, git.paths(&LIST_CONFLICTS).await?)?;
    // Git lists an untracked repository as one folder, and would commit none of its files.
    let mut repositories = git.paths(&["ls-files", "-z", "--others", "--exclude-standard"]).await?;
    repositories.retain(|path| path.to_string_lossy().ends_with('/'));
    if !repositories.is_empty() {
        let message = format!(
            "nothing was merged, as the work has a Git repository of its own in {}",
            text::format_paths(&repositories)
        );
        return Err(Error::conflict(message)
            .hint("ask the agent to remove the `.git` there, or to ignore the folder"));
    }
    git.run(&["add", "--all"]).await?;
    let has_changes = !git.run(&["diff", "--cached", "--name-only"]).await?.is_empty();
    if has_changes || repository.git_dir.join("MERGE_HEAD").exists() {
        let commit = ["commit", "--quiet", "--allow-empty-message", "--message", message];
        git.run(&commit).await.map_err(|error| {
            Error::conflict(error.message)
                .hint("check that `git commit` works in the project, with your name and email")
        })?;
    }
    Ok(())
}

/// Fails if any of `paths` has a line with which Git begins a conflict.
fn ensure_no_conflict_markers(repository: &Repository, paths: Vec<PathBuf>) -> Result<()> {
    let mut unresolved = Vec::new();
    for path in paths.into_iter().filter(|path| repository.root.join(path).is_file()) {
        let bytes = fs::read_if_exists(&repository.root.join(&path), limits::COUNTED_FILE_BYTES)?;
        if bytes
            .unwrap_or_default()
            .split(|byte| *byte == b'\n')
            .any(|line| line.starts_with(b"<<<<<<< "))
        {
            unresolved.push(path);
        }
    }
    if unresolved.is_empty() {
        return Ok(());
    }
    let message = format!(
        "nothing was merged, as there are conflict markers in {}",
        text::format_paths(&unresolved)
    );
    Err(Error::conflict(message).hint("ask the agent to resolve the conflict"))
}

/// Returns the tree that merging `commit` gives, or else the files that conflict. The worktree,
/// which has no uncommitted change, is left as it was.
async fn merged_tree(
    git: &GitRunner<'_>,
    repository: &Repository,
    commit: &str,
) -> Result<Result<String, Vec<String>>> {
    let result = match git.run(&["merge", "--no-commit", "--no-ff", commit]).await {
        Ok(_) => git.first_line(&["write-tree"]).await.map(Option::unwrap_or_default),
        Err(error) => Err(error),
    };
    let conflicts = git.paths(&LIST_CONFLICTS).await?;
    if repository.git_dir.join("MERGE_HEAD").exists() {
        git.run(&["merge", "--abort"]).await?;
    }
    if conflicts.is_empty() {
        return result.map(Ok);
    }
    Ok(Err(conflicts.iter().map(|path| path.to_string_lossy().into_owned()).collect()))
}

/// Fails if moving to `commit` would touch a file with uncommitted changes. Git would refuse too, but
/// does not name all such files.
async fn ensure_no_uncommitted_overlap(
    git: &GitRunner<'_>,
    repository: &Repository,
    commit: &str,
) -> Result<()> {
    let names = ["diff", "-z", "--name-only", "--no-renames", "HEAD"];
    let touched = git.paths(&[&names[..], &[commit]].concat()).await?;
    let mut uncommitted: BTreeSet<PathBuf> = git.paths(&names).await?.into_iter().collect();
    // A file that the merge adds is untracked or ignored, if it is there already.
    let added = git.paths(&[&names[..], &[commit, "--diff-filter=A"]].concat()).await?;
    uncommitted.extend(added.into_iter().filter(|path| repository.root.join(path).is_file()));
    let overlap: Vec<_> = touched.iter().filter(|path| uncommitted.contains(*path)).collect();
    if overlap.is_empty() {
        return Ok(());
    }
    let message = format!(
        "nothing was merged, as it would touch uncommitted files in {}: {}",
        repository.root.display(),
        text::format_paths(&overlap)
    );
    Err(Error::conflict(message).hint("commit, stash or move them, and merge again"))
}
