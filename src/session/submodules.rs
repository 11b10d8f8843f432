//! Saves the commits that were made in a worktree's submodules.
//!
//! Git keeps a worktree's submodules inside that worktree's own Git directory, so removing the
//! worktree deletes the submodules' commits too.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{IoContext, Result};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, GitRunner, Repository};

/// A repository that is nested inside a worktree.
struct Submodule<'a> {
    env: &'a Env,
    /// The path of the submodule's Git directory relative to a `modules` folder. For a repository
    /// that has its own `.git` folder, this is its path within the worktree.
    name: PathBuf,
    git_dir: PathBuf,
}

/// Copies the commits that exist only in the worktree's submodules to the main checkout's
/// submodules, where they are kept on `branch`. Returns notices for the user.
pub async fn save_commits(env: &Env, worktree: &Repository, branch: &str) -> Result<Vec<String>> {
    let submodules = find_submodules(env, worktree).await?;
    let mut tips_by_submodule = Vec::new();
    for submodule in &submodules {
        tips_by_submodule.push(submodule.unpublished_tips().await?);
    }
    if tips_by_submodule.iter().all(Vec::is_empty) {
        return Ok(Vec::new());
    }

    let mut notices = Vec::new();
    for (submodule, tips) in submodules.iter().zip(tips_by_submodule) {
        let target = worktree.common_dir.join("modules").join(&submodule.name);
        // A submodule with nothing to save is cloned too, because another may be nested inside it.
        if !target.join("HEAD").exists() {
            submodule.clone_to(&target).await?;
        }
        for (index, tip) in tips.iter().enumerate() {
            let tip_branch =
                if index == 0 { branch.to_owned() } else { format!("{branch}-{}", index + 1) };
            submodule.force_push(tip, &target, &tip_branch).await?;
            notices.push(format!(
                "the commits in the submodule {} are kept on the branch {tip_branch} of {}",
                submodule.name.display(),
                target.display()
            ));
        }
    }
    Ok(notices)
}

/// Returns whether a repository in an ignored folder has commits that none of its remotes has.
pub async fn has_ignored_commits(env: &Env, worktree: &Path) -> Result<bool> {
    let Some(git) = GitRunner::open(env, worktree).await? else { return Ok(false) };
    let list_ignored = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard"];
    for name in git.paths(&list_ignored).await? {
        // Git lists a nested repository as a folder with a trailing slash, and does not enter it.
        let is_dir = name.as_os_str().as_encoded_bytes().ends_with(b"/");
        let git_dir = worktree.join(&name).join(".git");
        if !is_dir || !git_dir.is_dir() {
            continue;
        }
        let repository = Submodule { env, name, git_dir };
        if repository.has_unpushed_local_commits().await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns the worktree's submodules. Each one comes before those that are nested inside it.
async fn find_submodules<'a>(env: &'a Env, worktree: &Repository) -> Result<Vec<Submodule<'a>>> {
    let mut submodules = find_in_modules_dir(env, &worktree.git_dir.join("modules"))?;

    // A repository that was created in place and then added as a submodule keeps its Git directory
    // next to its files.
    let names = match GitRunner::open(env, &worktree.root).await? {
        Some(git) if worktree.root.exists() => git.submodules().await?,
        _ => Vec::new(),
    };
    for name in names {
        let git_dir = worktree.root.join(&name).join(".git");
        if git_dir.is_dir() {
            submodules.push(Submodule { env, name, git_dir });
        }
    }
    Ok(submodules)
}

