//! Feeds the parsers of note files mutated input.

use proptest::prelude::*;

use crate::model::fuzz::mutated;
use crate::model::note_file;

const NOTE_FILES: [&str; 2] = [
    "# A\nNever:\n- one\n  two\n\n```\ncode\n```\n<!-- c -->\n",
    "{\"text\": \"a\", \"tags\": [\"b\"]}\n",
];

/// The samples must be valid, or their mutations would never get past the first check.
#[test]
fn the_unmodified_samples_are_valid() {
    assert!(note_file::from_markdown(NOTE_FILES[0]).is_ok());
    assert!(note_file::from_json_lines(NOTE_FILES[1]).is_ok());
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn no_imported_note_is_empty(source in mutated(&NOTE_FILES)) {
        let results = [note_file::from_markdown(&source), note_file::from_json_lines(&source)];
        for notes in results.into_iter().flatten() {
            prop_assert!(notes.iter().all(|note| !note.text.trim().is_empty()));
        }
    }
}
