//! Reads and writes `cyborgy.lock`, which pins each of a project's skills from Git.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file::{SkillEntry, at_line_with};
use crate::config_edit::toml_text;
use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::{limits, text};
use crate::sys::fs;

pub const LOCK_NAME: &str = "cyborgy.lock";
/// The format that is written, which is also the newest that can be read.
const FORMAT: u32 = 1;
const HEADER: &str = "# Commit this file. `cyborgy skills update` writes it, and moves its pins.\n";
/// The permissions of a new file that is to be committed.
pub const COMMITTED_FILE_MODE: u32 = 0o644;

#[derive(Serialize, Deserialize)]
struct LockFile {
    version: u32,
    #[serde(default, rename = "skill", skip_serializing_if = "Vec::is_empty")]
    pins: Vec<Pin>,
}

/// The one version of a skill that a project uses.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pin {
    pub name: Name,
    /// The source that the project file had. If that changes, the pin no longer applies.
    pub source: String,
    /// The skill's folder in the repository.
    pub path: PathBuf,
    pub commit: String,
    /// The digest of the skill's files.
    pub sha256: String,
}

impl Pin {
    pub fn is_for(&self, name: &Name, entry: &SkillEntry) -> bool {
        self.name == *name && self.source == entry.to_string()
    }

    /// Returns the name of the folder that keeps the skill. It depends on the whole pin, so that a wrong
    /// one fails on every machine, and not only on those that lack the files.
    pub fn folder_name(&self) -> String {
        text::digest([&self.commit, &*self.path.to_string_lossy(), &self.sha256])
    }
}

/// Returns the pins of the project in `dir`. A project without a lock file has none.
pub fn read(dir: &Path) -> Result<Vec<Pin>> {
    let path = dir.join(LOCK_NAME);
    if !path.is_file() {
        return Ok(Vec::new());
    }
    let text = fs::read_text(&path, limits::CONFIG_FILE_BYTES)?;
    parse(&text).map_err(|error| error.with_context(path.display()))
}

fn parse(text: &str) -> Result<Vec<Pin>> {
    let hint = "restore it from Git, or remove it and run `cyborgy skills update`";
    let lock: LockFile = toml_text::deserialize(text).map_err(|error| error.hint(hint))?;
    if lock.version > FORMAT {
        return Err(Error::invalid("it is from a newer release").hint("run `cyborgy self update`"));
    }
    for hash in lock.pins.iter().flat_map(|pin| [&pin.commit, &pin.sha256]) {
        // Anything else could be the name of a branch, or a path.
        let is_hash = hash.len() >= 40 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_hash {
            return Err(at_line_with(Error::invalid("a hash is not whole").hint(hint), text, hash));
        }
    }
    Ok(lock.pins)
}

/// Replaces the lock file of the project in `dir`.
pub fn write(dir: &Path, pins: &[Pin]) -> Result<()> {
    let path = dir.join(LOCK_NAME);
    fs::require_inside(dir, &path)?;
    let lock = LockFile { version: FORMAT, pins: pins.to_vec() };
    let text = toml_edit::ser::to_string_pretty(&lock)
        .map_err(|error| Error::failed(format!("cannot write {}: {error}", path.display())))?;
    fs::write_atomic_with(&path, COMMITTED_FILE_MODE, |file| write!(file, "{HEADER}{text}"))
}
