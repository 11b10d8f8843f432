//! A session's own Git worktree and branch. It is under the data directory, which no cleaner empties.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::submodules;
use crate::backend::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::session;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, Repository};

pub struct Worktree<'a> {
    env: &'a Env,
    path: PathBuf,
    branch: String,
}

impl<'a> Worktree<'a> {
    pub fn for_session(site: &'a AppContext, session: &str) -> Result<Self> {
        session::validate_id(session)?;
        let path = fs::canonicalize_lenient(&site.dirs.data.join("worktrees").join(session));
        Ok(Self { env: &site.env, path, branch: session::branch_name(session) })
    }

    /// Makes it from the `HEAD` of `source`, unless it exists. Returns what to tell the user.
    pub async fn create(&self, source: &Path) -> Result<Option<String>> {
        repository_of(source)?;
        if self.unfinished_mark().exists() {
            self.remove(source, true).await?;
        }
        if self.path.exists() {
            return Ok(None);
        }
        let path = fs::path_to_str(&self.path)?;
        let parent = self.path.with_file_name("");
        fs::create_private_dir(&parent)?;
        fs::write_atomic(&self.unfinished_mark(), b"")?;
        // Its branch outlives a worktree that someone has deleted.
        let has_branch = !self.git(source, &["branch", "--list", &self.branch]).await?.is_empty();
        let add = if has_branch {
            ["worktree", "add", "--force", "--force", path, &self.branch]
        } else {
            ["worktree", "add", "-b", &self.branch, path, "HEAD"]
        };
        let notice = match self.git(source, &add).await {
            Ok(_) => None,
            // Git removes a worktree that it could not check out, and keeps one whose hook has failed.
            Err(error) if self.is_checked_out() => Some(format!(
                "the worktree is made, but its post-checkout hook failed: {}",
                error.message
            )),
            Err(error) => {
                return Err(
                    error.hint("a worktree needs Git, and a repository of yours with a commit")
                );
            }
        };
        fs::remove(&self.unfinished_mark())?;
        std::fs::File::open(parent)
            .and_then(|folder| folder.sync_all())
            .io_context("write", &self.path)?;
        Ok(notice)
    }

    /// Returns the folder in it that stands for `source`.
    pub fn folder_for(&self, source: &Path) -> Result<PathBuf> {
        let folder =
            self.path.join(source.strip_prefix(repository_of(source)?.root).unwrap_or("".as_ref()));
        // Git has no folder that holds nothing committed.
        std::fs::create_dir_all(&folder)
            .and_then(|()| folder.canonicalize())
            .io_context("create", &folder)
    }

    /// Removes it and keeps every commit, also with `force`. Its branch stays unless it is merged.
    /// Returns what to tell the user.
    pub async fn remove(&self, source: &Path, force: bool) -> Result<Vec<String>> {
        let is_unfinished = self.unfinished_mark().exists();
        if !force
            && !is_unfinished
            && self.path.exists()
            && let Some(work) = self.unsaved_work().await?
        {
            return Err(Error::conflict(format!("the worktree {} {work}", self.path.display()))
                .hint("commit what you need, or add `--force` to discard it"));
        }
        let mut notices = Vec::new();
        if let Some(repository) = Repository::open(&self.path) {
            if !is_unfinished {
                notices.extend(self.save_detached_commits(&repository).await?);
                notices
                    .extend(submodules::save_commits(self.env, &repository, &self.branch).await?);
            }
            // Git needs the first `--force` for submodules. The second overrides a lock.
            let mut remove = vec!["worktree", "remove", fs::path_to_str(&self.path)?, "--force"];
            if force || is_unfinished {
                remove.push("--force");
            }
            self.git(repository.main_worktree_dir(), &remove).await?;
            // Git refuses this unless the branch is merged.
            let _ = self
                .git(repository.main_worktree_dir(), &["branch", "--delete", &self.branch])
                .await;
        } else if let Some(repository) = self.left_in(source) {
            notices.extend(self.save_detached_commits(&repository).await?);
            notices.extend(submodules::save_commits(self.env, &repository, &self.branch).await?);
        }
        for path in [self.path.clone(), self.unfinished_mark()].iter().filter(|path| path.exists())
        {
            fs::remove(path)?;
        }
        Ok(notices)
    }

    fn is_checked_out(&self) -> bool {
        Repository::open(&self.path)
            .is_some_and(|repository| repository.git_dir.join("index").exists())
    }

    /// Returns what Git still has of a worktree whose folder was deleted, until it prunes that.
    fn left_in(&self, source: &Path) -> Option<Repository> {
        let common_dir = Repository::discover(source)?.common_dir;
        let git_dir = common_dir.join("worktrees").join(self.path.file_name()?);
        git_dir.exists().then(|| Repository { root: self.path.clone(), git_dir, common_dir })
    }

    /// Gives a branch to the commits that were made on none, also if the agent has since left them.
    async fn save_detached_commits(&self, repository: &Repository) -> Result<Vec<String>> {
        let git = async |args: &[&str]| -> Result<String> {
            let output = self.git(&repository.git_dir, &[&["--git-dir=."], args].concat()).await?;
            Ok(String::from_utf8_lossy(&output).into_owned())
        };
        let moves =
            git(&["log", "--walk-reflogs", "--ignore-missing", "--format=%gs", "HEAD", "--"])
                .await?;
        // When it leaves a detached `HEAD`, the reflog names the commit in place of a branch.
        let left = moves.lines().filter_map(|entry| {
            let from = entry.strip_prefix("checkout: moving from ")?.split(' ').next()?;
            (from.len() >= 40 && from.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(from)
        });
        let mut notices = Vec::new();
        for tip in ["HEAD"].into_iter().chain(left) {
            let unreachable = [
                "rev-list",
                "-1",
                "--ignore-missing",
                tip,
                "--not",
                "--branches",
                "--tags",
                "--remotes",
                "--",
            ];
            let commit = git(&unreachable).await?;
            if !commit.is_empty() {
                let mut branch = format!("{}-detached", self.branch);
                if !git(&["branch", "--list", &branch]).await?.is_empty() {
                    branch += &format!("-{commit:.8}");
                }
                git(&["branch", &branch, tip]).await?;
                notices.push(format!("the commits that were on no branch are kept on {branch}"));
            }
        }
        Ok(notices)
    }

    async fn unsaved_work(&self) -> Result<Option<&'static str>> {
        if Repository::open(&self.path).is_none() {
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
                // Unlike the option, this reaches the submodules.
                "-c",
                "status.showUntrackedFiles=normal",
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
            } else if submodules::has_ignored_commits(self.env, &self.path).await? {
                Some("has an ignored repository inside it, with commits that are nowhere else")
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
        git::run(self.env, folder, args, u64::MAX).await
    }
}

fn repository_of(source: &Path) -> Result<Repository> {
    Repository::discover(source).ok_or_else(|| {
        Error::invalid(format!("{} is in no Git repository", source.display()))
            .hint("leave out `--worktree`")
    })
}
