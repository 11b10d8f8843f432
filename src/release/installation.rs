//! An installation under a prefix.
//!
//! ```text
//! lib/cyborgy/VERSION+DIGEST/   a tree, never changed once it is there
//! lib/cyborgy/current           a link to one of them
//! lib/cyborgy/prefix            names the prefix, as `lib` may be a link to elsewhere
//! bin/…, share/…                links through `current`
//! ```
//!
//! Renaming `current` is the one step that switches, so a kill leaves the old release or the new.

use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use semver::Version;
use tempfile::TempDir;

use super::tree::BINARY_PATH;
use super::{Digest, ReleaseTree};
use crate::error::{Error, IoContext, Result};
use crate::sys::{fs, process, stable_path};

const RELEASES: &str = "lib/cyborgy";
const CURRENT: &str = "current";
const DRAFT: &str = ".draft-";

pub struct Installation {
    pub prefix: PathBuf,
}

/// While it exists, no other process changes the installation.
pub struct StagedRelease<'a> {
    installation: &'a Installation,
    folder: TempDir,
    _lock: File,
}

pub struct ActivationOutcome {
    /// Places that hold something else than our link, and were left as they are.
    pub conflicting_paths: Vec<PathBuf>,
}

impl Installation {
    pub fn new(prefix: &Path) -> Self {
        Self { prefix: fs::canonicalize_lenient(prefix) }
    }

    /// The installation that `binary` is part of.
    pub fn from_binary(binary: &Path) -> Option<Self> {
        let installation = Self { prefix: stable_path::install_prefix(binary)? };
        binary.starts_with(installation.releases()).then_some(installation)
    }

    pub fn is_writable(&self) -> bool {
        fs::is_writable(&self.releases())
    }

    /// Whether the current release is signed, undamaged and linked, so that installing it again would change nothing.
    pub fn is_intact(&self) -> bool {
        self.current().is_some_and(|(_, tree)| {
            Digest::from_file(&tree.binary()).and_then(|digest| tree.check_digest(digest)).is_ok()
                && tree.exported_paths().iter().all(|path| self.prefix.join(path).exists())
        })
    }

    /// The link that stays, whichever release is current.
    pub fn command_path(&self) -> PathBuf {
        self.prefix.join(BINARY_PATH)
    }

    pub fn current(&self) -> Option<(Version, ReleaseTree)> {
        let tree = self.releases().join(self.releases().join(CURRENT).read_link().ok()?);
        Some((version_of(&tree)?, ReleaseTree(tree)))
    }

    /// Those of `names` in `bin` that are someone else's. `binary` itself, or a link to it, is ours.
    pub fn conflicting_commands(&self, names: &[&str], binary: &Path) -> Vec<PathBuf> {
        let paths = names.iter().map(|name| self.command_path().with_file_name(name));
        paths.filter(|path| self.is_taken(path, binary)).collect()
    }

    /// An empty folder to build the next tree in.
    pub fn stage_release(&self) -> Result<StagedRelease<'_>> {
        let releases = self.releases();
        create_shared_dir(&releases).io_context("create", &releases)?;
        let _lock = fs::lock_dir(&releases)?;
        fs::list_dir(&releases)
            .iter()
            .filter(|entry| is_draft(entry))
            .try_for_each(|draft| fs::remove(draft))?;
        let folder = TempDir::with_prefix_in(DRAFT, &releases).io_context("write in", &releases)?;
        Ok(StagedRelease { installation: self, folder, _lock })
    }

    /// Removes our links and releases, and answers whether there were any.
    pub fn remove(&self) -> Result<bool> {
        let releases = self.releases();
        if !releases.is_dir() {
            return Ok(false);
        }
        let _lock = fs::lock_dir(&releases)?;
        let entries = fs::list_dir(&releases);
        let trees: Vec<_> = entries.iter().filter(|entry| version_of(entry).is_some()).collect();
        trees
            .iter()
            .try_for_each(|tree| self.unlink(ReleaseTree(tree.to_path_buf()).exported_paths()))?;
        let is_ours = |entry: &&PathBuf| {
            trees.contains(entry)
                || is_draft(entry)
                || (entry.ends_with(stable_path::PREFIX_FILE) && !trees.is_empty())
                || (entry.ends_with(CURRENT) && entry.is_symlink())
        };
        entries.iter().filter(is_ours).try_for_each(|entry| fs::remove(entry))?;
        // It stays if someone else has put something there.
        let _ = std::fs::remove_dir(&releases);
        Ok(!trees.is_empty())
    }

    fn releases(&self) -> PathBuf {
        fs::canonicalize_lenient(&self.prefix.join(RELEASES))
    }

    fn is_our_link(&self, path: &Path) -> bool {
        path.read_link().is_ok_and(|target| target.starts_with(self.releases().join(CURRENT)))
    }

    fn is_taken(&self, path: &Path, binary: &Path) -> bool {
        path.symlink_metadata().is_ok()
            && !self.is_our_link(path)
            && fs::canonicalize_lenient(path) != binary
    }

    fn unlink(&self, paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
        let links = paths
            .into_iter()
            .map(|path| self.prefix.join(path))
            .filter(|path| self.is_our_link(path));
        links.into_iter().try_for_each(|link| fs::remove(&link))
    }
}

