//! A skill pulled into a folder for editing, which remembers the version that it came from.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::{FolderSkill, SkillTree};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::skill::Files;
use crate::sys::fs::{Access, read_text_if_exists, write_files};

pub const MARKER: &str = ".cyborgy-skill.json";

#[derive(Debug, Serialize, Deserialize)]
struct Marker {
    name: Name,
    version: String,
}

pub fn read(folder: &Path) -> Result<FolderSkill> {
    SkillTree::open(folder)?.read(Path::new("")).map_err(|error| error.within(folder.display()))
}

/// The version of skill `name` that `folder` was pulled from, if it was pulled.
pub fn base(folder: &Path, name: &Name) -> Result<Option<String>> {
    let path = folder.join(MARKER);
    let Some(text) = read_text_if_exists(&path, limits::CONFIG)? else { return Ok(None) };
    let marker: Marker = serde_json::from_str(&text)
        .map_err(|error| Error::from(error).within(path.display()).hint("delete this file"))?;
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

pub fn set_base(folder: &Path, name: &Name, version: &str) -> Result<()> {
    let marker = Marker { name: name.clone(), version: version.to_owned() };
    let path = folder.join(MARKER);
    fs::write(&path, serde_json::to_string(&marker)? + "\n").cannot("write", &path)
}

/// Makes `folder` hold `files`. It replaces only an earlier pull, and edits to that only by `force`.
pub fn write(folder: &Path, name: &Name, files: &Files, force: bool) -> Result<()> {
    fs::create_dir_all(folder).cannot("create", folder)?;
    let entries = entries(folder)?;
    if !entries.is_empty() {
        let Some(base) = base(folder, name)? else {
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
    remove_all(entries.iter().filter(|entry| entry.file_name() != MARKER))?;
    set_base(folder, name, &files.version())?;
    write_files(folder, files, Access::Writable)
}

/// Removes a pull of skill `name`, unless it was edited. Answers whether it did.
pub fn remove_if_clean(folder: &Path, name: &Name) -> Result<bool> {
    let is_clean = base(folder, name).ok().flatten().is_some_and(|base| is_at(folder, &base));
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
        .cannot("read", folder)
}

fn remove_all<'a>(entries: impl DoubleEndedIterator<Item = &'a DirEntry>) -> Result<()> {
    for entry in entries.rev() {
        if entry.file_type().is_dir() {
            // This fails, as it should, for a folder that holds a `.git`.
            let _ = fs::remove_dir(entry.path());
        } else {
            fs::remove_file(entry.path()).cannot("remove", entry.path())?;
        }
    }
    Ok(())
}
