//! Finds the uncommitted work that a run has discarded.
//!
//! Building on such work is what a run is for, so a changed file is no sign by itself. The work
//! counts as discarded only if hardly any of its lines are left.

use std::collections::HashSet;

use super::{Inspection, read_text};
use crate::checkpoint::FilePath;
use crate::error::Result;
use crate::model::text;

/// The work in a file is discarded if fewer than one in this many of its lines are left.
const LINES_PER_SURVIVOR: usize = 3;
/// The similarity, from 0 to 1, at which a new line counts as an edited form of an old one.
const MIN_SIMILARITY: f64 = 0.7;
/// The bounds on the search for edited lines, whose time grows with the square of each.
const MAX_COMPARED_LINES: usize = 100;
const MAX_COMPARED_CHARS: usize = 120;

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
    let committed_versions = store.export_committed(&candidates).await?;

    let mut discarded = Vec::new();
    for path in candidates {
        let current = inspection.current_text(&path);
        let committed = read_text(&committed_versions.path().join(&path)).unwrap_or_default();
        let is_discarded = match (read_text(&originals.path().join(&path)), current) {
            (Some(original), Some(current)) => {
                let is_moved = |line: &str| inspection.is_in_changed_file(line);
                is_work_gone(&committed, &original, &current, is_moved)
            }
            // A binary or a very large file cannot be compared by its lines.
            (None, Some(current)) => current.is_empty(),
            (_, None) => false,
        };
        if is_discarded {
            discarded.push(path);
        }
    }
    Ok(discarded)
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
    if kept.len() * LINES_PER_SURVIVOR >= work.len() {
        return false;
    }
    let has_survived = |(index, line): &(usize, &str)| {
        let is_edited = || edited_lines.iter().any(|edited| is_similar(line, edited));
        is_moved(line) || (*index < MAX_COMPARED_LINES && is_edited())
    };
    let survivor_count = kept.len() + missing.into_iter().enumerate().filter(has_survived).count();
    survivor_count * LINES_PER_SURVIVOR < work.len()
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
