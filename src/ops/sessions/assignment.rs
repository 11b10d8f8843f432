//! Derives a worker's assignment from a session: the turn that it has to run, and that turn's state.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::approval::Reply;
use crate::model::ids::{SessionId, WorkerId};
use crate::model::session::Session;
use crate::model::turns::TurnQueue;

/// What a worker needs to know about a session that has a running or queued turn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub session: SessionId,
    /// The number of the turn that is running, or that is next to run.
    pub turn: u32,
    /// Whether the lease on the turn has been acquired.
    pub is_claimed: bool,
    /// Whether the user has asked for the turn to be cancelled.
    pub is_stopped: bool,
    /// Whether the turn is waiting for the user to decide on an approval request.
    pub needs_approval: bool,
    /// The user's decisions in this turn, by the id of the approval request. `true` allows it.
    pub decisions: BTreeMap<String, bool>,
    /// What the user has said along with some of those decisions.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replies: BTreeMap<String, Reply>,
}

/// Returns the id of the session's worker, and that worker's assignment for the session.
///
/// Returns `None` if the session has no worker, has no running or queued turn, or has a queue that
/// is paused until the user resumes it.
pub fn current_assignment(session: &Session, turns: &TurnQueue) -> Option<(WorkerId, Assignment)> {
    if turns.paused_count() > 0 {
        return None;
    }
    let turn = turns.current()?;
    let worker_id = session.settings.worker_id()?;
    let assignment = Assignment {
        session: session.id.clone(),
        turn,
        is_claimed: turns.is_leased(),
        is_stopped: turns.is_stopped(),
        needs_approval: !session.approvals.is_empty(),
        decisions: session.decisions.clone(),
        replies: session.replies.clone(),
    };
    Some((worker_id.clone(), assignment))
}
