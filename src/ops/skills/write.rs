//! Writes the rows that make up a skill. The caller must already have decided that the write is
//! allowed.

use serde::{Deserialize, Serialize};

use super::find;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::model::skill_md::SkillMd;
use crate::model::source::SkillSource;
use crate::model::time::UnixMicros;
use crate::model::{chunks, text};
use crate::store::search::Partition;
use crate::store::{Db, search};

/// Makes `version` the current version of a skill, and updates the search index. Creates the skill
/// if it does not exist.
pub async fn make_current(
    db: &mut Db,
    name: &Name,
    version: &str,
    skill_md: &SkillMd,
    updated_at: UnixMicros,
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
    .bind(updated_at)
    .execute(&mut *db)
    .await?;

    search::remove(db, Partition::skills(), name.as_str()).await?;
    // The name is indexed twice, so that a match in it ranks above a match in the description.
    let indexed_text = format!("{name} {name} {}", skill_md.description);
    search::add(db, Partition::skills(), vec![(name.to_string(), indexed_text)]).await
}

/// Adds a version and its files to a skill's history. Returns `false`, and changes nothing, if the
/// skill already has that version.
pub async fn add_version(
    db: &mut Db,
    name: &Name,
    files: &SkillFiles,
    author: &str,
    created_at: UnixMicros,
) -> Result<bool> {
    let version = files.version();
    let inserted = sqlx::query(
        "INSERT INTO skill_versions (skill, version, author, created_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT DO NOTHING",
    )
    .bind(name.as_str())
    .bind(&version)
    .bind(author)
    .bind(created_at)
    .execute(&mut *db)
    .await?;
    if inserted.rows_affected() == 0 {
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

/// Stores a file's content in chunks under its digest, unless that content is already stored.
async fn add_blob(db: &mut Db, digest: &str, content: &[u8]) -> Result<()> {
    let inserted = sqlx::query("INSERT INTO blobs (digest) VALUES ($1) ON CONFLICT DO NOTHING")
        .bind(digest)
        .execute(&mut *db)
        .await?;
    if inserted.rows_affected() == 0 {
        return Ok(());
    }
    for (number, chunk) in chunks::split(content).enumerate() {
        sqlx::query("INSERT INTO blob_pieces (digest, number, content) VALUES ($1, $2, $3)")
            .bind(digest)
            .bind(number as i64)
            .bind(chunk)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

/// Records a skill's source and the version that was last fetched from it. Does nothing if
/// `fetched` is `None`.
pub async fn set_source(
    db: &mut Db,
    name: &Name,
    fetched: Option<&(SkillSource, String)>,
) -> Result<()> {
    let Some((source, version)) = fetched else { return Ok(()) };
    sqlx::query("UPDATE skills SET source = $2, source_version = $3 WHERE name = $1")
        .bind(name.as_str())
        .bind(serde_json::to_string(source)?)
        .bind(version)
        .execute(db)
        .await?;
    Ok(())
}

/// Adds a version of a skill from a dump, and returns whether the store did not have it yet.
///
/// The version becomes the current one only if the store has no skill with this name.
pub async fn restore(
    db: &mut Db,
    name: &Name,
    files: &SkillFiles,
    author: &str,
    created_at: UnixMicros,
    current: Option<CurrentSkillVersion>,
) -> Result<bool> {
    let skill_md = files.validate()?;
    let version = files.version();
    let is_new_skill = find(db, name).await?.is_none();
    if is_new_skill {
        let updated_at = current.as_ref().map_or(created_at, |current| current.updated_at);
        // The conversion rejects a time that is out of range, which could not be read back.
        updated_at.to_timestamp()?;
        make_current(db, name, &version, &skill_md, updated_at).await?;

        let fetched = current.as_ref().and_then(|current| current.fetched.as_ref());
        set_source(db, name, fetched).await?;
    }
    add_version(db, name, files, author, created_at).await
}

/// The details of a skill that a dump holds only for the skill's current version.
#[derive(Serialize, Deserialize)]
pub struct CurrentSkillVersion {
    pub updated_at: UnixMicros,
    /// The skill's source and the version that was last fetched from it, if it has a source.
    pub fetched: Option<(SkillSource, String)>,
}
