//! Installs, switches and removes releases under a prefix, such as `/usr/local`.
//!
//! ```text
//! lib/cyborgy/VERSION+DIGEST.N/ a release tree, which never changes after it is installed
//! lib/cyborgy/current           a symlink to one of the trees
//! lib/cyborgy/prefix            a file that names the prefix, because `lib` may be a symlink
//! bin/…, share/…                symlinks that lead through `current`
//! ```
//!
//! One atomic rename of `current` switches releases. If the installer is killed, either the old
//! release or the new one is active.

use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use semver::Version;
use tempfile::TempDir;

use super::tree::BINARY_PATH;
use super::{Digest, ReleaseTree};
use crate::error::{IoContext, Result};
use crate::sys::{fs, process, stable_path};

/// The directory that holds the release trees, relative to the prefix.
const RELEASES_DIR: &str = "lib/cyborgy";
/// The name of the symlink to the active release tree.
const CURRENT_LINK: &str = "current";
/// The name prefix of a directory or symlink that has not yet been renamed into place.
const TEMP_NAME_PREFIX: &str = ".draft-";

/// The releases that are installed under one prefix, and the symlinks to the active one.
pub struct Installation {
    /// The directory that contains `bin`, `lib` and `share`.
    pub prefix: PathBuf,
}

/// A temporary directory in which the next release is assembled. It holds the installation's lock,
/// so no other process changes the installation while this value exists.
pub struct StagedRelease<'a> {
    installation: &'a Installation,
    temp_dir: TempDir,
    _lock: File,
}

/// The result of [`StagedRelease::activate`].
pub struct ActivationOutcome {
    /// The paths at which no symlink was created, because something else is already there.
    pub conflicting_paths: Vec<PathBuf>,
}

impl Installation {
    /// Returns the installation under `prefix`, which does not have to exist yet.
    pub fn new(prefix: &Path) -> Self {
        Self { prefix: fs::canonicalize_lenient(prefix) }
    }

    /// Returns the installation that `binary` is part of, if any.
    pub fn from_binary(binary: &Path) -> Option<Self> {
        let installation = Self { prefix: stable_path::install_prefix(binary)? };
        if binary.starts_with(installation.releases_dir()) { Some(installation) } else { None }
    }

    /// Returns whether this process may write to the directory that holds the releases.
    pub fn is_writable(&self) -> bool {
        fs::is_writable(&self.releases_dir())
    }

    /// Returns whether the current release matches its digest file and has all its symlinks, in
    /// which case installing it again would change nothing. The signature is not verified.
    pub fn is_intact(&self) -> bool {
        let Some((_, tree)) = self.current() else { return false };
        let Ok(digest) = Digest::from_file(&tree.binary()) else { return false };
        tree.check_digest(digest).is_ok()
            && tree.exported_paths().iter().all(|path| self.prefix.join(path).exists())
    }

    /// Returns the path of the `cyborgy` symlink, which is the same for every release.
    pub fn command_path(&self) -> PathBuf {
        self.prefix.join(BINARY_PATH)
    }

    /// Returns the version and the tree of the active release, if there is one.
    pub fn current(&self) -> Option<(Version, ReleaseTree)> {
        let link_target = self.current_link().read_link().ok()?;
        let tree_dir = self.releases_dir().join(link_target);
        let version = parse_tree_version(&tree_dir)?;
        Some((version, ReleaseTree(tree_dir)))
    }

    /// Returns the paths of the commands among `names` that exist in `bin` and belong to another
    /// program. `binary` itself, or a symlink to it, is not a conflict.
    pub fn conflicting_commands(&self, names: &[&str], binary: &Path) -> Vec<PathBuf> {
        let paths = names.iter().map(|name| self.command_path().with_file_name(name));
        paths.filter(|path| self.is_conflict(path, binary)).collect()
    }

