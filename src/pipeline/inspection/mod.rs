//! Looks at what a run has changed, for the signs of a false success that no check would show.

mod file_kinds;
mod ignored_files;
mod test_files;
mod uncommitted;

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::file_kinds::{is_generated, is_source_code};
use crate::checkpoint::{Change, ChangeKind, Checkpoint, CheckpointStore, FilePath};
use crate::error::Result;
use crate::model::{limits, text};
use crate::sys::fs;

/// Something about a run's work that keeps it from being verified.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Concern {
    pub kind: ConcernKind,
    /// The concern in words, as a clause about the run, such as `it changed nothing`.
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConcernKind {
    ChangedNothing,
    RemovedTests,
    AlteredCheck,
    DiscardedWork,
    IgnoredSources,
    EditedInReadOnlyStage,
}

/// The changes that a run has made to the work tree, which has to be as in the last checkpoint.
pub struct Inspection<'a> {
    store: &'a CheckpointStore,
    end: &'a Checkpoint,
    changes: Vec<Change>,
    /// The files that running the checks changes.
    by_products: &'a BTreeSet<FilePath>,
    /// The trimmed lines that the changed files have now. Most runs never need them.
    current_lines: OnceCell<HashSet<String>>,
}

impl<'a> Inspection<'a> {
    /// Compares `end` with the start. `by_products` are the files that running the checks changes.
    pub fn new(
        store: &'a CheckpointStore,
        end: &'a Checkpoint,
        by_products: &'a BTreeSet<FilePath>,
    ) -> Self {
        let changes = store.start().work_tree_changes_to(end);
        Self { store, end, changes, by_products, current_lines: OnceCell::new() }
    }

    /// Returns the concerns about the changes. Having none counts if the run `expects_changes`.
    pub async fn find_concerns(&self, expects_changes: bool) -> Result<Vec<Concern>> {
        let mut concerns = Vec::new();
        let has_work = self.changes.iter().any(|change| !self.is_build_output(&change.path));
        if expects_changes && !has_work {
            concerns
                .push(Concern::new(ConcernKind::ChangedNothing, "it changed nothing".to_owned()));
        }
        if self.store.has_lost_start_commit().await? {
            let message = "it destroyed the repository's history, which `undo` cannot restore";
            concerns.push(Concern::new(ConcernKind::DiscardedWork, message.to_owned()));
            // The other concerns are found by comparing files with that history.
            return Ok(concerns);
        }
        let removed_tests = test_files::find_removed(self).await?;
        if !removed_tests.is_empty() {
            let message =
                format!("it deleted or emptied tests: {}", text::format_paths(&removed_tests));
            concerns.push(Concern::new(ConcernKind::RemovedTests, message));
        }
        let discarded = uncommitted::find_discarded(self).await?;
        if !discarded.is_empty() {
            let paths = text::format_paths(&discarded);
            let message = format!("it discarded work that was uncommitted at the start: {paths}");
            concerns.push(Concern::new(ConcernKind::DiscardedWork, message));
        }
        let deleted = ignored_files::find_deleted(self);
        if !deleted.is_empty() {
            let paths = text::format_paths(&deleted);
            let message = format!("it deleted ignored files, which `undo` cannot restore: {paths}");
            concerns.push(Concern::new(ConcernKind::DiscardedWork, message));
        }
        let ignored_sources = ignored_files::find_new_sources(self);
        if !ignored_sources.is_empty() {
            let paths = text::format_paths(&ignored_sources);
            let message = format!("it put source files where Git ignores them: {paths}");
            concerns.push(Concern::new(ConcernKind::IgnoredSources, message));
        }
        Ok(concerns)
    }

    /// Returns whether a file is one that building or testing the project writes.
    fn is_build_output(&self, path: &FilePath) -> bool {
        is_generated(path) || (self.by_products.contains(path) && !is_source_code(path))
    }

    /// Returns the files that were there at the start, and have been modified or deleted.
    fn altered_files(&self) -> impl Iterator<Item = &FilePath> {
        let altered = self.changes.iter().filter(|change| change.kind != ChangeKind::Added);
        altered.map(|change| &change.path)
    }

    /// Returns the text that a file has now. A deleted file has an empty text.
    fn current_text(&self, path: &Path) -> Option<String> {
        let full_path = self.store.root().join(path);
        if full_path.is_file() { read_text(&full_path) } else { Some(String::new()) }
    }

    /// Returns whether any changed file has `line` now, which shows that it may have been moved.
    fn is_in_changed_file(&self, line: &str) -> bool {
        self.current_lines.get_or_init(|| self.lines_of_changed_files(|_| true)).contains(line)
    }

    /// Returns the trimmed lines of those changed files for which `is_wanted` returns true.
    fn lines_of_changed_files(&self, is_wanted: impl Fn(&Path) -> bool) -> HashSet<String> {
        let mut lines = HashSet::new();
        for change in self.changes.iter().filter(|change| is_wanted(&change.path)) {
            let content = self.current_text(&change.path).unwrap_or_default();
            lines.extend(content.lines().map(|line| line.trim().to_owned()));
        }
        lines
    }
}

impl Concern {
    pub fn new(kind: ConcernKind, message: String) -> Self {
        Self { kind, message }
    }
}

/// Returns the text of a file, or `None` if it is missing, binary or very large.
fn read_text(path: &Path) -> Option<String> {
    let bytes = fs::read_if_exists(path, limits::CONFIG_FILE_BYTES).ok()??;
    let content =
        text::decode(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into_owned());
    (!content.contains('\0')).then_some(content)
}
