//! Reads the files of a version of a skill: all of them, one page of chunks, or a single file.
//!
//! The store keeps each file as numbered chunks, in the `blob_pieces` table. The table and the
//! responses call a chunk a piece.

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

const MAX_PAGE_BYTES: i64 = 512 * 1024;
const MAX_PAGE_CHUNKS: usize = 200;

/// The end of a query for the chunks of version `$2` of skill `$1`. It selects up to `$5` chunks
/// that follow the cursor, which is the path `$3` and the chunk number `$4`.
const CHUNKS_AFTER_CURSOR_SQL: &str = "FROM skill_files JOIN blob_pieces USING (digest)
    WHERE skill = $1 AND version = $2 AND path >= $3 AND (path > $3 OR number > $4)
    ORDER BY path, number LIMIT $5";

/// Returns one page of the file chunks of a version of a skill, ordered by path and chunk number.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetSkillChunks {
    pub name: Name,
    pub version: String,
    /// The path and the number of the last chunk that the caller has, or `None` for the first page.
    pub after: Option<(String, i64)>,
}

/// The result of [`GetSkillChunks`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SkillChunkPage {
    pub pieces: FileChunks,
    /// The value of [`GetSkillChunks::after`] for the next page, or `None` if this is the last.
    pub next: Option<(String, i64)>,
}

impl Op for GetSkillChunks {
    const NAME: &'static str = "skills/pieces";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = SkillChunkPage;

    async fn run(self, cx: &OpContext<'_>) -> Result<SkillChunkPage> {
        let Self { name, version, after } = self;
        let (after_path, after_number) = after.unwrap_or_default();
        let mut db = cx.store.read().await?;

        // The sizes are read first, so that only the chunks within the page's size limit are
        // loaded. One row more than a page can hold shows whether there is a next page.
        let sql = format!("SELECT CAST(length(content) AS BIGINT) {CHUNKS_AFTER_CURSOR_SQL}");
        let chunk_sizes: Vec<i64> = sqlx::query_scalar(AssertSqlSafe(sql))
            .bind(name.as_str())
            .bind(&version)
            .bind(&after_path)
            .bind(after_number)
            .bind(MAX_PAGE_CHUNKS as i64 + 1)
            .fetch_all(&mut *db)
            .await?;
        if chunk_sizes.is_empty() {
            return Err(Error::not_found(format!("skill `{name}` has no version {version}"))
                .hint(format!("run `cyborgy skills show {name}` to see its versions")));
        }
        let chunk_count = count_chunks_for_page(&chunk_sizes);
        let has_next_page = chunk_count < chunk_sizes.len();

        let sql = format!("SELECT path, number, executable, content {CHUNKS_AFTER_CURSOR_SQL}");
        let rows: Vec<(String, i64, i64, Vec<u8>)> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(name.as_str())
            .bind(&version)
            .bind(&after_path)
            .bind(after_number)
            .bind(chunk_count as i64)
            .fetch_all(&mut *db)
            .await?;
        let next = match rows.last() {
            Some((path, number, ..)) if has_next_page => Some((path.clone(), *number)),
            _ => None,
        };
        let chunks = rows
            .into_iter()
            .map(|(path, _number, executable, content)| FileChunk {
                path,
                executable: executable != 0,
                content,
            })
            .collect();
        Ok(SkillChunkPage { pieces: FileChunks(chunks), next })
    }
}

/// Returns how many of the leading chunks are within the limits of one page. The first chunk is
/// always counted, however large it is.
fn count_chunks_for_page(chunk_sizes: &[i64]) -> usize {
    let mut count = 0;
    let mut total_bytes = 0;
    for size in chunk_sizes.iter().take(MAX_PAGE_CHUNKS) {
        total_bytes += size;
        if total_bytes > MAX_PAGE_BYTES {
            break;
        }
        count += 1;
    }
    count.max(1)
}

/// Reads all the files of a version of a skill, exactly as they were stored. `fetch_page` is called
/// to run the operation for each page.
pub async fn read_files<F: Future<Output = Result<SkillChunkPage>>>(
    name: &Name,
    version: &str,
    fetch_page: impl Fn(GetSkillChunks) -> F,
) -> Result<SkillFiles> {
    let mut chunks = Vec::new();
    let mut total_bytes = 0;
    let mut after = None;
    loop {
        let request = GetSkillChunks { name: name.clone(), version: version.to_owned(), after };
        let page = fetch_page(request).await?;
        let FileChunks(page_chunks) = page.pieces;
        total_bytes += page_chunks.iter().map(|chunk| chunk.content.len()).sum::<usize>();
        limits::SKILL_BYTES.check(total_bytes)?;
        chunks.extend(page_chunks);
        if page.next.is_none() {
            return Ok(SkillFiles::from(FileChunks(chunks)));
        }
        after = page.next;
    }
}

/// Lists the files of a version of a skill, and reads the one at `path`.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetSkillFile {
    pub name: Name,
    pub version: String,
    pub path: String,
}

/// The result of [`GetSkillFile`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SkillFile {
    /// The size in bytes of every file of the version, by its path.
    pub sizes: BTreeMap<String, usize>,
    /// The chunks of the requested file. There are none if it is missing or too large for a prompt.
    pub pieces: FileChunks,
}

impl Op for GetSkillFile {
    const NAME: &'static str = "skills/file";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = SkillFile;

    async fn run(self, cx: &OpContext<'_>) -> Result<SkillFile> {
        let Self { name, version, path } = self;
        let mut db = cx.store.read().await?;
        let size_rows: Vec<(String, i64)> = sqlx::query_as(
            "SELECT path, CAST(SUM(length(content)) AS BIGINT)
             FROM skill_files JOIN blob_pieces USING (digest)
             WHERE skill = $1 AND version = $2 GROUP BY path",
        )
        .bind(name.as_str())
        .bind(&version)
        .fetch_all(&mut *db)
        .await?;
        let sizes: BTreeMap<String, usize> =
            size_rows.into_iter().map(|(path, size)| (path, size as usize)).collect();
        let exists_and_fits =
            sizes.get(&path).is_some_and(|size| *size <= limits::PROMPT_BYTES.max);
        if !exists_and_fits {
            return Ok(SkillFile { sizes, pieces: FileChunks::default() });
        }

        let contents: Vec<Vec<u8>> = sqlx::query_scalar(
            "SELECT content FROM skill_files JOIN blob_pieces USING (digest)
             WHERE skill = $1 AND version = $2 AND path = $3 ORDER BY number",
        )
        .bind(name.as_str())
        .bind(&version)
        .bind(&path)
        .fetch_all(&mut *db)
        .await?;
        let chunks = contents
            .into_iter()
            .map(|content| FileChunk { path: path.clone(), executable: false, content })
            .collect();
        Ok(SkillFile { sizes, pieces: FileChunks(chunks) })
    }
}
