//! The forms that stop, resume and undo a pipeline run.

use maud::{Markup, html};

use super::new::agent_field;
use super::{budget, run_options};
use crate::error::Result;
use crate::model::event::TurnOutcome;
use crate::model::ids::SessionId;
use crate::model::session::Session;
use crate::ops::sessions::{
    AwaitMaintenance, ControlRun, MaintenanceKind, MaintenanceReport, RunAction,
};
use crate::server::pages::components::{hidden_field, text_area, text_field};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm};

/// Renders the actions that fit the run's state.
pub fn forms(user: &BrowserUser, session: &Session) -> Markup {
    let path = format!("/sessions/{}", session.id);
    if session.status.is_busy() {
        let question = "Stop this run? It can be resumed.";
        return user.action_form(
            &path,
            &[("do", "stop")],
            question,
            html! { button.quiet { "Stop" } },
        );
    }
    let Some(run) = session.run_handle() else { return html! {} };
    let seen_turns = session.turn_count.to_string();
    let undo_label = if run.is_undone { "Bring the changes back" } else { "Undo the changes" };
    let undo_question = match session.outcome {
        _ if run.is_undone => "Put this run's changes back into its files?",
        Some(TurnOutcome::Interrupted | TurnOutcome::Cancelled) => {
            "This run was cut off, so all that has changed in its folder since it began may be taken \
             back, also what you have added. Commits stay. This can be reversed."
        }
        _ => {
            "Put the files that this run has changed back as they were? Later edits to them go too, and \
             commits stay. This can be reversed."
        }
    };
    html! {
        @if run.is_resumable && !run.is_undone {
            form.card.stack #resume method="post" action=(path) {
                (user.csrf_field())
                (hidden_field("seen_turns", &seen_turns))
                label { "Your answer, or advice for the next stages (optional)" (text_area("answer", 2, "")) }
                @if budget::is_spent(session) { div.pair { (budget::fields()) } }
                details {
                    summary { "Change its options" }
                    div.pair {
                        (agent_field("As before", ""))
                        (text_field("model", "Model", "As before"))
                        (text_field("role", "Role", "As before"))
                        (run_options::checks_field("As before"))
                        @if !budget::is_spent(session) { (budget::fields()) }
                        (run_options::rare_fields())
                    }
                }
                div.buttons { button name="do" value="resume" { "Resume" } }
            }
        }
        @if run.has_changes {
            @let fields = [("do", if run.is_undone { "redo" } else { "undo" }), ("seen_turns", &seen_turns)];
            div #undo { (user.action_form(&path, &fields, undo_question, html! { button.quiet { (undo_label) } })) }
        }
    }
}

/// Has a worker on the run's machine resume or undo it, and returns what the user should know.
pub async fn submit(session: SessionId, form: &VerifiedForm) -> Result<Vec<String>> {
    let action = match form.text("do").as_str() {
        action @ ("undo" | "redo") => RunAction::Undo { is_undone: action == "undo" },
        _ => {
            budget::ensure_room(session.as_str(), form).await?;
            let options = Box::new(run_options::parse(form)?);
            RunAction::Resume { answer: form.text("answer"), options }
        }
    };
    Ok(control(session, form, action).await?.notices)
}

/// Has a worker on the run's machine do `action`, and waits for its report.
pub async fn control(
    session: SessionId,
    form: &VerifiedForm,
    action: RunAction,
) -> Result<MaintenanceReport> {
    let seen_turns = form.number("seen_turns")?.unwrap_or(0);
    let user = &form.user;
    let worker = user.call(ControlRun { session: session.clone(), seen_turns, action }).await?;
    let wait = AwaitMaintenance { session, kind: MaintenanceKind::ControlRun, worker: worker.id };
    wait.repeat(|op| user.call(op)).await?.into_report(&worker.name)
}
