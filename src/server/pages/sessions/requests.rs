//! Renders an agent's requests as cards, and reads the user's decision from their forms.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::diff;
use super::new::agent_title;
use crate::error::Result;
use crate::model::approval::{Decision, PendingApproval, Question, Reply, Request, RequestView};
use crate::model::session::Session;
use crate::model::text::{self, escape_control};
use crate::ops::sessions::{DecideApproval, GetSession};
use crate::server::pages::components::{hidden_field, render_inline_code};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, ok_if_gone};
use crate::server::pages::markdown::{self, LineBreaks};

/// The most lines that a request can have and still count as short. The start of a longer one may be
/// off a phone's screen, so its card says to read it from the top.
const MAX_SHORT_LINES: usize = 12;
/// The same limit in bytes, for a request whose lines wrap. It allows 40 bytes for each line.
const MAX_SHORT_BYTES: usize = 40 * MAX_SHORT_LINES;

pub fn card(user: &BrowserUser, session: &Session, request: &PendingApproval) -> Markup {
    let view = request.view();
    let standing = request.standing_approval();
    let (allow_label, deny_label) = match view.request {
        Request::Questions(_) => ("Answer", "Skip"),
        Request::Plan(_) => ("Accept the plan", "Keep planning"),
        Request::Command { .. } | Request::Edit(_) | Request::Tool => ("Allow", "Deny"),
    };
    let page_path = format!("/sessions/{}", session.id);
    let common_fields = html! { (user.csrf_field()) (hidden_field("request", &request.id)) };
    html! {
        div.card.request id={ "r" (request.id) } {
            h2 { (agent_title(&session.settings.agent)) " " bdi { (escape_control(&view.headline())) } }
            form.stack method="post" action=(page_path) data-stay {
                (common_fields)
                (render_view(&view))
                div.buttons {
                    button name="do" value="allow" { (allow_label) }
                    @if standing.is_some() { button.quiet name="do" value="always" { "Always allow" } }
                }
            }
            // The reason has a form of its own, so that Enter in it cannot allow the request.
            form.search method="post" action=(page_path) data-stay {
                (common_fields)
                input name="reason" autocomplete="off" aria-label="Why not, or what to do instead"
                    placeholder="Why not? (optional)";
                button.quiet name="do" value="deny" { (deny_label) }
            }
            @if let Some(standing) = standing {
                p.muted { "“Always” covers " (render_inline_code(&escape_control(&standing.name))) " in this session." }
            }
        }
    }
}

fn render_view(view: &RequestView) -> Markup {
    let full_text = view.to_text();
    let line_count = full_text.lines().count();
    let is_long = line_count > MAX_SHORT_LINES || full_text.len() > MAX_SHORT_BYTES;
    html! {
        @match &view.request {
            Request::Command { command, folder } => {
                pre { (escape_control(command)) }
                @if let Some(folder) = folder { p.muted { "In " code { (escape_control(folder)) } } }
            }
            Request::Edit(files) => @for file in files {
                (diff::file_block(file, html! { pre { @for line in &file.lines { (diff::line(html! {}, line)) } } }))
            },
            Request::Questions(questions) => @for (index, question) in questions.iter().enumerate() {
                (render_question(index, question))
            },
            Request::Plan(plan) => (markdown::render(plan, LineBreaks::Reflowed)),
            Request::Tool => {}
        }
        @for reason in &view.reasons { p.muted { (escape_control(reason)) } }
        @if !view.other_fields.is_empty() { pre { (escape_control(&view.format_other_fields())) } }
        @if is_long && !matches!(view.request, Request::Questions(_)) {
            p.muted { "This is " (text::plural(line_count, "line")) " long. Read it from its top." }
        }
    }
}

fn render_question(index: usize, question: &Question) -> Markup {
    let name = answer_field_name(index);
    html! {
        fieldset.stack {
            legend.title { (question.text) }
            @for option in &question.options {
                label.check {
                    input type=(if question.allows_several { "checkbox" } else { "radio" })
                        name=(name) value=(option.label);
                    span { (option.label) " " span.muted { (option.description) } }
                }
            }
            input name=(name) autocomplete="off" aria-label="Your own answer" placeholder="Your own answer";
        }
    }
}

fn answer_field_name(question_index: usize) -> String {
    format!("answer{question_index}")
}

/// Makes the decision that a card's form carries.
pub async fn decide(session_id: String, form: &VerifiedForm) -> Result<()> {
    let session = form.user.call(GetSession { id: session_id }).await?;
    let request = form.text("request");
    let pending = session.approvals.iter().find(|pending| pending.id == request);
    let mut answers = BTreeMap::new();
    if let Some(Request::Questions(questions)) = pending.map(|pending| pending.view().request) {
        for (index, question) in questions.into_iter().enumerate() {
            let name = answer_field_name(index);
            let parts: Vec<_> =
                form.values(&name).map(str::trim).filter(|part| !part.is_empty()).collect();
            // The user's own answer comes last, and replaces a single choice.
            let first_kept =
                if question.allows_several { 0 } else { parts.len().saturating_sub(1) };
            if !parts.is_empty() {
                answers.insert(question.text, parts[first_kept..].join(", "));
            }
        }
    }
    let action = form.text("do");
    let reply = Reply { reason: form.non_empty("reason"), answers };
    let decision = Decision { is_allowed: action != "deny", reply };
    let decide =
        DecideApproval { session: session.id, request, decision, is_always: action == "always" };
    // After a double tap, the request may be gone. The transcript shows what was decided.
    ok_if_gone(form.user.call(decide).await)
}
