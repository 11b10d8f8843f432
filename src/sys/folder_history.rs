//! Remembers which workspace ids a folder on this machine has had, even after the folder is moved.
//!
//! The record is kept in Cyborgy's home, because a launch must not write into the project. Its name
//! is derived from the folder's inode number and creation time. A move preserves both values, while
//! a new folder at the same path gets different ones.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::dirs::Dirs;
use super::fs;
use crate::error::Result;
use crate::model::{limits, text};

/// The time after a change of a folder's workspace during which each launch mentions the change.
const CHANGE_NOTICE_PERIOD: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// The maximum number of earlier ids to remember for one folder.
const MAX_EARLIER_IDS: usize = 8;

/// The past workspace ids of one folder.
#[derive(Default)]
pub struct FolderHistory {
    /// The ids that the folder had before its current one, the oldest first.
    pub earlier_ids: Vec<String>,
    /// Whether the folder got its current id within the last [`CHANGE_NOTICE_PERIOD`].
    pub has_changed_recently: bool,
}

/// Records that `folder` belongs to the workspace `current_id`, and returns the folder's history.
///
/// This never fails. A lost record costs only a notice or a manual `workspace merge`, so it should
/// not stop a command.
pub fn record(dirs: &Dirs, folder: &Path, current_id: &str) -> FolderHistory {
    let Ok(metadata) = folder.metadata() else { return FolderHistory::default() };
    let folder_key = format!("{} {:?}", metadata.ino(), fs::created_at(folder));
    let records_dir = dirs.home.join("folders");
    let record_path = records_dir.join(text::short_digest([folder_key]));

    let mut earlier_ids = read_ids(&record_path);
    let is_unchanged = earlier_ids.last().is_some_and(|last_id| last_id == current_id);
    earlier_ids.retain(|id| id != current_id);
    let excess = earlier_ids.len().saturating_sub(MAX_EARLIER_IDS);
    earlier_ids.drain(..excess);

    if !is_unchanged
        && let Err(error) = write_ids(&records_dir, &record_path, &earlier_ids, current_id)
    {
        tracing::warn!(%error, "cannot record the folder's workspace");
    }
    // The record is written only when the id changes, so its age is the time since the last change.
    let has_changed_recently = !is_unchanged || fs::age(&record_path) < CHANGE_NOTICE_PERIOD;
    FolderHistory { earlier_ids, has_changed_recently }
}

/// Returns the ids in a record, the oldest first. A missing or damaged record counts as empty.
fn read_ids(record_path: &Path) -> Vec<String> {
    let Ok(Some(json)) = fs::read_if_exists(record_path, limits::CONFIG_FILE_BYTES) else {
        return Vec::new();
    };
    serde_json::from_slice(&json).unwrap_or_default()
}

/// Writes a record: a JSON array of `earlier_ids` followed by `current_id`.
fn write_ids(
    records_dir: &Path,
    record_path: &Path,
    earlier_ids: &[String],
    current_id: &str,
) -> Result<()> {
    let ids = earlier_ids.iter().map(String::as_str).chain([current_id]);
    let json = serde_json::Value::from_iter(ids).to_string();
    fs::create_private_dir(records_dir)?;
    fs::write_atomic(record_path, json.as_bytes())
}
