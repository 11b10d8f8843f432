//! Implements `cyborgy sessions diff` and `merge`.

use serde_json::json;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::BackendClient;
use crate::error::{Error, Result};
use crate::model::diff::{self, FileDiff};
use crate::model::session::Session;
use crate::ops::sessions::{
    GetDiff, MaintenanceKind, MergeOutcome, MergeWorktree, SendTurn, TurnOverrides,
};
use crate::sys;

pub async fn print_diff(
    session: &Session,
    is_stat: bool,
    format: OutputFormat,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let Some((patch, _)) = client.call(GetDiff { session: session.id.clone() }).await? else {
        return Err(Error::not_found("the session has no diff")
            .hint("it gets one when a turn has ended in a Git repository"));
    };
    let parts = diff::split_by_file(&patch);
    let files: Vec<_> = parts.iter().copied().map(FileDiff::parse).collect();
    let report = files.iter().zip(parts).map(|(file, text)| {
        let patch = (!is_stat).then_some(text);
        json!({"name": file.path, "added": file.added_count, "removed": file.removed_count, "patch": patch})
    });
    ui.show(format, &Vec::from_iter(report), |_| {
        if !is_stat && !files.is_empty() {
            return ui.stream(&patch);
        }
        let rows = files.iter().map(|file| {
            [
                format!("+{}", file.added_count),
                format!("-{}", file.removed_count),
                file.path.clone(),
            ]
        });
        ui.table(["ADDED", "REMOVED", "FILE"], rows, "No file was changed.")
    })
}

/// Merges the session's worktree. Fails on a conflict, also if the agent is then asked to resolve it.
pub async fn merge(
    session: &Session,
    message: Option<String>,
    should_resolve: bool,
    format: OutputFormat,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let id = &session.id;
    client.call(MergeWorktree { session: id.clone(), message, reviewed_turns: None }).await?;
    let state = super::wait_for_maintenance(session, MaintenanceKind::Merge, client).await?;
    let outcome = state.into_report(session.settings.worker_name())?.into_merge_outcome()?;
    ui.json_if_requested(format, &outcome)?;
    let MergeOutcome::Conflict { into, .. } = &outcome else {
        ui.status(outcome.describe());
        return Ok(());
    };

    let error = Error::conflict(outcome.describe());
    if !should_resolve {
        return Err(error.hint(format!(
            "to hand it to the agent, run `cyborgy sessions merge {id} --resolve`"
        )));
    }
    let send = SendTurn {
        session: id.clone(),
        id: sys::new_id()?.parse()?,
        prompt: MergeOutcome::resolution_prompt(into),
        masked_prompt: None,
        overrides: TurnOverrides::default(),
    };
    client.call(send).await?;
    Err(error.hint(format!(
        "the agent is resolving that now; follow it with `cyborgy sessions attach {id}`, and then \
         merge again"
    )))
}
