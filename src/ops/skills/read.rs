//! Reads the files of a skill's version: all, a page of pieces at a time, or just one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::chunks::{FileChunk, FileChunks};
use crate::model::limits;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::ops::{Op, OpContext};

const PAGE_BYTES: i64 = 512 << 10;
const PAGE_PIECES: i64 = 200;

/// `$3` and `$4` are the cursor, and `$5` is the number of rows.
const PIECES: &str = "FROM skill_files JOIN blob_pieces USING (digest)
    WHERE skill = $1 AND version = $2 AND path >= $3 AND (path > $3 OR number > $4)
    ORDER BY path, number LIMIT $5";

#[derive(Debug, Serialize, Deserialize)]
pub struct GetSkillChunks {
    pub name: Name,
    pub version: String,
    /// The path and the number of the last piece that the caller has.
    pub after: Option<(String, i64)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SkillChunkPage {
    pub pieces: FileChunks,
    /// The `after` of the next page, if there is one.
    pub next: Option<(String, i64)>,
}

impl Op for GetSkillChunks {
    const NAME: &'static str = "skills/pieces";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = SkillChunkPage;

    async fn run(self, cx: &OpContext<'_>) -> Result<SkillChunkPage> {
        let Self { name, version, after } = &self;
        let (path, number) = after.clone().unwrap_or_default();
        let mut db = cx.store.read().await?;
        // The sizes come first, so that no more is read than fits.
        let sql = AssertSqlSafe(format!("SELECT CAST(length(content) AS BIGINT) {PIECES}"));
        let query =
            sqlx::query_scalar(sql).bind(name.as_str()).bind(version).bind(&path).bind(number);
        let sizes: Vec<i64> = query.bind(PAGE_PIECES + 1).fetch_all(&mut *db).await?;
        if sizes.is_empty() {
            return Err(Error::not_found(format!("skill `{name}` has no version {version}"))
                .hint(format!("run `cyborgy skills show {name}` to see its versions")));
        }
        let mut room = PAGE_BYTES;
        let fitting = sizes.iter().take(PAGE_PIECES as usize).take_while(|size| {
            room -= *size;
            room >= 0
        });
        let count = fitting.count().max(1);
        let sql = AssertSqlSafe(format!("SELECT path, number, executable, content {PIECES}"));
        let query = sqlx::query_as(sql).bind(name.as_str()).bind(version).bind(&path).bind(number);
        let rows: Vec<(String, i64, i64, Vec<u8>)> =
            query.bind(count as i64).fetch_all(&mut *db).await?;
        let next = rows
            .last()
            .filter(|_| count < sizes.len())
            .map(|(path, number, ..)| (path.clone(), *number));
        let pieces = rows.into_iter().map(|(path, _, executable, content)| FileChunk {
            path,
            executable: executable != 0,
            content,
        });
        Ok(SkillChunkPage { pieces: FileChunks(pieces.collect()), next })
    }
}

/// Gathers the files of a version, as they were stored. `call` runs the op for each page.
pub async fn read_files<F: Future<Output = Result<SkillChunkPage>>>(
    name: &Name,
    version: &str,
    call: impl Fn(GetSkillChunks) -> F,
) -> Result<SkillFiles> {
    let mut op = GetSkillChunks { name: name.clone(), version: version.to_owned(), after: None };
    let mut pieces = Vec::new();
    let mut bytes = 0;
    loop {
        let page = call(op).await?;
        bytes += page.pieces.0.iter().map(|piece| piece.content.len()).sum::<usize>();
        limits::SKILL_BYTES.check(bytes)?;
        pieces.extend(page.pieces.0);
        if page.next.is_none() {
            return Ok(FileChunks(pieces).into());
        }
        op = GetSkillChunks { name: name.clone(), version: version.to_owned(), after: page.next };
    }
}

/// Lists the files of a version, and reads one of them.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetSkillFile {
    pub name: Name,
    pub version: String,
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SkillFile {
    /// The size of every file, by its path.
    pub sizes: BTreeMap<String, usize>,
    /// The file, unless it is missing or too large for a prompt.
    pub pieces: FileChunks,
}

impl Op for GetSkillFile {
    const NAME: &'static str = "skills/file";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = SkillFile;

    async fn run(self, cx: &OpContext<'_>) -> Result<SkillFile> {
        let Self { name, version, path } = self;
        let mut db = cx.store.read().await?;
        let sizes = sqlx::query_as(
            "SELECT path, CAST(SUM(length(content)) AS BIGINT)
             FROM skill_files JOIN blob_pieces USING (digest)
             WHERE skill = $1 AND version = $2 GROUP BY path",
        );
        let sizes: Vec<(String, i64)> =
            sizes.bind(name.as_str()).bind(&version).fetch_all(&mut *db).await?;
        let sizes =
            BTreeMap::from_iter(sizes.into_iter().map(|(path, size)| (path, size as usize)));
        if sizes.get(&path).is_none_or(|size| *size > limits::PROMPT_BYTES.max) {
            return Ok(SkillFile { sizes, pieces: FileChunks::default() });
        }
        let contents = sqlx::query_scalar(
            "SELECT content FROM skill_files JOIN blob_pieces USING (digest)
             WHERE skill = $1 AND version = $2 AND path = $3 ORDER BY number",
        );
        let contents =
            contents.bind(name.as_str()).bind(&version).bind(&path).fetch_all(&mut *db).await?;
        let piece = |content| FileChunk { path: path.clone(), executable: false, content };
        Ok(SkillFile { sizes, pieces: FileChunks(contents.into_iter().map(piece).collect()) })
    }
}
