//! Finds the skills in a tree of folders and reads them, following no link that leaves the tree.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use walkdir::{DirEntry, WalkDir};

use super::checkout::MARKER_FILE;
use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::model::skill::{SKILL_MD, SkillFileData, SkillFiles};
use crate::model::{limits, text};

/// What tools leave in a folder, and is no part of a skill.
const LITTER: [&str; 5] = [".git", ".DS_Store", "__MACOSX", "__pycache__", MARKER_FILE];
/// Links between folders can multiply a small tree without end, even one with no files.
const MAX_ENTRIES: usize = 20 * limits::SKILL_FILES.max;

/// A tree on disk. Paths in and out of it are relative to its top.
#[derive(Debug)]
pub struct SkillTree {
    top: PathBuf,
    _scratch: Option<TempDir>,
}

#[derive(Debug, Default)]
pub struct DiscoveredSkills {
    /// The folders that hold a `SKILL.md`, the shallowest first.
    pub skills: Vec<PathBuf>,
    /// Where else skills may be, and why we did not look.
    pub skipped: Vec<String>,
}

#[derive(Debug)]
pub struct LoadedSkill {
    pub name: Name,
    pub files: SkillFiles,
    /// What was left out, and why.
    pub skipped: Vec<String>,
}

impl SkillTree {
    pub fn open(top: &Path) -> Result<Self> {
        Ok(Self { top: top.canonicalize().io_context("read", top)?, _scratch: None })
    }

    /// Ties the folder that holds the tree to the tree's life.
    pub(super) fn with_temp_dir(self, scratch: TempDir) -> Self {
        Self { _scratch: Some(scratch), ..self }
    }

    pub fn discover(&self, below: &Path) -> Result<DiscoveredSkills> {
        let mut found = DiscoveredSkills::default();
        // A link to a folder inside the tree leads only to skills that are found anyway.
        let walk = WalkDir::new(self.resolve(below)?).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| {
            !is_litter(entry) && (entry.depth() == 0 || entry.file_name() != "node_modules")
        }) {
            match entry {
                Ok(entry) if is_skill_md(entry.file_name()) && !entry.file_type().is_dir() => {
                    found.skills.extend(
                        entry.path().parent().map(|folder| self.relative(folder).to_owned()),
                    );
                }
                Ok(entry) if entry.path_is_symlink() && entry.path().is_dir() => {
                    found
                        .skipped
                        .extend(self.resolve(entry.path()).err().map(|error| error.message));
                }
                Ok(_) => {}
                Err(error) => found.skipped.push(error.to_string()),
            }
        }
        found.skills.sort_by_key(|folder| folder.components().count());
        found.skills.dedup();
        Ok(found)
    }

    pub fn read(&self, folder: &Path) -> Result<LoadedSkill> {
        let start = self.resolve(folder)?;
        let (paths, skipped) = self.list(&start)?;
        let mut files = SkillFiles::default();
        for path in paths {
            let shown = self.relative(&path);
            let mut name = crate::sys::fs::path_to_str(path.strip_prefix(&start).unwrap_or(&path))?;
            let mut content = fs::read(&path).io_context("read", shown)?;
            let mut executable =
                path.metadata().io_context("read", shown)?.permissions().mode() & 0o100 != 0;
            // However an editor saved it, the same text is the same version.
            if is_skill_md(name.as_ref())
                && !files.0.contains_key(SKILL_MD)
                && (name == SKILL_MD || !start.join(SKILL_MD).is_file())
            {
                (name, content, executable) =
                    (SKILL_MD, text::decode(&content)?.into_bytes(), false);
            }
            files.0.insert(name.to_owned(), SkillFileData { content, executable });
        }

        if !files.0.contains_key(SKILL_MD) {
            self.resolve(&start.join(SKILL_MD))?;
        }
        let folder_name = || Name::slugify(&start.file_name()?.to_string_lossy());
        let name = files.validate()?.name.or_else(folder_name);
        let name = name.ok_or_else(|| {
            Error::invalid("it has no name").hint("add `name:` to its front matter")
        })?;
        Ok(LoadedSkill { name, files, skipped })
    }

    /// The files under `start`, and what was left out. Limits apply before any file is read.
    fn list(&self, start: &Path) -> Result<(Vec<PathBuf>, Vec<String>)> {
        let (mut paths, mut skipped, mut bytes) = (Vec::new(), Vec::new(), 0usize);
        let mut escapes = Vec::new();
        let walk =
            WalkDir::new(start).follow_links(true).sort_by_file_name().into_iter().filter_entry(
                |entry| {
                    let escape =
                        entry.path_is_symlink().then(|| self.resolve(entry.path()).err()).flatten();
                    let is_wanted = escape.is_none() && !is_litter(entry);
                    escapes.extend(escape.map(|error| error.message));
                    is_wanted
                },
            );
        for (entry, count) in walk.zip(0..) {
            if count > MAX_ENTRIES {
                return Err(
                    Error::invalid("it has too many folders").hint("remove the links between them")
                );
            }
            match entry {
                Ok(entry) if entry.file_type().is_file() => {
                    bytes = bytes.saturating_add(
                        entry.metadata().io_context("read", entry.path())?.len() as usize,
                    );
                    paths.push(entry.into_path());
                    limits::SKILL_FILES.check(paths.len())?;
                    limits::SKILL_BYTES.check(bytes)?;
                }
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) => skipped.push(format!(
                    "{} is not a regular file",
                    self.relative(entry.path()).display()
                )),
                Err(error) => {
                    let path = error.path().unwrap_or(start).to_owned();
                    if !path.is_symlink() {
                        return Err(error).io_context("read", self.relative(&path));
                    }
                    skipped.push(format!(
                        "{} is a broken or circular link",
                        self.relative(&path).display()
                    ));
                }
            }
        }
        skipped.extend(escapes);
        Ok((paths, skipped))
    }

    /// Where `path` really is, if that is inside the tree. `.git` is not: it holds credentials.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let shown = self.relative(path);
        let real = self.top.join(path).canonicalize().io_context("read", shown)?;
        if real.strip_prefix(&self.top).is_ok_and(|inside| inside.iter().all(|part| part != ".git"))
        {
            return Ok(real);
        }
        Err(Error::invalid(format!("{} is a link that leaves the source", shown.display()))
            .hint("install from a folder that holds the link's target too"))
    }

    fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.top).unwrap_or(path)
    }
}

fn is_skill_md(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(SKILL_MD)
}

fn is_litter(entry: &DirEntry) -> bool {
    entry.depth() > 0 && LITTER.iter().any(|name| entry.file_name() == *name)
}