/// Returns the submodules whose Git directories are under `modules_dir`, at any depth.
fn find_in_modules_dir<'a>(env: &'a Env, modules_dir: &Path) -> Result<Vec<Submodule<'a>>> {
    if !modules_dir.exists() {
        return Ok(Vec::new());
    }
    // Inside a Git directory, only the `modules` folder can contain another Git directory.
    let may_contain_git_dir =
        |path: &Path| path.ends_with("modules") || !path.parent().is_some_and(is_git_dir);
    let entries = WalkDir::new(modules_dir)
        .into_iter()
        .filter_entry(|entry| may_contain_git_dir(entry.path()));

    let mut submodules = Vec::new();
    for entry in entries {
        let path = entry.io_context("read", modules_dir)?.into_path();
        if let Ok(name) = path.strip_prefix(modules_dir)
            && is_git_dir(&path)
        {
            submodules.push(Submodule { env, name: name.to_owned(), git_dir: path });
        }
    }
    Ok(submodules)
}

fn is_git_dir(path: &Path) -> bool {
    path.join("HEAD").is_file() && path.join("objects").is_dir()
}

impl Submodule<'_> {
    /// Returns the tips of the commits that no remote has, newest first. Every such commit is
    /// reachable from a tip, and no tip is reachable from another.
    async fn unpublished_tips(&self) -> Result<Vec<String>> {
        let list_unpublished = [
            "rev-list",
            "--parents",
            "--ignore-missing",
            "HEAD",
            "--branches",
            "--reflog",
            "--not",
            "--remotes",
            "--",
        ];
        // Each line has the id of a commit, followed by the ids of its parents.
        let commits = self.git(&list_unpublished).await?;
        let parents: Vec<&str> = commits.lines().flat_map(|line| line.split(' ').skip(1)).collect();
        let ids = commits.lines().filter_map(|line| line.split(' ').next());
        Ok(ids.filter(|id| !parents.contains(id)).map(str::to_owned).collect())
    }

    /// Returns whether someone has committed in this repository and has not pushed.
    async fn has_unpushed_local_commits(&self) -> Result<bool> {
        if self.unpublished_tips().await?.is_empty() {
            return Ok(false);
        }
        // The commits in a clone of a tag are on no remote branch either, so the reflog has to show
        // that a commit was made here.
        let reflog = self.git(&["log", "--walk-reflogs", "--all", "--format=%gs"]).await?;
        Ok(reflog.lines().any(|entry| entry.starts_with("commit")))
    }

    /// Clones this repository to `target`, set up so that `git submodule update --init` in the main
    /// checkout uses the clone.
    async fn clone_to(&self, target: &Path) -> Result<()> {
        let target = fs::path_to_str(target)?;
        let origin_url =
            self.git(&["config", "--default", "", "--get", "remote.origin.url"]).await?;
        let source = fs::path_to_str(&self.git_dir)?;
        self.git(&["clone", "--quiet", "--bare", source, target]).await?;

        let config_file = format!("{target}/config");
        let settings = [
            ("core.bare", "false"),
            ("remote.origin.url", origin_url.trim()),
            ("remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*"),
        ];
        for (key, value) in settings {
            self.git(&["config", "--file", &config_file, key, value]).await?;
        }
        Ok(())
    }

    /// Pushes `commit` to `branch` of the repository at `target`, replacing what the branch held.
    async fn force_push(&self, commit: &str, target: &Path, branch: &str) -> Result<()> {
        let refspec = format!("+{commit}:refs/heads/{branch}");
        let target = fs::path_to_str(target)?;
        self.git(&["push", "--no-verify", "--recurse-submodules=no", target, &refspec]).await?;
        Ok(())
    }

    /// Runs Git in the submodule's Git directory, and returns its output.
    async fn git(&self, args: &[&str]) -> Result<String> {
        // The work tree is overridden because the submodule's work tree may have been deleted.
        // `clone` takes both locations as arguments, so it gets no override.
        let location_args: &[&str] =
            if args[0] == "clone" { &[] } else { &["--git-dir=.", "--work-tree=."] };
        let all_args = [location_args, args].concat();
        let max_output_bytes = u64::MAX;
        let output = git::run(self.env, &self.git_dir, &all_args, max_output_bytes).await?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }
}
