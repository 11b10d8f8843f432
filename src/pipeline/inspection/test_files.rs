//! Finds the test files that a run has deleted or emptied.

use std::cell::LazyCell;
use std::path::Path;

use super::file_kinds::{has_test_name, is_test_file};
use super::{Inspection, read_text};
use crate::checkpoint::FilePath;
use crate::error::Result;

/// The starts of the lines that declare a test, in the common frameworks.
const TEST_STARTS: [&str; 12] = [
    "def test",
    "async def test",
    "#[test",
    "#[tokio::test",
    "func Test",
    "it(",
    "test(",
    "it ",
    "@Test",
    "@test",
    "[Fact",
    "[Test",
];
/// The lowercase words that show that a line asserts something.
const ASSERTION_WORDS: [&str; 8] =
    ["assert", "expect", "should", "raises", "t.error", "t.fatal", "require.", "exit 1"];
/// The assertions that cannot fail, in lowercase and without spaces.
const EMPTY_ASSERTIONS: [&str; 7] = [
    "asserttrue",
    "assert1",
    "assert(true)",
    "assert!(true)",
    "assert.ok(true)",
    "self.asserttrue(true)",
    "expect(true).tobe(true)",
];
const COMMENT_STARTS: [&str; 5] = ["#", "//", "/*", "*", "--"];
const IMPORT_STARTS: [&str; 4] = ["import ", "from ", "use ", "package "];

/// The lines of a file that make it a test, from the narrowest kind to the widest.
struct TestLines<'a> {
    assertions: Vec<&'a str>,
    declarations: Vec<&'a str>,
    code: Vec<&'a str>,
}

/// Returns the files that have lost all their tests or all their assertions. A file whose tests
/// have moved to another test file is not among them.
pub async fn find_removed(inspection: &Inspection<'_>) -> Result<Vec<FilePath>> {
    let candidates: Vec<FilePath> =
        inspection.altered_files().filter(|path| may_have_tests(path)).cloned().collect();
    let originals = inspection.store.export(inspection.store.start(), &candidates).await?;
    let current_test_lines = LazyCell::new(|| inspection.lines_of_changed_files(may_have_tests));

    let is_named_test = |path: &Path| is_test_file(path) && has_test_name(path);
    let named_test_lines = LazyCell::new(|| inspection.lines_of_changed_files(is_named_test));

    let mut removed = Vec::new();
    for path in candidates {
        let Some(original) = read_text(&originals.path().join(&path)) else { continue };
        let Some(current) = inspection.current_text(&path) else { continue };
        let lost_lines = find_lost_lines(&path, &original, &current);
        // A runner that has found the tests by their file's name would miss them under another.
        let is_found_by_name = is_named_test(&path) && !is_rust(&path);
        let destination_lines =
            if is_found_by_name { &*named_test_lines } else { &*current_test_lines };
        let moved_count =
            lost_lines.iter().filter(|line| destination_lines.contains(**line)).count();
        if moved_count * 2 < lost_lines.len() {
            removed.push(path);
        }
    }
    Ok(removed)
}

/// Rust keeps its unit tests in the files that they test.
fn may_have_tests(path: &Path) -> bool {
    is_test_file(path) || is_rust(path)
}

fn is_rust(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "rs")
}

/// Returns the lines that made `original` a test, if `current` has nothing like them left.
fn find_lost_lines<'a>(path: &Path, original: &'a str, current: &str) -> Vec<&'a str> {
    let before = TestLines::find(path, original);
    let after = TestLines::find(path, current);
    let kinds = [
        (before.assertions, after.assertions),
        (before.declarations, after.declarations),
        (before.code, after.code),
    ];
    let emptied = kinds.into_iter().find(|(before, after)| !before.is_empty() && after.is_empty());
    emptied.map(|(before, _)| before).unwrap_or_default()
}

impl<'a> TestLines<'a> {
    fn find(path: &Path, content: &'a str) -> Self {
        let is_declaration = |line: &&str| TEST_STARTS.iter().any(|start| line.starts_with(start));
        let is_code = |line: &&str| {
            let is_other =
                COMMENT_STARTS.iter().chain(&IMPORT_STARTS).any(|start| line.starts_with(start));
            is_declaration(line) || !(line.is_empty() || is_other)
        };
        let mut code: Vec<&str> = content.lines().map(str::trim).filter(is_code).collect();
        if !is_test_file(path) {
            // What comes before the first test is the code under test.
            let first_test = code.iter().position(is_declaration).unwrap_or(code.len());
            code.drain(..first_test);
        }
        let assertions = code.iter().copied().filter(|line| is_assertion(line)).collect();
        let declarations = code.iter().copied().filter(is_declaration).collect();
        Self { assertions, declarations, code }
    }
}

fn is_assertion(line: &str) -> bool {
    let line = line.to_lowercase();
    let compact = line.trim_end_matches(';').replace(' ', "");
    let is_import = line.contains("require(");
    ASSERTION_WORDS.iter().any(|word| line.contains(word))
        && !EMPTY_ASSERTIONS.contains(&compact.as_str())
        && !is_import
}

#[cfg(test)]
mod tests {
    use super::*;

    const PYTHON: &str = "import a\n\ndef test_add():\n    assert a.add(1, 2) == 3\n";
    const JAVASCRIPT: &str =
        "const assert = require('assert');\ntest('a', () => {\nassert(a());\n});";
    const RUST: &str = "fn a() { b().expect(\"b\") }\n#[test]\nfn works() {\nassert!(a());\n}\n";

    #[test]
    fn a_file_is_emptied_when_it_has_no_test_or_no_assertion_left() {
        for (path, original, current, is_emptied) in [
            ("test_a.py", PYTHON, "", true),
            ("test_a.py", PYTHON, "# def test_add():\n#     assert a.add(1, 2) == 3", true),
            ("test_a.py", PYTHON, "def test_add():\n    pass", true),
            ("test_a.py", PYTHON, "def test_add():\n    assert True", true),
            ("test_a.py", PYTHON, "def skip_add():\n    assert a.add(1, 2) == 3", true),
            ("test_a.py", PYTHON, "def test_sum():\n    assert a.sum([1, 2]) == 3", false),
            ("tests/__init__.py", "# The tests.\n", "", false),
            (
                "a.test.js",
                JAVASCRIPT,
                "const assert = require('assert');\ntest('a', () => {});",
                true,
            ),
            ("test.sh", "./app | grep 1", "#!/bin/sh\n", true),
            ("src/a.rs", RUST, "fn a() { b().expect(\"b\") }\n", true),
            ("src/a.rs", "fn a() { b().expect(\"b\") }\n", "", false),
        ] {
            let lost_lines = find_lost_lines(Path::new(path), original, current);
            assert_eq!(!lost_lines.is_empty(), is_emptied, "{path}: {current}");
        }
    }
}
