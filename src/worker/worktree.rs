//! A session's own Git worktree and branch. It is under the data directory, which no cleaner empties.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::backend::Site;
use crate::error::{Error, IoContext, Result};
use crate::model::session;
use crate::sys::env::Env;
use crate::sys::git::Repository;
use crate::sys::{fs, guard};

pub struct Worktree<'a> {
    env: &'a Env,
    path: PathBuf,
    branch: String,
}

impl<'a> Worktree<'a> {
    pub fn of(site: &'a Site, session: &str) -> Result<Self> {
        session::check_id(session)?;
        let path = fs::resolve(&site.dirs.data.join("worktrees").join(session));
        Ok(Self { env: &site.env, path, branch: session::branch(session) })
    }

    /// Makes it from the `HEAD` of `source` if need be, and answers the folder in it that stands for `source`.
    pub fn enter(&self, source: &Path) -> Result<PathBuf> {
        let repository = Repository::around(source).ok_or_else(|| {
            Error::invalid(format!("{} is in no Git repository", source.display()))
                .hint("leave out `--worktree`")
        })?;
        if !self.path.exists() {
            let path = fs::utf8(&self.path)?;
            fs::create_private_dir(&self.path.with_file_name(""))?;
            // Its branch outlives a worktree that someone has deleted.
            match self
                .git(source, &["show-ref", "--verify", &format!("refs/heads/{}", self.branch)])
            {
                Ok(_) => self.git(source, &["worktree", "add", "--force", path, &self.branch]),
                Err(_) => self.git(source, &["worktree", "add", "-b", &self.branch, path, "HEAD"]),
            }?;
        }
        // Git has no folder that holds nothing committed.
        let folder = self.path.join(source.strip_prefix(&repository.root).unwrap_or("".as_ref()));
        std::fs::create_dir_all(&folder)
            .and_then(|()| folder.canonicalize())
            .cannot("create", &folder)
    }

    /// Its branch stays, unless all on it is merged.
    pub fn remove(&self, force: bool) -> Result<()> {
        if !self.path.exists() {
            return Ok(());
        }
        let keeps = |what: &str| {
            Err(Error::conflict(format!("the worktree {} {what}", self.path.display()))
                .hint("commit that to a branch, or add `--force` to discard it"))
        };
        let Some(repository) = Repository::at(&self.path) else {
            return if force {
                fs::remove(&self.path)
            } else {
                keeps("has lost its repository, and may hold work")
            };
        };
        if !force {
            // With these options, no setting hides a change.
            let status =
                ["status", "--porcelain", "--untracked-files=normal", "--ignore-submodules=none"];
            if !self.git(&self.path, &status)?.is_empty() {
                return keeps("has uncommitted work");
            }
            if !self
                .git(
                    &self.path,
                    &["rev-list", "-1", "HEAD", "--not", "--branches", "--tags", "--remotes"],
                )?
                .is_empty()
            {
                return keeps("has commits that are on no branch");
            }
        }
        let remove = ["worktree", "remove", fs::utf8(&self.path)?, "--force", "--force"];
        self.git(repository.main_folder(), &remove[..if force { 5 } else { 3 }])?;
        let _ = self.git(repository.main_folder(), &["branch", "--delete", &self.branch]);
        Ok(())
    }

    /// Under a guard, as Git runs hooks and filters.
    fn git(&self, folder: &Path, args: &[&str]) -> Result<Vec<u8>> {
        let mut git = guard::command("git".as_ref());
        // A worker that a Git hook has started would otherwise work on that hook's repository.
        git.env_clear()
            .envs(self.env.vars())
            .env_remove("GIT_DIR")
            .env_remove("GIT_WORK_TREE")
            .env_remove("GIT_INDEX_FILE");
        let output = git
            .args(args)
            .current_dir(folder)
            .stdin(Stdio::null())
            .output()
            .cannot("run Git in", folder)?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let cause =
            guard::describe_exit(output.status.code(), &String::from_utf8_lossy(&output.stderr));
        Err(Error::failed(format!(
            "`git {}` failed in {}: {cause}",
            args[..2].join(" "),
            folder.display()
        ))
        .hint("a worktree needs Git, and a repository with a commit"))
    }
}
