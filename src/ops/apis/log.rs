//! The record of calls, refused ones too. It holds no inputs and no answers, which may be private.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{ApiResponse, CallApi};
use crate::error::{ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::ops::{Op, OpContext};
use crate::sys;

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(90 * 24);

#[derive(Debug, Serialize, Deserialize)]
pub struct ApiCallRecord {
    pub id: String,
    pub called_at: Timestamp,
    pub user: String,
    pub workspace: String,
    pub role: Option<Name>,
    pub agent: Option<String>,
    pub session: Option<String>,
    pub api: Name,
    pub operation: String,
    /// The API's status, or `refused`, `invalid`, `failed` or `unfinished`.
    pub result: String,
}

/// The latest first: the user's own, or for an owner everyone's.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListApiCalls {
    pub limit: u32,
}

impl Op for ListApiCalls {
    const NAME: &'static str = "apis/log";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<ApiCallRecord>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<ApiCallRecord>> {
        let query = sqlx::query_scalar(
            "SELECT record FROM api_calls WHERE $1 IN ('', owner) ORDER BY called_at DESC LIMIT $2",
        );
        let whose = if cx.principal.is_owner { "" } else { cx.user };
        let rows: Vec<String> =
            query.bind(whose).bind(i64::from(self.limit)).fetch_all(cx.store.read_pool()).await?;
        rows.iter().map(|row| Ok(serde_json::from_str(row)?)).collect()
    }
}

impl ApiCallRecord {
    pub(super) fn begin(cx: &OpContext<'_>, call: &CallApi, role: Option<Name>) -> Result<Self> {
        Ok(Self {
            id: sys::new_id()?,
            called_at: Timestamp::now(),
            user: cx.user.to_owned(),
            workspace: cx.workspace().to_owned(),
            role,
            agent: cx.caller.agent.clone(),
            session: cx.principal.grant.session.clone(),
            api: call.api.clone(),
            operation: call.operation.clone(),
            result: "unfinished".to_owned(),
        })
    }

    pub(super) fn set_result(&mut self, answer: &Result<ApiResponse>) {
        self.result = match answer.as_ref().map_err(|error| error.kind) {
            Ok(answer) => answer.status.to_string(),
            Err(ErrorKind::Forbidden) => "refused".to_owned(),
            Err(ErrorKind::Invalid | ErrorKind::NotFound) => "invalid".to_owned(),
            Err(_) => "failed".to_owned(),
        };
    }
}

pub async fn save(cx: &OpContext<'_>, call: &ApiCallRecord) -> Result<()> {
    let (mut db, time) = (cx.store.write().await?, call.called_at.as_microsecond());
    sqlx::query("DELETE FROM api_calls WHERE called_at < $1")
        .bind(time - KEPT_FOR.as_micros() as i64)
        .execute(&mut *db)
        .await?;
    let insert = "INSERT INTO api_calls (id, owner, called_at, record) VALUES ($1, $2, $3, $4)
                  ON CONFLICT (id) DO UPDATE SET record = $4";
    sqlx::query(insert)
        .bind(&call.id)
        .bind(cx.user)
        .bind(time)
        .bind(serde_json::to_string(call)?)
        .execute(&mut *db)
        .await?;
    Ok(db.commit().await?)
}
