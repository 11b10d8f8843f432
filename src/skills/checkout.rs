//! Manages checkouts: folders into which a skill was pulled for editing.
//!
//! A marker file in each checkout records the skill and the version that it was pulled from.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::folder::MARKER_FILE;
use super::{LoadedSkill, SkillTree};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::sys::fs::{FileAccess, read_text_if_exists, write_files};

/// The contents of [`MARKER_FILE`].
#[derive(Debug, Serialize, Deserialize)]
struct Marker {
    name: Name,
    version: String,
}

/// Reads the skill in `folder`, which does not have to be a checkout.
pub fn read(folder: &Path) -> Result<LoadedSkill> {
    let tree = SkillTree::open(folder)?;
    tree.read(Path::new("")).map_err(|error| error.with_context(folder.display()))
}

/// Returns the version of the skill `name` that `folder` was pulled from, or `None` if the folder
/// is not a checkout. Fails if it is a checkout of another skill.
pub fn base_version(folder: &Path, name: &Name) -> Result<Option<String>> {
    let path = folder.join(MARKER_FILE);
    let Some(text) = read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)? else {
        return Ok(None);
    };
    let marker: Marker = serde_json::from_str(&text).map_err(|error| {
        Error::from(error).with_context(path.display()).hint("delete this file")
    })?;
    if marker.name != *name {
        let message = format!("{} holds skill `{}`, not `{name}`", folder.display(), marker.name);
        return Err(Error::conflict(message).hint("name another folder with `--dir`"));
    }
    Ok(Some(marker.version))
}

/// Records that `folder` is a checkout of `version` of the skill `name`.
pub fn set_base_version(folder: &Path, name: &Name, version: &str) -> Result<()> {
    let marker = Marker { name: name.clone(), version: version.to_owned() };
    let json = serde_json::to_string(&marker)? + "\n";
    let path = folder.join(MARKER_FILE);
    fs::write(&path, json).io_context("write", &path)
}

/// Replaces the contents of `folder` with `files`, making it a checkout of the skill `name`.
///
/// The folder must be missing, empty or an earlier checkout of the same skill. Edits in an earlier
/// checkout are discarded only if `force` is set.
pub fn write(folder: &Path, name: &Name, files: &SkillFiles, force: bool) -> Result<()> {
    fs::create_dir_all(folder).io_context("create", folder)?;
    let entries = list_entries(folder)?;
    if !entries.is_empty() {
        check_replaceable(folder, name, force)?;
    }
    // The marker is never removed, so that `--force` can finish a pull that was interrupted.
    remove_entries(entries.iter().filter(|entry| entry.file_name() != MARKER_FILE))?;
    set_base_version(folder, name, &files.version())?;
    write_files(folder, files, FileAccess::Writable)
}

/// Fails unless `folder` is a checkout of the skill `name` and either has no edits or `force` is
/// set.
fn check_replaceable(folder: &Path, name: &Name, force: bool) -> Result<()> {
    let Some(version) = base_version(folder, name)? else {
        let message = format!("{} has files that were not pulled", folder.display());
        return Err(Error::conflict(message).hint("name another folder with `--dir`"));
    };
    if !force && !matches_version(folder, &version) {
        let message = format!("{} has edits that were not pushed", folder.display());
        return Err(Error::conflict(message)
            .hint("push them, pull elsewhere with `--dir`, or discard them with `--force`"));
    }
    Ok(())
}

/// Removes `folder` if it is an unedited checkout of the skill `name`. Returns whether it did so.
pub fn remove_if_clean(folder: &Path, name: &Name) -> Result<bool> {
    let Ok(Some(version)) = base_version(folder, name) else { return Ok(false) };
    if !matches_version(folder, &version) {
        return Ok(false);
    }
    remove_entries(list_entries(folder)?.iter())?;
    // The folder stays if it still holds a `.git`.
    let _ = fs::remove_dir(folder);
    Ok(true)
}

/// Returns whether `folder` holds exactly `version` of a skill, with no entry that was skipped.
fn matches_version(folder: &Path, version: &str) -> bool {
    read(folder).is_ok_and(|skill| skill.skipped.is_empty() && skill.files.version() == version)
}

/// Returns everything below `folder` except `.git` entries. A folder comes before its contents.
fn list_entries(folder: &Path) -> Result<Vec<DirEntry>> {
    WalkDir::new(folder)
        .min_depth(1)
        .into_iter()
        .filter_entry(|entry| entry.file_name() != ".git")
        .collect::<Result<_, _>>()
        .io_context("read", folder)
}

/// Removes `entries` in reverse order, so that each folder is emptied before it is removed.
fn remove_entries<'a>(entries: impl DoubleEndedIterator<Item = &'a DirEntry>) -> Result<()> {
    for entry in entries.rev() {
        if entry.file_type().is_dir() {
            // This fails for a folder that still holds a `.git`, and such a folder has to stay.
            let _ = fs::remove_dir(entry.path());
        } else {
            fs::remove_file(entry.path()).io_context("remove", entry.path())?;
        }
    }
    Ok(())
}
