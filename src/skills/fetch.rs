//! Opens a source of skills for reading, and fetches it first if it is a Git repository.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::SkillTree;
use crate::error::{Error, IoContext, Result};
use crate::model::source::{SkillSource, SourceRoot, without_credentials};
use crate::model::text;
use crate::sys::git;

const URL_VARIABLE: &str = "CYBORGY_GIT_URL";

/// The files of a source, on disk.
pub struct FetchedSource {
    pub tree: SkillTree,
    /// The source, with its reference and its path as the repository turned out to divide them.
    pub source: SkillSource,
    /// The commit that was fetched, if the source is a Git repository.
    pub commit: Option<String>,
    /// One message for each part of the repository that could not be fetched.
    pub skipped: Vec<String>,
    /// The folder that holds a fetched repository. It is deleted when this is dropped.
    _temp_dir: Option<TempDir>,
}

/// Returns the whole folder or repository of `source`. A Git repository is fetched into a temporary
/// folder.
pub fn fetch(source: &SkillSource) -> Result<FetchedSource> {
    let url = match &source.root {
        SourceRoot::Git { git, .. } => git,
        SourceRoot::Folder { folder } => {
            return Ok(FetchedSource {
                tree: SkillTree::open(folder)?,
                source: source.clone(),
                commit: None,
                skipped: Vec::new(),
                _temp_dir: None,
            });
        }
    };
    let temp_dir =
        TempDir::with_prefix("cyborgy-").io_context("create", Path::new("a temporary folder"))?;
    let redacted_url = without_credentials(url);
    // A skill without a name is named after its folder. The folder therefore gets the repository's
    // name, in case there is a skill at the root of the repository.
    let folder_name = repository_name(&redacted_url).unwrap_or(OsStr::new("skill"));
    let folder = temp_dir.path().join(folder_name);
    std::fs::create_dir(&folder).io_context("create", &folder)?;

    let clone = TemporaryClone { folder: &folder, url };
    let (source, commit) = clone.check_out(source).map_err(|error| {
        error
            .with_context(format!("cannot fetch {}", source.root))
            .hint("check the address and your access to it; a local folder starts with `./` or `/`")
    })?;
    let skipped = clone.check_out_submodules().err().map(|error| format!("a submodule: {error}"));
    Ok(FetchedSource {
        tree: SkillTree::open(&folder)?,
        source,
        commit: Some(commit),
        skipped: Vec::from_iter(skipped),
        _temp_dir: Some(temp_dir),
    })
}

/// Returns the last segment of a repository's URL, without an extension such as `.git`.
fn repository_name(url: &str) -> Option<&OsStr> {
    let last_segment = url.trim_end_matches('/').rsplit(['/', ':']).next()?;
    Path::new(last_segment).file_stem()
}

/// An empty folder into which the repository at `url` is fetched.
struct TemporaryClone<'a> {
    folder: &'a Path,
    url: &'a str,
}

impl TemporaryClone<'_> {
    /// Checks out the reference of `source`. Returns the source as it was found, and its commit.
    fn check_out(&self, source: &SkillSource) -> Result<(SkillSource, String)> {
        self.git(&["init", "--quiet", "--template="])?;
        let shallow_fetch = ["fetch", "--quiet", "--depth=1", "--", "origin", reference_of(source)];
        let (source, revision) = match self.git_with_origin(&shallow_fetch) {
            Ok(_) => (source.clone(), "FETCH_HEAD".to_owned()),
            // Not every server can send a single commit, and none knows one by the start of its id.
            Err(_) => self.fetch_everything(source)?,
        };
        let commit_name = format!("{revision}^{{commit}}");
        let commit = self
            .git(&["rev-parse", "--verify", "--quiet", "--end-of-options", &commit_name])
            .map_err(|_| Error::failed("it has no such branch, tag or commit"))?;
        let commit = commit.trim().to_owned();
        self.git(&["checkout", "--quiet", &commit])?;
        Ok((source, commit))
    }

    /// Fetches all branches and tags. Returns the source as it was found, and its revision.
    fn fetch_everything(&self, source: &SkillSource) -> Result<(SkillSource, String)> {
        let mut args = vec!["fetch", "--quiet", "--update-head-ok", "--tags", "--", "origin"];
        if reference_of(source) == "HEAD" {
            args.push("HEAD");
            self.git_with_origin(&args)?;
            return Ok((source.clone(), "FETCH_HEAD".to_owned()));
        }
        args.push("+refs/heads/*:refs/heads/*");
        self.git_with_origin(&args)?;
        let names = self.git(&["for-each-ref", "--format=%(refname:lstrip=2)"])?;
        let names: Vec<_> = names.lines().collect();
        let source = source.with_reference_among(&names).unwrap_or_else(|| source.clone());
        let revision = reference_of(&source).to_owned();
        Ok((source, revision))
    }

    fn check_out_submodules(&self) -> Result<()> {
        if self.folder.join(".gitmodules").exists() {
            // Only the first step has the origin, or it would become that of each submodule too.
            self.git_with_origin(&["submodule", "--quiet", "init"])?;
            self.git(&["submodule", "--quiet", "update", "--init", "--recursive"])?;
        }
        Ok(())
    }

    /// Runs Git with the repository's URL as the remote `origin`. The URL may hold credentials, so it
    /// is passed in the environment and not as an argument.
    fn git_with_origin(&self, args: &[&str]) -> Result<String> {
        let origin_option = format!("--config-env=remote.origin.url={URL_VARIABLE}");
        self.git(&[&[origin_option.as_str()], args].concat())
    }

    /// Runs Git in the folder, and returns its output.
    fn git(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new("git");
        git::clear_repository_env(&mut command);
        command.args(["-c", "core.autocrlf=false"]).args(args).env(URL_VARIABLE, self.url);
        let output = command.current_dir(self.folder).stdin(Stdio::null()).output();
        let output = output.map_err(|error| {
            Error::failed(format!("cannot run git: {error}")).with_source(error).hint("install Git")
        })?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let stderr = stderr.replace(self.url, &without_credentials(self.url));
            return Err(Error::failed(text::one_line(&stderr)));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn reference_of(source: &SkillSource) -> &str {
    source.root.reference().unwrap_or("HEAD")
}
