//! Has a worker do a form's task in a folder, and renders the fields that choose the two.

use maud::{Markup, html};
use serde::Deserialize;

use super::components::{empty_state, select_option};
use super::extractors::{BrowserUser, VerifiedForm};
use crate::error::{Error, Result};
use crate::model::folder_task::FolderTask;
use crate::model::ids::{SessionId, WorkerId};
use crate::model::worker::{FolderArg, Worker};
use crate::ops::sessions::{
    AwaitMaintenance, MaintenanceKind, MaintenanceReport, RequestFolderTask,
};
use crate::ops::workers::ListWorkers;

/// A worker's id and a folder of its machine, with which a link can fill in a form.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Place {
    pub worker: String,
    pub folder: String,
}

impl Place {
    pub fn from_form(form: &VerifiedForm) -> Self {
        Self { worker: form.text("worker"), folder: form.text("folder").trim().to_owned() }
    }

    /// Renders the menu of `workers` and the field for the folder, with this place chosen.
    pub fn fields(&self, workers: &[Worker]) -> Markup {
        html! {
            (worker_field(workers, &self.worker))
            label {
                "Folder"
                input name="folder" value=(self.folder) placeholder="The worker's root"
                    autocapitalize="none" spellcheck="false";
            }
        }
    }

    /// Returns the request to do `task` here, which is the same whenever `form` is sent again.
    pub fn request(&self, form: &VerifiedForm, task: FolderTask) -> Result<RequestFolderTask> {
        let worker: WorkerId =
            self.worker.parse().map_err(|_| Error::invalid("no worker is chosen"))?;
        let path = if self.folder.is_empty() { "." } else { &self.folder };
        let folder = FolderArg { path: path.to_owned(), device_and_cwd: None };
        Ok(RequestFolderTask { id: form.idempotent_id()?, worker, folder, task })
    }

    /// Has the worker do `task` here, and waits for its report.
    pub async fn run(&self, form: &VerifiedForm, task: FolderTask) -> Result<MaintenanceReport> {
        let request = self.request(form, task)?;
        let session = request.id.clone();
        let worker = form.user.call(request).await?;
        let wait = AwaitMaintenance { session, kind: MaintenanceKind::InFolder, worker: worker.id };
        wait.repeat(|op| form.user.call(op)).await?.into_report(&worker.name)
    }

    /// Has the worker do a `task` that starts a session, and returns that session's id.
    pub async fn start_session(&self, form: &VerifiedForm, task: FolderTask) -> Result<SessionId> {
        let report = self.run(form, task).await?;
        report.new_session.ok_or_else(|| Error::conflict(report.notices.join("\n")))
    }
}

pub async fn live_workers(user: &BrowserUser) -> Result<Vec<Worker>> {
    let mut workers = user.call(ListWorkers).await?;
    workers.retain(|worker| worker.is_live);
    Ok(workers)
}

pub fn worker_field(workers: &[Worker], selected_id: &str) -> Markup {
    html! {
        label {
            "Worker"
            select name="worker" {
                @for worker in workers {
                    @let label = format!("{} · {}", worker.info.name, worker.info.root);
                    (select_option(worker.info.id.as_str(), &label, selected_id))
                }
            }
        }
    }
}

/// Renders the notice that no worker is running, with the commands that start one.
pub fn no_worker_notice(user: &BrowserUser) -> Markup {
    if user.own_machine().is_some() {
        let text = "Agents run on your own machines. On the server's, in a project's folder:";
        return empty_state("No worker is running", text, &[user.cli_command("worker start")]);
    }
    let commands = [user.login_command(), user.cli_command("worker start")];
    empty_state(
        "No worker is running",
        "Agents run on your own machines. On one that has them, in a project's folder:",
        &commands,
    )
}
