//! A skill pulled into a folder for editing, which remembers the version that it came from.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::{LoadedSkill, SkillTree};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::sys::fs::{FileAccess, read_text_if_exists, write_files};

pub const MARKER_FILE: &str = ".cyborgy-skill.json";

#[derive(Debug, Serialize, Deserialize)]
struct Marker {
    name: Name,
    version: String,
}

pub fn read(folder: &Path) -> Result<LoadedSkill> {
    SkillTree::open(folder)?
        .read(Path::new(""))
        .map_err(|error| error.with_context(folder.display()))
}

/// The version of skill `name` that `folder` was pulled from, if it was pulled.
pub fn base_version(folder: &Path, name: &Name) -> Result<Option<String>> {
    let path = folder.join(MARKER_FILE);
    let Some(text) = read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)? else {
        return Ok(None);
    };
    let marker: Marker = serde_json::from_str(&text).map_err(|error| {
        Error::from(error).with_context(path.display()).hint("delete this file")
    })?;
    if marker.name != *name {
        return Err(Error::conflict(format!(
            "{} holds skill `{}`, not `{name}`",
            folder.display(),
            marker.name
        ))
        .hint("name another folder with `--dir`"));
    }
    Ok(Some(marker.version))
}

pub fn set_base_version(folder: &Path, name: &Name, version: &str) -> Result<()> {
    let marker = Marker { name: name.clone(), version: version.to_owned() };
    let path = folder.join(MARKER_FILE);
    fs::write(&path, serde_json::to_string(&marker)? + "\n").io_context("write", &path)
}

/// Makes `folder` hold `files`. It replaces only an earlier pull, and edits to that only by `force`.
pub fn write(folder: &Path, name: &Name, files: &SkillFiles, force: bool) -> Result<()> {
    fs::create_dir_all(folder).io_context("create", folder)?;
    let entries = entries(folder)?;
    if !entries.is_empty() {
        let Some(base) = base_version(folder, name)? else {
            return Err(Error::conflict(format!(
                "{} has files that were not pulled",
                folder.display()
            ))
            .hint("name another folder with `--dir`"));
        };
        if !force && !is_at(folder, &base) {
            return Err(Error::conflict(format!(
                "{} has edits that were not pushed",
                folder.display()
            ))
            .hint("push them, pull elsewhere with `--dir`, or discard them with `--force`"));
        }
    }
    // The marker stays throughout, so that `--force` can finish a pull that was cut short.
    remove_all(entries.iter().filter(|entry| entry.file_name() != MARKER_FILE))?;
    set_base_version(folder, name, &files.version())?;
    write_files(folder, files, FileAccess::Writable)
}

/// Removes a pull of skill `name`, unless it was edited. Answers whether it did.
pub fn remove_if_clean(folder: &Path, name: &Name) -> Result<bool> {
    let is_clean =
        base_version(folder, name).ok().flatten().is_some_and(|base| is_at(folder, &base));
    if is_clean {
        remove_all(entries(folder)?.iter())?;
        let _ = fs::remove_dir(folder);
    }
    Ok(is_clean)
}

fn is_at(folder: &Path, version: &str) -> bool {
    read(folder).is_ok_and(|skill| skill.skipped.is_empty() && skill.files.version() == version)
}

/// All that is below `folder`, except Git's own folders.
fn entries(folder: &Path) -> Result<Vec<DirEntry>> {
    let walk = WalkDir::new(folder).min_depth(1).into_iter();
    walk.filter_entry(|entry| entry.file_name() != ".git")
        .collect::<Result<_, _>>()
        .io_context("read", folder)
}

fn remove_all<'a>(entries: impl DoubleEndedIterator<Item = &'a DirEntry>) -> Result<()> {
    for entry in entries.rev() {
        if entry.file_type().is_dir() {
            // This fails, as it should, for a folder that holds a `.git`.
            let _ = fs::remove_dir(entry.path());
        } else {
            fs::remove_file(entry.path()).io_context("remove", entry.path())?;
        }
    }
    Ok(())
}
