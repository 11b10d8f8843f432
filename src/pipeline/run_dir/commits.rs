//! Finds changes to read-only paths that have reached Git, where putting the files back does not undo them.
//!
//! These functions run once the files are back, so the work tree has the protected content. An agent
//! may commit that content, as when an earlier stage wrote it, but no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ReadOnlyRules;
use crate::error::Result;
use crate::sys::env::Env;
use crate::sys::git::{GitRunner, Repository};

/// Where Git stood when a stage's visit began. It is saved, so that neither another attempt nor
/// `resume` takes a forbidden commit for the starting point.
///
/// It has the project's repository under an empty path, and each submodule under its own.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GitBaseline(BTreeMap<PathBuf, Position>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Position {
    /// `None` before the first commit.
    commit: Option<String>,
    /// The agent may commit to this branch and then leave it.
    branch: Option<String>,
    /// How many entries the reflog of `HEAD` had. Later ones show the other branches that it commits to.
    moves: usize,
}

/// The project's repository, or one of its submodules.
struct Checkout<'a> {
    git: GitRunner<'a>,
    rules: &'a ReadOnlyRules,
    /// Its path in the project.
    place: &'a Path,
}

impl GitBaseline {
    pub async fn capture(env: &Env, root: &Path) -> Result<Self> {
        let mut positions = BTreeMap::new();
        let mut places = vec![PathBuf::new()];
        while let Some(place) = places.pop() {
            let folder = root.join(&place);
            let Some(git) = GitRunner::open(env, &folder).await? else { continue };
            let submodules = git.submodules().await?.into_iter();
            let checked_out =
                submodules.filter(|path| Repository::open(&folder.join(path)).is_some());
            places.extend(checked_out.map(|path| place.join(path)));
            let branch = git.first_line(&["branch", "--show-current"]).await?;
            let position = Position {
                commit: git.resolve_commit("HEAD").await?,
                branch: branch.map(|name| format!("refs/heads/{name}")),
                moves: reflog(&git).await?.len(),
            };
            positions.insert(place, position);
        }
        Ok(Self(positions))
    }

    /// Returns the read-only paths that commits since then have left with other content.
    pub async fn changed_since(&self, env: &Env, rules: &ReadOnlyRules) -> Result<Vec<PathBuf>> {
        if rules.is_empty() {
            return Ok(Vec::new());
        }
        // The agent may have made the repository's first commit.
        let unborn = Position { commit: None, branch: None, moves: 0 };
        let project = Path::new("");
        let mut positions = Vec::from_iter(self.0.iter().map(|(place, at)| (place.as_path(), at)));
        if !self.0.contains_key(project) {
            positions.push((project, &unborn));
        }
        let mut changed = BTreeSet::new();
        for (place, position) in positions {
            let folder = rules.root.join(place);
            let is_gone = place != project && Repository::open(&folder).is_none();
            if is_gone {
                continue;
            }
            let Some(git) = GitRunner::open(env, &folder).await? else { continue };
            let checkout = Checkout { git, rules, place };
            changed.extend(checkout.changed_since(position).await?);
        }
        Ok(changed.into_iter().collect())
    }
}

/// Returns where `HEAD` has been and why, the latest first.
async fn reflog(git: &GitRunner<'_>) -> Result<Vec<String>> {
    if git.resolve_commit("HEAD").await?.is_none() {
        return Ok(Vec::new());
    }
    git.lines(&["log", "--walk-reflogs", "--no-show-signature", "--format=%H %gs", "HEAD", "--"])
        .await
}

