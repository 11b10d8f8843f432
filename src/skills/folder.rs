//! Finds and reads the skills in a tree of folders, without following links that leave the tree.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::command;
use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::model::skill::{
    PLUGIN_FILES_DIR, SKILL_MD, SkillFileData, SkillFiles, may_hold_secrets,
};
use crate::model::skill_md::SkillMd;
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
    pub(super) root: PathBuf,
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
    /// The absolute paths of the files and folders that were read.
    pub read_paths: Vec<PathBuf>,
}

/// The contents of a folder, by their absolute paths.
#[derive(Default)]
pub(super) struct Listing {
    pub files: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
    /// One message for each entry that was left out, which says why.
    pub skipped: Vec<String>,
}

impl SkillTree {
    /// Opens the tree at `root`, which must exist.
    pub fn open(root: &Path) -> Result<Self> {
        let root = root.canonicalize().io_context("read", root)?;
        Ok(Self { root })
    }

    /// Finds the skills in `folder` and all folders below it. A slash command counts as a skill only
    /// if `folder` is the command's own file.
    pub fn discover(&self, folder: &Path) -> Result<DiscoveredSkills> {
        if self.is_command(folder) {
            return Ok(DiscoveredSkills { skills: vec![folder.to_owned()], skipped: Vec::new() });
        }
        let mut discovered = DiscoveredSkills::default();
        // Links are not followed. A link to a folder inside the tree leads only to skills that are
        // found anyway, and a link that leaves the tree is reported as skipped.
        let walk = WalkDir::new(self.resolve(folder)?)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(|entry| !is_ignored(entry) && !holds_dependencies(entry));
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

    /// Returns the folder of the skill called `name`. Fails unless `folder` holds exactly one such
    /// skill, apart from identical copies.
    pub fn find_by_name(&self, folder: &Path, name: &Name) -> Result<PathBuf> {
        let mut paths = self.discover(folder)?.skills;
        paths.retain(|path| self.read_name(path).is_ok_and(|own_name| own_name == *name));
        let Some((first, others)) = paths.split_first() else {
            return Err(Error::not_found(format!("it has no skill named `{name}`")));
        };
        let version = self.read(first)?.files.version();
        for other in others {
            if self.read(other)?.files.version() != version {
                let paths = text::format_paths(&paths);
                return Err(Error::not_found(format!(
                    "several skills are named `{name}`: {paths}"
                )));
            }
        }
        Ok(first.clone())
    }

    /// Returns whether there is a skill, or a slash command, at `path`.
    pub fn has_skill_at(&self, path: &Path) -> bool {
        self.is_command(path) || self.find_skill_md(path).is_some()
    }

    /// Returns the name of the skill at `path`, and reads none of its other files.
    pub fn read_name(&self, path: &Path) -> Result<Name> {
        let Some(file) = self.find_skill_md(path) else { return Ok(self.read(path)?.name) };
        let text = crate::sys::fs::read_text(&self.resolve(&file)?, limits::SKILL_BYTES)?;
        self.name_of(path, SkillMd::parse(&text)?)
    }

    /// Reads and validates the skill in the folder `path`, or the slash command in the file `path`.
    pub fn read(&self, path: &Path) -> Result<LoadedSkill> {
        let real_path = self.resolve(path)?;
        let listing = self.list_files(&real_path)?;
        let mut files = if self.is_command(path) {
            let text = crate::sys::fs::read_text(&real_path, limits::SKILL_BYTES)?;
            SkillFiles::default().with_file(SKILL_MD, command::to_skill_md(&real_path, text)?)
        } else {
            self.read_files(&real_path, &listing.files)?
        };
        if !files.0.contains_key(SKILL_MD) {
            // This fails with the reason: `SKILL.md` is missing, or is a link that leaves the tree.
            self.resolve(&real_path.join(SKILL_MD))?;
        }

        let mut skipped = listing.skipped;
        let plugin_paths = self.add_plugin_files(path, &mut files, &mut skipped)?;
        let mut read_paths = [listing.files, listing.folders, plugin_paths].concat();
        // If the skill is reached through a link, that link may come to lead elsewhere.
        read_paths.extend(Some(self.root.join(path)).filter(|path| *path != real_path));
        let name = self.name_of(path, files.validate()?)?;
        Ok(LoadedSkill { name, files, skipped, read_paths })
    }

    /// Returns the name in a skill's front matter, or else one derived from its `path`.
    fn name_of(&self, path: &Path, skill_md: SkillMd) -> Result<Name> {
        let real_path = self.resolve(path)?;
        let file_name =
            if self.is_command(path) { real_path.file_stem() } else { real_path.file_name() };
        let name = skill_md.name.or_else(|| Name::slugify(&file_name?.to_string_lossy()));
        name.ok_or_else(|| {
            Error::invalid("the skill has no name").hint("add `name:` to its front matter")
        })
    }

    fn is_command(&self, path: &Path) -> bool {
        command::is_command_file(path) && self.root.join(path).is_file()
    }

    fn find_skill_md(&self, folder: &Path) -> Option<PathBuf> {
        let entries = crate::sys::fs::list_dir(&self.root.join(folder)).into_iter();
        // Upper case sorts first, so a file with the exact name is preferred.
        entries.filter(|entry| entry.file_name().is_some_and(is_skill_md)).min()
    }

    /// Reads the files at `paths`, and keys each by its path relative to `skill_dir`.
    pub(super) fn read_files(&self, skill_dir: &Path, paths: &[PathBuf]) -> Result<SkillFiles> {
        let mut files = SkillFiles::default();
        for path in paths {
            let display_path = self.relative(path);
            let name = crate::sys::fs::path_to_str(path.strip_prefix(skill_dir).unwrap_or(path))?;
            let content = fs::read(path).io_context("read", display_path)?;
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

    /// Lists what is at or under `skill_dir`. Enforces the limits on the number and size of files
    /// before any file is read.
    pub(super) fn list_files(&self, skill_dir: &Path) -> Result<Listing> {
        let mut listing = Listing::default();
        let Listing { files: paths, folders, skipped } = &mut listing;
        let mut total_bytes = 0_usize;

        // A link that leaves the tree has to be rejected in the walk's filter, before the walk
        // descends into it. The filter is therefore also the only place that can record it.
        let mut rejected_entries = Vec::new();
        let should_visit = |entry: &DirEntry| {
            if (entry.path_is_symlink() || is_credentials_file(entry.path()))
                && let Err(error) = self.resolve(entry.path())
            {
                rejected_entries.push(error.message);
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
                Ok(entry) if entry.file_type().is_dir() => folders.push(entry.into_path()),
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
        skipped.extend(rejected_entries);
        Ok(listing)
    }

    /// Returns the absolute form of `path` with all links resolved. Fails if the resolved path is
    /// outside the tree, or is in `.git`, or is a file such as `.env`. Those can hold credentials.
    pub(super) fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let display_path = self.relative(path);
        let real_path = self.root.join(path).canonicalize().io_context("read", display_path)?;
        if is_credentials_file(&real_path) {
            let message = format!("{} may hold secrets", display_path.display());
            return Err(Error::invalid(message));
        }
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

fn is_credentials_file(path: &Path) -> bool {
    may_hold_secrets(&path.to_string_lossy()) && path.is_file()
}

/// Returns whether `entry` has one of the [`IGNORED_NAMES`] and is not where the walk started.
fn is_ignored(entry: &DirEntry) -> bool {
    entry.depth() > 0 && IGNORED_NAMES.iter().any(|name| entry.file_name() == *name)
}

/// Returns whether `entry` holds what other code depends on, and is not where the walk started.
fn holds_dependencies(entry: &DirEntry) -> bool {
    entry.depth() > 0
        && ["node_modules", PLUGIN_FILES_DIR].iter().any(|name| entry.file_name() == *name)
}
