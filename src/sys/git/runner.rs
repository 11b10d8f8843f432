//! Runs Git commands. A command that fails always gives an error, and never empty output.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Repository, clear_repository_env};
use crate::error::{Error, Result};
use crate::sys::env::Env;
use crate::sys::guard;

/// The start of a submodule's entry in `git ls-files --stage`: its file mode and a space.
const SUBMODULE_ENTRY_PREFIX: &str = "160000 ";

/// The number of paths that are given to one command. Even if each has the longest length that
/// Linux allows, they fit in its limit on arguments.
const MAX_PATHS_PER_COMMAND: usize = 400;

/// Runs Git in `folder`, and returns up to `max_bytes` of its stdout.
///
/// Git runs under a [`guard`], a parent process that ends every hook and filter when Git exits.
pub async fn run(env: &Env, folder: &Path, args: &[&str], max_bytes: u64) -> Result<Vec<u8>> {
    let mut command = git_command(env, folder);
    command.args(args);
    capture_output(command, folder, max_bytes).await
}

fn git_command(env: &Env, folder: &Path) -> Command {
    let mut command = guard::command_in(env, "git".as_ref());
    command.env_clear().envs(env.vars());
    // A command that only inspects the repository must not lock the index while the agent needs it.
    command.env("GIT_OPTIONAL_LOCKS", "0");
    clear_repository_env(&mut command);
    command.current_dir(folder);
    command
}

async fn capture_output(mut command: Command, folder: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    guard::output(&mut command, max_bytes)
        .await
        .map_err(|cause| Error::failed(format!("Git failed in {}: {cause}", folder.display())))
}

/// A runner of Git commands for one work tree. It also works if another user owns the work tree, as
/// is common in a container.
///
/// Git normally refuses such a repository, because its config could run the owner's commands as the
/// current user. The runner therefore disables the hooks and filters that its commands could
/// trigger, and marks the repository as safe.
pub struct GitRunner<'a> {
    env: &'a Env,
    repository: Repository,
    /// The working directory of every command.
    folder: &'a Path,
    /// The `-c` options that go before every subcommand.
    config_args: Vec<String>,
    /// The variables that name a Git directory, a work tree or an index other than the usual ones.
    location_vars: Vec<(&'static str, PathBuf)>,
}

impl<'a> GitRunner<'a> {
    /// Returns a runner for the repository that contains `folder`. Returns `None` outside a
    /// repository, and in one that has never tracked a file.
    pub async fn open(env: &'a Env, folder: &'a Path) -> Result<Option<Self>> {
        let Some(repository) = Repository::discover(folder) else {
            check_no_dangling_git_file(folder)?;
            return Ok(None);
        };
        if !repository.git_dir.join("index").exists() {
            return Ok(None);
        }
        let runner = Self::for_repository(env, &repository, folder).await?;
        Ok(Some(runner))
    }

    /// Returns a runner whose commands run in `folder`, which must be inside `repository`.
    pub async fn for_repository(
        env: &'a Env,
        repository: &Repository,
        folder: &'a Path,
    ) -> Result<Self> {
        Self::new(env, repository, folder, Vec::new()).await
    }

    /// Returns a runner that uses the objects and the config of `repository`, but has `work_tree`
    /// and `index_file` in place of the repository's own, which it leaves alone.
    pub async fn with_work_tree(
        env: &'a Env,
        repository: &Repository,
        work_tree: &'a Path,
        index_file: &Path,
    ) -> Result<Self> {
        let location_vars = vec![
            ("GIT_DIR", repository.git_dir.clone()),
            ("GIT_WORK_TREE", work_tree.to_owned()),
            ("GIT_INDEX_FILE", index_file.to_owned()),
        ];
        let mut runner = Self::new(env, repository, work_tree, location_vars).await?;
        // A split index would put a part of itself into the repository.
        runner.override_config("core.splitIndex=false");
        runner.override_config("core.sparseCheckout=false");
        Ok(runner)
    }

