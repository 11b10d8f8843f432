//! The Changes page, which shows the Git diff of a session's or a run's work, takes comments on its
//! lines, and merges a worktree.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use super::run_actions;
use super::{diff, panels};
use crate::error::{Error, Result};
use crate::model::diff::{FileDiff, split_by_file};
use crate::model::event::TurnOutcome;
use crate::model::session::{Session, SessionKind};
use crate::model::text;
use crate::ops::sessions::{
    AwaitMaintenance, GetDiff, GetSession, MaintenanceKind, MaintenanceReport, MergeOutcome,
    MergeWorktree, RunAction,
};
use crate::server::pages::PageResult;
use crate::server::pages::components::{
    empty_state, error_alert, hidden_field, relative_time, url_with_query,
};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm};
use crate::server::pages::layout::NavSection;
use crate::sys;

/// A file with more lines than this is shown only on a page of its own.
const MAX_INLINE_FILE_LINES: usize = 400;
/// So is each file after the list has this many lines.
const MAX_INLINE_LINES: usize = 3000;
/// The length to which a line is shortened in a comment on it.
const MAX_QUOTED_CHARS: usize = 200;

/// The query string of the page.
#[derive(Default, Deserialize)]
pub struct ChangesQuery {
    /// The path of the only file to show.
    file: Option<String>,
    /// The index, in that file's diff, of the line to comment on.
    line: Option<usize>,
}

/// Renders the diff that was stored last.
pub async fn changes(
    user: BrowserUser,
    Path(id): Path<String>,
    Query(query): Query<ChangesQuery>,
) -> PageResult<Markup> {
    changes_page(&user, id, &query, html! {}).await
}

/// Merges the session's worktree, and renders the page with the result.
pub async fn merge(Path(id): Path<String>, form: VerifiedForm) -> PageResult<Markup> {
    let user = &form.user;
    let session = user.call(GetSession { id: id.clone() }).await?;
    let report = match session.run_handle().and_then(|run| run.branch.clone()) {
        Some(branch) => {
            let action = RunAction::Merge { branch, message: session.title.clone() };
            run_actions::control(session.id.clone(), &form, action).await?
        }
        None => merge_session(&session, &form).await?,
    };
    let outcome = report.into_merge_outcome()?;
    let card = merge_result_card(user, &session, &outcome)?;
    changes_page(user, id, &ChangesQuery::default(), card).await
}

async fn merge_session(session: &Session, form: &VerifiedForm) -> Result<MaintenanceReport> {
    let user = &form.user;
    let merge = MergeWorktree {
        session: session.id.clone(),
        message: form.non_empty("message"),
        reviewed_turns: form.number("reviewed_turns")?,
    };
    user.call(merge).await?;
    let state =
        AwaitMaintenance::until_settled(session, MaintenanceKind::Merge, |op| user.call(op))
            .await?;
    state.into_report(session.settings.worker_name())
}

async fn changes_page(
    user: &BrowserUser,
    id: String,
    query: &ChangesQuery,
    merge_result: Markup,
) -> PageResult<Markup> {
    let session = user.call(GetSession { id }).await?;
    let stored = user.call(GetDiff { session: session.id.clone() }).await?;
    let parts = split_by_file(stored.as_ref().map_or("", |(patch, _)| patch));
    let files: Vec<_> = parts.into_iter().map(FileDiff::parse).collect();
    let chosen_file = files.iter().find(|file| Some(&file.path) == query.file.as_ref());
    let is_changes_page = true;
    let content = html! {
        (panels::header(&session, is_changes_page))
        div.stack {
            (merge_result)
            @if let Some(file) = chosen_file {
                p { a href={ "/sessions/" (session.id) "/changes" } { "All files" } }
                (render_file(user, &session, file, query.line)?)
            } @else {
                @if session.run_handle().is_some_and(|run| run.is_undone) {
                    p.remark.warning { "These changes have been undone." }
                }
                @if session.settings.has_worktree { (merge_form(user, &session)) }
                (run_merge_form(user, &session))
                // `app.js` reloads the `#fresh` element periodically.
                div #fresh.stack {
                    // This field changes together with the diff that the user sees.
                    input type="hidden" form="merge" name="reviewed_turns" value=(last_ended_turn(&session));
                    @match &stored {
                        None => (no_diff_notice(&session)),
                        Some(_) if files.is_empty() => (empty_state(
                            "No changes",
                            "Git shows no changes since the session's base commit.",
                            &[],
                        )),
                        Some((_, taken_at)) => {
                            p.muted {
                                (text::plural(files.len(), "changed file")) ", committed or not, as of "
                                (relative_time(*taken_at)) "."
                                @if session.kind == SessionKind::Worker { " Choose a line's number to comment on it." }
                            }
                            (render_files(user, &session, &files)?)
                        }
                    }
                }
            }
        }
    };
    let is_run = session.kind == SessionKind::Pipeline;
    let section = if is_run { NavSection::Pipelines } else { NavSection::Sessions };
    Ok(user.render_page(section, panels::title(&session), content))
}

fn last_ended_turn(session: &Session) -> u32 {
    session.current_turn.map_or(session.turn_count, |turn| turn - 1)
}

