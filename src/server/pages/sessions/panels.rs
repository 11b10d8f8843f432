//! The panels of a session's page, which show the session's state.
//!
//! The live stream resends each panel that changes, and `app.js` replaces the element with that id.

use maud::{Markup, html};

use super::new::agent_title;
use super::{budget, requests, route, run_actions};
use crate::model::event::{Event, TurnOutcome};
use crate::model::session::{
    self, ApprovalPolicy, Session, SessionKind, SessionStatus, StoredEvent,
};
use crate::model::text;
use crate::ops::files::SentFile;
use crate::server::pages::components::{
    Tone, badge, hidden_field, progress_bar, project_url, render_inline_code,
};
use crate::server::pages::extractors::BrowserUser;
use crate::server::pages::files;

/// The length to which a queued prompt is shortened.
const MAX_QUEUED_PROMPT_CHARS: usize = 500;
/// The maximum number of sent files that a session's page lists.
pub const MAX_FILES_SHOWN: u32 = 100;

/// Returns the session's title, or a placeholder if it has none.
pub fn title(session: &Session) -> &str {
    if session.title.is_empty() { "Untitled" } else { &session.title }
}

/// Renders the session's status as a coloured badge.
pub fn status_badge(session: &Session) -> Markup {
    let tone = match (session.status, session.known_outcome()) {
        (SessionStatus::Running, _) => Tone::Busy,
        (SessionStatus::Waiting, _) => Tone::Warning,
        (SessionStatus::Queued, _) => Tone::Plain,
        (SessionStatus::Ended, Some(TurnOutcome::Completed)) => Tone::Good,
        (_, None | Some(TurnOutcome::Completed | TurnOutcome::Cancelled)) => Tone::Plain,
        (
            _,
            Some(
                TurnOutcome::Paused { .. }
                | TurnOutcome::Unresolved { .. }
                | TurnOutcome::UsageLimited { .. },
            ),
        ) => Tone::Warning,
        (_, Some(_)) => Tone::Bad,
    };
    html! {
        @if session.run_handle().is_some_and(|run| run.is_undone) { (badge(Tone::Plain, "undone")) " " }
        (badge(tone, session.status_label()))
    }
}

/// Renders the header that a session's Conversation and Changes pages share.
pub fn header(session: &Session, is_changes_page: bool) -> Markup {
    let tab = |path_suffix: &str, label: &str, is_current: bool| {
        html! {
            a href={ "/sessions/" (session.id) (path_suffix) }
                aria-current=[is_current.then_some("page")]
            {
                (label)
            }
        }
    };
    html! {
        div.head {
            div.line {
                a.back href="/" aria-label="Back to the sessions" { "‹" }
                h1.clip.grow title=(title(session)) { bdi { (title(session)) } }
            }
            div.line {
                nav.tabs aria-label="This session" {
                    @let first_label = if session.kind == SessionKind::Pipeline { "Run" } else { "Conversation" };
                    (tab("", first_label, !is_changes_page))
                    @if session.kind != SessionKind::Launch { (tab("/changes", "Changes", is_changes_page)) }
                    a.stacked href={ "/sessions/" (session.id) "#about" } { "Details" }
                }
                (status_bar(session))
            }
            p.remark.warning #offline role="status" hidden { "The connection is lost. Trying again…" }
        }
    }
}

/// Renders the part of the header that changes: the context usage, the cost and the status.
pub fn status_bar(session: &Session) -> Markup {
    html! {
        div #vitals {
            @if let Some(percent) = context_used_percent(session) {
                span.fill {
                    (progress_bar("Context used", percent))
                    (format!("{percent:.0}%"))
                    span.wide { "context" }
                }
            }
            @if let Some(cost) = session.cost_usd {
                span.wide title="Cost, as the agents report it" { (format_dollars(cost)) }
            }
            span role="status" { (status_badge(session)) }
        }
    }
}

/// Returns the context's size as a percentage of the session's context limit, which defaults to the
/// agent's context window. Returns `None` if there is no conversation yet, or if neither is known.
fn context_used_percent(session: &Session) -> Option<f64> {
    let conversation = session.conversation.as_ref()?;
    let limit = session.settings.context_limit.or(conversation.context_size)?;
    Some(100.0 * conversation.context_tokens() as f64 / limit.max(1) as f64)
}

