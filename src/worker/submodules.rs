//! Saves the commits that were made in a worktree's submodules.
//!
//! Git keeps a worktree's submodules inside that worktree's own Git directory, and deletes them with it.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{IoContext, Result};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, GitRunner, Repository};

struct Submodule<'a> {
    env: &'a Env,
    /// Its place under a `modules` folder.
    name: PathBuf,
    git_dir: PathBuf,
}

/// Copies each commit that only the worktree has to the main checkout's submodule, on `branch`.
/// Returns what to tell the user.
pub async fn save_commits(env: &Env, worktree: &Repository, branch: &str) -> Result<Vec<String>> {
    let submodules = find(env, worktree).await?;
    let mut tips = Vec::new();
    for submodule in &submodules {
        tips.push(submodule.unpublished_tips().await?);
    }
    if tips.iter().all(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let mut notices = Vec::new();
    for (submodule, tips) in submodules.iter().zip(tips) {
        let target = worktree.common_dir.join("modules").join(&submodule.name);
        // Also one with nothing to save is cloned, as another may belong inside it.
        if !target.join("HEAD").exists() {
            submodule.clone_to(&target).await?;
        }
        for (index, tip) in tips.iter().enumerate() {
            let branch =
                if index == 0 { branch.to_owned() } else { format!("{branch}-{}", index + 1) };
            let refspec = format!("+{tip}:refs/heads/{branch}");
            submodule
                .git(&[
                    "push",
                    "--no-verify",
                    "--recurse-submodules=no",
                    fs::path_to_str(&target)?,
                    &refspec,
                ])
                .await?;
            notices.push(format!(
                "the commits in the submodule {} are kept on the branch {branch} of {}",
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
    // Git lists another repository as a folder, and does not look inside it.
    let ignored = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard"];
    for name in git.paths(&ignored).await? {
        let git_dir = worktree.join(&name).join(".git");
        let is_repository = name.as_os_str().as_encoded_bytes().ends_with(b"/") && git_dir.is_dir();
        if is_repository && (Submodule { env, name, git_dir }).has_own_commits().await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns the worktree's submodules, each before those inside it.
async fn find<'a>(env: &'a Env, worktree: &Repository) -> Result<Vec<Submodule<'a>>> {
    let mut submodules = Vec::new();
    let modules = worktree.git_dir.join("modules");
    let is_git_dir = |path: &Path| path.join("HEAD").is_file() && path.join("objects").is_dir();
    // Inside a Git directory, only `modules` can hold another.
    let may_hold_one =
        |path: &Path| path.ends_with("modules") || !path.parent().is_some_and(is_git_dir);
    if modules.exists() {
        for entry in
            WalkDir::new(&modules).into_iter().filter_entry(|entry| may_hold_one(entry.path()))
        {
            let git_dir = entry.io_context("read", &modules)?.into_path();
            if let Some(name) = git_dir.strip_prefix(&modules).ok().filter(|_| is_git_dir(&git_dir))
            {
                submodules.push(Submodule { env, name: name.to_owned(), git_dir });
            }
        }
    }
    // A repository that was made in place and then added has its Git directory with its files.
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

impl Submodule<'_> {
    /// Returns the fewest commits from which all can be reached that no remote has, the newest first.
    async fn unpublished_tips(&self) -> Result<Vec<String>> {
        let unpublished =
            ["--ignore-missing", "HEAD", "--branches", "--reflog", "--not", "--remotes", "--"];
        let commits = self.git(&[&["rev-list", "--parents"], &unpublished[..]].concat()).await?;
        let parents: Vec<&str> = commits.lines().flat_map(|line| line.split(' ').skip(1)).collect();
        let ids = commits.lines().filter_map(|line| line.split(' ').next());
        Ok(ids.filter(|id| !parents.contains(id)).map(str::to_owned).collect())
    }

    /// Returns whether someone has committed in it, and not pushed. A clone of a tag has no remote branch either.
    async fn has_own_commits(&self) -> Result<bool> {
        if self.unpublished_tips().await?.is_empty() {
            return Ok(false);
        }
        let moves = self.git(&["log", "--walk-reflogs", "--all", "--format=%gs"]).await?;
        Ok(moves.lines().any(|action| action.starts_with("commit")))
    }

    /// Makes the repository that `git submodule update --init` will take up in the main checkout.
    async fn clone_to(&self, target: &Path) -> Result<()> {
        let target = fs::path_to_str(target)?;
        let origin = self.git(&["config", "--default", "", "--get", "remote.origin.url"]).await?;
        self.git(&["clone", "--quiet", "--bare", fs::path_to_str(&self.git_dir)?, target]).await?;
        for (key, value) in [
            ("core.bare", "false"),
            ("remote.origin.url", origin.trim()),
            ("remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*"),
        ] {
            self.git(&["config", "--file", &format!("{target}/config"), key, value]).await?;
        }
        Ok(())
    }

    /// The work tree is overridden, as the submodule's own may be gone.
    async fn git(&self, args: &[&str]) -> Result<String> {
        let place = if args[0] == "clone" { &[][..] } else { &["--git-dir=.", "--work-tree=."] };
        let output = git::run(self.env, &self.git_dir, &[place, args].concat(), u64::MAX).await?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }
}
