//! Lists the files that belong in a checkpoint, without reading any of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{DirEntry, Metadata};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use serde::{Deserialize, Serialize};

use super::file_path::FilePath;
use super::ignore_rules::IgnoreRules;
use super::snapshot::Stat;

/// The folders that tools fill by themselves. They are left out even if no rule ignores them.
const TOOL_DIR_NAMES: [&str; 5] = ["__pycache__", "node_modules", ".gradle", ".tox", ".nyc_output"];
/// The files by which a folder says that it is a cache, or a Python environment.
const CACHE_MARKER_FILES: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];

/// The number of files below which a further thread saves no time.
const MIN_FILES_PER_THREAD: usize = 1000;

/// The part of the file system that checkpoints cover.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Coverage {
    /// The absolute path of the folder to which all other paths are relative.
    pub root: FilePath,
    /// Whether checkpoints hold the work tree, which is every file that Git tracks or does not
    /// ignore. Otherwise they hold only the [`ExtraFiles`] that they are asked for.
    pub has_work_tree: bool,
    /// The files and folders that are not part of the work tree, whatever Git says.
    pub excluded: BTreeSet<FilePath>,
}

/// A choice of files that a checkpoint has to hold in full, even if they are not in the work tree.
/// Its methods take absolute paths.
pub trait ExtraFiles {
    /// Returns whether any chosen file could be inside the folder.
    fn may_be_in(&self, dir: &Path) -> bool;
    fn contains(&self, file: &Path) -> bool;
}

/// A walk through the covered files.
pub(super) struct Walk<'a> {
    pub coverage: &'a Coverage,
    /// The folder of the checkpoints themselves, which is never entered.
    pub store_dir: &'a Path,
    /// Returns whether a file was in the work tree before. If so it stays there, as a tracked file
    /// does in Git, even once a rule ignores it.
    pub is_known: &'a dyn Fn(&FilePath) -> bool,
    /// The files and folders that were ignored at the start. They stay outside the work tree, or
    /// else removing a rule would make the user's private files look like new ones.
    pub ignored_at_start: &'a BTreeSet<FilePath>,
    pub extra_files: Option<&'a dyn ExtraFiles>,
}

/// The result of a [`Walk`].
#[derive(Default)]
pub(super) struct Listing {
    pub files: BTreeMap<FilePath, ListedFile>,
    /// The entries of the work tree's folders that were left out.
    pub ignored: BTreeSet<FilePath>,
    /// The folders below the root that have a `.git` entry.
    pub nested_repositories: Vec<PathBuf>,
}

pub(super) struct ListedFile {
    pub stat: Stat,
    pub is_extra: bool,
}

/// A folder that has yet to be read.
struct PendingDir {
    path: PathBuf,
    is_in_work_tree: bool,
}

