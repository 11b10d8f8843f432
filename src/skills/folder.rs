//! Finds and reads the skills in a tree of folders, without following links that leave the tree.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use walkdir::{DirEntry, WalkDir};

use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::model::skill::{SKILL_MD, SkillFileData, SkillFiles};
use crate::model::{limits, text};

/// The name of the file that marks a folder as a checkout: a skill that was pulled for editing.
pub const MARKER_FILE: &str = ".cyborgy-skill.json";

/// The names of files and folders that tools leave behind, and that are not part of a skill.
const IGNORED_NAMES: [&str; 5] = [".git", ".DS_Store", "__MACOSX", "__pycache__", MARKER_FILE];
/// The maximum number of entries to visit in one skill. The limit on files is not enough, because
/// links between folders can make even a small tree with no files practically endless.
const MAX_ENTRIES: usize = 20 * limits::SKILL_FILES.max;
/// The permission bit that lets a file's owner execute it.
const OWNER_EXECUTE_BIT: u32 = 0o100;

/// A tree of folders on disk that may hold skills. The paths that its public methods take and
/// return are relative to its root.
#[derive(Debug)]
pub struct SkillTree {
    root: PathBuf,
    /// The temporary folder that holds a fetched tree. It is deleted when the tree is dropped.
    _temp_dir: Option<TempDir>,
}

/// The result of searching a tree for skills.
#[derive(Debug, Default)]
pub struct DiscoveredSkills {
    /// The folders that hold a `SKILL.md`, the shallowest first.
    pub skills: Vec<PathBuf>,
    /// One message for each place that may hold more skills, which says why it was not searched.
    pub skipped: Vec<String>,
}

/// A skill that was read from a folder.
#[derive(Debug)]
pub struct LoadedSkill {
    /// The name in the skill's front matter, or else one derived from the name of its folder.
    pub name: Name,
    pub files: SkillFiles,
    /// One message for each entry that was left out, which says why.
    pub skipped: Vec<String>,
}

impl SkillTree {
    /// Opens the tree at `root`, which must exist.
    pub fn open(root: &Path) -> Result<Self> {
        let root = root.canonicalize().io_context("read", root)?;
        Ok(Self { root, _temp_dir: None })
    }

    /// Takes ownership of the temporary folder that holds the tree, so that the folder is not
    /// deleted before the tree is dropped.
    pub(super) fn with_temp_dir(self, temp_dir: TempDir) -> Self {
        Self { _temp_dir: Some(temp_dir), ..self }
    }

    /// Finds the skills in `folder` and all folders below it.
    pub fn discover(&self, folder: &Path) -> Result<DiscoveredSkills> {
        let mut discovered = DiscoveredSkills::default();
        // Links are not followed. A link to a folder inside the tree leads only to skills that are
        // found anyway, and a link that leaves the tree is reported as skipped.
        let walk = WalkDir::new(self.resolve(folder)?)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(|entry| !is_ignored(entry) && !is_node_modules(entry));
        for entry in walk {
            match entry {
                Ok(entry) if is_skill_md(entry.file_name()) && !entry.file_type().is_dir() => {
                    if let Some(skill_folder) = entry.path().parent() {
                        discovered.skills.push(self.relative(skill_folder).to_owned());
                    }
                }
                Ok(entry) if entry.path_is_symlink() && entry.path().is_dir() => {
                    if let Err(error) = self.resolve(entry.path()) {
                        discovered.skipped.push(error.message);
                    }
                }
                Ok(_) => {}
                Err(error) => discovered.skipped.push(error.to_string()),
            }
        }
        discovered.skills.sort_by_key(|skill_folder| skill_folder.components().count());
        discovered.skills.dedup();
        Ok(discovered)
    }

    /// Reads and validates the skill in `folder`.
    pub fn read(&self, folder: &Path) -> Result<LoadedSkill> {
        let skill_dir = self.resolve(folder)?;
        let (paths, skipped) = self.list_files(&skill_dir)?;
        let files = self.read_files(&skill_dir, paths)?;
        if !files.0.contains_key(SKILL_MD) {
            // This fails with the reason: `SKILL.md` is missing, or is a link that leaves the tree.
            self.resolve(&skill_dir.join(SKILL_MD))?;
        }

        let name_from_folder = || Name::slugify(&skill_dir.file_name()?.to_string_lossy());
        let Some(name) = files.validate()?.name.or_else(name_from_folder) else {
            return Err(
                Error::invalid("the skill has no name").hint("add `name:` to its front matter")
            );
        };
        Ok(LoadedSkill { name, files, skipped })
    }