/// Renders what the user has to decide on: approval requests, and queued prompts that are held back
/// until the user confirms them. Also renders the [`activity_notice`].
pub fn pending_requests(user: &BrowserUser, session: &Session, has_live_worker: bool) -> Markup {
    let page_path = format!("/sessions/{}", session.id);
    html! {
        div #requests.stack {
            @for request in &session.approvals { (requests::card(user, session, request)) }
            @if let Some(description) = session.describe_held() {
                form.card.request #held method="post" action=(page_path) data-stay {
                    (user.csrf_field())
                    h2 { "Run what you had queued?" }
                    p { (text::escape_control(&description)) }
                    div.buttons {
                        button name="do" value="release" { "Run" }
                        button.quiet name="do" value="stop" { "Drop" }
                    }
                }
            }
            (activity_notice(user, session, has_live_worker))
            @match session.kind {
                SessionKind::Pipeline => (run_actions::forms(user, session)),
                SessionKind::Worker if budget::is_spent(session) => (raise_budget_form(user, session)),
                SessionKind::Worker | SessionKind::Launch => {}
            }
        }
    }
}

fn raise_budget_form(user: &BrowserUser, session: &Session) -> Markup {
    html! {
        form.card.stack #budget method="post" action={ "/sessions/" (session.id) } data-stay {
            (user.csrf_field())
            (hidden_field("seen_turns", &session.turn_count.to_string()))
            (hidden_field("prompt", "Go on."))
            h2.title { "The budget is spent" }
            div.pair { (budget::fields()) }
            div.buttons { button name="do" value="send" { "Raise it and go on" } }
        }
    }
}

/// Renders the prompts that no agent has been given yet, each with a button that withdraws it.
/// `app.js` hides their turns in the transcript, where they would look delivered.
pub fn queue(
    user: &BrowserUser,
    session: &Session,
    open_prompts: &[StoredEvent],
    has_live_worker: bool,
) -> Markup {
    let is_stalled = session.describe_held().is_some()
        || (session.status == SessionStatus::Queued && !has_live_worker);
    let is_queued = |prompt: &&StoredEvent| is_stalled || Some(prompt.turn) > session.current_turn;
    let prompts: Vec<_> = open_prompts.iter().filter(is_queued).collect();
    let page_path = format!("/sessions/{}", session.id);
    html! {
        div #queue hidden[prompts.is_empty()] data-first-turn=[prompts.first().map(|prompt| prompt.turn)] {
            @for prompt in prompts {
                @if let Event::Prompt { text } = &prompt.event {
                    div id={ "q" (prompt.turn) } {
                        div.prompt.queued { (text::truncate(text, MAX_QUEUED_PROMPT_CHARS)) }
                        form.caption method="post" action=(page_path) data-stay {
                            (user.csrf_field())
                            input type="hidden" name="turn" value=(prompt.turn);
                            "Queued · " button.plain name="do" value="withdraw" { "Withdraw" }
                        }
                    }
                }
            }
        }
    }
}

/// Renders a line that says that the session is working, or that it is waiting for its worker.
fn activity_notice(user: &BrowserUser, session: &Session, has_live_worker: bool) -> Markup {
    let worker_name = session.settings.worker_name();
    html! {
        @match session.status {
            SessionStatus::Running => p.working { "Working" },
            SessionStatus::Queued if has_live_worker => p.working {
                "Waiting for " bdi { (worker_name) }
            },
            SessionStatus::Queued => p.remark.warning {
                bdi { (worker_name) }
                " is not running. The turn waits for "
                code { (user.cli_command("worker start")) }
                " there."
            },
            SessionStatus::Waiting | SessionStatus::Idle | SessionStatus::Ended => {}
        }
    }
}

