//! A skill pulled into a folder for editing, which remembers the version that it came from.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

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
    let walk = WalkDir::new(folder).min_depth(1).into_iter();
    let entries: Result<Vec<_>, _> =
        walk.filter_entry(|entry| entry.file_name() != ".git").collect();
    let entries = entries.cannot("read", folder)?;

    if !entries.is_empty() {
        let Some(base) = base(folder, name)? else {
            return Err(Error::conflict(format!(
                "{} has files that were not pulled",
                folder.display()
            ))
            .hint("name another folder with `--dir`"));
        };
        let is_clean = read(folder)
            .is_ok_and(|skill| skill.skipped.is_empty() && skill.files.version() == base);
        if !is_clean && !force {
            return Err(Error::conflict(format!(
                "{} has edits that were not pushed",
                folder.display()
            ))
            .hint("push them, pull elsewhere with `--dir`, or discard them with `--force`"));
        }
    }
    // The marker stays throughout, so that `--force` can finish a pull that was cut short.
    for entry in entries.iter().rev().filter(|entry| entry.file_name() != MARKER) {
        if entry.file_type().is_dir() {
            // This fails, as it should, for a folder that holds a `.git`.
            let _ = fs::remove_dir(entry.path());
        } else {
            fs::remove_file(entry.path()).cannot("remove", entry.path())?;
        }
    }
    set_base(folder, name, &files.version())?;
    write_files(folder, files, Access::Writable)
}
