//! Converts between a session and the columns of its row in the `sessions` table.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx_macros::FromRow;

use crate::error::Result;
use crate::model::budget::Budget;
use crate::model::cybo::ModelChoice;
use crate::model::ids::{LeaseKey, SessionId, WorkerId};
use crate::model::name::Name;
use crate::model::session::{NativeConversation, Session, SessionSettings};
use crate::model::time::{UnixMicros, duration_from_micros};
use crate::model::turns::{LeaseRecord, TurnQueue};
use crate::store::{Columns, SqlValue};

/// The columns that change with nearly every event. A change to them alone does not count as a new
/// revision, so readers are not sent the session again.
pub const COUNTER_COLUMNS: [&str; 6] = [
    "event_count",
    "updated_at",
    "conversation_bytes",
    "lease_written",
    "lease_expires_at",
    "due_at",
];

/// A row of the `sessions` table. `003-session-columns.sql` describes the columns.
#[derive(FromRow)]
pub struct SessionRow {
    id: SessionId,
    kind: String,
    title: String,
    status: String,
    parent: Option<SessionId>,
    created_at: UnixMicros,
    updated_at: UnixMicros,
    revision: i64,
    #[sqlx(flatten)]
    settings: SettingsColumns,
    settings_before_turn: Option<String>,
    workspace: Option<String>,
    work_folder: Option<String>,
    base_commit: Option<String>,
    head_commit: Option<String>,
    sandbox_status: Option<String>,
    standing_approvals: Option<String>,
    event_count: i64,
    outcome: Option<String>,
    cost_usd: Option<f64>,
    token_count: i64,
    pipeline_trace: Option<String>,
    last_prompt_bytes: i64,
    #[sqlx(flatten)]
    conversation: ConversationColumns,
    #[sqlx(flatten)]
    turns: TurnColumns,
}

#[derive(FromRow)]
struct SettingsColumns {
    agent: String,
    provider: Option<String>,
    model: Option<String>,
    worker: Option<String>,
    folder: String,
    role: Option<String>,
    cybo: Option<String>,
    has_worktree: i64,
    approval_policy: String,
    fallbacks: String,
    context_limit: Option<i64>,
    max_cost_usd: Option<f64>,
    max_tokens: Option<i64>,
    sandbox: String,
}

#[derive(FromRow)]
struct ConversationColumns {
    conversation_id: Option<String>,
    conversation_agent: String,
    conversation_worker: Option<WorkerId>,
    conversation_folder: String,
    conversation_bytes: i64,
    conversation_cost_usd: f64,
    context_used: Option<i64>,
    context_size: Option<i64>,
}

#[derive(FromRow)]
struct TurnColumns {
    turns_sent: i64,
    turns_ended: i64,
    turns_stopped: i64,
    turns_withdrawn: i64,
    is_paused: i64,
    lease_key: Option<LeaseKey>,
    lease_length: i64,
    lease_expires_at: Option<UnixMicros>,
    lease_written: i64,
}

impl SessionRow {
    /// Returns the session without its approvals, which are in a table of their own. Returns `None`
    /// if a column has a value that this release cannot read.
    pub fn decode(self) -> Option<(Session, TurnQueue)> {
        let turns = self.turns.decode()?;
        let session = Session {
            id: self.id,
            kind: self.kind.parse().ok()?,
            title: self.title,
            status: self.status.parse().ok()?,
            parent: self.parent,
            settings: self.settings.decode()?,
            created_at: self.created_at.to_timestamp().ok()?,
            updated_at: self.updated_at.to_timestamp().ok()?,
            revision: self.revision.cast_unsigned(),
            turn_count: turns.sent_count(),
            current_turn: turns.current(),
            held_turns: turns.paused_count(),
            outcome: from_json(self.outcome.as_deref())?,
            event_count: self.event_count.try_into().ok()?,
            work_folder: self.work_folder,
            workspace: self.workspace,
            base_commit: self.base_commit,
            head_commit: self.head_commit,
            sandbox_status: self.sandbox_status,
            approvals: Vec::new(),
            decisions: BTreeMap::new(),
            replies: BTreeMap::new(),
            standing_approvals: serde_json::from_str(
                self.standing_approvals.as_deref().unwrap_or("[]"),
            )
            .ok()?,
            conversation: self.conversation.decode(),
            cost_usd: self.cost_usd,
            token_count: self.token_count.cast_unsigned(),
            pipeline_trace: from_json(self.pipeline_trace.as_deref())?,
            settings_before_turn: from_json(self.settings_before_turn.as_deref())?,
            last_prompt_bytes: self.last_prompt_bytes.cast_unsigned(),
        };
        Some((session, turns))
    }
}

