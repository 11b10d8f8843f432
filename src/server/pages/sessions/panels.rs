//! The parts of a session's page that show its state. The stream sends each again when it changes.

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

/// In lines. The start of a longer one may be off a phone's screen.
const SHORT_REQUEST: usize = 12;
pub const MAX_FILES_SHOWN: u32 = 100;

pub fn title(session: &Session) -> &str {
    if session.title.is_empty() { "Untitled" } else { &session.title }
}

pub fn status_badge(session: &Session) -> Markup {
    let tone = match (session.status, session.known_outcome()) {
        (SessionStatus::Running, _) => Tone::Busy,
        (SessionStatus::Waiting, _) => Tone::Warning,
        (SessionStatus::Ended, Some(TurnOutcome::Completed)) => Tone::Good,
        (SessionStatus::Queued, _)
        | (_, None | Some(TurnOutcome::Completed | TurnOutcome::Cancelled)) => Tone::Plain,
        (_, Some(_)) => Tone::Bad,
    };
    badge(tone, session.status_label())
}

/// The head of both of a session's pages.
pub fn header(session: &Session, shows_changes: bool) -> Markup {
    let current = |is_so: bool| is_so.then_some("page");
    html! {
        div.head {
            div.line {
                a.back href="/" aria-label="Back to the sessions" { "‹" }
                h1.clip.grow title=(title(session)) { bdi { (title(session)) } }
            }
            div.line {
                @if session.kind == SessionKind::Worker {
                    nav.tabs aria-label="This session" {
                        a href={
                            "/sessions/" (session.id)
                        } aria-current=[current(!shows_changes)] { "Conversation" }
                        a href={
                            "/sessions/" (session.id) "/changes"
                        } aria-current=[current(shows_changes)] { "Changes" }
                    }
                }
                (status_bar(session))
            }
        }
    }
}

pub fn status_bar(session: &Session) -> Markup {
    let native = session.conversation.as_ref();
    let fill = native.and_then(|native| {
        Some(
            100.0 * native.context_tokens() as f64
                / session.settings.context_limit.or(native.context_size)?.max(1) as f64,
        )
    });
    html! {
        div #vitals {
            @if let Some(percent) = fill {
                span.fill {
                    (progress_bar("Context used", percent))
                    (format!("{percent:.0}%")) span.wide { "context" }
                }
            }
            @if let Some(cost) = session.cost_usd {
                span.wide title="Cost, as the agents report it" { (dollars(cost)) }
            }
            span role="status" { (status_badge(session)) }
        }
    }
}

/// What waits for the user, or else what the session waits for.
pub fn pending_requests(visitor: &BrowserUser, session: &Session, has_live_worker: bool) -> Markup {
    let worker = session.settings.worker.as_ref().map_or("", |worker| &worker.name);
    html! {
        div #requests.stack {
            @for request in &session.approvals {
                form.card.request id={ "r" (request.id) } method="post" action={
                    "/sessions/" (session.id)
                } data-stay {
                    (visitor.csrf_field())
                    input type="hidden" name="request" value=(request.id);
                    h2 {
                        (agent_title(
                            &session.settings.agent
                        )) " asks to use " bdi { (text::escape_control(&request.tool)) }
                    }
                    @let input = transcript::format_tool_input(&request.input);
                    pre { (input) }
                    div.buttons { button name="do" value="allow" { "Allow" } button.quiet name="do" value="deny" { "Deny" }
                        @if input.lines().count() > SHORT_REQUEST || input.len() > 40 * SHORT_REQUEST {
                            span.muted {
                                "It is " (text::plural(
                                    input.lines().count(),
                                    "line",
                                )) " long. Read it from its top."
                            }
                        }
                    }
                }
            }
            @if let Some(held) = session.describe_held() {
                form.card.request #held method="post" action={ "/sessions/" (session.id) } data-stay {
                    (visitor.csrf_field())
                    h2 { "Run what you had queued?" }
                    p { (text::escape_control(&held)) }
                    div.buttons {
                        button name="do" value="release" { "Run" }
                        button.quiet name="do" value="stop" { "Drop" }
                    }
                }
            }
            @match session.status {
                SessionStatus::Running => p.working { "Working" },
                SessionStatus::Queued if has_live_worker => p.working { "Waiting for " bdi { (worker) } },
                SessionStatus::Queued => p.remark.warning {
                    bdi { (worker) }
                    " is not running. The turn waits for " code {
                        (visitor.cli_command("worker start"))
                    }
                    " there."
                },
                SessionStatus::Waiting | SessionStatus::Idle | SessionStatus::Ended => {}
            }
        }
    }
}

pub fn stop_button(session: &Session) -> Markup {
    html! { button.quiet #stop form="stopping" hidden[!session.status.is_busy()] { "Stop" } }
}

pub fn details(visitor: &BrowserUser, session: &Session) -> Markup {
    let Session { id, settings: plan, .. } = session;
    let (yes_if, text) =
        (|is_so: bool, text: String| is_so.then_some(text), |text: &str| Some(text.to_owned()));
    let facts = [
        ("Agent", text(agent_title(&plan.agent))),
        ("Model", plan.model.model.clone()),
        (
            "Fallback",
            Some(Vec::from_iter(plan.fallbacks.iter().map(|name| agent_title(name))).join(", ")),
        ),
        ("Cybo", plan.cybo.as_ref().map(ToString::to_string)),
        ("Role", plan.role.as_ref().map(ToString::to_string)),
        (
            "Tools",
            yes_if(
                plan.approval_policy == ApprovalPolicy::All,
                "Allowed without asking".to_owned(),
            ),
        ),
        ("Worker", plan.worker.as_ref().map(|worker| worker.name.clone())),
        ("Folder", text(&plan.folder)),
        ("Branch", yes_if(plan.has_worktree, session::branch_name(id))),
        (
            "Context",
            session.conversation.as_ref().map(|native| {
                format!(
                    "{}{} tokens",
                    if native.context_used.is_some() { "" } else { "About " },
                    native.context_tokens()
                )
            }),
        ),
        ("Cost", session.cost_usd.map(dollars)),
        ("Id", text(id)),
    ];
    html! {
        div #facts.stack {
            @if let Some(taken) = &session.pipeline_trace {
                section { h2 { "Route" } (route::render_svg(taken, session.status.is_busy())) }
            }
            section {
                h2 { "Details" }
                dl {
                    @for (name, value) in facts {
                        @if let Some(value) = value.filter(|value| !value.is_empty()) {
                            dt { (name) } dd { bdi { (value) } }
                        }
                    }
                }
            }
            @if session.status.is_busy() {
            } @else if plan.has_worktree {
                p.muted {
                    "To remove it and its worktree: " code {
                        (visitor.cli_command(&format!("sessions remove {id}")))
                    }
                }
            } @else {
                (visitor.action_form(
                    &format!("/sessions/{id}"),
                    &[("do", "remove")],
                    "Delete this session and its files for good?",
                    html! { button.plain.danger { "Delete session" } },
                ))
            }
        }
    }
}

pub fn sent_files(session: &Session, sent: &[SentFile]) -> Markup {
    html! {
        section #files hidden[sent.is_empty() && session.kind == SessionKind::Pipeline] {
            h2 { "Files from AI" }
            @if sent.is_empty() { p.muted { "None yet. Ask the agent to send you one." } }
            ul.files { @for file in sent { (files::render_tile(file)) } }
        }
    }
}

fn dollars(cost: f64) -> String {
    if cost > 0.0 && cost < 0.01 { "<$0.01".to_owned() } else { format!("${cost:.2}") }
}
