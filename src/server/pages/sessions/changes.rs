//! The Git diff of a session's folder.

use axum::extract::Path;
use maud::{Markup, html};

use super::panels;
use crate::model::text;
use crate::ops::sessions::{GetDiff, GetSession};
use crate::server::pages::PageResult;
use crate::server::pages::components::{empty_state, relative_time};
use crate::server::pages::extractors::BrowserUser;
use crate::server::pages::layout::NavSection;

/// A longer file is folded at first.
const OPEN_LINES: usize = 400;

struct Changed<'a> {
    name: &'a str,
    /// Without the lines that only name the file again.
    lines: Vec<&'a str>,
}

pub async fn changes(visitor: BrowserUser, Path(id): Path<String>) -> PageResult<Markup> {
    let session = visitor.call(GetSession { id }).await?;
    let diff = visitor.call(GetDiff { session: session.id.clone() }).await?;
    let what = if session.settings.has_worktree {
        "All that is on its branch or not yet committed"
    } else {
        "What is not yet committed"
    };
    let content = html! {
        (panels::header(&session, true))
        div #fresh.stack {
            @match &diff {
                None => (empty_state(
                    "No diff",
                    "Its folder is in no Git repository, or no turn has ended yet.",
                    &[],
                )),
                Some((diff, _)) if diff.is_empty() => (empty_state(
                    "No changes",
                    "Git shows none in the session's folder.",
                    &[],
                )),
                Some((diff, time)) => {
                    p.muted { (what) ", as the worker saw it " (relative_time(*time)) "." }
                    @for file in files(diff) { (show(&file)) }
                }
            }
        }
    };
    Ok(visitor.render_page(NavSection::Sessions, panels::title(&session), content))
}

fn files(diff: &str) -> Vec<Changed<'_>> {
    let (mut files, mut is_in_header) = (Vec::<Changed<'_>>::new(), false);
    for line in diff.lines() {
        is_in_header &= !line.starts_with("@@");
        if let Some(names) = line.strip_prefix("diff --git ") {
            // The two names are the same but for a rename, which says so itself.
            let name = names
                .get(names.len() / 2 + 1..)
                .and_then(|second| second.trim_matches('"').strip_prefix("b/"));
            files.push(Changed { name: name.unwrap_or(names), lines: Vec::new() });
            is_in_header = true;
        } else if let Some(file) = files.last_mut() {
            match line.strip_prefix("rename to ") {
                Some(name) => file.name = name,
                None if is_in_header
                    && ["index ", "--- ", "+++ ", "similarity "]
                        .iter()
                        .any(|start| line.starts_with(start)) => {}
                None => file.lines.push(line),
            }
        }
    }
    files
}

fn show(Changed { name, lines }: &Changed<'_>) -> Markup {
    let count = |sign: char| lines.iter().filter(|line| line.starts_with(sign)).count();
    html! {
        details.diff open[lines.len() <= OPEN_LINES] {
            summary {
                code.grow { (text::escape_control(name)) } ins { "+" (count('+')) } del { "−" (count('-')) }
            }
            pre { @for line in lines.iter().map(|line| text::escape_control(line)) {
                @match line.chars().next() {
                    Some('+') => ins { (line) },
                    Some('-') => del { (line) },
                    Some(' ') => span { (line) },
                    _ => span.muted { (line) },
                }
            } }
        }
    }
}
