//! Remembers which workspaces a folder on this machine has been, also when it is moved.
//!
//! The record is in our own home, as a launch writes nothing in the project. It is named after the
//! folder's inode and time of birth: a move keeps those, and a new folder at the same path has others.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::dirs::Dirs;
use super::fs;
use crate::model::{limits, text};

/// For this long after a folder's workspace has changed, each launch says so.
const RECENT: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const MAX_IDS: usize = 8;

#[derive(Default)]
pub struct FolderHistory {
    /// The ids that the folder had before its current one, the oldest first.
    pub earlier_ids: Vec<String>,
    pub has_changed_recently: bool,
}

/// Records that `folder` is now the workspace `id`. A record that is lost costs only a notice or a
/// `workspace merge`, so no failure here stops a command.
pub fn record(dirs: &Dirs, folder: &Path, id: &str) -> FolderHistory {
    let Ok(metadata) = folder.metadata() else { return FolderHistory::default() };
    let name = text::short_digest([format!("{} {:?}", metadata.ino(), fs::created_at(folder))]);
    let records = dirs.home.join("folders");
    let path = records.join(name);
    let stored = fs::read_if_exists(&path, limits::CONFIG_FILE_BYTES).ok().flatten();
    let mut ids: Vec<String> =
        stored.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let is_unchanged = ids.last().is_some_and(|last| last == id);
    ids.retain(|earlier| earlier != id);
    ids.drain(..ids.len().saturating_sub(MAX_IDS));
    if !is_unchanged {
        let json =
            serde_json::Value::from_iter(ids.iter().map(String::as_str).chain([id])).to_string();
        if let Err(error) =
            fs::create_private_dir(&records).and_then(|()| fs::write_atomic(&path, json.as_bytes()))
        {
            tracing::warn!(%error, "cannot record the folder's workspace");
        }
    }
    FolderHistory {
        earlier_ids: ids,
        has_changed_recently: !is_unchanged || fs::age(&path) < RECENT,
    }
}