impl StagedRelease<'_> {
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Makes the tree in this draft the current one. `running` is the path of this program.
    pub async fn activate(self, version: &Version, running: &Path) -> Result<ActivationOutcome> {
        let (installation, draft) = (self.installation, ReleaseTree(self.folder().to_owned()));
        let (releases, previous) =
            (installation.releases(), installation.current().map(|(_, tree)| tree));
        draft.set_permissions_and_sync()?;
        draft.smoke_test().await?;

        // A folder of this name may be in use, or damaged, so the new tree never takes its place.
        let digest = Digest::from_file(&draft.binary())?;
        let version = Version { build: semver::BuildMetadata::EMPTY, ..version.clone() };
        let names = (1..).map(|copy| format!("{version}+{digest:.12}.{copy}"));
        let name = names.into_iter().find(|name| !releases.join(name).exists()).unwrap_or_default();
        let tree = ReleaseTree(releases.join(&name));
        std::fs::rename(&draft.0, &tree.0).io_context("create", &tree.0)?;
        let prefix_file = releases.join(stable_path::PREFIX_FILE);
        fs::write_atomic(&prefix_file, installation.prefix.as_os_str().as_encoded_bytes())?;
        std::fs::set_permissions(&prefix_file, Permissions::from_mode(0o644))
            .io_context("write", &prefix_file)?;

        // Decided first, as a link to the running binary is known for ours only until that is replaced.
        let exported = tree.exported_paths();
        let (taken, free): (Vec<_>, Vec<_>) = exported
            .iter()
            .partition(|path| installation.is_taken(&installation.prefix.join(path), running));
        point(&releases.join(CURRENT), name.as_ref())?;
        free.iter().try_for_each(|path| {
            point(&installation.prefix.join(path), &releases.join(CURRENT).join(path))
        })?;
        installation.unlink(
            previous
                .iter()
                .flat_map(ReleaseTree::exported_paths)
                .filter(|path| !exported.contains(path)),
        )?;

        // A running agent starts our MCP server by the path of the release that launched it.
        let in_use = process::running_executables();
        let is_needed = |old: &ReleaseTree| {
            old.0 == tree.0
                || previous.as_ref().is_some_and(|previous| previous.0 == old.0)
                || in_use.contains(&old.binary())
        };
        let trees = fs::list_dir(&releases)
            .into_iter()
            .filter(|entry| version_of(entry).is_some())
            .map(ReleaseTree);
        trees.filter(|old| !is_needed(old)).try_for_each(|old| fs::remove(&old.0))?;
        Ok(ActivationOutcome {
            conflicting_paths: taken.iter().map(|path| installation.prefix.join(path)).collect(),
        })
    }
}

/// Makes `link` lead to `target`, with no moment at which it is missing.
fn point(link: &Path, target: &Path) -> Result<()> {
    if link.read_link().is_ok_and(|present| present == target) {
        return Ok(());
    }
    let folder = link.with_file_name("");
    let point = || {
        create_shared_dir(&folder)?;
        let draft = tempfile::Builder::new()
            .prefix(DRAFT)
            .make_in(&folder, |draft| symlink(target, draft))?;
        draft.persist(link).map_err(std::io::Error::from)
    };
    point().io_context("create", link).map_err(|error: Error| {
        error.hint("check the folder's owner and permissions, then run this again")
    })
}

/// What it creates, all can enter, whatever the umask.
fn create_shared_dir(folder: &Path) -> std::io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    std::fs::create_dir_all(folder)?;
    missing
        .iter()
        .try_for_each(|folder| std::fs::set_permissions(folder, Permissions::from_mode(0o755)))
}

fn version_of(tree: &Path) -> Option<Version> {
    let (version, _digest) = tree.file_name()?.to_str()?.split_once('+')?;
    version.parse().ok()
}

fn is_draft(entry: &Path) -> bool {
    entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(DRAFT.as_bytes()))
}
