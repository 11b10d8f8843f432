//! The operations with which a user decides on an agent's requests.

use serde::{Deserialize, Serialize};

use super::control::open_worker_session;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::approval::{Decision, PendingApproval, Reply, Request};
use crate::model::event::Event;
use crate::model::ids::SessionId;
use crate::model::limits;
use crate::model::mask::Secrets;
use crate::ops::{Op, OpContext};

/// Allows or denies an agent's approval request.
///
/// Returns `true` if this call made the decision, and `false` if the same decision was made before.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DecideApproval {
    pub session: SessionId,
    /// The id of the approval request.
    pub request: String,
    #[serde(flatten)]
    pub decision: Decision,
    /// Whether to allow such requests for the rest of the session.
    #[serde(default)]
    pub is_always: bool,
}

impl Op for DecideApproval {
    const NAME: &'static str = "sessions/decide";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = bool;

    async fn run(self, cx: &OpContext<'_>) -> Result<bool> {
        let Self { session, request: id, decision, is_always } = self;
        let Decision { is_allowed, mut reply } = decision;
        limits::REPLY_BYTES.check(serde_json::to_string(&reply)?.len())?;
        reply.texts_mut().for_each(|text| Secrets::default().mask(text));
        let mut db = cx.store.write().await?;
        let mut txn = open_worker_session(&mut db, cx, &session).await?;
        if let Some(&was_allowed) = txn.session.decisions.get(&id) {
            if was_allowed == is_allowed {
                return Ok(false);
            }
            let verb = if was_allowed { "allowed" } else { "denied" };
            return Err(Error::conflict(format!("this request was {verb} already")));
        }

        let request = txn.session.approvals.iter().find(|approval| approval.id == id);
        let Some(request) = request.filter(|_| !txn.turns.is_stopped()).cloned() else {
            let message =
                "no such request is pending: it expired with its turn, or the id is wrong";
            let hint = format!("run `cyborgy sessions show {session}` to see the pending requests");
            return Err(Error::not_found(message).hint(hint));
        };
        if is_allowed {
            ensure_answered(&request, &reply)?;
        }
        let mut always = None;
        if is_always && is_allowed {
            let standing = txn.session.standing_approval_for(&request).ok_or_else(|| {
                Error::invalid("a question or a plan needs your answer each time")
            })?;
            limits::STANDING_APPROVALS.check(txn.session.standing_approvals.len() + 1)?;
            always = Some(standing.name.clone());
            txn.session.standing_approvals.push(standing);
        }
        txn.record_event(&Event::Decision { id, is_allowed, reply, always })?;
        txn.apply_standing_approvals()?;
        txn.commit(db, cx.store).await?;
        Ok(true)
    }
}

fn ensure_answered(request: &PendingApproval, reply: &Reply) -> Result<()> {
    let Request::Questions(questions) = request.view().request else { return Ok(()) };
    match questions.iter().find(|question| !reply.answers.contains_key(&question.text)) {
        Some(question) => Err(Error::invalid(format!("this has no answer yet: {}", question.text))),
        None => Ok(()),
    }
}

/// Takes back all that the user has allowed for the rest of a session.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClearStandingApprovals {
    pub session: SessionId,
}

impl Op for ClearStandingApprovals {
    const NAME: &'static str = "sessions/clear-approvals";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        let mut txn = open_worker_session(&mut db, cx, &self.session).await?;
        txn.session.standing_approvals.clear();
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}
