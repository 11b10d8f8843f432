//! Makes a source's tree readable, by fetching it if it is a Git repository.

use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::SkillTree;
use crate::error::{Error, IoContext, Result};
use crate::model::source::{SourceRoot, without_credentials};
use crate::model::text;
use crate::sys::git;

pub fn fetch(tree: &SourceRoot) -> Result<SkillTree> {
    let (address, reference) = match tree {
        SourceRoot::Folder { folder } => return SkillTree::open(folder),
        SourceRoot::Git { git, reference } => (git, reference.as_deref().unwrap_or("HEAD")),
    };
    let scratch =
        TempDir::with_prefix("cyborgy-").io_context("create", Path::new("a temporary folder"))?;
    // A skill at the top that has no name takes its folder's, so that is the repository's.
    let public = without_credentials(address);
    let name = public
        .trim_end_matches('/')
        .rsplit(['/', ':'])
        .next()
        .and_then(|name| Path::new(name).file_stem());
    let folder = scratch.path().join(name.unwrap_or("skill".as_ref()));
    std::fs::create_dir(&folder).io_context("create", &folder)?;

    let git = |args: &[&str]| -> Result<()> {
        let mut command = Command::new("git");
        git::clear_repository_env(&mut command);
        // The address may hold credentials, so it travels in the environment.
        command.args([
            "-c",
            "core.autocrlf=false",
            "--config-env=remote.origin.url=CYBORGY_GIT_URL",
        ]);
        let output = command
            .args(args)
            .env("CYBORGY_GIT_URL", address)
            .current_dir(&folder)
            .stdin(Stdio::null())
            .output();
        let output = output.map_err(|error| {
            Error::failed(format!("cannot run git: {error}")).hint("install Git")
        })?;
        if output.status.success() {
            return Ok(());
        }
        let cause = String::from_utf8_lossy(&output.stderr).replace(address, &public);
        Err(Error::failed(format!("cannot fetch {tree}: {}", text::one_line(&cause))).hint(
            "check the address and your access to it; a local folder starts with `./` or `/`",
        ))
    };
    // Unlike `clone --branch`, this also takes a commit.
    git(&["init", "--quiet", "--template="])?;
    git(&["fetch", "--quiet", "--depth=1", "--", "origin", reference])?;
    git(&["checkout", "--quiet", "FETCH_HEAD"])?;
    Ok(SkillTree::open(&folder)?.with_temp_dir(scratch))
}
