//! The rows that make up a skill, for whoever has decided that they may be written.

use super::{find, search_partition};
use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::model::skill_md::SkillMd;
use crate::model::source::SkillSource;
use crate::model::{chunks, text};
use crate::ops::dump::CurrentSkillVersion;
use crate::ops::timestamp_from_micros;
use crate::store::{Db, search};

pub async fn make_current(
    db: &mut Db,
    name: &Name,
    version: &str,
    skill_md: &SkillMd,
    time: i64,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO skills (name, version, description, on_request, updated_at)
         VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (name) DO UPDATE
         SET version = $2, description = $3, on_request = $4, updated_at = $5",
    )
    .bind(name.as_str())
    .bind(version)
    .bind(&skill_md.description)
    .bind(i64::from(skill_md.disable_model_invocation))
    .bind(time)
    .execute(&mut *db)
    .await?;
    search::remove(db, search_partition(), name.as_str()).await?;
    // Twice, as a word in the name says more than one in the description.
    let searchable = format!("{name} {name} {}", skill_md.description);
    search::add(db, search_partition(), vec![(name.to_string(), searchable)]).await
}

/// Answers whether the version is new.
pub async fn add_version(
    db: &mut Db,
    name: &Name,
    files: &SkillFiles,
    author: &str,
    time: i64,
) -> Result<bool> {
    let version = files.version();
    let inserting = sqlx::query(
        "INSERT INTO skill_versions (skill, version, author, created_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT DO NOTHING",
    );
    if inserting
        .bind(name.as_str())
        .bind(&version)
        .bind(author)
        .bind(time)
        .execute(&mut *db)
        .await?
        .rows_affected()
        == 0
    {
        return Ok(false);
    }
    for (path, file) in &files.0 {
        let digest = text::digest([&file.content]);
        add_blob(db, &digest, &file.content).await?;
        sqlx::query(
            "INSERT INTO skill_files (skill, version, path, digest, executable)
                     VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(name.as_str())
        .bind(&version)
        .bind(path)
        .bind(&digest)
        .bind(i64::from(file.executable))
        .execute(&mut *db)
        .await?;
    }
    Ok(true)
}

async fn add_blob(db: &mut Db, digest: &str, content: &[u8]) -> Result<()> {
    let insert = sqlx::query("INSERT INTO blobs (digest) VALUES ($1) ON CONFLICT DO NOTHING");
    if insert.bind(digest).execute(&mut *db).await?.rows_affected() == 0 {
        return Ok(());
    }
    for (number, piece) in (0_i64..).zip(chunks::split(content)) {
        let insert =
            sqlx::query("INSERT INTO blob_pieces (digest, number, content) VALUES ($1, $2, $3)");
        insert.bind(digest).bind(number).bind(piece).execute(&mut *db).await?;
    }
    Ok(())
}

pub async fn set_source(
    db: &mut Db,
    name: &Name,
    fetched: Option<&(SkillSource, String)>,
) -> Result<()> {
    if let Some((source, version)) = fetched {
        sqlx::query("UPDATE skills SET source = $2, source_version = $3 WHERE name = $1")
            .bind(name.as_str())
            .bind(serde_json::to_string(source)?)
            .bind(version)
            .execute(db)
            .await?;
    }
    Ok(())
}

/// Adds a version from a dump. It becomes the current one only of a skill that is new. The answer is
/// whether it was added.
pub async fn restore(
    db: &mut Db,
    name: &Name,
    files: &SkillFiles,
    author: &str,
    time: i64,
    current: Option<CurrentSkillVersion>,
) -> Result<bool> {
    let (skill_md, version, stored) = (files.validate()?, files.version(), find(db, name).await?);
    if stored.is_none() {
        let updated_at =
            timestamp_from_micros(current.as_ref().map_or(time, |current| current.updated_at))?;
        make_current(db, name, &version, &skill_md, updated_at.as_microsecond()).await?;
        set_source(db, name, current.as_ref().and_then(|current| current.fetched.as_ref())).await?;
    }
    add_version(db, name, files, author, time).await
}
