//! Sessions, for people to read.

use crate::cli::Ui;
use crate::cli::console::describe;
use crate::cli::cyborgy::comma_separated;
use crate::error::Result;
use crate::model::session::{self, Approval, Kind, Native, Session};
use crate::model::text;

pub fn table(sessions: &[Session], ui: &Ui) -> Result<()> {
    let rows = sessions.iter().map(|session| {
        [
            session.id.clone(),
            session.state().to_owned(),
            session.plan.agent.clone(),
            worker(session).to_owned(),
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

pub fn one(session: &Session, ui: &Ui) -> Result<()> {
    let Session { id, plan, .. } = session;
    let only_if = |is_so: bool, text: String| if is_so { text } else { String::new() };
    let in_worktree = plan.has_worktree && session.work_folder.is_some();
    ui.fields(&[
        ("Session", id.clone()),
        ("Title", session.title.clone()),
        ("Status", session.state().to_owned()),
        ("Last turn", session.known_outcome().map(ToString::to_string).unwrap_or_default()),
        ("Agent", plan.agent.clone()),
        ("Model", only_if(plan.model != Default::default(), plan.model.label())),
        ("Fallbacks", comma_separated(&plan.fallbacks)),
        ("Cybo", comma_separated(&plan.cybo)),
        ("Role", comma_separated(&plan.role)),
        ("Approvals", only_if(plan.approve == Approval::All, "all are allowed".to_owned())),
        ("Worker", worker(session).to_owned()),
        ("Folder", plan.folder.clone()),
        ("Worktree", only_if(in_worktree, comma_separated(&session.work_folder))),
        ("Branch", only_if(in_worktree, session::branch(id))),
        ("Turns", session.turns.to_string()),
        (
            "Context",
            session
                .conversation
                .as_ref()
                .map(|native| context(native, plan.context_limit))
                .unwrap_or_default(),
        ),
        ("Cost", session.cost_usd.map(|cost| format!("${cost:.2}")).unwrap_or_default()),
        ("Updated", text::time(session.updated_at)),
    ])?;
    if let Some(held) = session.describe_held() {
        ui.line(format!(
            "\nWaiting for you: {held}\n  {}",
            ui.respell(&super::follow::how_to_release(id))
        ))?;
    }
    session.approvals.iter().try_for_each(|request| {
        ui.line(format!("\nWaiting for you: {}", describe(&request.tool, &request.input)))?;
        ui.line(ui.respell(&format!("  Allow it: `cyborgy sessions approve {id} {}`", request.id)))
    })
}

/// Or else what runs the session.
pub fn worker(session: &Session) -> &str {
    match (session.kind, &session.plan.worker) {
        (Kind::Worker, place) => place.as_ref().map_or("", |place| &place.name),
        (Kind::Launch, _) => "(launch)",
        (Kind::Pipeline, _) => "(pipeline)",
    }
}

fn context(native: &Native, limit: Option<u64>) -> String {
    let about = if native.context_used.is_none() { "about " } else { "" };
    let of = limit.or(native.context_size).map(|size| format!(" of {size}")).unwrap_or_default();
    format!("{about}{}{of} tokens", native.tokens())
}