fn no_diff_notice(session: &Session) -> Markup {
    let was_cut_off =
        matches!(session.outcome, Some(TurnOutcome::Interrupted | TurnOutcome::Cancelled));
    let cause = if session.kind == SessionKind::Pipeline && was_cut_off {
        "The run was cut off before it could store its diff, and may have changed files. `cybervisor diff` shows them."
    } else if session.kind == SessionKind::Pipeline {
        "A run stores its diff when it ends, if it has changed a file. `cybervisor diff` shows it at any time."
    } else {
        "The session's folder is not in a Git repository, or no turn has ended yet."
    };
    empty_state("No diff", cause, &[])
}

fn merge_form(user: &BrowserUser, session: &Session) -> Markup {
    html! {
        form.search #merge method="post" action={ "/sessions/" (session.id) "/changes" }
            data-confirm={ "Commit all that is in the worktree, and merge it into the branch that is checked out in " (session.settings.folder) "?" }
        {
            (user.csrf_field())
            input name="message" value=(session.title) aria-label="The commit's message";
            button { "Merge" }
        }
    }
}

/// Renders the button that merges a run's branch, if it has one with work and has stopped.
fn run_merge_form(user: &BrowserUser, session: &Session) -> Markup {
    let Some(run) = session.run_handle() else { return html! {} };
    let has_work = run.has_changes && !run.is_undone && !session.status.is_busy();
    let Some(branch) = run.branch.as_ref().filter(|_| has_work) else { return html! {} };
    let has_succeeded = session.outcome == Some(TurnOutcome::Completed);
    let warning = if has_succeeded { "" } else { "This run has not succeeded. " };
    let question = format!(
        "{warning}Merge {} into the branch that is checked out in {}?",
        branch.name, run.folder
    );
    let path = format!("/sessions/{}/changes", session.id);
    let seen_turns = session.turn_count.to_string();
    user.action_form(&path, &[("seen_turns", &seen_turns)], &question, html! { button { "Merge" } })
}

fn merge_result_card(
    user: &BrowserUser,
    session: &Session,
    outcome: &MergeOutcome,
) -> Result<Markup> {
    let MergeOutcome::Conflict { into, .. } = outcome else {
        return Ok(html! { p.card.reveal role="status" { (outcome.describe()) } });
    };
    if let Some(branch) = session.run_handle().and_then(|run| run.branch.as_ref()) {
        let hint = format!("start a session in that folder, and ask it to merge `{}`", branch.name);
        return Ok(error_alert(Some(&Error::conflict(outcome.describe()).hint(hint))));
    }
    let prompt = MergeOutcome::resolution_prompt(into);
    let fields = [("do", "send"), ("idempotency_key", &sys::new_id()?), ("prompt", &prompt)];
    let button = html! { button { "Ask the agent to resolve it" } };
    Ok(html! {
        div.card.stack {
            (error_alert(Some(&Error::conflict(outcome.describe()))))
            (user.action_form(&format!("/sessions/{}", session.id), &fields, "", button))
        }
    })
}

/// Renders every file: the small ones in full, and the others as links.
fn render_files(user: &BrowserUser, session: &Session, files: &[FileDiff]) -> Result<Markup> {
    let mut lines_left = MAX_INLINE_LINES;
    let mut blocks = Vec::new();
    for file in files {
        if file.lines.len() <= lines_left.min(MAX_INLINE_FILE_LINES) {
            lines_left -= file.lines.len();
            blocks.push(render_file(user, session, file, None)?);
        } else {
            blocks
                .push(html! { a.diff href=(file_url(file)) { (diff::file_summary(file)) "Show" } });
        }
    }
    Ok(html! { @for block in blocks { (block) } })
}

fn file_url(file: &FileDiff) -> String {
    url_with_query("changes", &[("file", &file.path)])
}

/// Renders a file's lines, with the form for a comment below the one at `commented_index`.
fn render_file(
    user: &BrowserUser,
    session: &Session,
    file: &FileDiff,
    commented_index: Option<usize>,
) -> Result<Markup> {
    let url = file_url(file);
    let lines: Vec<_> = file.numbered_lines().enumerate().collect();
    let render_lines = |lines: &[(usize, (Option<usize>, &str))]| {
        html! {
            pre {
                @for (index, (number, line)) in lines {
                    @let href = (session.kind == SessionKind::Worker).then(|| format!("{url}&line={index}"));
                    (diff::line(html! { a.number href=[href] { (number.unwrap_or(0)) } }, line))
                }
            }
        }
    };
    let Some(&(index, (Some(number), line))) = commented_index.and_then(|index| lines.get(index))
    else {
        return Ok(diff::file_block(file, render_lines(&lines)));
    };
    let subject = format!(
        "In {}, at line {number}:\n> {}",
        file.path,
        text::truncate(line, MAX_QUOTED_CHARS)
    );
    let body = html! {
        (render_lines(&lines[..=index]))
        form.stack method="post" action={ "/sessions/" (session.id) } {
            (user.idempotent_form_fields()?)
            (hidden_field("subject", &subject))
            label { "Your comment on this line" textarea name="prompt" rows="3" required autofocus {} }
            div.buttons { button name="do" value="send" { "Send to the agent" } }
        }
        (render_lines(&lines[index + 1..]))
    };
    Ok(diff::file_block(file, body))
}
