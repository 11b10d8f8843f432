//! A session's own Git worktree and branch. It is under the data directory, which no cleaner empties.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::backend::Site;
use crate::error::{Error, IoContext, Result};
use crate::model::session;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::Repository;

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
    pub async fn enter(&self, source: &Path) -> Result<PathBuf> {
        let repository = Repository::around(source).ok_or_else(|| {
            Error::invalid(format!("{} is in no Git repository", source.display()))
                .hint("leave out `--worktree`")
        })?;
        if self.unfinished_mark().exists() {
            self.remove(true).await?;
        }
        if !self.path.exists() {
            let path = fs::utf8(&self.path)?;
            fs::create_private_dir(&self.path.with_file_name(""))?;
            fs::replace(&self.unfinished_mark(), b"")?;
            // Its branch outlives a worktree that someone has deleted.
            match self
                .git(source, &["show-ref", "--verify", &format!("refs/heads/{}", self.branch)])
                .await
            {
                Ok(_) => {
                    self.git(source, &["worktree", "add", "--force", "--force", path, &self.branch])
                        .await
                }
                Err(_) => {
                    self.git(source, &["worktree", "add", "-b", &self.branch, path, "HEAD"]).await
                }
            }?;
            fs::remove(&self.unfinished_mark())?;
            std::fs::File::open(self.path.with_file_name(""))
                .and_then(|folder| folder.sync_all())
                .cannot("write", &self.path)?;
        }
        // Git has no folder that holds nothing committed.
        let folder = self.path.join(source.strip_prefix(&repository.root).unwrap_or("".as_ref()));
        std::fs::create_dir_all(&folder)
            .and_then(|()| folder.canonicalize())
            .cannot("create", &folder)
    }

    /// Its branch stays, unless all on it is merged.
    pub async fn remove(&self, force: bool) -> Result<()> {
        let is_unfinished = self.unfinished_mark().exists();
        let force = force || is_unfinished;
        if !force
            && self.path.exists()
            && let Some(work) = self.unsaved_work().await?
        {
            return Err(Error::conflict(format!("the worktree {} {work}", self.path.display()))
                .hint("commit what you need to a branch, or add `--force` to discard it"));
        }
        if let Some(repository) = Repository::at(&self.path) {
            let remove = ["worktree", "remove", fs::utf8(&self.path)?, "--force", "--force"];
            self.git(repository.main_folder(), &remove[..if force { 5 } else { 3 }]).await?;
            let _ = self.git(repository.main_folder(), &["branch", "--delete", &self.branch]).await;
        }
        [self.path.clone(), self.unfinished_mark()]
            .iter()
            .filter(|path| path.exists())
            .try_for_each(|path| fs::remove(path))
    }

    async fn unsaved_work(&self) -> Result<Option<&'static str>> {
        if Repository::at(&self.path).is_none() {
            return Ok(Some("has lost its repository, and may hold work"));
        }
        let git = async |args: &[&str]| self.git(&self.path, args).await;
        // A tag other than `H` marks a file that is assumed unchanged, or outside a sparse checkout.
        let is_unwatched = |entry: &[u8]| {
            matches!(
                entry,
                [tag, b' ', path @ ..] if *tag != b'H' && self.path.join(OsStr::from_bytes(path)).exists(),
            )
        };
        Ok(
            if !git(&[
                "status",
                "--porcelain",
                "--untracked-files=normal",
                "--ignore-submodules=none",
            ])
            .await?
            .is_empty()
            {
                Some("has uncommitted work")
            } else if git(&["ls-files", "-v", "-z"])
                .await?
                .split(|byte| *byte == 0)
                .any(is_unwatched)
            {
                Some("has files whose changes Git is told not to look for")
            } else if !git(&[
                "rev-list",
                "-1",
                "HEAD",
                "--not",
                "--branches",
                "--tags",
                "--remotes",
            ])
            .await?
            .is_empty()
            {
                Some("has commits that are on no branch")
            } else {
                None
            },
        )
    }

    /// It is there until the checkout is whole. No agent has worked in one that has it.
    fn unfinished_mark(&self) -> PathBuf {
        self.path.with_extension("unfinished")
    }

    async fn git(&self, folder: &Path, args: &[&str]) -> Result<Vec<u8>> {
        super::git::run(self.env, folder, args, u64::MAX)
            .await
            .map_err(|error| error.hint("a worktree needs Git, and a repository with a commit"))
    }
}