    /// Reads the files at `paths`, and keys each by its path relative to `skill_dir`.
    fn read_files(&self, skill_dir: &Path, paths: Vec<PathBuf>) -> Result<SkillFiles> {
        let mut files = SkillFiles::default();
        for path in paths {
            let display_path = self.relative(&path);
            let name = crate::sys::fs::path_to_str(path.strip_prefix(skill_dir).unwrap_or(&path))?;
            let content = fs::read(&path).io_context("read", display_path)?;
            let mode = path.metadata().io_context("read", display_path)?.permissions().mode();

            // A file such as `skill.md` counts as `SKILL.md` only if no file has the exact name.
            let is_main_file = is_skill_md(name.as_ref())
                && !files.0.contains_key(SKILL_MD)
                && (name == SKILL_MD || !skill_dir.join(SKILL_MD).is_file());
            if is_main_file {
                // Normalize the name, encoding, line endings and mode, so that the same text has
                // the same version however an editor saved it.
                let content = text::decode(&content)?.into_bytes();
                files.0.insert(SKILL_MD.to_owned(), SkillFileData { content, executable: false });
            } else {
                let executable = mode & OWNER_EXECUTE_BIT != 0;
                files.0.insert(name.to_owned(), SkillFileData { content, executable });
            }
        }
        Ok(files)
    }

    /// Returns the paths of the files under `skill_dir`, and a message for each entry that was left
    /// out. Enforces the limits on the number and size of files before any file is read.
    fn list_files(&self, skill_dir: &Path) -> Result<(Vec<PathBuf>, Vec<String>)> {
        let mut paths = Vec::new();
        let mut skipped = Vec::new();
        let mut total_bytes = 0_usize;

        // A link that leaves the tree has to be rejected in the walk's filter, before the walk
        // descends into it. The filter is therefore also the only place that can record it.
        let mut rejected_links = Vec::new();
        let should_visit = |entry: &DirEntry| {
            if entry.path_is_symlink()
                && let Err(error) = self.resolve(entry.path())
            {
                rejected_links.push(error.message);
                return false;
            }
            !is_ignored(entry)
        };
        let walk = WalkDir::new(skill_dir).follow_links(true).sort_by_file_name().into_iter();

        for (index, entry) in walk.filter_entry(should_visit).enumerate() {
            if index > MAX_ENTRIES {
                let error = Error::invalid("the skill has too many folders");
                return Err(error.hint("remove the links between them"));
            }
            match entry {
                Ok(entry) if entry.file_type().is_file() => {
                    let file_bytes = entry.metadata().io_context("read", entry.path())?.len();
                    total_bytes = total_bytes.saturating_add(file_bytes as usize);
                    paths.push(entry.into_path());
                    limits::SKILL_FILES.check(paths.len())?;
                    limits::SKILL_BYTES.check(total_bytes)?;
                }
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) => {
                    let display_path = self.relative(entry.path());
                    skipped.push(format!("{} is not a regular file", display_path.display()));
                }
                Err(error) => {
                    let path = error.path().unwrap_or(skill_dir).to_owned();
                    let display_path = self.relative(&path);
                    if !path.is_symlink() {
                        return Err(error).io_context("read", display_path);
                    }
                    skipped
                        .push(format!("{} is a broken or circular link", display_path.display()));
                }
            }
        }
        skipped.extend(rejected_links);
        Ok((paths, skipped))
    }

    /// Returns the absolute form of `path` with all links resolved. Fails if the resolved path is
    /// outside the tree. A `.git` folder counts as outside, because it can hold credentials.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let display_path = self.relative(path);
        let real_path = self.root.join(path).canonicalize().io_context("read", display_path)?;
        if let Ok(path_in_tree) = real_path.strip_prefix(&self.root)
            && path_in_tree.iter().all(|component| component != ".git")
        {
            return Ok(real_path);
        }
        let message = format!("{} is a link that leaves the source", display_path.display());
        Err(Error::invalid(message).hint("install from a folder that holds the link's target too"))
    }

    /// Returns `path` relative to the root, or unchanged if it does not start with the root.
    fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }
}

fn is_skill_md(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(SKILL_MD)
}

/// Returns whether `entry` has one of the [`IGNORED_NAMES`] and is not where the walk started.
fn is_ignored(entry: &DirEntry) -> bool {
    entry.depth() > 0 && IGNORED_NAMES.iter().any(|name| entry.file_name() == *name)
}

/// Returns whether `entry` is named `node_modules` and is not where the walk started.
fn is_node_modules(entry: &DirEntry) -> bool {
    entry.depth() > 0 && entry.file_name() == "node_modules"
}
