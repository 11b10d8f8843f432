//! The form that starts a pipeline run on a worker, and its handler.

use axum::extract::Query;
use maud::{Markup, html};

use super::budget;
use super::new::{
    agent_options, fallback_field, model_select, parse_sandbox, role_field, sandbox_fields,
};
use crate::error::Error;
use crate::model::folder_task::{FolderTask, NewRun};
use crate::model::ids::SessionId;
use crate::model::worker::Worker;
use crate::ops::roles::ListRoles;
use crate::server::pages::PageResult;
use crate::server::pages::components::{checkbox, heading, select_option};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, redirect};
use crate::server::pages::folder_task::{Place, live_workers, no_worker_notice};
use crate::server::pages::layout::NavSection;

/// Renders the form that starts a run, or a notice if no worker is live.
pub async fn new_run_form(user: BrowserUser, Query(place): Query<Place>) -> PageResult<Markup> {
    let workers = live_workers(&user).await?;
    let roles = user.call(ListRoles).await?;
    let form = html! {
        form.card.stack method="post" {
            (user.idempotent_form_fields()?)
            label {
                "Task"
                textarea name="prompt" rows="5" required autofocus
                    placeholder="What should be built?" {}
            }
            div.pair {
                (place.fields(&workers))
                label {
                    "Agent"
                    select name="agent" {
                        (select_option("", "The pipeline's", ""))
                        (agent_options(&workers, ""))
                    }
                }
                label { "Model" (model_select(&workers)) }
                label {
                    "Commands that have to pass, one on each line"
                    textarea name="checks" rows="2" placeholder="The project's own tests"
                        autocapitalize="none" spellcheck="false" {}
                }
                (role_field(&roles))
            }
            (checkbox("worktree", "Work on a branch of its own, and commit there"))
            (more_options(&workers))
            div.buttons.pinned { button { "Start run" } }
        }
    };
    let content = html! {
        (heading("New run", "Agents take the task through a pipeline, unattended and in a sandbox.", html! {}))
        @if workers.is_empty() {
            div #fresh { (no_worker_notice(&user)) }
        } @else {
            (form)
        }
    };
    Ok(user.render_page(NavSection::Pipelines, "New run", content))
}

/// Has the chosen worker start the run, and redirects to the run's page.
pub async fn start_run(form: VerifiedForm) -> PageResult {
    let run = NewRun {
        // The form has random fields, so its digest cannot be guessed.
        session_key: form.idempotent_id::<SessionId>()?.into(),
        prompt: form.text("prompt"),
        config: form.non_empty("config"),
        agent: form.non_empty("agent"),
        model: form.non_empty("model"),
        role: form.parsed("role")?,
        fallback: form.non_empty("fallback"),
        checks: form.lines("checks"),
        skips_checks: form.is_ticked("no_check"),
        has_worktree: form.is_ticked("worktree"),
        waits_for_reset: form.is_ticked("wait_for_reset"),
        budget: budget::parse(&form)?,
        sandbox: parse_sandbox(&form),
    };
    run.sandbox.validate()?;
    if run.skips_checks && !run.checks.is_empty() {
        let error = Error::invalid("the form both names checks and asks for none");
        return Err(error.hint("remove the commands, or untick the box").into());
    }
    let report = Place::from_form(&form).run(&form, FolderTask::StartRun(Box::new(run))).await?;
    let Some(session) = report.new_session else {
        return Err(Error::conflict(report.notices.join("\n")).into());
    };
    redirect(&format!("/sessions/{session}"))
}

fn more_options(workers: &[Worker]) -> Markup {
    html! {
        details {
            summary { "More options" }
            div.pair {
                (fallback_field(workers))
                label {
                    "Pipeline file"
                    input name="config" placeholder="cybervisor.yaml" autocapitalize="none"
                        spellcheck="false";
                }
                (budget::fields())
                (checkbox("wait_for_reset", "At a usage limit, wait until it resets"))
                (checkbox("no_check", "Run no checks, and take the agent's word"))
                (sandbox_fields())
            }
        }
    }
}