impl SettingsColumns {
    fn decode(self) -> Option<SessionSettings> {
        Some(SessionSettings {
            agent: self.agent,
            model: ModelChoice { provider: self.provider, model: self.model },
            worker: from_json(self.worker.as_deref())?,
            folder: self.folder,
            role: self.role.as_deref().map(str::parse).transpose().ok()?,
            cybo: self.cybo.as_deref().map(str::parse).transpose().ok()?,
            has_worktree: self.has_worktree != 0,
            approval_policy: self.approval_policy.parse().ok()?,
            fallbacks: from_json(Some(&self.fallbacks))?,
            context_limit: self.context_limit.map(i64::cast_unsigned),
            sandbox: from_json(Some(&self.sandbox))?,
            budget: Budget {
                max_cost_usd: self.max_cost_usd,
                max_tokens: self.max_tokens.map(i64::cast_unsigned),
            },
        })
    }
}

impl ConversationColumns {
    /// Returns `None` if the session has no conversation yet.
    fn decode(self) -> Option<NativeConversation> {
        Some(NativeConversation {
            id: self.conversation_id?,
            agent: self.conversation_agent,
            worker: self.conversation_worker,
            folder: self.conversation_folder,
            context_used: self.context_used.map(i64::cast_unsigned),
            context_size: self.context_size.map(i64::cast_unsigned),
            bytes: self.conversation_bytes.cast_unsigned(),
            cost_usd: self.conversation_cost_usd,
        })
    }
}

impl TurnColumns {
    fn decode(self) -> Option<TurnQueue> {
        let mut turns = TurnQueue {
            enqueued_count: self.turns_sent.try_into().ok()?,
            ended_count: self.turns_ended.try_into().ok()?,
            stopped_through: self.turns_stopped.try_into().ok()?,
            withdrawn_count: self.turns_withdrawn.try_into().ok()?,
            is_paused: self.is_paused != 0,
            lease: None,
            expired_lease: None,
        };
        if let Some(key) = self.lease_key {
            let lease = Some(LeaseRecord {
                key,
                ttl: duration_from_micros(self.lease_length),
                expires_at: self.lease_expires_at.unwrap_or_default(),
                stored_event_count: self.lease_written.cast_unsigned(),
            });
            // A key with no expiry time belongs to a lease that has already expired.
            match self.lease_expires_at {
                Some(_) => turns.lease = lease,
                None => turns.expired_lease = lease,
            }
        }
        turns.is_consistent().then_some(turns)
    }
}

/// Returns the values of a session's columns, always in the same order. The `id`, the `owner`, the
/// `revision` and `sorted_at` are left to the caller.
pub fn encode(session: &Session, turns: &TurnQueue) -> Result<Columns> {
    let has_approvals = !session.approvals.is_empty() || !session.decisions.is_empty();
    // This column is set only while the session has a running or queued turn.
    let busy_worker = turns.current().and(session.settings.worker_id());
    let mut columns: Columns = vec![
        ("kind", <&str>::from(session.kind).into()),
        ("title", session.title.as_str().into()),
        ("status", <&str>::from(session.status).into()),
        ("parent", session.parent.as_ref().map(SessionId::as_str).into()),
        ("created_at", UnixMicros::from(session.created_at).into()),
        ("updated_at", UnixMicros::from(session.updated_at).into()),
        ("settings_before_turn", to_json(session.settings_before_turn.as_ref())?),
        ("workspace", session.workspace.as_deref().into()),
        ("work_folder", session.work_folder.as_deref().into()),
        ("base_commit", session.base_commit.as_deref().into()),
        ("head_commit", session.head_commit.as_deref().into()),
        ("sandbox_status", session.sandbox_status.as_deref().into()),
        ("event_count", session.event_count.into()),
        ("outcome", to_json(session.outcome.as_ref())?),
        ("cost_usd", SqlValue::Real(session.cost_usd)),
        ("token_count", session.token_count.into()),
        ("pipeline_trace", to_json(session.pipeline_trace.as_ref())?),
        ("last_prompt_bytes", session.last_prompt_bytes.into()),
        ("standing_approvals", to_json(Some(&session.standing_approvals))?),
        ("has_approvals", has_approvals.into()),
        ("busy_worker", busy_worker.map(WorkerId::as_str).into()),
    ];
    columns.extend(encode_settings(&session.settings)?);
    columns.extend(encode_conversation(session.conversation.as_ref()));
    columns.extend(encode_turns(turns));
    Ok(columns)
}

