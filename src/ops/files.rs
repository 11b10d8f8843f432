//! The files that agents send to their user. Each belongs to a session, and goes with it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;

use super::sessions::txn::SessionTxn;
use super::{Op, OpContext, timestamp_from_micros};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::Event;
use crate::model::{limits, session};
use crate::store::Db;

const COLUMNS: &str = "files.id, files.session, name, size, sent_at FROM files JOIN sessions ON \
                       sessions.id = files.session";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SentFile {
    pub id: String,
    pub session: String,
    pub name: String,
    pub size: u64,
    pub sent_at: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FileContent(#[serde(with = "hex")] pub Vec<u8>);

/// For the session's agent, while its turn runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct SendFile {
    pub id: String,
    pub session: String,
    /// That of the lease, for its holder.
    pub lease_key: Option<String>,
    pub name: String,
    pub content: FileContent,
}

impl Op for SendFile {
    const NAME: &'static str = "files/send";
    const ACCESS: AccessLevel = AccessLevel::Identity;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let Self { id, session, lease_key: key, name, content } = self;
        let mut db = cx.store.write().await?;
        let mut ledger = SessionTxn::open_authorized(&mut db, cx, &session, key.as_deref()).await?;
        if !ledger.turns.is_leased() {
            return Err(Error::conflict("the session's turn is over"));
        }
        let size = content.0.len() as u64;
        let file = SentFile {
            id: id.clone(),
            session,
            name: name.clone(),
            size,
            sent_at: timestamp_from_micros(ledger.now_micros)?,
        };
        if insert(&mut db, &file, content).await? {
            ledger.record_event(&Event::File { id, name, size })?;
        }
        ledger.commit(db, cx.store).await.map(drop)
    }
}

/// The latest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListFiles {
    pub session: Option<String>,
    pub limit: u32,
}

impl Op for ListFiles {
    const NAME: &'static str = "files/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<SentFile>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<SentFile>> {
        self.session.as_deref().map_or(Ok(()), session::validate_id)?;
        let which = if self.session.is_some() { "files.session = $2" } else { "$2 = ''" };
        let sql =
            format!("SELECT {COLUMNS} WHERE owner = $1 AND {which} ORDER BY sent_at DESC LIMIT $3");
        let query = sqlx::query_as(sqlx::AssertSqlSafe(sql))
            .bind(cx.user)
            .bind(self.session.unwrap_or_default());
        let rows: Vec<Row> =
            query.bind(i64::from(self.limit)).fetch_all(cx.store.read_pool()).await?;
        rows.into_iter().map(Row::into_file).collect()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetFile {
    pub id: String,
}

impl Op for GetFile {
    const NAME: &'static str = "files/get";
    const ACCESS: AccessLevel = AccessLevel::Account;
    const HAS_LARGE_RESPONSE: bool = true;
    type Output = (SentFile, FileContent);

    fn max_wait(&self) -> std::time::Duration {
        super::LARGE_RESPONSE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let missing = || {
            Error::not_found("you have no such file").hint("run `cyborgy files list` to see yours")
        };
        session::validate_id(&self.id).map_err(|_| missing())?;
        let sql = format!("SELECT content, {COLUMNS} WHERE owner = $1 AND files.id = $2");
        let query = sqlx::query(sqlx::AssertSqlSafe(sql)).bind(cx.user).bind(&self.id);
        parse_row(&query.fetch_optional(cx.store.read_pool()).await?.ok_or_else(missing)?)
    }
}

pub(super) fn parse_row(row: &sqlx::any::AnyRow) -> Result<(SentFile, FileContent)> {
    Ok((Row::from_row(row)?.into_file()?, FileContent(sqlx::Row::try_get(row, "content")?)))
}

/// Answers whether it is new.
pub(super) async fn insert(
    db: &mut Db,
    file: &SentFile,
    FileContent(content): FileContent,
) -> Result<bool> {
    session::validate_id(&file.id)
        .and(limits::SENT_FILE_BYTES.check(content.len()))
        .and(limits::LABEL_BYTES.check(file.name.len()))?;
    if ["", ".", ".."].contains(&&*file.name) || file.name.contains(['/', '\0']) {
        return Err(Error::invalid("a file's name cannot be a path"));
    }
    let inserted = sqlx::query(
        "INSERT INTO files (id, session, name, size, sent_at, content)
         VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING",
    )
    .bind(&file.id)
    .bind(&file.session)
    .bind(&file.name)
    .bind(content.len() as i64)
    .bind(file.sent_at.as_microsecond())
    .bind(content)
    .execute(db)
    .await?;
    Ok(inserted.rows_affected() > 0)
}

#[derive(FromRow)]
struct Row {
    id: String,
    session: String,
    name: String,
    size: i64,
    sent_at: i64,
}

impl Row {
    fn into_file(self) -> Result<SentFile> {
        let Self { id, session, name, size, sent_at } = self;
        Ok(SentFile {
            id,
            session,
            name,
            size: size as u64,
            sent_at: timestamp_from_micros(sent_at)?,
        })
    }
}
