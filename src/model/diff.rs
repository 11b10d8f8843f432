//! Reads the text of a Git diff, file by file.

/// The start of the line that stands for the content of a file that is too large to store. The line
/// goes on with the true counts, as in `+12 -3`.
const OMITTED_LINE_START: &str = "\\ Too large to show: ";
const FILE_START: &str = "diff --git ";
/// The starts of the lines in a file's header that only identify the file again.
const HIDDEN_HEADER_STARTS: [&str; 5] = ["index ", "--- ", "+++ ", "similarity ", "rename to "];

/// The changes to one file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileDiff {
    pub path: String,
    pub added_count: usize,
    pub removed_count: usize,
    /// The lines to show, each with its `+`, `-` or other mark.
    pub lines: Vec<String>,
}

impl FileDiff {
    /// Returns the diff with these lines, among which there is no header that names the file.
    pub fn new(path: &str, lines: Vec<String>) -> Self {
        let count = |mark| lines.iter().filter(|line| line.starts_with(mark)).count();
        let stated_counts = lines.last().and_then(|line| {
            let (added, removed) = line.strip_prefix(OMITTED_LINE_START)?.split_once(" -")?;
            Some((added.parse().ok()?, removed.parse().ok()?))
        });
        let (added_count, removed_count) =
            stated_counts.unwrap_or_else(|| (count('+'), count('-')));
        Self { path: path.to_owned(), added_count, removed_count, lines }
    }

    /// Reads a patch for one file, from its first hunk on. Returns `None` if it has no hunk.
    pub fn from_hunks(path: &str, patch: &str) -> Option<Self> {
        let lines = patch.split_terminator('\n').skip_while(|line| !line.starts_with("@@"));
        let lines: Vec<_> = lines.map(str::to_owned).collect();
        (!lines.is_empty()).then(|| Self::new(path, lines))
    }

    /// Reads one of the parts that [`split_by_file`] returns.
    pub fn parse(part: &str) -> Self {
        let mut lines = part.lines();
        let paths = lines.next().unwrap_or_default().trim_start_matches(FILE_START);
        let mut path = second_path(paths).unwrap_or(paths);
        let mut shown_lines = Vec::new();
        let mut is_in_header = true;
        for line in lines {
            is_in_header &= !line.starts_with("@@");
            if is_in_header && let Some(new_path) = line.strip_prefix("rename to ") {
                path = new_path;
            }
            if !is_in_header || !HIDDEN_HEADER_STARTS.iter().any(|start| line.starts_with(start)) {
                shown_lines.push(line.to_owned());
            }
        }
        Self::new(path, shown_lines)
    }

    /// Returns the lines that are added or removed.
    pub fn changed_lines(&self) -> impl Iterator<Item = &String> {
        self.lines.iter().filter(|line| line.starts_with(['+', '-']))
    }

    /// Returns each line with its number in the file: in the old one if it is removed, and otherwise
    /// in the new one. A line that is not part of the file has none.
    pub fn numbered_lines(&self) -> impl Iterator<Item = (Option<usize>, &str)> {
        let mut next_old = 0;
        let mut next_new = 0;
        self.lines.iter().map(move |line| {
            let take = |next: &mut usize| Some(std::mem::replace(next, next.saturating_add(1)));
            let number = match line.chars().next() {
                Some('+') => take(&mut next_new),
                Some('-') => take(&mut next_old),
                Some(' ') => take(&mut next_old).and(take(&mut next_new)),
                _ => {
                    (next_old, next_new) = hunk_starts(line).unwrap_or((next_old, next_new));
                    None
                }
            };
            (number, line.as_str())
        })
    }
}

/// Splits the output of `git diff` into the text for each file.
pub fn split_by_file(diff: &str) -> Vec<&str> {
    let starts = diff.match_indices(FILE_START).map(|(start, _)| start);
    let starts = starts.filter(|start| *start == 0 || diff[..*start].ends_with('\n'));
    let bounds: Vec<_> = starts.chain([diff.len()]).collect();
    bounds.windows(2).map(|pair| &diff[pair[0]..pair[1]]).collect()
}

/// Returns the text for a file of which only the counts are stored.
pub fn omitted_file(path: &str, added_count: usize, removed_count: usize) -> String {
    format!("{FILE_START}a/{path} b/{path}\n{OMITTED_LINE_START}+{added_count} -{removed_count}\n")
}

/// Returns the file's name from the `a/NAME b/NAME` part of a `diff --git` line.
///
/// A name can contain spaces, so this splits the text in the middle. That works because the two
/// names are equal, except for a renamed file, whose name is on a later `rename to` line.
fn second_path(paths: &str) -> Option<&str> {
    paths.get(paths.len() / 2 + 1..)?.trim_matches('"').strip_prefix("b/")
}

/// Returns the first old and new line numbers in a line such as `@@ -3,2 +4 @@`.
fn hunk_starts(line: &str) -> Option<(usize, usize)> {
    let (old, new) = line.strip_prefix("@@ -")?.split_once(" +")?;
    let start = |range: &str| range.split([',', ' ']).next()?.parse().ok();
    Some((start(old)?, start(new)?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::fuzz::mutated;

    const DIFF: &str = "diff --git a/my file b/my file\nindex 1..2\n--- a/my file\n+++ b/my file\n\
                        @@ -7,2 +9,2 @@\n same\n--- diff --git x\n+++ new\n";

    #[test]
    fn each_file_has_its_true_counts_and_line_numbers() {
        let diff = DIFF.to_owned() + &omitted_file("big", 5000, 7);
        let files: Vec<_> = split_by_file(&diff).into_iter().map(FileDiff::parse).collect();
        let counts = files.iter().map(|file| (&*file.path, file.added_count, file.removed_count));
        assert_eq!(Vec::from_iter(counts), [("my file", 1, 1), ("big", 5000, 7)]);
        let numbers = files[0].numbered_lines().map(|(number, _)| number);
        assert_eq!(Vec::from_iter(numbers), [None, Some(9), Some(8), Some(10)]);
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn any_text_is_split_without_losing_a_line(text in mutated(&[DIFF])) {
            let diff = format!("{DIFF}{text}");
            let parts = split_by_file(&diff);
            prop_assert_eq!(&parts.concat(), &diff);
            for file in parts.into_iter().map(FileDiff::parse) {
                prop_assert_eq!(file.numbered_lines().count(), file.lines.len());
            }
        }
    }
}
