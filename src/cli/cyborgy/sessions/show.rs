//! Formats sessions as text for `cyborgy sessions list` and `cyborgy sessions show`.

use crate::cli::Ui;
use crate::cli::console::format_request;
use crate::cli::cyborgy::comma_separated;
use crate::error::Result;
use crate::model::cybo::ModelChoice;
use crate::model::ids::SessionId;
use crate::model::session::{self, ApprovalPolicy, NativeConversation, Session, SessionKind};
use crate::model::{budget, text};

/// Prints a table with one row for each session.
pub fn print_table(sessions: &[Session], ui: &Ui) -> Result<()> {
    let rows = sessions.iter().map(|session| {
        [
            session.id.to_string(),
            session.status_label().to_owned(),
            session.settings.agent.clone(),
            worker_label(session).to_owned(),
            session.updated_at.strftime("%F %R").to_string(),
            session.title.clone(),
        ]
    });
    let header = ["ID", "STATUS", "AGENT", "WORKER", "UPDATED (UTC)", "TITLE"];
    ui.table(
        header,
        rows,
        "No sessions. Start one with `cyborgy sessions start --agent AGENT PROMPT`.",
    )
}

/// Prints a session's settings and state, followed by anything that is waiting for the user.
pub fn print_details(session: &Session, ui: &Ui) -> Result<()> {
    print_fields(session, ui)?;

    let id = &session.id;
    if let Some(held_prompts) = session.describe_held() {
        let hint = ui.rewrite_commands(&release_hint(id));
        ui.line(format!("\nWaiting for you: {held_prompts}\n  {hint}"))?;
    }
    for request in &session.approvals {
        let tool_call = format_request(request);
        ui.line(format!("\nWaiting for you: {tool_call}"))?;
        let hint = format!("  Allow it: `cyborgy sessions approve {id} {}`", request.id);
        ui.line(ui.rewrite_commands(&hint))?;
    }
    Ok(())
}

/// Prints a session's settings and state. A field whose value is empty is left out.
fn print_fields(session: &Session, ui: &Ui) -> Result<()> {
    let settings = &session.settings;
    let last_outcome = session.known_outcome().map(ToString::to_string);
    let has_default_model = settings.model == ModelChoice::default();
    let model = if has_default_model { String::new() } else { settings.model.label() };
    let allows_all = settings.approval_policy == ApprovalPolicy::AllowAll;
    let approvals = if allows_all { "all are allowed" } else { "" };
    let (worktree, branch) = match &session.work_folder {
        Some(folder) if settings.has_worktree => {
            (folder.clone(), session::branch_name(&session.id))
        }
        _ => (String::new(), String::new()),
    };
    let context_usage = session
        .conversation
        .as_ref()
        .map(|conversation| format_context_usage(conversation, settings.context_limit));
    let cost = session.cost_usd.map(budget::format_cost);
    let tokens = (session.token_count > 0).then(|| session.token_count.to_string());

    ui.fields(&[
        ("Session", session.id.to_string()),
        ("Title", session.title.clone()),
        ("Started by", session.parent.clone().map(String::from).unwrap_or_default()),
        ("Status", session.status_label().to_owned()),
        ("Last turn", last_outcome.unwrap_or_default()),
        ("Agent", settings.agent.clone()),
        ("Model", model),
        ("Fallbacks", comma_separated(&settings.fallbacks)),
        ("Cybo", settings.cybo.as_ref().map(ToString::to_string).unwrap_or_default()),
        ("Role", settings.role.as_ref().map(ToString::to_string).unwrap_or_default()),
        ("Approvals", approvals.to_owned()),
        ("Sandbox", session.sandbox_status.clone().unwrap_or_default()),
        ("Worker", worker_label(session).to_owned()),
        ("Folder", settings.folder.clone()),
        ("Worktree", worktree),
        ("Branch", branch),
        ("Turns", session.turn_count.to_string()),
        ("Context", context_usage.unwrap_or_default()),
        ("Tokens", tokens.unwrap_or_default()),
        ("Cost", cost.unwrap_or_default()),
        ("Budget", settings.budget.describe()),
        ("Updated", text::format_time(session.updated_at)),
    ])
}

/// Returns the name of the session's worker. For a session that does not run on a worker, returns
/// what runs it instead.
pub fn worker_label(session: &Session) -> &str {
    match session.kind {
        SessionKind::Worker => session.settings.worker.as_ref().map_or("", |info| &info.name),
        SessionKind::Launch => "(launch)",
        SessionKind::Pipeline => "(pipeline)",
    }
}

/// Describes how full the agent's context is, as in `about 1200 of 200000 tokens`. The capacity is
/// the user's `limit` if there is one, and otherwise the size of the agent's context window.
fn format_context_usage(conversation: &NativeConversation, limit: Option<u64>) -> String {
    let is_estimate = conversation.context_used.is_none();
    let qualifier = if is_estimate { "about " } else { "" };
    let used = conversation.context_tokens();
    match limit.or(conversation.context_size) {
        Some(capacity) => format!("{qualifier}{used} of {capacity} tokens"),
        None => format!("{qualifier}{used} tokens"),
    }
}

/// Returns a hint that says how to run ("release") or cancel a session's held prompts. Queued
/// prompts are held when the turn before them does not complete.
pub fn release_hint(session_id: &SessionId) -> String {
    format!(
        "run what is held with `cyborgy sessions release {session_id}`, or drop it with \
         `cyborgy sessions stop {session_id}`"
    )
}
