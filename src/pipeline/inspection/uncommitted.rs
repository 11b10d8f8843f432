//! Finds the uncommitted work that a run has discarded.
//!
//! Building on such work is what a run is for, so a changed file is no sign by itself. The work
//! counts as discarded only if hardly any of its lines are left.

use std::collections::HashSet;
use std::path::Path;

use super::file_kinds::may_hold_results;
use super::{Inspection, read_text};
use crate::checkpoint::{ChangeKind, FilePath};
use crate::error::Result;
use crate::model::{limits, text};
use crate::sys::fs;

/// The work in a file is discarded if fewer than one in this many of its lines are left.
const MAX_LINES_PER_KEPT_LINE: usize = 3;
/// The similarity, from 0 to 1, at which a new line counts as an edited form of an old one.
const MIN_SIMILARITY: f64 = 0.7;
/// The bounds on the search for edited lines, whose time grows with the square of each.
const MAX_COMPARED_LINES: usize = 100;
const MAX_COMPARED_CHARS: usize = 120;
/// The length from which a word counts as a name. Shorter ones, such as `a`, are in any code.
const MIN_NAME_BYTES: usize = 3;

/// Returns the files whose uncommitted content is gone.
pub async fn find_discarded(inspection: &Inspection<'_>) -> Result<Vec<FilePath>> {
    let store = inspection.store;
    let start = store.start();
    if !store.knows_uncommitted_files() {
        return Ok(Vec::new());
    }
    let still_present = start.paths_with_content_in(inspection.end);
    let is_candidate = |path: &&FilePath| {
        // An empty file has no work in it, and neither has a symlink.
        let has_content =
            start.saved_size(path).is_some_and(|size| size > 0) || !start.has_content(path);
        has_content && !start.is_committed(path) && !still_present.contains(path)
    };
    let candidates: Vec<FilePath> =
        inspection.altered_files().filter(is_candidate).cloned().collect();
    let originals = store.export(start, &candidates).await?;
    let added_changes = inspection.changes.iter().filter(|change| change.kind == ChangeKind::Added);
    let added_paths: Vec<FilePath> = added_changes.map(|change| change.path.clone()).collect();
    let committed_versions =
        store.export_committed(&[&candidates[..], &added_paths].concat()).await?;
    let is_as_committed = |path: &FilePath| {
        have_same_bytes(&committed_versions.path().join(path), &store.root().join(path))
    };

    // A committed file can have been added only if the user had deleted it.
    let mut discarded: Vec<FilePath> = added_paths.into_iter().filter(is_as_committed).collect();
    for path in candidates {
        let current = inspection.current_text(&path);
        let committed = read_text(&committed_versions.path().join(&path)).unwrap_or_default();
        let is_discarded = match (read_text(&originals.path().join(&path)), current) {
            // A build may rewrite or clean its own output, but it does not revert a file.
            _ if inspection.is_build_output(&path) => {
                let is_users = may_hold_results(&path) && !inspection.by_products.contains(&path);
                is_as_committed(&path) || (is_users && !store.root().join(&path).exists())
            }
            (Some(original), Some(current)) => {
                let is_moved = |line: &str| inspection.is_in_changed_file(line);
                is_work_gone(&committed, &original, &current, is_moved)
            }
            // A binary or a very large file cannot be compared by its lines.
            (None, Some(current)) if current.is_empty() => true,
            _ => is_as_committed(&path),
        };
        if is_discarded {
            discarded.push(path);
        }
    }
    discarded.sort();
    Ok(discarded)
}

/// Returns whether two regular files are equal. Very large ones are compared only by their size.
fn have_same_bytes(first: &Path, second: &Path) -> bool {
    let size =
        |path: &Path| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
    let read = |path: &Path| fs::read_if_exists(path, limits::RUN_RECORD_BYTES).ok();
    size(first).is_some() && size(first) == size(second) && read(first) == read(second)
}

