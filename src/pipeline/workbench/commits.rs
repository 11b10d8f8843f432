//! Finds changes to read-only paths that have reached Git, where putting the files back does not undo them.
//!
//! These functions run once the files are back, so the work tree has the protected content. An agent
//! may commit that content, as when an earlier stage wrote it, but no other.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ReadOnly;
use crate::error::Result;
use crate::sys::env::Env;
use crate::sys::git::Inspector;

/// Where Git stood when a stage's visit began. It is saved, so that neither another attempt nor
/// `resume` takes a forbidden commit for the starting point.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Base {
    /// `None` before the first commit.
    commit: Option<String>,
    /// The agent may commit to this branch and then leave it.
    branch: Option<String>,
}

impl Base {
    pub async fn read(env: &Env, root: &Path) -> Result<Self> {
        let Some(git) = Inspector::open(env, root).await? else { return Ok(Self::default()) };
        let branch = git.line(&["branch", "--show-current"]).await?;
        Ok(Self {
            commit: git.commit("HEAD").await?,
            branch: branch.map(|name| format!("refs/heads/{name}")),
        })
    }

    /// Returns the read-only paths that commits since this one have left with other content.
    pub async fn changed_since(&self, env: &Env, rules: &ReadOnly) -> Result<Vec<PathBuf>> {
        let Some(git) = inspector(env, rules).await? else { return Ok(Vec::new()) };
        let base = git.or_empty_tree(self.commit.clone()).await?;
        let mut changed = BTreeSet::new();
        for reference in ["HEAD"].into_iter().chain(self.branch.as_deref()) {
            let Some(tip) = git.commit(reference).await?.filter(|tip| *tip != base) else {
                continue;
            };
            let committed = diff(&git, rules, &[&base, &tip]).await?;
            changed.extend(&committed & &diff(&git, rules, &[&tip]).await?);
            // A file that is gone from both the commit and the index is in no diff with the work tree.
            let deleted = diff(&git, rules, &["--diff-filter=D", &base, &tip]).await?;
            changed.extend(
                deleted.into_iter().filter(|path| rules.root.join(path).symlink_metadata().is_ok()),
            );
        }
        Ok(changed.into_iter().collect())
    }
}

/// Returns the read-only paths that have staged changes.
pub async fn staged(env: &Env, rules: &ReadOnly) -> Result<BTreeSet<PathBuf>> {
    match inspector(env, rules).await? {
        Some(git) => diff(&git, rules, &["--cached"]).await,
        None => Ok(BTreeSet::new()),
    }
}

/// Takes the agent's changes to read-only paths out of the index, or a later stage would commit them.
pub async fn unstage_changes(
    env: &Env,
    rules: &ReadOnly,
    staged_before: &BTreeSet<PathBuf>,
) -> Result<()> {
    let Some(git) = inspector(env, rules).await? else { return Ok(()) };
    let newly_staged = &diff(&git, rules, &["--cached"]).await? - staged_before;
    if newly_staged.is_empty() {
        return Ok(());
    }
    let unlike_work_tree = &diff(&git, rules, &[]).await?
        | &diff(&git, rules, &["--cached", "--diff-filter=D"]).await?;
    for path in newly_staged.intersection(&unlike_work_tree) {
        git.run(&["--literal-pathspecs", "reset", "--quiet", "--", &path.to_string_lossy()])
            .await?;
    }
    Ok(())
}

async fn inspector<'a>(env: &'a Env, rules: &'a ReadOnly) -> Result<Option<Inspector<'a>>> {
    if rules.is_empty() { Ok(None) } else { Inspector::open(env, &rules.root).await }
}

/// Returns the read-only paths in a `git diff` with these arguments.
async fn diff(git: &Inspector<'_>, rules: &ReadOnly, args: &[&str]) -> Result<BTreeSet<PathBuf>> {
    let options =
        ["diff", "--name-only", "-z", "--no-renames", "--relative", "--ignore-submodules=dirty"];
    let paths = git.paths(&[&options, args, &["--"]].concat()).await?;
    Ok(paths.into_iter().filter(|path| rules.covers_tracked(path)).collect())
}
