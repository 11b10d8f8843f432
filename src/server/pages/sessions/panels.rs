//! The panels of a session's page, which show the session's state.
//!
//! The live stream resends each panel that changes, and `app.js` replaces the element with that id.

use maud::{Markup, html};

use super::new::agent_title;
use super::{route, transcript};
use crate::model::event::TurnOutcome;
use crate::model::session::{self, ApprovalPolicy, Session, SessionKind, SessionStatus};
use crate::model::text;
use crate::ops::files::SentFile;
use crate::server::pages::components::{Tone, badge, progress_bar};
use crate::server::pages::extractors::BrowserUser;
use crate::server::pages::files;

/// The most lines that a tool's input can have and still count as short. The start of a longer
/// input may be off a phone's screen, so its approval request says to read it from the top.
const MAX_SHORT_INPUT_LINES: usize = 12;
/// The same limit in bytes, for input whose lines wrap. It allows 40 bytes for each line.
const MAX_SHORT_INPUT_BYTES: usize = 40 * MAX_SHORT_INPUT_LINES;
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
        (_, Some(_)) => Tone::Bad,
    };
    badge(tone, session.status_label())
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
                @if session.kind == SessionKind::Worker {
                    nav.tabs aria-label="This session" {
                        (tab("", "Conversation", !is_changes_page))
                        (tab("/changes", "Changes", is_changes_page))
                    }
                }
                (status_bar(session))
            }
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
            @for request in &session.approvals {
                @let input = transcript::format_tool_input(&request.input);
                form.card.request id={ "r" (request.id) } method="post" action=(page_path)
                    data-stay
                {
                    (user.csrf_field())
                    input type="hidden" name="request" value=(request.id);
                    h2 {
                        (agent_title(&session.settings.agent)) " asks to use "
                        bdi { (text::escape_control(&request.tool)) }
                    }
                    pre { (input) }
                    div.buttons {
                        button name="do" value="allow" { "Allow" }
                        button.quiet name="do" value="deny" { "Deny" }
                        (long_input_warning(&input))
                    }
                }
            }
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
        }
    }
}

/// Renders a warning if the start of a tool's input may be off the screen, and otherwise nothing.
fn long_input_warning(input: &str) -> Markup {
    let line_count = input.lines().count();
    html! {
        @if line_count > MAX_SHORT_INPUT_LINES || input.len() > MAX_SHORT_INPUT_BYTES {
            span.muted {
                "The input is " (text::plural(line_count, "line")) " long. Read it from its top."
            }
        }
    }
}

/// Renders a line that says that the session is working, or that it is waiting for its worker.
fn activity_notice(user: &BrowserUser, session: &Session, has_live_worker: bool) -> Markup {
    let worker_name = session.settings.worker.as_ref().map_or("", |worker| &worker.name);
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
            @if !is_busy { (delete_control(user, session)) }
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

/// Renders the Delete button. For a session with a worktree, renders instead the command that
/// removes both the session and the worktree.
fn delete_control(user: &BrowserUser, session: &Session) -> Markup {
    let id = &session.id;
    if session.settings.has_worktree {
        return html! {
            p.muted {
                "To remove it and its worktree: "
                code { (user.cli_command(&format!("sessions remove {id}"))) }
            }
        };
    }
    user.action_form(
        &format!("/sessions/{id}"),
        &[("do", "remove")],
        "Delete this session and its files for good?",
        html! { button.plain.danger { "Delete session" } },
    )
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