/// Renders the Stop button, which is hidden unless the session has a turn that has not ended.
pub fn stop_button(session: &Session) -> Markup {
    html! { button.quiet #stop form="stopping" hidden[!session.status.is_busy()] { "Stop" } }
}

/// Renders the side panel: a pipeline's route, the session's details, and a way to delete it.
pub fn details(user: &BrowserUser, session: &Session) -> Markup {
    let is_busy = session.status.is_busy();
    html! {
        div #facts.stack {
            @if let Some(trace) = &session.pipeline_trace {
                section {
                    h2 { "Route" }
                    (route::render_svg(trace, is_busy))
                }
            }
            section {
                h2 { "Details" }
                dl {
                    @for (label, value) in detail_rows(session) {
                        @if let Some(value) = value.filter(|value| !value.is_empty()) {
                            dt { (label) }
                            dd { bdi { (value) } }
                        }
                    }
                }
            }
            @if let Some(id) = &session.workspace { p { a href=(project_url(id)) { "Its project" } } }
            @if !session.standing_approvals.is_empty() { (standing_approvals(user, session)) }
            @if !is_busy { (delete_form(user, session)) }
        }
    }
}

/// Returns the label and value of each of a session's details. A row whose value is missing or
/// empty is not shown.
fn detail_rows(session: &Session) -> [(&'static str, Option<String>); 14] {
    let settings = &session.settings;
    let fallbacks: Vec<&str> = settings.fallbacks.iter().map(|name| agent_title(name)).collect();
    let approves_all = settings.approval_policy == ApprovalPolicy::AllowAll;
    let context = session.conversation.as_ref().map(|conversation| {
        let is_estimate = conversation.context_used.is_none();
        let prefix = if is_estimate { "About " } else { "" };
        format!("{prefix}{} tokens", conversation.context_tokens())
    });
    [
        ("Agent", Some(agent_title(&settings.agent).to_owned())),
        ("Model", settings.model.model.clone()),
        ("Fallback", Some(fallbacks.join(", "))),
        ("Cybo", settings.cybo.as_ref().map(ToString::to_string)),
        ("Role", settings.role.as_ref().map(ToString::to_string)),
        ("Tools", approves_all.then(|| "Allowed without asking".to_owned())),
        ("Sandbox", session.sandbox_status.clone()),
        ("Worker", settings.worker.as_ref().map(|worker| worker.name.clone())),
        ("Folder", Some(settings.folder.clone())),
        ("Branch", settings.has_worktree.then(|| session::branch_name(&session.id))),
        ("Context", context),
        ("Cost", session.cost_usd.map(format_dollars)),
        ("Budget", Some(settings.budget.describe())),
        ("Id", Some(session.id.to_string())),
    ]
}

/// Renders what the user has allowed for the rest of the session, and the button that takes it back.
fn standing_approvals(user: &BrowserUser, session: &Session) -> Markup {
    let button = html! { button.plain { "Ask me again" } };
    html! {
        section {
            h2 { "Always allowed" }
            @for standing in &session.standing_approvals {
                p.sentence { (render_inline_code(&text::escape_control(&standing.name))) }
            }
            (user.action_form(&format!("/sessions/{}", session.id), &[("do", "ask-again")], "", button))
        }
    }
}

/// Renders the form that deletes one session.
fn delete_form(user: &BrowserUser, session: &Session) -> Markup {
    let has_worktree = session.settings.has_worktree;
    let caveat =
        if has_worktree { " Its worktree goes too, if its worker is running." } else { "" };
    html! {
        form.stack method="post" action={ "/sessions/" (session.id) }
            data-confirm={ "Delete this session and its files for good?" (caveat) }
        {
            (user.csrf_field())
            @if has_worktree {
                label.check { input type="checkbox" name="force"; "Even with uncommitted work" }
            }
            div { button.plain.danger name="do" value="remove" { "Delete session" } }
        }
    }
}

/// Renders the list of files that the agent has sent. For a pipeline run, an empty list is hidden.
pub fn sent_files(session: &Session, sent: &[SentFile]) -> Markup {
    html! {
        section #files hidden[sent.is_empty() && session.kind == SessionKind::Pipeline] {
            h2 { "Files from AI" }
            @if sent.is_empty() {
                p.muted { "None yet. Ask the agent to send you one." }
            }
            ul.files {
                @for file in sent { (files::render_tile(file)) }
            }
        }
    }
}

fn format_dollars(cost: f64) -> String {
    let is_fraction_of_a_cent = cost > 0.0 && cost < 0.01;
    if is_fraction_of_a_cent { "<$0.01".to_owned() } else { format!("${cost:.2}") }
}