    /// Locks the installation, removes the leftovers of interrupted installations, and creates an
    /// empty directory in which to build the next tree.
    pub fn stage_release(&self) -> Result<StagedRelease<'_>> {
        let releases_dir = self.releases_dir();
        create_world_readable_dir(&releases_dir).io_context("create", &releases_dir)?;
        let lock = fs::lock_dir(&releases_dir)?;
        // With the lock held, any temporary entry is left over from an interrupted installation.
        for entry in fs::list_dir(&releases_dir) {
            if is_temporary(&entry) {
                fs::remove(&entry)?;
            }
        }
        let temp_dir = TempDir::with_prefix_in(TEMP_NAME_PREFIX, &releases_dir)
            .io_context("write in", &releases_dir)?;
        Ok(StagedRelease { installation: self, temp_dir, _lock: lock })
    }

    /// Removes all installed releases and their symlinks. Returns whether there was any release.
    pub fn remove(&self) -> Result<bool> {
        let releases_dir = self.releases_dir();
        if !releases_dir.is_dir() {
            return Ok(false);
        }
        let _lock = fs::lock_dir(&releases_dir)?;
        let entries = fs::list_dir(&releases_dir);
        let tree_dirs: Vec<_> = entries.iter().filter(|entry| is_release_tree(entry)).collect();
        let has_releases = !tree_dirs.is_empty();
        for tree_dir in tree_dirs {
            let tree = ReleaseTree(tree_dir.clone());
            self.remove_managed_links(tree.exported_paths())?;
        }
        for entry in &entries {
            let was_created_by_installer = is_release_tree(entry)
                || is_temporary(entry)
                || (entry.ends_with(stable_path::PREFIX_FILE) && has_releases)
                || (entry.ends_with(CURRENT_LINK) && entry.is_symlink());
            if was_created_by_installer {
                fs::remove(entry)?;
            }
        }
        // This fails, and the directory stays, if someone else has put something in it.
        let _ = std::fs::remove_dir(&releases_dir);
        Ok(has_releases)
    }

    fn releases_dir(&self) -> PathBuf {
        fs::canonicalize_lenient(&self.prefix.join(RELEASES_DIR))
    }

    fn current_link(&self) -> PathBuf {
        self.releases_dir().join(CURRENT_LINK)
    }

    /// Returns whether `path` is a symlink that leads through this installation's `current`.
    fn is_managed_link(&self, path: &Path) -> bool {
        path.read_link().is_ok_and(|target| target.starts_with(self.current_link()))
    }

    /// Returns whether something is at `path` that must not be replaced. The installer may replace
    /// only its own symlinks, and a path that resolves to `binary`.
    fn is_conflict(&self, path: &Path, binary: &Path) -> bool {
        let exists = path.symlink_metadata().is_ok();
        exists && !self.is_managed_link(path) && fs::canonicalize_lenient(path) != binary
    }

    /// Removes this installation's symlinks at `paths`, which are relative to the prefix. Anything
    /// else at those paths stays.
    fn remove_managed_links(&self, paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
        for path in paths {
            let link = self.prefix.join(path);
            if self.is_managed_link(&link) {
                fs::remove(&link)?;
            }
        }
        Ok(())
    }

    /// Writes the file from which an installed binary learns its prefix.
    fn write_prefix_file(&self, releases_dir: &Path) -> Result<()> {
        let path = releases_dir.join(stable_path::PREFIX_FILE);
        fs::write_atomic(&path, self.prefix.as_os_str().as_encoded_bytes())?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o644)).io_context("write", &path)
    }
}

impl StagedRelease<'_> {
    /// Returns the directory into which the caller puts the release's files.
    pub fn dir(&self) -> &Path {
        self.temp_dir.path()
    }

    /// Makes the staged tree the current release, and removes the releases that are no longer
    /// needed. `running_binary` is the path of this program.
    pub async fn activate(
        self,
        version: &Version,
        running_binary: &Path,
    ) -> Result<ActivationOutcome> {
        let installation = self.installation;
        let prefix = &installation.prefix;
        let staged_tree = ReleaseTree(self.dir().to_owned());
        let releases_dir = installation.releases_dir();
        let previous_tree = installation.current().map(|(_, tree)| tree);
        staged_tree.set_permissions_and_sync()?;
        staged_tree.run_health_check().await?;

        let digest = Digest::from_file(&staged_tree.binary())?;
        let tree_name = unused_tree_name(&releases_dir, version, digest);
        let new_tree = ReleaseTree(releases_dir.join(&tree_name));
        std::fs::rename(&staged_tree.0, &new_tree.0).io_context("create", &new_tree.0)?;
        installation.write_prefix_file(&releases_dir)?;

        // Conflicts are determined before any symlink changes, because a symlink to the running
        // binary can be recognised as replaceable only until that binary's path is replaced.
        let exported_paths = new_tree.exported_paths();
        let (conflicts, paths_to_link): (Vec<_>, Vec<_>) = exported_paths
            .iter()
            .partition(|path| installation.is_conflict(&prefix.join(path), running_binary));
        let current_link = releases_dir.join(CURRENT_LINK);
        set_symlink(&current_link, tree_name.as_ref())?;
        for path in paths_to_link {
            set_symlink(&prefix.join(path), &current_link.join(path))?;
        }
        if let Some(previous_tree) = &previous_tree {
            let mut obsolete_paths = previous_tree.exported_paths();
            obsolete_paths.retain(|path| !exported_paths.contains(path));
            installation.remove_managed_links(obsolete_paths)?;
        }

        remove_unused_trees(&releases_dir, &new_tree, previous_tree.as_ref())?;
        let conflicting_paths = conflicts.iter().map(|path| prefix.join(path)).collect();
        Ok(ActivationOutcome { conflicting_paths })
    }
}