impl Checkout<'_> {
    async fn changed_since(&self, position: &Position) -> Result<BTreeSet<PathBuf>> {
        let base = self.git.commit_or_empty_tree(position.commit.clone()).await?;
        let mut changed = BTreeSet::new();
        for reference in ["HEAD"].into_iter().chain(position.branch.as_deref()) {
            if let Some(tip) = self.git.resolve_commit(reference).await?.filter(|tip| *tip != base)
            {
                changed.extend(self.changed_between(&base, &tip).await?);
            }
        }
        // Another branch may have differed all along, so there only what the new commits touch counts.
        let branches = ["for-each-ref", "--format=%(objectname)", "refs/heads"];
        let branches = self.git.lines(&branches).await?;
        let mut touched = BTreeSet::new();
        for commit in self.commits_since(position).await? {
            touched.extend(self.diff(&[&format!("{commit}^!")]).await?);
            if !touched.is_empty() && branches.contains(&commit) {
                changed.extend(&touched & &self.changed_between(&base, &commit).await?);
            }
        }
        Ok(changed)
    }

    /// Returns the commits that have been made in this work tree, the oldest first.
    async fn commits_since(&self, position: &Position) -> Result<Vec<String>> {
        let moves = reflog(&self.git).await?;
        let new = moves.iter().rev().skip(position.moves).filter_map(|entry| entry.split_once(' '));
        let commits = new.filter(|(_, action)| action.starts_with("commit"));
        Ok(commits.map(|(commit, _)| commit.to_owned()).collect())
    }

    async fn changed_between(&self, base: &str, tip: &str) -> Result<BTreeSet<PathBuf>> {
        let committed = self.diff(&[base, tip]).await?;
        if committed.is_empty() {
            return Ok(committed);
        }
        let mut forbidden = self.diff(&[tip]).await?;
        // A file that is gone from both the commit and the index is in no diff with the work tree.
        let deleted = self.diff(&["--diff-filter=D", base, tip]).await?;
        let exists = |path: &PathBuf| self.rules.root.join(path).symlink_metadata().is_ok();
        forbidden.extend(deleted.into_iter().filter(exists));
        // Nor is one that the index tells Git not to look at. Any other has the tag `H`.
        for entry in self.git.paths(&["ls-files", "-z", "-v"]).await? {
            let entry = entry.to_string_lossy();
            let unchecked = entry.split_once(' ').filter(|(tag, _)| *tag != "H");
            forbidden.extend(unchecked.map(|(_, path)| self.place.join(path)));
        }
        // An ignored file, such as `.env`, must not be committed even as it is.
        let added = self.diff(&["--diff-filter=A", base, tip]).await?;
        let ignored = self.git.tracked_ignored_paths().await?;
        let ignored = ignored.into_iter().map(|path| self.place.join(path));
        forbidden.extend(ignored.filter(|path| added.contains(path)));
        Ok(&committed & &forbidden)
    }

    /// Returns the read-only paths in a `git diff` with these arguments.
    async fn diff(&self, args: &[&str]) -> Result<BTreeSet<PathBuf>> {
        let options = [
            "diff",
            "--name-only",
            "-z",
            "--no-renames",
            "--relative",
            "--ignore-submodules=dirty",
        ];
        let paths = self.git.paths(&[&options, args, &["--"]].concat()).await?;
        let paths = paths.into_iter().map(|path| self.place.join(path));
        Ok(paths.filter(|path| self.rules.covers_tracked(path)).collect())
    }
}

/// Returns the read-only paths that have staged changes.
pub async fn staged_read_only_paths(env: &Env, rules: &ReadOnlyRules) -> Result<BTreeSet<PathBuf>> {
    match project(env, rules).await? {
        Some(project) => project.diff(&["--cached"]).await,
        None => Ok(BTreeSet::new()),
    }
}

/// Takes the agent's changes to read-only paths out of the index, or a later stage would commit them.
pub async fn unstage_changes(
    env: &Env,
    rules: &ReadOnlyRules,
    staged_before: &BTreeSet<PathBuf>,
) -> Result<()> {
    let Some(project) = project(env, rules).await? else { return Ok(()) };
    let newly_staged = &project.diff(&["--cached"]).await? - staged_before;
    if newly_staged.is_empty() {
        return Ok(());
    }
    let unlike_work_tree =
        &project.diff(&[]).await? | &project.diff(&["--cached", "--diff-filter=D"]).await?;
    for path in newly_staged.intersection(&unlike_work_tree) {
        let reset = ["--literal-pathspecs", "reset", "--quiet", "--", &path.to_string_lossy()];
        project.git.run(&reset).await?;
    }
    Ok(())
}

async fn project<'a>(env: &'a Env, rules: &'a ReadOnlyRules) -> Result<Option<Checkout<'a>>> {
    if rules.is_empty() {
        return Ok(None);
    }
    let git = GitRunner::open(env, &rules.root).await?;
    Ok(git.map(|git| Checkout { git, rules, place: Path::new("") }))
}
