//! Removes sessions, with their worktrees, for the forms on a session's page and on the list.

use super::panels;
use crate::error::{Error, Result};
use crate::history;
use crate::model::session::Session;
use crate::model::text;
use crate::ops::sessions::{
    AwaitMaintenance, GetSession, MaintenanceKind, MaintenanceState, RemoveSession, RemoveWorktree,
};
use crate::server::pages::PageResult;
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};

/// Removes each session that is ticked in the list. One that cannot be removed does not stop the rest.
pub async fn remove_selected(form: VerifiedForm) -> PageResult {
    let mut causes = Vec::new();
    for id in form.values("session") {
        let force = false;
        causes.extend(remove(&form.user, id, force).await.err().map(|error| error.message));
    }
    if causes.is_empty() {
        return redirect("/");
    }
    let summary = format!("{} could not be deleted", text::plural(causes.len(), "session"));
    Err(causes.into_iter().fold(Error::conflict(summary), Error::hint).into())
}

/// Removes a session. With `force`, its worktree's uncommitted work does not prevent that.
pub async fn remove(user: &BrowserUser, id: &str, force: bool) -> Result<()> {
    let removal = async {
        let session = user.call(GetSession { id: id.to_owned() }).await?;
        let context = format!("“{}” is kept", panels::title(&session));
        remove_from_worker_and_store(user, &session, force)
            .await
            .map_err(|error| error.with_context(context))
    };
    ok_if_gone(removal.await)
}

async fn remove_from_worker_and_store(
    user: &BrowserUser,
    session: &Session,
    force: bool,
) -> Result<()> {
    if session.settings.has_worktree && session.turn_count > 0 {
        user.call(RemoveWorktree { session: session.id.clone(), force }).await?;
        let kind = MaintenanceKind::RemoveWorktree;
        let state = AwaitMaintenance::until_settled(session, kind, |op| user.call(op)).await?;
        if !(force && matches!(state, MaintenanceState::WorkerOffline)) {
            let hint = "to delete it anyway, tick “Even with uncommitted work”";
            state
                .into_report(session.settings.worker_name())
                .map_err(|error| error.replace_hint(hint))?;
        }
    }
    user.call(RemoveSession { session: session.id.to_string() }).await?;
    if let Some(app) = user.own_machine() {
        history::remove_session(app, session.id.as_str()).await?;
    }
    Ok(())
}
