//! Implements `cyborgy sessions approve` and `deny`.

use clap::Args;

use super::{RETRY_TIMEOUT, SessionIdArgs};
use crate::cli::ui::Ui;
use crate::client::BackendClient;
use crate::error::{Error, Result};
use crate::model::approval::{Decision, PendingApproval, Reply, Request};
use crate::model::ids::{self, SessionId};
use crate::model::session::Session;
use crate::model::text;
use crate::ops::sessions::DecideApproval;

/// The length at which a request is cut where it is only confirmed.
const MAX_SUMMARY_CHARS: usize = 120;

#[derive(Debug, Args)]
pub struct RequestArgs {
    #[command(flatten)]
    session: SessionIdArgs,
    /// The request's id [default: the only one that waits]
    request: Option<String>,
}

/// The request that the user means.
struct Chosen {
    session: SessionId,
    id: String,
    /// The request, unless it has been decided already.
    pending: Option<PendingApproval>,
}

pub async fn approve(
    args: RequestArgs,
    is_always: bool,
    answers: Vec<String>,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let chosen = args.choose(client).await?;
    let questions = match chosen.pending.as_ref().map(|request| request.view().request) {
        Some(Request::Questions(questions)) => questions,
        _ => Vec::new(),
    };
    if chosen.pending.is_some() && answers.len() != questions.len() {
        let message = format!("the agent has asked {}", text::plural(questions.len(), "question"));
        return Err(Error::usage(message).hint("give one `--answer` for each question"));
    }
    let answers = questions.into_iter().map(|question| question.text).zip(answers).collect();
    let decision = Decision { is_allowed: true, reply: Reply { reason: None, answers } };
    chosen.decide(decision, is_always, client, ui).await
}

pub async fn deny(
    args: RequestArgs,
    reason: Option<String>,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let reason = reason.filter(|text| !text.trim().is_empty());
    let decision = Decision { is_allowed: false, reply: Reply { reason, ..Reply::default() } };
    let is_always = false;
    args.choose(client).await?.decide(decision, is_always, client, ui).await
}

impl RequestArgs {
    /// Returns the request that is named, or else the only pending one.
    async fn choose(self, client: &BackendClient<'_>) -> Result<Chosen> {
        let Session { id: session, approvals, .. } = self.session.fetch_session(client).await?;
        let hint = format!("run `cyborgy sessions show {session}` to see the pending requests");
        let id = match (self.request, approvals.as_slice()) {
            (Some(typed), _) if approvals.iter().any(|request| request.id == typed) => typed,
            (Some(typed), _) => {
                let pending_ids = approvals.iter().map(|request| request.id.clone());
                let found = pending_ids.filter(|id| ids::is_prefix_of(&typed, &id.to_lowercase()));
                ids::only_match(found.collect(), "requests", String::clone)?.unwrap_or(typed)
            }
            (None, [only_request]) => only_request.id.clone(),
            (None, []) => {
                return Err(Error::not_found("this session has no pending request").hint(hint));
            }
            (None, _) => {
                return Err(Error::usage("several requests are pending, so name one").hint(hint));
            }
        };
        let pending = approvals.into_iter().find(|request| request.id == id);
        Ok(Chosen { session, id, pending })
    }
}

impl Chosen {
    async fn decide(
        self,
        decision: Decision,
        is_always: bool,
        client: &BackendClient<'_>,
        ui: &Ui,
    ) -> Result<()> {
        let verb = if decision.is_allowed { "Allowed" } else { "Denied" };
        let decide =
            DecideApproval { session: self.session, request: self.id, decision, is_always };
        client.call_with_retry(decide, RETRY_TIMEOUT).await?;
        let Some(request) = self.pending else {
            ui.status(format!("{verb} already."));
            return Ok(());
        };
        match request.standing_approval().filter(|_| is_always) {
            Some(standing) => ui.status(format!("Allowed {} for this session.", standing.name)),
            None => {
                let summary = request.view().summary();
                ui.status(format!("{verb} · {}", text::truncate(&summary, MAX_SUMMARY_CHARS)));
            }
        }
        Ok(())
    }
}
