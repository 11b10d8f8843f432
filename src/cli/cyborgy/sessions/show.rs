//! Sessions, for people to read.

use crate::cli::Ui;
use crate::cli::console::format_tool_call;
use crate::cli::cyborgy::comma_separated;
use crate::error::Result;
use crate::model::session::{self, ApprovalPolicy, NativeConversation, Session, SessionKind};
use crate::model::text;

pub fn print_table(sessions: &[Session], ui: &Ui) -> Result<()> {
    let rows = sessions.iter().map(|session| {
        [
            session.id.clone(),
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

pub fn print_details(session: &Session, ui: &Ui) -> Result<()> {
    let Session { id, settings: plan, .. } = session;
    let only_if = |is_so: bool, text: String| if is_so { text } else { String::new() };
    let in_worktree = plan.has_worktree && session.work_folder.is_some();
    ui.fields(&[
        ("Session", id.clone()),
        ("Title", session.title.clone()),
        ("Status", session.status_label().to_owned()),
        ("Last turn", session.known_outcome().map(ToString::to_string).unwrap_or_default()),
        ("Agent", plan.agent.clone()),
        ("Model", only_if(plan.model != Default::default(), plan.model.label())),
        ("Fallbacks", comma_separated(&plan.fallbacks)),
        ("Cybo", comma_separated(&plan.cybo)),
        ("Role", comma_separated(&plan.role)),
        (
            "Approvals",
            only_if(plan.approval_policy == ApprovalPolicy::All, "all are allowed".to_owned()),
        ),
        ("Worker", worker_label(session).to_owned()),
        ("Folder", plan.folder.clone()),
        ("Worktree", only_if(in_worktree, comma_separated(&session.work_folder))),
        ("Branch", only_if(in_worktree, session::branch_name(id))),
        ("Turns", session.turn_count.to_string()),
        (
            "Context",
            session
                .conversation
                .as_ref()
                .map(|native| context(native, plan.context_limit))
                .unwrap_or_default(),
        ),
        ("Cost", session.cost_usd.map(|cost| format!("${cost:.2}")).unwrap_or_default()),
        ("Updated", text::format_time(session.updated_at)),
    ])?;
    if let Some(held) = session.describe_held() {
        ui.line(format!(
            "\nWaiting for you: {held}\n  {}",
            ui.rewrite_commands(&super::follow::release_hint(id))
        ))?;
    }
    session.approvals.iter().try_for_each(|request| {
        ui.line(format!("\nWaiting for you: {}", format_tool_call(&request.tool, &request.input)))?;
        ui.line(ui.rewrite_commands(&format!(
            "  Allow it: `cyborgy sessions approve {id} {}`",
            request.id
        )))
    })
}

/// Or else what runs the session.
pub fn worker_label(session: &Session) -> &str {
    match (session.kind, &session.settings.worker) {
        (SessionKind::Worker, place) => place.as_ref().map_or("", |place| &place.name),
        (SessionKind::Launch, _) => "(launch)",
        (SessionKind::Pipeline, _) => "(pipeline)",
    }
}

fn context(native: &NativeConversation, limit: Option<u64>) -> String {
    let about = if native.context_used.is_none() { "about " } else { "" };
    let of = limit.or(native.context_size).map(|size| format!(" of {size}")).unwrap_or_default();
    format!("{about}{}{of} tokens", native.context_tokens())
}
