//! Finds staged and committed changes to read-only paths, which restoring the files does not undo.
//!
//! The checks run after the files have been restored, so the work tree holds the protected content.
//! An agent may commit that content, for example when an earlier stage wrote it, but no other
//! content.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ReadOnlyRules;
use crate::error::Result;
use crate::sys::env::Env;
use crate::sys::git::{GitRunner, Repository};

/// The tag with which `git ls-files -v` marks an ordinary tracked file.
const ORDINARY_FILE_TAG: &str = "H";

/// The state of Git when a visit to a stage began.
///
/// It is saved in the run's record, so that neither a later attempt nor `resume` mistakes a
/// forbidden commit for the starting point.
///
/// The key is the empty path for the project's repository, and the relative path for a submodule.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GitBaseline(BTreeMap<PathBuf, HeadState>);

/// The state of `HEAD` in one repository. `serde(rename)` keeps the JSON key that saved runs use.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct HeadState {
    /// The commit at `HEAD`, or `None` if there is no commit yet.
    commit: Option<String>,
    /// The full ref of the current branch. It is checked as well as `HEAD`, because the agent may
    /// commit to this branch and then switch to another.
    branch: Option<String>,
    /// The number of entries in the reflog of `HEAD`. Entries that are added later reveal the
    /// agent's commits to other branches.
    #[serde(rename = "moves")]
    reflog_length: usize,
}

/// The project's repository, or one of its submodules.
struct Checkout<'a> {
    git: GitRunner<'a>,
    rules: &'a ReadOnlyRules,
    /// The path of the checkout relative to the project, which is empty for the project itself.
    relative_dir: &'a Path,
}

impl GitBaseline {
    /// Records the state of the repository at `root` and of all its checked-out submodules.
    pub async fn capture(env: &Env, root: &Path) -> Result<Self> {
        let mut heads = BTreeMap::new();
        let mut pending_dirs = vec![PathBuf::new()];
        while let Some(relative_dir) = pending_dirs.pop() {
            let dir = root.join(&relative_dir);
            let Some(git) = GitRunner::open(env, &dir).await? else { continue };
            for submodule in git.submodules().await? {
                let is_checked_out = Repository::open(&dir.join(&submodule)).is_some();
                if is_checked_out {
                    pending_dirs.push(relative_dir.join(submodule));
                }
            }
            let branch_name = git.first_line(&["branch", "--show-current"]).await?;
            let head = HeadState {
                commit: git.resolve_commit("HEAD").await?,
                branch: branch_name.map(|name| format!("refs/heads/{name}")),
                reflog_length: read_reflog(&git).await?.len(),
            };
            heads.insert(relative_dir, head);
        }
        Ok(Self(heads))
    }

    /// Returns the read-only paths that have forbidden changes in commits since this baseline.
    pub async fn changed_since(&self, env: &Env, rules: &ReadOnlyRules) -> Result<Vec<PathBuf>> {
        if rules.has_no_patterns() {
            return Ok(Vec::new());
        }
        let project_dir = Path::new("");
        let mut heads: Vec<_> = self.0.iter().map(|(dir, head)| (dir.as_path(), head)).collect();
        // If the project had no repository, the agent may have created one and committed to it.
        let unborn_head = HeadState { commit: None, branch: None, reflog_length: 0 };
        if !self.0.contains_key(project_dir) {
            heads.push((project_dir, &unborn_head));
        }

        let mut changed = BTreeSet::new();
        for (relative_dir, head) in heads {
            let dir = rules.root.join(relative_dir);
            let is_removed_submodule =
                relative_dir != project_dir && Repository::open(&dir).is_none();
            if is_removed_submodule {
                continue;
            }
            let Some(git) = GitRunner::open(env, &dir).await? else { continue };
            let checkout = Checkout { git, rules, relative_dir };
            changed.extend(checkout.forbidden_changes_since(head).await?);
        }
        Ok(changed.into_iter().collect())
    }
}

/// Returns the reflog of `HEAD`, newest first. Each entry is a commit hash, a space, and the action
/// that moved `HEAD` to that commit.
async fn read_reflog(git: &GitRunner<'_>) -> Result<Vec<String>> {
    if git.resolve_commit("HEAD").await?.is_none() {
        return Ok(Vec::new());
    }
    let args = ["log", "--walk-reflogs", "--no-show-signature", "--format=%H %gs", "HEAD", "--"];
    git.lines(&args).await
}