fn encode_settings(settings: &SessionSettings) -> Result<[(&'static str, SqlValue); 15]> {
    Ok([
        ("agent", settings.agent.as_str().into()),
        ("provider", settings.model.provider.as_deref().into()),
        ("model", settings.model.model.as_deref().into()),
        ("worker_id", settings.worker_id().map(WorkerId::as_str).into()),
        ("worker", to_json(settings.worker.as_ref())?),
        ("folder", settings.folder.as_str().into()),
        ("role", settings.role.as_ref().map(Name::as_str).into()),
        ("cybo", settings.cybo.as_ref().map(Name::as_str).into()),
        ("has_worktree", settings.has_worktree.into()),
        ("approval_policy", <&str>::from(settings.approval_policy).into()),
        ("fallbacks", to_json(Some(&settings.fallbacks))?),
        ("context_limit", settings.context_limit.into()),
        ("max_cost_usd", SqlValue::Real(settings.budget.max_cost_usd)),
        ("max_tokens", settings.budget.max_tokens.into()),
        ("sandbox", to_json(Some(&settings.sandbox))?),
    ])
}

fn encode_conversation(conversation: Option<&NativeConversation>) -> [(&'static str, SqlValue); 8] {
    let id = conversation.map(|conversation| conversation.id.as_str());
    let no_conversation = NativeConversation::default();
    let conversation = conversation.unwrap_or(&no_conversation);
    [
        ("conversation_id", id.into()),
        ("conversation_agent", conversation.agent.as_str().into()),
        ("conversation_worker", conversation.worker.as_ref().map(WorkerId::as_str).into()),
        ("conversation_folder", conversation.folder.as_str().into()),
        ("conversation_bytes", conversation.bytes.into()),
        ("conversation_cost_usd", SqlValue::Real(Some(conversation.cost_usd))),
        ("context_used", conversation.context_used.into()),
        ("context_size", conversation.context_size.into()),
    ]
}

fn encode_turns(turns: &TurnQueue) -> [(&'static str, SqlValue); 10] {
    let last_lease = turns.lease.as_ref().or(turns.expired_lease.as_ref());
    [
        ("turns_sent", u64::from(turns.enqueued_count).into()),
        ("turns_ended", u64::from(turns.ended_count).into()),
        ("turns_stopped", u64::from(turns.stopped_through).into()),
        ("turns_withdrawn", u64::from(turns.withdrawn_count).into()),
        ("is_paused", turns.is_paused.into()),
        ("lease_key", last_lease.map(|lease| lease.key.as_str()).into()),
        ("lease_length", last_lease.map_or(Duration::ZERO, |lease| lease.ttl).into()),
        ("lease_expires_at", turns.lease.as_ref().map(|lease| lease.expires_at).into()),
        ("lease_written", last_lease.map_or(0, |lease| lease.stored_event_count).into()),
        ("due_at", turns.next_expiry().into()),
    ]
}

fn to_json(value: Option<&impl Serialize>) -> Result<SqlValue> {
    Ok(SqlValue::Text(value.map(serde_json::to_string).transpose()?))
}

/// Parses a column that holds JSON. SQL's `NULL` is read as JSON's `null`.
fn from_json<T: DeserializeOwned>(json: Option<&str>) -> Option<T> {
    serde_json::from_str(json.unwrap_or("null")).ok()
}