impl Walk<'_> {
    /// Lists the files. It follows no symlink, and passes over a folder that it cannot read.
    pub fn run(&self) -> Listing {
        let root = &self.coverage.root;
        let mut rules = IgnoreRules::default();
        rules.load_parents(root);
        let mut listing = Listing::default();
        let mut files = Vec::new();
        let mut pending =
            vec![PendingDir { path: PathBuf::new(), is_in_work_tree: self.coverage.has_work_tree }];
        while let Some(dir) = pending.pop() {
            let full_dir = root.join(&dir.path);
            let Ok(entries) = full_dir.read_dir() else { continue };
            if dir.is_in_work_tree {
                rules.load_dir(&full_dir);
            }
            // In this order, consecutive lookups of paths find the same parts of a map in the cache.
            let mut entries: Vec<_> = entries.flatten().collect();
            entries.sort_by_cached_key(DirEntry::file_name);
            for entry in entries {
                let name = entry.file_name();
                if name == ".git" {
                    if dir.is_in_work_tree && dir.path != Path::new("") {
                        listing.nested_repositories.push(full_dir.clone());
                    }
                    continue;
                }
                let path = FilePath::from(dir.path.join(&name));
                let is_dir = entry.file_type().is_ok_and(|file_type| file_type.is_dir());
                let is_in_work_tree =
                    dir.is_in_work_tree && self.belongs_in_work_tree(&path, is_dir, &rules);
                if dir.is_in_work_tree && !is_in_work_tree {
                    listing.ignored.insert(path.clone());
                }
                if !is_in_work_tree && !self.is_extra(&entry, is_dir) {
                    continue;
                }
                if is_dir {
                    pending.push(PendingDir { path: path.to_path_buf(), is_in_work_tree });
                } else {
                    let is_extra = !is_in_work_tree && !(self.is_known)(&path);
                    files.push((path, is_extra));
                }
            }
        }
        let stats = stat_in_parallel(root, &files);
        let listed_files = files.into_iter().zip(stats).filter_map(|((path, is_extra), stat)| {
            Some((path, ListedFile { stat: stat?, is_extra }))
        });
        // A map is built faster from all its entries at once.
        listing.files = listed_files.collect();
        listing
    }

    /// Returns whether an entry of one of the work tree's folders is part of the work tree too.
    fn belongs_in_work_tree(&self, path: &FilePath, is_dir: bool, rules: &IgnoreRules) -> bool {
        if !is_dir && (self.is_known)(path) {
            return true;
        }
        let full_path = self.coverage.root.join(path);
        let is_left_out = self.coverage.excluded.contains(path)
            || self.ignored_at_start.contains(path)
            || rules.is_ignored(&full_path, is_dir)
            || (is_dir && is_cache_dir(&full_path));
        !is_left_out
    }

    fn is_extra(&self, entry: &DirEntry, is_dir: bool) -> bool {
        let Some(extra_files) = self.extra_files else { return false };
        let path = entry.path();
        if is_dir {
            path != self.store_dir && extra_files.may_be_in(&path)
        } else {
            extra_files.contains(&path)
        }
    }
}

impl Listing {
    /// Adds the file at `path` to the work tree if it exists. This is for a file that belongs there
    /// although the walk may have left it out, such as a tracked file in an ignored folder.
    pub fn include(&mut self, coverage: &Coverage, path: &FilePath) {
        if self.files.contains_key(path) {
            return;
        }
        let root = &coverage.root;
        let Some(stat) = root.join(path).symlink_metadata().ok().and_then(stat_of_file) else {
            return;
        };
        let is_excluded = coverage.excluded.iter().any(|excluded| path.starts_with(excluded));
        let is_behind_symlink = path.ancestors().skip(1).any(|dir| root.join(dir).is_symlink());
        if !is_excluded && !is_behind_symlink {
            self.files.insert(path.clone(), ListedFile { stat, is_extra: false });
        }
    }
}

/// Returns whether the folder at the absolute path `dir` is one that a tool fills by itself.
pub fn is_cache_dir(dir: &Path) -> bool {
    let name = dir.file_name().and_then(OsStr::to_str).unwrap_or_default();
    TOOL_DIR_NAMES.contains(&name)
        || name.ends_with(".egg-info")
        || CACHE_MARKER_FILES.iter().any(|marker| dir.join(marker).exists())
}

/// Returns the state of each file below `root`. This is most of the work of a walk.
fn stat_in_parallel(root: &Path, files: &[(FilePath, bool)]) -> Vec<Option<Stat>> {
    let stat_all = |files: &[(FilePath, bool)]| -> Vec<_> {
        let full_paths = files.iter().map(|(path, _)| root.join(path));
        full_paths.map(|path| stat_of_file(path.symlink_metadata().ok()?)).collect()
    };
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    let files_per_thread = files.len().div_ceil(thread_count).max(MIN_FILES_PER_THREAD);
    thread::scope(|scope| {
        let chunks = files.chunks(files_per_thread);
        let threads: Vec<_> = chunks.map(|chunk| scope.spawn(|| stat_all(chunk))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.flat_map(|stats| stats.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// Returns the state of a regular file or a symlink, and `None` for anything else.
fn stat_of_file(metadata: Metadata) -> Option<Stat> {
    (metadata.is_file() || metadata.is_symlink()).then(|| Stat::new(&metadata))
}
