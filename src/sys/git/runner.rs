//! Runs Git. Its failure is always an error, and never an empty answer.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Repository, clear_repository_env};
use crate::error::{Error, Result};
use crate::sys::env::Env;
use crate::sys::guard;

/// Runs Git under a guard, as it starts hooks and filters. Returns the start of its output.
pub async fn run(env: &Env, folder: &Path, args: &[&str], max_bytes: u64) -> Result<Vec<u8>> {
    let mut git = guard::command("git".as_ref());
    // Our looking must not hold the index while the agent wants it.
    git.env_clear().envs(env.vars()).env("GIT_OPTIONAL_LOCKS", "0");
    let ran =
        guard::output(clear_repository_env(&mut git).args(args).current_dir(folder), max_bytes)
            .await;
    ran.map_err(|cause| Error::failed(format!("Git failed in {}: {cause}", folder.display())))
}

/// Asks Git about a work tree, also one that another user owns, as is usual in a container.
///
/// Git refuses such a repository, because its config could run that user's commands as us. So we
/// switch off the hooks and filters that our commands could reach, and then lift the refusal.
pub struct GitRunner<'a> {
    env: &'a Env,
    folder: &'a Path,
    /// The options that go before every command.
    options: Vec<String>,
}

impl<'a> GitRunner<'a> {
    /// Returns `None` outside a repository, and in one that has never tracked a file.
    pub async fn open(env: &'a Env, folder: &'a Path) -> Result<Option<Self>> {
        let repository = Repository::discover(folder);
        // A worktree that is mounted in a container without its repository has such a file.
        let links = folder.ancestors().map(|folder| folder.join(".git"));
        if let Some(link) = links.filter(|_| repository.is_none()).find(|link| link.is_file()) {
            let message = format!("{} names a Git directory that is not there", link.display());
            let hint = "make the repository that it names reachable, or run `git worktree repair`";
            return Err(Error::failed(message).hint(hint));
        }
        match repository.filter(|repository| repository.git_dir.join("index").exists()) {
            Some(repository) => Self::for_repository(env, &repository, folder).await.map(Some),
            None => Ok(None),
        }
    }

    /// `folder` is the one inside the repository in which Git is to run.
    pub async fn for_repository(
        env: &'a Env,
        repository: &Repository,
        folder: &'a Path,
    ) -> Result<Self> {
        let mut git = Self { env, folder, options: Vec::new() };
        git.set("core.fsmonitor=false");
        git.set("core.hooksPath=/dev/null");
        let is_ours = |path: &Path| {
            path.metadata().is_ok_and(|file| file.uid() == rustix::process::geteuid().as_raw())
        };
        if is_ours(&repository.root) && is_ours(&repository.git_dir) {
            return Ok(git);
        }
        // Git compares this as text, so it must not end in a slash.
        let root = repository.root.components().as_path();
        git.set(&format!("safe.directory={}", root.display()));
        let keys = git.run(&["config", "--list", "--name-only", "--show-scope"]).await?;
        for line in String::from_utf8_lossy(&keys).lines() {
            let Some(("local" | "worktree", key)) = line.split_once('\t') else { continue };
            if key.starts_with("filter.") {
                git.set(&format!("{key}="));
            }
        }
        Ok(git)
    }

    pub async fn run(&self, args: &[&str]) -> Result<Vec<u8>> {
        self.run_limited(args, u64::MAX).await
    }

    pub async fn run_limited(&self, args: &[&str], max_bytes: u64) -> Result<Vec<u8>> {
        let options = self.options.iter().map(String::as_str);
        let args: Vec<&str> = options.chain(args.iter().copied()).collect();
        let output = run(self.env, self.folder, &args, max_bytes).await;
        output.map_err(|error| {
            error.hint("check that Git is installed, and that `git status` works there")
        })
    }

    /// Returns the command's one line of output, if it prints any.
    pub async fn first_line(&self, args: &[&str]) -> Result<Option<String>> {
        Ok(self.lines(args).await?.into_iter().next())
    }

    pub async fn lines(&self, args: &[&str]) -> Result<Vec<String>> {
        let output = self.run(args).await?;
        Ok(String::from_utf8_lossy(&output).lines().map(str::to_owned).collect())
    }

    /// Returns the tracked paths that an ignore rule matches.
    pub async fn tracked_ignored_paths(&self) -> Result<Vec<PathBuf>> {
        self.paths(&["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]).await
    }

    /// Returns the paths at which the index has another repository.
    pub async fn submodules(&self) -> Result<Vec<PathBuf>> {
        let entries = self.run(&["ls-files", "-z", "--stage"]).await?;
        let entries = String::from_utf8_lossy(&entries);
        let submodules = entries.split('\0').filter_map(|entry| entry.strip_prefix("160000 "));
        Ok(submodules.filter_map(|entry| Some(entry.split_once('\t')?.1.into())).collect())
    }

    /// Returns the paths that a command with `-z` lists.
    pub async fn paths(&self, args: &[&str]) -> Result<Vec<PathBuf>> {
        let output = self.run(args).await?;
        let names = output.split(|byte| *byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
    }

    /// Returns the commit that `reference` names, or `None` if it names none.
    pub async fn resolve_commit(&self, reference: &str) -> Result<Option<String>> {
        self.first_line(&["rev-list", "-1", "--ignore-missing", reference, "--"]).await
    }

    /// Returns `commit`, or the empty tree in its place before the first commit.
    pub async fn commit_or_empty_tree(&self, commit: Option<String>) -> Result<String> {
        match commit {
            Some(commit) => Ok(commit),
            None => Ok(self
                .first_line(&["hash-object", "-t", "tree", "/dev/null"])
                .await?
                .unwrap_or_default()),
        }
    }

    fn set(&mut self, setting: &str) {
        self.options.extend(["-c".to_owned(), setting.to_owned()]);
    }
}