impl Checkout<'_> {
    /// Returns the read-only paths that have forbidden changes in any commit made since `start`,
    /// on any branch.
    async fn forbidden_changes_since(&self, start: &HeadState) -> Result<BTreeSet<PathBuf>> {
        let base = self.git.commit_or_empty_tree(start.commit.clone()).await?;
        let mut references = vec!["HEAD"];
        if let Some(branch) = &start.branch {
            references.push(branch);
        }
        let mut changed = BTreeSet::new();
        for reference in references {
            if let Some(tip) = self.git.resolve_commit(reference).await?
                && tip != base
            {
                changed.extend(self.forbidden_changes_between(&base, &tip).await?);
            }
        }

        // Any other branch may have differed from the base all along, so on such a branch only the
        // paths that the new commits touch count.
        let branch_tips =
            self.git.lines(&["for-each-ref", "--format=%(objectname)", "refs/heads"]).await?;
        let mut touched = BTreeSet::new();
        for commit in self.commits_since(start).await? {
            // `COMMIT^!` compares a commit with its parents.
            touched.extend(self.diff(&[&format!("{commit}^!")]).await?);
            if !touched.is_empty() && branch_tips.contains(&commit) {
                let forbidden = self.forbidden_changes_between(&base, &commit).await?;
                changed.extend(touched.intersection(&forbidden).cloned());
            }
        }
        Ok(changed)
    }

    /// Returns the commits that have been made in this work tree since `start`, oldest first.
    async fn commits_since(&self, start: &HeadState) -> Result<Vec<String>> {
        let reflog = read_reflog(&self.git).await?;
        let new_entries = reflog.iter().rev().skip(start.reflog_length);
        let commits = new_entries
            .filter_map(|entry| entry.split_once(' '))
            .filter(|(_commit, action)| action.starts_with("commit"))
            .map(|(commit, _action)| commit.to_owned());
        Ok(commits.collect())
    }

    /// Returns the read-only paths that differ between `base` and `tip`, unless `tip` only commits
    /// the protected content that is in the work tree.
    async fn forbidden_changes_between(&self, base: &str, tip: &str) -> Result<BTreeSet<PathBuf>> {
        let committed = self.diff(&[base, tip]).await?;
        if committed.is_empty() {
            return Ok(committed);
        }
        // A change is forbidden if the committed content differs from the work tree.
        let mut forbidden = self.diff(&[tip]).await?;

        // That diff misses a file that is in the work tree but in neither the commit nor the index.
        for path in self.diff(&["--diff-filter=D", base, tip]).await? {
            let is_in_work_tree = self.rules.root.join(&path).symlink_metadata().is_ok();
            if is_in_work_tree {
                forbidden.insert(path);
            }
        }

        // That diff also misses a file that the index tells Git not to check, with
        // `assume-unchanged` or `skip-worktree`.
        for entry in self.git.paths(&["ls-files", "-z", "-v"]).await? {
            if let Some((tag, path)) = entry.to_string_lossy().split_once(' ')
                && tag != ORDINARY_FILE_TAG
            {
                forbidden.insert(self.relative_dir.join(path));
            }
        }

        // An ignored file, such as `.env`, must not be committed even with its content unchanged.
        let added = self.diff(&["--diff-filter=A", base, tip]).await?;
        for ignored in self.git.tracked_ignored_paths().await? {
            let path = self.relative_dir.join(ignored);
            if added.contains(&path) {
                forbidden.insert(path);
            }
        }
        Ok(committed.intersection(&forbidden).cloned().collect())
    }

    /// Runs `git diff` with `args`, and returns the read-only paths that it lists. The paths are
    /// relative to the project.
    async fn diff(&self, args: &[&str]) -> Result<BTreeSet<PathBuf>> {
        let mut command = vec![
            "diff",
            "--name-only",
            "-z",
            "--no-renames",
            "--relative",
            "--ignore-submodules=dirty",
        ];
        command.extend(args);
        command.push("--");
        let paths = self.git.paths(&command).await?;
        let read_only_paths = paths
            .into_iter()
            .map(|path| self.relative_dir.join(path))
            .filter(|path| self.rules.covers_tracked(path));
        Ok(read_only_paths.collect())
    }
}

/// Returns the read-only paths that have staged changes.
pub async fn staged_read_only_paths(env: &Env, rules: &ReadOnlyRules) -> Result<BTreeSet<PathBuf>> {
    match open_project_checkout(env, rules).await? {
        Some(checkout) => checkout.diff(&["--cached"]).await,
        None => Ok(BTreeSet::new()),
    }
}

/// Unstages the agent's changes to read-only paths, so that a later stage does not commit them.
///
/// The paths in `staged_before` were staged before the attempt, and are left alone.
pub async fn unstage_changes(
    env: &Env,
    rules: &ReadOnlyRules,
    staged_before: &BTreeSet<PathBuf>,
) -> Result<()> {
    let Some(checkout) = open_project_checkout(env, rules).await? else { return Ok(()) };
    let staged = checkout.diff(&["--cached"]).await?;
    let newly_staged: Vec<_> = staged.difference(staged_before).collect();
    if newly_staged.is_empty() {
        return Ok(());
    }
    let differs_from_work_tree = checkout.diff(&[]).await?;
    let staged_deletions = checkout.diff(&["--cached", "--diff-filter=D"]).await?;
    // A path stays staged if the index holds the same protected content as the work tree.
    for path in newly_staged {
        if differs_from_work_tree.contains(path) || staged_deletions.contains(path) {
            let args = ["--literal-pathspecs", "reset", "--quiet", "--", &path.to_string_lossy()];
            checkout.git.run(&args).await?;
        }
    }
    Ok(())
}

/// Opens the project's repository. Returns `None` if there is none, or if nothing is read-only.
async fn open_project_checkout<'a>(
    env: &'a Env,
    rules: &'a ReadOnlyRules,
) -> Result<Option<Checkout<'a>>> {
    if rules.has_no_patterns() {
        return Ok(None);
    }
    let git = GitRunner::open(env, &rules.root).await?;
    Ok(git.map(|git| Checkout { git, rules, relative_dir: Path::new("") }))
}
