//! Gives a new worktree what a checkout lacks: chosen ignored files, submodules, and whatever the
//! user's set-up command makes.

use std::collections::HashSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::error::{Error, IoContext, Result};
use crate::sys::env::Env;
use crate::sys::git::{GitRunner, Repository};
use crate::sys::{fs, guard, shell};

/// The file that names, in the syntax of `.gitignore`, the ignored files that a worktree gets.
const INCLUDE_FILE: &str = ".worktreeinclude";
/// The key in Git's config that holds the set-up command.
const SETUP_CONFIG_KEY: &str = "cyborgy.worktreeSetup";
/// The variable that tells the set-up command where the worktree was made from.
const SOURCE_VARIABLE: &str = "CYBORGY_WORKTREE_SOURCE";

/// Prepares the new worktree at `worktree`, which was made from the work tree `source`. Returns
/// notices for the user.
///
/// `setup_command` takes the place of the one in Git's config. If the command fails, so does this.
pub async fn prepare(
    env: &Env,
    source: &Repository,
    worktree: &Path,
    setup_command: Option<&str>,
) -> Result<Vec<String>> {
    let git = GitRunner::for_repository(env, source, &source.root).await?;
    let notices = check_out_submodules(env, &source.root, worktree).await?;
    for path in included_files(&git, &source.root).await? {
        copy_included_file(&source.root.join(&path), worktree, &path)?;
    }

    let configured = git.run(&["config", "--default", "", "--get", SETUP_CONFIG_KEY]).await?;
    let configured = String::from_utf8_lossy(&configured);
    let script = setup_command.unwrap_or(&configured).trim();
    if !script.is_empty() {
        run_setup_command(env, script, &source.root, worktree).await?;
    }
    Ok(notices)
}

/// Returns the files in `source_root` that Git ignores and that [`INCLUDE_FILE`] names.
async fn included_files(git: &GitRunner<'_>, source_root: &Path) -> Result<Vec<PathBuf>> {
    if !source_root.join(INCLUDE_FILE).is_file() {
        return Ok(Vec::new());
    }
    let list_matching = ["ls-files", "-z", "--others", "--ignored"];
    let include_option = format!("--exclude-from={INCLUDE_FILE}");
    let mut files = git.paths(&[&list_matching[..], &[&include_option]].concat()).await?;
    let ignored = git.paths(&[&list_matching[..], &["--exclude-standard"]].concat()).await?;
    let ignored: HashSet<PathBuf> = ignored.into_iter().collect();
    // Git lists a nested repository as one folder, which is not copied.
    let is_file =
        |path: &Path| source_root.join(path).symlink_metadata().is_ok_and(|file| !file.is_dir());
    files.retain(|path| ignored.contains(path) && is_file(path));
    Ok(files)
}

/// Copies the file or symlink at `source` to `path` in the worktree, unless something is there.
fn copy_included_file(source: &Path, worktree: &Path, path: &Path) -> Result<()> {
    let destination = worktree.join(path);
    if destination.symlink_metadata().is_ok() {
        return Ok(());
    }
    let parent_dir = destination.with_file_name("");
    fs::require_inside(worktree, &parent_dir)?;
    std::fs::create_dir_all(&parent_dir).io_context("create", &parent_dir)?;
    let copied = match source.read_link() {
        Ok(target) => symlink(target, &destination),
        Err(_) => std::fs::copy(source, &destination).map(drop),
    };
    copied.io_context("copy", source)
}

/// Checks out the worktree's submodules, and theirs in turn. Returns a notice for each that fails.
async fn check_out_submodules(
    env: &Env,
    source_root: &Path,
    worktree: &Path,
) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    let mut pending_dirs = vec![PathBuf::new()];
    while let Some(dir) = pending_dirs.pop() {
        let parent_dir = worktree.join(&dir);
        if !parent_dir.join(".gitmodules").is_file() {
            continue;
        }
        let Some(git) = GitRunner::open(env, &parent_dir).await? else { continue };
        for (name, path) in declared_submodules(&git).await? {
            let submodule_dir = dir.join(&path);
            let local_copy = Repository::open(&source_root.join(&submodule_dir));
            match check_out_submodule(&git, &name, &path, local_copy).await {
                Ok(()) => pending_dirs.push(submodule_dir),
                Err(error) => notices.push(format!(
                    "the submodule {} is not checked out: {}",
                    submodule_dir.display(),
                    error.message
                )),
            }
        }
    }
    Ok(notices)
}

/// Returns the name and the path of each submodule that both `.gitmodules` and the index have.
async fn declared_submodules(git: &GitRunner<'_>) -> Result<Vec<(String, String)>> {
    let indexed_paths = git.submodules().await?;
    let config = git.run(&["config", "-z", "--file", ".gitmodules", "--list"]).await?;
    let config = String::from_utf8_lossy(&config);
    let parse_setting = |setting: &str| {
        let (key, path) = setting.split_once('\n')?;
        let name = key.strip_prefix("submodule.")?.strip_suffix(".path")?;
        indexed_paths.contains(&path.into()).then(|| (name.to_owned(), path.to_owned()))
    };
    Ok(config.split('\0').filter_map(parse_setting).collect())
}

/// Checks out one submodule. It is cloned from the user's own copy if there is one, which needs no
/// network or login, and which has the commits that the user has not pushed.
async fn check_out_submodule(
    git: &GitRunner<'_>,
    name: &str,
    path: &str,
    local_copy: Option<Repository>,
) -> Result<()> {
    let Some(local_copy) = local_copy else {
        git.run(&["submodule", "update", "--init", "--", path]).await?;
        return Ok(());
    };
    let local_url = fs::path_to_str(&local_copy.common_dir)?;
    let url_setting = format!("submodule.{name}.url={local_url}");
    let active_setting = format!("submodule.{name}.active=true");
    let settings = ["-c", "protocol.file.allow=always", "-c", &url_setting, "-c", &active_setting];
    git.run(&[&settings[..], &["submodule", "update", "--checkout", "--", path]].concat()).await?;

    // The clone gets the remote of the user's copy, and knows the same commits to be published.
    let remote_refs = "+refs/remotes/origin/*:refs/remotes/origin/*";
    git.run(&["-C", path, "fetch", "--quiet", "--no-recurse-submodules", local_url, remote_refs])
        .await?;
    if let Some(origin_url) = local_copy.origin_url()? {
        git.run(&["-C", path, "config", "remote.origin.url", &origin_url]).await?;
    }
    Ok(())
}

async fn run_setup_command(
    env: &Env,
    script: &str,
    source_root: &Path,
    worktree: &Path,
) -> Result<()> {
    // Only the end of stderr is kept, so all output goes there and none can fill the memory.
    let mut command = shell::command(&env.with_cwd(worktree), &format!("exec >&2\n{script}"))?;
    command.env(SOURCE_VARIABLE, source_root);
    let max_stdout_bytes = 0;
    guard::output(&mut command, max_stdout_bytes).await.map(drop).map_err(|cause| {
        let cause = env.secrets().masked(&cause);
        Error::failed(format!("the worktree's set-up command failed: {cause}")).hint(format!(
            "correct `{SETUP_CONFIG_KEY}` in Git's config, or `worktree_setup` in the pipeline file"
        ))
    })
}
