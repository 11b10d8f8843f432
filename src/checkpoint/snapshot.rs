//! Defines a checkpoint, which is the state of every file at one moment, and compares two of them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::file_path::FilePath;

/// The bits of a file's mode that give its type.
const FILE_TYPE_BITS: u32 = 0o170_000;
const SYMLINK_TYPE: u32 = 0o120_000;
/// How far a file's time of last change may lag behind the clock, with room to spare.
const FINE_CLOCK_TICK: Duration = Duration::from_millis(20);
/// The same, on a file system that stores only whole seconds.
const COARSE_CLOCK_TICK: Duration = Duration::from_secs(2);

/// The files of a work tree at one moment, by their paths relative to its root.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub(super) files: BTreeMap<FilePath, FileState>,
    /// The files and folders that were left out of the work tree. Only a checkpoint that has just
    /// been taken knows them, as they are not stored.
    #[serde(skip)]
    pub(super) ignored: BTreeSet<FilePath>,
}

/// One regular file or symlink in a checkpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct FileState {
    pub stat: Stat,
    pub content: Content,
    /// Whether the file is not part of the work tree, and was included only on request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_extra: bool,
    /// Whether the file was changed so recently that another change could have left `stat` as it is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_racy: bool,
}

/// The metadata that reveals a change to a file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Stat {
    pub mode: u32,
    pub size: u64,
    inode: u64,
    /// The time of the last change to the file or its metadata, in seconds and nanoseconds.
    ctime: (i64, i64),
}

/// The place from which a file's content can be had.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Content {
    /// The content is the Git blob with this id, which was committed at the file's path.
    Committed(String),
    /// The content is in the pack. Equal contents have the same offset.
    Packed { offset: u64, length: u64 },
    /// The file is a symlink with this target.
    Link(FilePath),
    /// The file was too large to copy, or could not be read.
    NotSaved,
}

/// A file that differs between two checkpoints.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub path: FilePath,
    pub kind: ChangeKind,
    /// Whether the file is not part of the work tree, and was compared only on request.
    pub is_extra: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

impl Checkpoint {
    /// Returns the files that differ in `later`, ordered by path.
    pub fn changes_to(&self, later: &Self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (path, before, after) in self.pair_files_with(later) {
            let (kind, file) = match (before, after) {
                (Some(before), None) => (ChangeKind::Deleted, before),
                (None, Some(after)) => (ChangeKind::Added, after),
                (Some(before), Some(after)) if !before.is_same_as(after) => {
                    (ChangeKind::Modified, before)
                }
                _ => continue,
            };
            changes.push(Change { path: path.clone(), kind, is_extra: file.is_extra });
        }
        changes
    }

    /// Returns each path of either checkpoint in order, with its state in this one and in `later`.
    /// Walking the two side by side is much faster than looking each path up.
    pub(super) fn pair_files_with<'a>(
        &'a self,
        later: &'a Self,
    ) -> impl Iterator<Item = (&'a FilePath, Option<&'a FileState>, Option<&'a FileState>)> {
        let mut sides = [&self.files, &later.files].map(|files| files.iter().peekable());
        std::iter::from_fn(move || {
            let path = sides.iter_mut().filter_map(|side| Some(side.peek()?.0)).min()?;
            let [before, after] =
                sides.each_mut().map(|side| side.next_if(|(next, _)| *next == path));
            Some((path, before.map(|(_, file)| file), after.map(|(_, file)| file)))
        })
    }

    /// Returns the changes as [`Self::changes_to`] does, but only to files of the work tree.
    pub fn work_tree_changes_to(&self, later: &Self) -> Vec<Change> {
        let mut changes = self.changes_to(later);
        changes.retain(|change| !change.is_extra);
        changes
    }

    /// Returns whether any file is inside the folder `dir`.
    pub fn has_files_in(&self, dir: &Path) -> bool {
        self.files_in(dir).next().is_some()
    }

    /// Returns the files inside the folder `dir`, at any depth.
    pub(super) fn files_in(&self, dir: &Path) -> impl Iterator<Item = (&FilePath, &FileState)> {
        // Joining an empty path adds a slash, after which the folder's files are next in order.
        let first_possible = FilePath::from(dir.join(""));
        self.files.range(first_possible..).take_while(move |(path, _)| path.starts_with(dir))
    }

    /// Returns whether the file at `path` is just as Git had committed it.
    pub fn is_committed(&self, path: &FilePath) -> bool {
        self.files.get(path).is_some_and(|file| matches!(file.content, Content::Committed(_)))
    }

    /// Returns the files whose content was not saved.
    pub fn unsaved_paths(&self) -> Vec<&FilePath> {
        let unsaved = self.files.iter().filter(|(_, file)| file.content == Content::NotSaved);
        unsaved.map(|(path, _)| path).collect()
    }

    /// Returns the paths of the copied files whose content `later` still has, at any path.
    pub fn paths_with_content_in(&self, later: &Self) -> HashSet<&FilePath> {
        let is_packed = |content: &Content| matches!(content, Content::Packed { .. });
        let later_contents: HashSet<&Content> = later
            .files
            .values()
            .map(|file| &file.content)
            .filter(|content| is_packed(content))
            .collect();
        let kept = self.files.iter().filter(|(_, file)| later_contents.contains(&file.content));
        kept.map(|(path, _)| path).collect()
    }

    /// Returns whether the checkpoint could give the file at `path` back.
    pub fn has_content(&self, path: &FilePath) -> bool {
        self.files.get(path).is_some_and(|file| file.content != Content::NotSaved)
    }

    /// Returns the size of the regular file at `path`, or `None` if its content is not saved.
    pub fn saved_size(&self, path: &FilePath) -> Option<u64> {
        let file = self.files.get(path)?;
        let is_saved = matches!(file.content, Content::Committed(_) | Content::Packed { .. });
        is_saved.then_some(file.stat.size)
    }
}

impl FileState {
    /// Returns whether a file that now has `stat` is known to be as this describes it.
    pub fn is_unchanged(&self, stat: Stat) -> bool {
        self.stat == stat && !self.is_racy
    }

    /// Returns whether both have the same mode and content.
    pub fn is_same_as(&self, other: &Self) -> bool {
        if self.content == Content::NotSaved || other.content == Content::NotSaved {
            return self.stat == other.stat;
        }
        self.stat.mode == other.stat.mode && self.content == other.content
    }
}

impl Stat {
    pub fn new(metadata: &Metadata) -> Self {
        let ctime = (metadata.ctime(), metadata.ctime_nsec());
        Self { mode: metadata.mode(), size: metadata.len(), inode: metadata.ino(), ctime }
    }

    pub fn is_symlink(&self) -> bool {
        self.mode & FILE_TYPE_BITS == SYMLINK_TYPE
    }

    pub fn permission_bits(&self) -> u32 {
        self.mode & !FILE_TYPE_BITS
    }

    /// Returns whether a change just after `time` could get the same time of last change as this.
    pub fn is_racy_at(&self, time: SystemTime) -> bool {
        let (seconds, nanoseconds) = self.ctime;
        let tick = if nanoseconds == 0 { COARSE_CLOCK_TICK } else { FINE_CLOCK_TICK };
        let changed_at = Duration::new(seconds.max(0).cast_unsigned(), nanoseconds as u32);
        changed_at + tick >= time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}
