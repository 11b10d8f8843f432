//! The Changes page, which shows the Git diff of a session's whole work tree against its base
//! commit: the commit from which the session's work started.

use axum::extract::Path;
use maud::{Markup, html};

use super::panels;
use crate::model::text;
use crate::ops::sessions::{GetDiff, GetSession};
use crate::server::pages::PageResult;
use crate::server::pages::components::{empty_state, relative_time};
use crate::server::pages::extractors::BrowserUser;
use crate::server::pages::layout::NavSection;

/// A file's diff starts collapsed if it has more lines than this.
const MAX_EXPANDED_LINES: usize = 400;
/// The prefixes of the lines in a file's diff header that are not shown, because they only identify
/// the file again.
const HIDDEN_HEADER_PREFIXES: [&str; 4] = ["index ", "--- ", "+++ ", "similarity "];

/// The part of a diff that is about one file.
struct FileDiff<'a> {
    name: &'a str,
    /// The lines to show, which exclude the header lines that only identify the file.
    lines: Vec<&'a str>,
}

/// Renders the diff that the session's worker reported last.
pub async fn changes(user: BrowserUser, Path(id): Path<String>) -> PageResult<Markup> {
    let session = user.call(GetSession { id }).await?;
    let diff = user.call(GetDiff { session: session.id.clone() }).await?;
    let description = if session.settings.has_worktree {
        "All changes in the session's worktree, committed or not"
    } else {
        "All changes in the repository since the session's base commit, committed or not"
    };
    let is_changes_page = true;
    let content = html! {
        (panels::header(&session, is_changes_page))
        // `app.js` reloads the `#fresh` element periodically.
        div #fresh.stack {
            @match &diff {
                None => (empty_state(
                    "No diff",
                    "The session's folder is not in a Git repository, or no turn has ended yet.",
                    &[],
                )),
                Some((diff, _)) if diff.is_empty() => (empty_state(
                    "No changes",
                    "Git shows no changes since the session's base commit.",
                    &[],
                )),
                Some((diff, taken_at)) => {
                    p.muted {
                        (description) ", as the worker saw them " (relative_time(*taken_at)) "."
                    }
                    @for file in split_by_file(diff) { (render_file_diff(&file)) }
                }
            }
        }
    };
    Ok(user.render_page(NavSection::Sessions, panels::title(&session), content))
}

/// Splits the output of `git diff` into one part for each file.
fn split_by_file(diff: &str) -> Vec<FileDiff<'_>> {
    let mut files: Vec<FileDiff<'_>> = Vec::new();
    let mut is_in_header = false;
    for line in diff.lines() {
        if let Some(paths) = line.strip_prefix("diff --git ") {
            let name = parse_file_name(paths).unwrap_or(paths);
            files.push(FileDiff { name, lines: Vec::new() });
            is_in_header = true;
            continue;
        }
        // The header ends where the first hunk starts.
        if line.starts_with("@@") {
            is_in_header = false;
        }
        let Some(file) = files.last_mut() else { continue };
        if let Some(new_name) = line.strip_prefix("rename to ") {
            file.name = new_name;
            continue;
        }
        let is_hidden =
            is_in_header && HIDDEN_HEADER_PREFIXES.iter().any(|prefix| line.starts_with(prefix));
        if !is_hidden {
            file.lines.push(line);
        }
    }
    files
}

/// Returns the file's name from the `a/NAME b/NAME` part of a `diff --git` line.
///
/// A name can contain spaces, so this splits the text in the middle. That works because the two
/// names are equal, except for a renamed file, whose name is on a later `rename to` line.
fn parse_file_name(paths: &str) -> Option<&str> {
    let second_path = paths.get(paths.len() / 2 + 1..)?;
    second_path.trim_matches('"').strip_prefix("b/")
}

fn render_file_diff(file: &FileDiff<'_>) -> Markup {
    let FileDiff { name, lines } = file;
    let added_lines = lines.iter().filter(|line| line.starts_with('+')).count();
    let removed_lines = lines.iter().filter(|line| line.starts_with('-')).count();
    html! {
        details.diff open[lines.len() <= MAX_EXPANDED_LINES] {
            summary {
                code.grow { (text::escape_control(name)) }
                ins { "+" (added_lines) }
                del { "−" (removed_lines) }
            }
            pre {
                @for line in lines {
                    @let line = text::escape_control(line);
                    @match line.chars().next() {
                        Some('+') => ins { (line) },
                        Some('-') => del { (line) },
                        Some(' ') => span { (line) },
                        _ => span.muted { (line) },
                    }
                }
            }
        }
    }
}
