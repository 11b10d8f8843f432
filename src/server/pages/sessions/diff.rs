//! Renders the changes to one file, for the Changes page and for a request to edit.

use maud::{Markup, html};

use crate::model::diff::FileDiff;
use crate::model::text;

/// Renders a file's path and the numbers of its added and removed lines.
pub fn file_summary(file: &FileDiff) -> Markup {
    html! {
        code.grow { (text::escape_control(&file.path)) }
        ins { "+" (file.added_count) }
        del { "−" (file.removed_count) }
    }
}

/// Renders a file's diff with `lines` as its body, in a block that can be closed.
pub fn file_block(file: &FileDiff, lines: Markup) -> Markup {
    html! { details.diff open { summary { (file_summary(file)) } (lines) } }
}

/// Renders one line of a diff in its colour, after `gutter`.
pub fn line(gutter: Markup, line: &str) -> Markup {
    let line = text::escape_control(line);
    html! {
        @match line.chars().next() {
            Some('+') => ins { (gutter) (line) },
            Some('-') => del { (gutter) (line) },
            Some(' ') => span { (gutter) (line) },
            _ => span.muted { (line) },
        }
    }
}
