//! The form that starts a pipeline run on a worker, and its handler.

use axum::extract::Query;
use maud::{Markup, html};

use super::new::{agent_options, model_select, role_field};
use super::{budget, run_options};
use crate::error::Error;
use crate::model::folder_task::{FolderTask, NewRun};
use crate::model::ids::SessionId;
use crate::ops::roles::ListRoles;
use crate::server::pages::PageResult;
use crate::server::pages::components::{checkbox, heading, select_option, text_field};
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
                (run_options::checks_field("The project's own tests"))
                (role_field(&roles))
            }
            (checkbox("worktree", "Work on a branch of its own, and commit there"))
            (more_options())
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
        start_stage: form.non_empty("start_stage"),
        has_worktree: form.is_ticked("worktree"),
        options: run_options::parse(&form)?,
    };
    if run.prompt.trim().is_empty() {
        return Err(Error::invalid("the task is empty").into());
    }
    if run.has_worktree && run.start_stage.is_some() {
        let error = Error::invalid("a run on a branch of its own has to start at the first stage");
        return Err(error.into());
    }
    let task = FolderTask::StartRun(Box::new(run));
    let session = Place::from_form(&form).start_session(&form, task).await?;
    redirect(&format!("/sessions/{session}"))
}

fn more_options() -> Markup {
    html! {
        details {
            summary { "More options" }
            div.pair {
                (budget::fields())
                (text_field("config", "Pipeline file", "cybervisor.yaml"))
                (text_field("start_stage", "Start at this stage", ""))
                (run_options::rare_fields())
            }
        }
    }
}