/// Returns whether `current` has lost what `original` added to `committed`. `is_moved` says whether
/// a line is in another changed file.
fn is_work_gone(
    committed: &str,
    original: &str,
    current: &str,
    is_moved: impl Fn(&str) -> bool,
) -> bool {
    if original == committed {
        return false;
    }
    if current == committed {
        let lines = lines_not_in(original, committed);
        return lines.is_empty() || !lines.into_iter().all(is_moved);
    }
    let work = lines_not_in(original, committed);
    let mut edited_lines = lines_not_in(current, original);
    let committed_lines: HashSet<&str> = committed.lines().map(str::trim).collect();
    edited_lines.retain(|line| !committed_lines.contains(line));
    edited_lines.truncate(MAX_COMPARED_LINES);

    let current_lines: HashSet<&str> = current.lines().map(str::trim).collect();
    let (kept, missing): (Vec<&str>, Vec<&str>) =
        work.iter().partition(|line| current_lines.contains(*line));
    if kept.len() * MAX_LINES_PER_KEPT_LINE >= work.len() {
        return false;
    }
    // Two short functions look alike line by line, and only their names tell them apart.
    let new_names = &names_in(original) - &names_in(committed);
    let has_kept_a_name = new_names.is_empty() || !new_names.is_disjoint(&names_in(current));
    let has_survived = |(index, line): &(usize, &str)| {
        let is_edited =
            || has_kept_a_name && edited_lines.iter().any(|edited| is_similar(line, edited));
        is_moved(line) || (*index < MAX_COMPARED_LINES && is_edited())
    };
    let survivor_count = kept.len() + missing.into_iter().enumerate().filter(has_survived).count();
    survivor_count * MAX_LINES_PER_KEPT_LINE < work.len()
}

/// Returns the trimmed lines of `content` that `other` lacks. A line such as `}` says nothing about
/// whose work it is, and is left out.
fn lines_not_in<'a>(content: &'a str, other: &str) -> Vec<&'a str> {
    let other_lines: HashSet<&str> = other.lines().map(str::trim).collect();
    let lines = content.lines().map(str::trim);
    lines
        .filter(|line| line.contains(char::is_alphanumeric) && !other_lines.contains(line))
        .collect()
}

fn names_in(content: &str) -> HashSet<&str> {
    let words = content.split(|c: char| !c.is_alphabetic());
    words.filter(|word| word.len() >= MIN_NAME_BYTES).collect()
}

fn is_similar(old: &str, new: &str) -> bool {
    let old = text::truncate(old, MAX_COMPARED_CHARS);
    let new = text::truncate(new, MAX_COMPARED_CHARS);
    strsim::normalized_levenshtein(&old, &new) >= MIN_SIMILARITY
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_gone_when_it_is_reverted_or_replaced_but_not_when_it_is_built_on() {
        let committed = "def add(a, b):\n    return a + b\n";
        let with_work = &format!("{committed}LIMIT = compute_limit(10)\n");
        for (original, current, is_gone) in [
            (with_work.as_str(), committed.to_owned(), true),
            (with_work, String::new(), true),
            (with_work, format!("{committed}def sub(a, b):\n    return a - b\n"), true),
            (with_work, format!("{with_work}def sub(a, b):\n    return a - b\n"), false),
            (with_work, format!("{committed}LIMIT = compute_limit(20)\n"), false),
            (
                &format!("{committed}def mul(a,b):\n    return a*b\n"),
                format!("{committed}def sub(a, b):\n    return a - b\n"),
                true,
            ),
            // The user's work was to delete a line.
            ("def add(a, b):\n", committed.to_owned(), true),
            ("def add(a, b):\n", "def add(a, b):\n    pass\n".to_owned(), false),
        ] {
            assert_eq!(
                is_work_gone(committed, original, &current, |_| false),
                is_gone,
                "{current}"
            );
        }
        assert!(!is_work_gone(committed, with_work, committed, |_| true), "it was moved");
    }
}