    async fn new(
        env: &'a Env,
        repository: &Repository,
        folder: &'a Path,
        location_vars: Vec<(&'static str, PathBuf)>,
    ) -> Result<Self> {
        let mut runner = Self {
            env,
            repository: repository.clone(),
            folder,
            config_args: Vec::new(),
            location_vars,
        };
        runner.override_config("core.fsmonitor=false");
        runner.override_config("core.hooksPath=/dev/null");
        if is_owned_by_current_user(&repository.root)
            && is_owned_by_current_user(&repository.git_dir)
        {
            return Ok(runner);
        }
        // Git compares `safe.directory` as text, so the path must not end in a slash.
        let root = repository.root.components().as_path();
        runner.override_config(&format!("safe.directory={}", root.display()));
        runner.disable_repository_filters().await?;
        Ok(runner)
    }

    /// Overrides every `filter.*` setting in the repository's own config with an empty value.
    async fn disable_repository_filters(&mut self) -> Result<()> {
        let output = self.run(&["config", "--list", "--name-only", "--show-scope"]).await?;
        for line in String::from_utf8_lossy(&output).lines() {
            let Some(("local" | "worktree", key)) = line.split_once('\t') else { continue };
            if key.starts_with("filter.") {
                self.override_config(&format!("{key}="));
            }
        }
        Ok(())
    }

    /// Runs a command, and returns all of its stdout.
    pub async fn run(&self, args: &[&str]) -> Result<Vec<u8>> {
        self.run_limited(args, u64::MAX).await
    }

    /// Runs a command, and returns up to `max_bytes` of its stdout.
    pub async fn run_limited(&self, args: &[&str], max_bytes: u64) -> Result<Vec<u8>> {
        self.run_command(self.command(args), max_bytes).await
    }

    /// Runs a command with `paths` as its last arguments, as many times as it takes to pass them
    /// all. Returns the stdout of all those runs.
    pub async fn run_for_paths(&self, args: &[&str], paths: &[&Path]) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        for some_paths in paths.chunks(MAX_PATHS_PER_COMMAND) {
            let mut command = self.command(args);
            command.arg("--").args(some_paths);
            output.extend(self.run_command(command, u64::MAX).await?);
        }
        Ok(output)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = git_command(self.env, self.folder);
        command.envs(self.location_vars.iter().cloned());
        command.args(&self.config_args).args(args);
        command
    }

    async fn run_command(&self, command: Command, max_bytes: u64) -> Result<Vec<u8>> {
        capture_output(command, self.folder, max_bytes).await.map_err(|error| {
            error.hint("check that Git is installed, and that `git status` works there")
        })
    }

    /// Runs a command, and returns the first line of its stdout, if it prints any.
    pub async fn first_line(&self, args: &[&str]) -> Result<Option<String>> {
        let lines = self.lines(args).await?;
        Ok(lines.into_iter().next())
    }

    /// Runs a command, and returns the lines of its stdout.
    pub async fn lines(&self, args: &[&str]) -> Result<Vec<String>> {
        let output = self.run(args).await?;
        Ok(String::from_utf8_lossy(&output).lines().map(str::to_owned).collect())
    }

    /// Returns the tracked paths that an ignore rule matches.
    pub async fn tracked_ignored_paths(&self) -> Result<Vec<PathBuf>> {
        self.paths(&["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]).await
    }

    /// Returns the paths at which the index records another repository.
    pub async fn submodules(&self) -> Result<Vec<PathBuf>> {
        let output = self.run(&["ls-files", "-z", "--stage"]).await?;
        // Each entry holds a mode, an object id and a stage, and then a tab and the path.
        let paths = String::from_utf8_lossy(&output)
            .split('\0')
            .filter_map(|entry| entry.strip_prefix(SUBMODULE_ENTRY_PREFIX))
            .filter_map(|entry| entry.split_once('\t'))
            .map(|(_, path)| PathBuf::from(path))
            .collect();
        Ok(paths)
    }

    /// Runs a command that lists paths with `-z`, and returns those paths.
    pub async fn paths(&self, args: &[&str]) -> Result<Vec<PathBuf>> {
        let output = self.run(args).await?;
        let names = output.split(|byte| *byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
    }

    /// Returns the commit that `reference` points to, or `None` if there is no such commit.
    pub async fn resolve_commit(&self, reference: &str) -> Result<Option<String>> {
        self.first_line(&["rev-list", "-1", "--ignore-missing", reference, "--"]).await
    }

    /// Returns the commit that is checked out, or `None` before the first commit.
    pub async fn head_commit(&self) -> Result<Option<String>> {
        // Every turn waits for this twice, and starting Git takes far longer than reading a file.
        match self.repository.read_head_commit() {
            Some(commit) => Ok(Some(commit)),
            None => self.resolve_commit("HEAD").await,
        }
    }

    /// Returns `commit`. If there is none, as before the first commit, returns the id of the empty
    /// tree.
    pub async fn commit_or_empty_tree(&self, commit: Option<String>) -> Result<String> {
        if let Some(commit) = commit {
            return Ok(commit);
        }
        let empty_tree = self.first_line(&["hash-object", "-t", "tree", "/dev/null"]).await?;
        Ok(empty_tree.unwrap_or_default())
    }

    /// Applies `setting`, in the form `key=value`, to every later command.
    pub fn override_config(&mut self, setting: &str) {
        self.config_args.extend(["-c".to_owned(), setting.to_owned()]);
    }
}

/// Fails if there is a `.git` file in or above `folder`, where no repository was found. Such a file
/// dangles, as when a linked work tree is mounted in a container without its repository.
fn check_no_dangling_git_file(folder: &Path) -> Result<()> {
    for ancestor in folder.ancestors() {
        let dot_git = ancestor.join(".git");
        if dot_git.is_file() {
            let message = format!("{} names a Git directory that is not there", dot_git.display());
            let hint = "make the repository that it names reachable, or run `git worktree repair`";
            return Err(Error::failed(message).hint(hint));
        }
    }
    Ok(())
}

fn is_owned_by_current_user(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.uid() == rustix::process::geteuid().as_raw())
}
