//! The files that agents send to their user. Each belongs to a session, and goes with it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;

use super::sessions::ledger::Ledger;
use super::{Context, Op, timestamp};
use crate::error::{Error, Result};
use crate::model::access::Access;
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
pub struct Content(#[serde(with = "hex")] pub Vec<u8>);

/// For the session's agent, while its turn runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct SendFile {
    pub id: String,
    pub session: String,
    /// That of the lease, for its holder.
    pub key: Option<String>,
    pub name: String,
    pub content: Content,
}

impl Op for SendFile {
    const NAME: &'static str = "files/send";
    const ACCESS: Access = Access::Identity;
    type Output = ();

    async fn run(self, cx: &Context<'_>) -> Result<()> {
        let Self { id, session, key, name, content } = self;
        let mut db = cx.store.write().await?;
        let mut ledger = Ledger::open_admitted(&mut db, cx, &session, key.as_deref()).await?;
        if !ledger.turns.is_leased() {
            return Err(Error::conflict("the session's turn is over"));
        }
        let size = content.0.len() as u64;
        let file = SentFile {
            id: id.clone(),
            session,
            name: name.clone(),
            size,
            sent_at: timestamp(ledger.now)?,
        };
        if insert(&mut db, &file, content).await? {
            ledger.record(&Event::File { id, name, size })?;
        }
        ledger.save(db, cx.store).await.map(drop)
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
    const ACCESS: Access = Access::Account;
    type Output = Vec<SentFile>;

    async fn run(self, cx: &Context<'_>) -> Result<Vec<SentFile>> {
        self.session.as_deref().map_or(Ok(()), session::check_id)?;
        let which = if self.session.is_some() { "files.session = $2" } else { "$2 = ''" };
        let sql =
            format!("SELECT {COLUMNS} WHERE owner = $1 AND {which} ORDER BY sent_at DESC LIMIT $3");
        let query = sqlx::query_as(sqlx::AssertSqlSafe(sql))
            .bind(cx.user)
            .bind(self.session.unwrap_or_default());
        let rows: Vec<Row> = query.bind(i64::from(self.limit)).fetch_all(cx.store.pool()).await?;
        rows.into_iter().map(Row::into_file).collect()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetFile {
    pub id: String,
}

impl Op for GetFile {
    const NAME: &'static str = "files/get";
    const ACCESS: Access = Access::Account;
    const HAS_LARGE_ANSWER: bool = true;
    type Output = (SentFile, Content);

    fn wait(&self) -> std::time::Duration {
        super::LARGE_ANSWER_TIMEOUT
    }

    async fn run(self, cx: &Context<'_>) -> Result<Self::Output> {
        let missing = || {
            Error::not_found("you have no such file").hint("run `cyborgy files list` to see yours")
        };
        session::check_id(&self.id).map_err(|_| missing())?;
        let sql = format!("SELECT content, {COLUMNS} WHERE owner = $1 AND files.id = $2");
        let query = sqlx::query(sqlx::AssertSqlSafe(sql)).bind(cx.user).bind(&self.id);
        read(&query.fetch_optional(cx.store.pool()).await?.ok_or_else(missing)?)
    }
}

pub(super) fn read(row: &sqlx::any::AnyRow) -> Result<(SentFile, Content)> {
    Ok((Row::from_row(row)?.into_file()?, Content(sqlx::Row::try_get(row, "content")?)))
}

/// Answers whether it is new.
pub(super) async fn insert(
    db: &mut Db,
    file: &SentFile,
    Content(content): Content,
) -> Result<bool> {
    session::check_id(&file.id)
        .and(limits::FILE.check(content.len()))
        .and(limits::LABEL.check(file.name.len()))?;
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
        Ok(SentFile { id, session, name, size: size as u64, sent_at: timestamp(sent_at)? })
    }
}
