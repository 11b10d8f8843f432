//! Opens a source of skills for reading, and fetches it first if it is a Git repository.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use super::SkillTree;
use crate::error::{Error, IoContext, Result};
use crate::model::source::{SourceRoot, without_credentials};
use crate::model::text;
use crate::sys::git;

/// Returns the files of `source` as a tree on disk. A Git repository is fetched into a temporary
/// folder, which is deleted when the tree is dropped.
pub fn fetch(source: &SourceRoot) -> Result<SkillTree> {
    let (url, reference) = match source {
        SourceRoot::Folder { folder } => return SkillTree::open(folder),
        SourceRoot::Git { git, reference } => (git, reference.as_deref().unwrap_or("HEAD")),
    };
    let temp_dir =
        TempDir::with_prefix("cyborgy-").io_context("create", Path::new("a temporary folder"))?;
    let redacted_url = without_credentials(url);
    // A skill without a name is named after its folder. The folder therefore gets the repository's
    // name, in case there is a skill at the root of the repository.
    let folder_name = repository_name(&redacted_url).unwrap_or(OsStr::new("skill"));
    let folder = temp_dir.path().join(folder_name);
    std::fs::create_dir(&folder).io_context("create", &folder)?;

    // Unlike `git clone --branch`, these steps also accept a commit as the reference.
    let steps: [&[&str]; 3] = [
        &["init", "--quiet", "--template="],
        &["fetch", "--quiet", "--depth=1", "--", "origin", reference],
        &["checkout", "--quiet", "FETCH_HEAD"],
    ];
    for args in steps {
        let output = run_git(&folder, url, args)?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr).replace(url, &redacted_url);
            let message = format!("cannot fetch {source}: {}", text::one_line(&stderr));
            return Err(Error::failed(message).hint(
                "check the address and your access to it; a local folder starts with `./` or `/`",
            ));
        }
    }
    Ok(SkillTree::open(&folder)?.with_temp_dir(temp_dir))
}

/// Returns the last segment of a repository's URL, without an extension such as `.git`.
fn repository_name(url: &str) -> Option<&OsStr> {
    let last_segment = url.trim_end_matches('/').rsplit(['/', ':']).next()?;
    Path::new(last_segment).file_stem()
}

/// Runs Git in `folder` with `origin_url` as the remote `origin`. Fails only if Git cannot be run.
fn run_git(folder: &Path, origin_url: &str, args: &[&str]) -> Result<Output> {
    let mut command = Command::new("git");
    git::clear_repository_env(&mut command);
    // The URL may hold credentials, so it is passed in the environment and not as an argument.
    command
        .args(["-c", "core.autocrlf=false", "--config-env=remote.origin.url=CYBORGY_GIT_URL"])
        .args(args)
        .env("CYBORGY_GIT_URL", origin_url)
        .current_dir(folder)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| {
            Error::failed(format!("cannot run git: {error}")).with_source(error).hint("install Git")
        })
}
