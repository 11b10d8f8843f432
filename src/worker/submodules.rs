//! Saves the commits that were made in a worktree's submodules.
//!
//! Git keeps a worktree's submodules inside that worktree's own Git directory, and deletes them with it.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{IoContext, Result};
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, Repository};

/// How `git ls-files --stage` starts the entry of a submodule.
const SUBMODULE_MODE: &str = "160000 ";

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
                    fs::utf8(&target)?,
                    &refspec,
                ])
                .await?;
            notices.push(format!(
                "the commits in the submodule {} are kept on its branch {branch}",
                submodule.name.display()
            ));
        }
    }
    Ok(notices)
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
            let git_dir = entry.cannot("read", &modules)?.into_path();
            if let Some(name) = git_dir.strip_prefix(&modules).ok().filter(|_| is_git_dir(&git_dir))
            {
                submodules.push(Submodule { env, name: name.to_owned(), git_dir });
            }
        }
    }
    // A repository that was made in place and then added has its Git directory with its files.
    let entries = git::run(env, &worktree.root, &["ls-files", "-z", "--stage"], u64::MAX).await?;
    for entry in String::from_utf8_lossy(&entries)
        .split('\0')
        .filter(|entry| entry.starts_with(SUBMODULE_MODE))
    {
        let name = PathBuf::from(entry.split_once('\t').unwrap_or_default().1);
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
        let unpublished = ["HEAD", "--branches", "--reflog", "--not", "--remotes", "--"];
        let commits = self.git(&[&["rev-list", "--parents"], &unpublished[..]].concat()).await?;
        let parents: Vec<&str> = commits.lines().flat_map(|line| line.split(' ').skip(1)).collect();
        let ids = commits.lines().filter_map(|line| line.split(' ').next());
        Ok(ids.filter(|id| !parents.contains(id)).map(str::to_owned).collect())
    }

    /// Makes the repository that `git submodule update --init` will take up in the main checkout.
    async fn clone_to(&self, target: &Path) -> Result<()> {
        let target = fs::utf8(target)?;
        let origin = self.git(&["config", "--default", "", "--get", "remote.origin.url"]).await?;
        self.git(&["clone", "--quiet", "--bare", fs::utf8(&self.git_dir)?, target]).await?;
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
