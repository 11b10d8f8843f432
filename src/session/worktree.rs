//! Creates and removes the Git worktree and the branch of a session or a pipeline run.
//!
//! Worktrees are kept under the data directory, because cleanup tools do not empty it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{submodules, worktree_setup};
use crate::client::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::ids::SessionId;
use crate::model::session;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, Repository};

/// The number of hex digits in a SHA-1 commit id. A SHA-256 id is longer.
const MIN_COMMIT_ID_CHARS: usize = 40;

/// The Git worktree of one session or run, which may not exist yet.
pub struct Worktree<'a> {
    env: &'a Env,
    path: PathBuf,
    branch: String,
}

impl<'a> Worktree<'a> {
    /// Returns the worktree of the session with the given id, without creating it.
    pub fn for_session(app: &'a AppContext, session_id: &SessionId) -> Self {
        Self::new(app, session_id.as_str(), session::branch_name(session_id))
    }

    /// Returns the worktree whose folder has the name `dir_name`, without creating it.
    pub fn new(app: &'a AppContext, dir_name: &str, branch: String) -> Self {
        let path = fs::canonicalize_lenient(&app.dirs.data.join("worktrees").join(dir_name));
        Self { env: &app.env, path, branch }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates the worktree from the `HEAD` of `source` and sets it up, unless it already exists.
    /// Returns notices for the user. `setup_command` takes the place of the one in Git's config.
    pub async fn create(&self, source: &Path, setup_command: Option<&str>) -> Result<Vec<String>> {
        let repository = require_repository(source)?;
        if self.unfinished_marker().exists() {
            // An earlier checkout was interrupted, so the folder holds no work.
            let force = true;
            self.remove(source, force).await?;
        }
        if self.path.exists() {
            return Ok(Vec::new());
        }
        let path = fs::path_to_str(&self.path)?;
        let parent_dir = self.path.with_file_name("");
        fs::create_private_dir(&parent_dir)?;

        fs::write_atomic(&self.unfinished_marker(), b"")?;
        let mut notices = Vec::from_iter(self.check_out(source, path).await?);
        notices.extend(
            worktree_setup::prepare(self.env, &repository, &self.path, setup_command).await?,
        );
        fs::remove(&self.unfinished_marker())?;
        // Sync the marker's removal to disk. If a crash brought the marker back, the next call
        // would discard the agent's work.
        std::fs::File::open(parent_dir)
            .and_then(|dir| dir.sync_all())
            .io_context("write", &self.path)?;
        Ok(notices)
    }

    /// Runs `git worktree add` for `path`. Returns a notice if only the post-checkout hook failed.
    async fn check_out(&self, source: &Path, path: &str) -> Result<Option<String>> {
        // The branch still exists if someone has deleted an earlier worktree of this session.
        let matching_branches = self.git(source, &["branch", "--list", &self.branch]).await?;
        let add_args = if matching_branches.is_empty() {
            ["worktree", "add", "-b", &self.branch, path, "HEAD"]
        } else {
            // Git may still list the deleted worktree, and even as locked. Overriding both takes
            // `--force` twice.
            ["worktree", "add", "--force", "--force", path, &self.branch]
        };
        let Err(error) = self.git(source, &add_args).await else { return Ok(None) };

        // Git removes a worktree that it could not check out, but keeps one whose hook has failed.
        if !self.is_checked_out() {
            return Err(
                error.replace_hint("a worktree needs Git, and a repository of yours with a commit")
            );
        }
        let notice = format!(
            "the worktree was created, but its post-checkout hook failed: {}",
            error.message
        );
        Ok(Some(notice))
    }

    /// Returns the folder in the worktree that corresponds to `source`, and creates it if needed.
    pub fn ensure_working_dir(&self, source: &Path) -> Result<PathBuf> {
        let repository = require_repository(source)?;
        let relative_path = source.strip_prefix(repository.root).unwrap_or(Path::new(""));
        let dir = self.path.join(relative_path);
        // Git does not check out a folder that has no committed files.
        std::fs::create_dir_all(&dir).io_context("create", &dir)?;
        dir.canonicalize().io_context("create", &dir)
    }

    /// Removes the worktree, and its branch if that is merged. Returns notices for the user.
    ///
    /// Fails if the worktree holds unsaved work, unless `force` is set. The commits in the worktree
    /// and its submodules are kept even with `force`.
    pub async fn remove(&self, source: &Path, force: bool) -> Result<Vec<String>> {
        let is_unfinished = self.unfinished_marker().exists();
        let may_discard_work = force || is_unfinished;
        if !may_discard_work
            && self.path.exists()
            && let Some(problem) = self.describe_unsaved_work().await?
        {
            let message = format!("the worktree {} {problem}", self.path.display());
            let hint = "commit what you need, or add `--force` to discard it";
            return Err(Error::conflict(message).hint(hint));
        }

        let mut notices = Vec::new();
        if let Some(repository) = Repository::open(&self.path) {
            if !is_unfinished {
                notices = self.save_commits(&repository).await?;
            }
            self.remove_with_git(&repository, may_discard_work).await?;
        } else if let Some(repository) = self.find_leftover_repository(source) {
            notices = self.save_commits(&repository).await?;
        }
        for path in [&self.path, &self.unfinished_marker()] {
            if path.exists() {
                fs::remove(path)?;
            }
        }
        Ok(notices)
    }

    /// Runs `git worktree remove`, and then deletes the session's branch if it is merged.
    async fn remove_with_git(&self, repository: &Repository, override_lock: bool) -> Result<()> {
        let main_dir = repository.main_worktree_dir();
        // Git needs the first `--force` to remove a worktree that has submodules. The second one
        // overrides a lock.
        let mut remove_args = vec!["worktree", "remove", fs::path_to_str(&self.path)?, "--force"];
        if override_lock {
            remove_args.push("--force");
        }
        self.git(main_dir, &remove_args).await?;
        // Git refuses to delete a branch that is not merged, and such a branch should stay.
        let _ = self.git(main_dir, &["branch", "--delete", &self.branch]).await;
        Ok(())
    }

    fn is_checked_out(&self) -> bool {
        Repository::open(&self.path)
            .is_some_and(|repository| repository.git_dir.join("index").exists())
    }

    /// Returns the repository of a worktree whose folder has been deleted. Its Git directory stays
    /// in the repository of `source` until Git prunes it.
    fn find_leftover_repository(&self, source: &Path) -> Option<Repository> {
        let common_dir = Repository::discover(source)?.common_dir;
        let git_dir = common_dir.join("worktrees").join(self.path.file_name()?);
        if !git_dir.exists() {
            return None;
        }
        Some(Repository { root: self.path.clone(), git_dir, common_dir })
    }

    /// Saves the commits that would be lost with the worktree. Returns notices for the user.
    async fn save_commits(&self, repository: &Repository) -> Result<Vec<String>> {
        let mut notices = self.save_detached_commits(repository).await?;
        notices.extend(submodules::save_commits(self.env, repository, &self.branch).await?);
        Ok(notices)
    }

    /// Creates branches for the commits that were made on a detached `HEAD`, even if the agent has
    /// checked out something else since. Returns notices for the user.
    async fn save_detached_commits(&self, repository: &Repository) -> Result<Vec<String>> {
        let git = async |args: &[&str]| -> Result<String> {
            let all_args = [&["--git-dir=."], args].concat();
            let output = self.git(&repository.git_dir, &all_args).await?;
            Ok(String::from_utf8_lossy(&output).into_owned())
        };
        let list_reflog =
            ["log", "--walk-reflogs", "--ignore-missing", "--format=%gs", "HEAD", "--"];
        let reflog = git(&list_reflog).await?;
        let mut tips = vec!["HEAD"];
        tips.extend(reflog.lines().filter_map(parse_abandoned_commit));

        let mut notices = Vec::new();
        for tip in tips {
            let print_if_unreachable = [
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
            let unreachable_commit = git(&print_if_unreachable).await?;
            if unreachable_commit.is_empty() {
                continue;
            }
            let mut branch = format!("{}-detached", self.branch);
            let is_name_taken = !git(&["branch", "--list", &branch]).await?.is_empty();
            if is_name_taken {
                branch += &format!("-{unreachable_commit:.8}");
            }
            git(&["branch", &branch, tip]).await?;
            notices.push(format!("the commits that were on no branch are kept on {branch}"));
        }
        Ok(notices)
    }

    /// Returns a description of the work that removing the worktree could lose, or `None` if there
    /// is none. The description completes a sentence that starts with the worktree's path.
    async fn describe_unsaved_work(&self) -> Result<Option<&'static str>> {
        if Repository::open(&self.path).is_none() {
            return Ok(Some("has lost its repository, and may hold work"));
        }
        if self.has_uncommitted_changes().await? {
            return Ok(Some("has uncommitted work"));
        }
        if self.has_files_hidden_from_status().await? {
            return Ok(Some("has files whose changes Git is told not to look for"));
        }
        if submodules::has_ignored_commits(self.env, &self.path).await? {
            return Ok(Some(
                "has an ignored repository inside it, with commits that are nowhere else",
            ));
        }
        Ok(None)
    }

    async fn has_uncommitted_changes(&self) -> Result<bool> {
        let status_args = [
            // Unlike `--untracked-files`, this setting also applies inside submodules.
            "-c",
            "status.showUntrackedFiles=normal",
            "status",
            "--porcelain",
            "--untracked-files=normal",
            "--ignore-submodules=none",
        ];
        let status = self.git(&self.path, &status_args).await?;
        Ok(!status.is_empty())
    }

    /// Returns whether the worktree contains a tracked file that `git status` does not check.
    async fn has_files_hidden_from_status(&self) -> Result<bool> {
        let listing = self.git(&self.path, &["ls-files", "-v", "-z"]).await?;
        // Each entry is a tag, a space and a path. A tag other than `H` marks a file that is
        // assumed to be unchanged, or that is outside a sparse checkout.
        let is_hidden_file = |entry: &[u8]| {
            let [tag, b' ', path @ ..] = entry else { return false };
            *tag != b'H' && self.path.join(OsStr::from_bytes(path)).exists()
        };
        Ok(listing.split(|byte| *byte == 0).any(is_hidden_file))
    }

    /// Returns the path of a file that exists until the set-up is complete. No agent has worked
    /// in a worktree that still has this marker.
    fn unfinished_marker(&self) -> PathBuf {
        self.path.with_extension("unfinished")
    }

    /// Runs Git in `dir`, and returns its whole output.
    async fn git(&self, dir: &Path, args: &[&str]) -> Result<Vec<u8>> {
        let max_output_bytes = u64::MAX;
        git::run(self.env, dir, args, max_output_bytes).await
    }
}

/// Returns the commit that a checkout moved away from, if `reflog_entry` is a checkout that left a
/// detached `HEAD`. Such an entry has a commit id where it would otherwise have a branch name.
fn parse_abandoned_commit(reflog_entry: &str) -> Option<&str> {
    let previous = reflog_entry.strip_prefix("checkout: moving from ")?.split(' ').next()?;
    let is_commit_id = previous.len() >= MIN_COMMIT_ID_CHARS
        && previous.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_commit_id.then_some(previous)
}

/// Returns the repository that contains `source`, and fails if there is none.
pub fn require_repository(source: &Path) -> Result<Repository> {
    Repository::discover(source).ok_or_else(|| {
        Error::invalid(format!("{} is not in a Git repository", source.display()))
            .hint("start anew in the project's folder, or without a worktree")
    })
}