/// Returns a name of the form `VERSION+DIGEST.N` that is not yet used in `releases_dir`.
///
/// A new tree never replaces an existing tree of the same build, which may be in use or damaged.
fn unused_tree_name(releases_dir: &Path, version: &Version, digest: Digest) -> String {
    let version = Version { build: semver::BuildMetadata::EMPTY, ..version.clone() };
    let mut names = (1..).map(|number| format!("{version}+{digest:.12}.{number}"));
    names.find(|name| !releases_dir.join(name).exists()).unwrap_or_default()
}

/// Removes every release tree except the current one, the previous one, and those that a process
/// is running from.
fn remove_unused_trees(
    releases_dir: &Path,
    current_tree: &ReleaseTree,
    previous_tree: Option<&ReleaseTree>,
) -> Result<()> {
    // A running agent starts our MCP server by the path of the release that launched the agent.
    let running_executables = process::running_executables();
    for entry in fs::list_dir(releases_dir) {
        if !is_release_tree(&entry) {
            continue;
        }
        let tree = ReleaseTree(entry);
        let is_needed = tree.0 == current_tree.0
            || previous_tree.is_some_and(|previous| previous.0 == tree.0)
            || running_executables.contains(&tree.binary());
        if !is_needed {
            fs::remove(&tree.0)?;
        }
    }
    Ok(())
}

/// Makes `link` a symlink to `target`, unless it already is one.
fn set_symlink(link: &Path, target: &Path) -> Result<()> {
    if link.read_link().is_ok_and(|existing_target| existing_target == target) {
        return Ok(());
    }
    replace_with_symlink(link, target).io_context("create", link).map_err(|error| {
        error.replace_hint("check the folder's owner and permissions, then run this again")
    })
}

/// Creates a symlink under a temporary name and renames it to `link`, so that there is no moment at
/// which `link` is missing.
fn replace_with_symlink(link: &Path, target: &Path) -> std::io::Result<()> {
    let parent_dir = link.with_file_name("");
    create_world_readable_dir(&parent_dir)?;
    let temp_link = tempfile::Builder::new()
        .prefix(TEMP_NAME_PREFIX)
        .make_in(&parent_dir, |temp_path| symlink(target, temp_path))?;
    temp_link.persist(link).map_err(std::io::Error::from)
}

/// Creates `dir` and its missing ancestors. All users can enter and list the new directories,
/// regardless of the umask.
fn create_world_readable_dir(dir: &Path) -> std::io::Result<()> {
    let new_dirs: Vec<_> = dir.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    std::fs::create_dir_all(dir)?;
    for new_dir in new_dirs {
        std::fs::set_permissions(new_dir, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Returns the version in the name of a release tree, or `None` if the name has another form.
fn parse_tree_version(tree_dir: &Path) -> Option<Version> {
    let (version, _digest) = tree_dir.file_name()?.to_str()?.split_once('+')?;
    version.parse().ok()
}

/// Returns whether `path` is named like a release tree.
fn is_release_tree(path: &Path) -> bool {
    parse_tree_version(path).is_some()
}

/// Returns whether `path` is named like one of the installer's temporary entries.
fn is_temporary(path: &Path) -> bool {
    let Some(name) = path.file_name() else { return false };
    name.as_encoded_bytes().starts_with(TEMP_NAME_PREFIX.as_bytes())
}
