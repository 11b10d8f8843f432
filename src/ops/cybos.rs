//! Defines the operations on the cybos (saved personas) that are kept in the store.
//!
//! A stored cybo is a snapshot of a cybo's folder on disk. Changes to the snapshot are never
//! written back to that folder.

use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

use super::skills::SaveOutcome;
use super::{Op, OpContext, now_micros};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::name::Name;
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::store::{Db, decode_text};

/// An operation that adds a cybo to the store, or updates a stored one.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImportCybo {
    pub cybo: Cybo,
    /// Whether to replace a stored cybo that has the same slug but differs from this one.
    pub force: bool,
    /// The [`Cybo::digest`] of the version that was edited, if this is an edit. The operation fails
    /// if the stored cybo has changed since then.
    pub base_digest: Option<String>,
}

impl Op for ImportCybo {
    const NAME: &'static str = "cybos/import";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = SaveOutcome;

    async fn run(self, cx: &OpContext<'_>) -> Result<SaveOutcome> {
        let Self { cybo, force, base_digest } = self;
        let mut db = cx.store.write().await?;
        let stored = find(&mut db, &cybo.slug).await?;
        let stored_digest = stored.as_ref().map(Cybo::digest).unwrap_or_default();
        super::check_base_digest(base_digest.as_deref(), &stored_digest)?;

        let outcome = match stored {
            None => SaveOutcome::Added,
            Some(stored) if stored.eq_ignoring_author(&cybo) => return Ok(SaveOutcome::Unchanged),
            Some(_) if force => SaveOutcome::Updated,
            Some(_) => {
                let message = format!("the stored cybo `{}` differs from this one", cybo.slug);
                return Err(Error::conflict(message)
                    .hint("add `--force` to replace it, with any edits that were made to it"));
            }
        };
        save(&mut db, cx.user, now_micros(), cybo).await?;
        db.commit().await?;
        Ok(outcome)
    }
}

/// An operation that returns the stored cybo with this slug, or `None` if there is none.
#[derive(Debug, Serialize, Deserialize)]
pub struct FindCybo {
    pub slug: Name,
}

impl Op for FindCybo {
    const NAME: &'static str = "cybos/find";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Option<Cybo>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<Cybo>> {
        let mut db = cx.store.read().await?;
        find(&mut db, &self.slug).await
    }
}

/// An operation that lists all stored cybos, ordered by slug.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListCybos;

impl Op for ListCybos {
    const NAME: &'static str = "cybos/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Cybo>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Cybo>> {
        let rows: Vec<CyboRow> = sqlx::query_as("SELECT * FROM cybos ORDER BY slug")
            .fetch_all(&mut *cx.store.read().await?)
            .await?;
        rows.into_iter().map(CyboRow::into_cybo).collect()
    }
}

/// An operation that deletes a cybo from the store.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveCybo {
    pub slug: Name,
}

impl Op for RemoveCybo {
    const NAME: &'static str = "cybos/remove";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        let deleted = sqlx::query("DELETE FROM cybos WHERE slug = $1")
            .bind(self.slug.as_str())
            .execute(&mut *db)
            .await?;
        if deleted.rows_affected() == 0 {
            return Err(not_found_error(&self.slug));
        }
        db.commit().await?;
        Ok(())
    }
}

/// Returns the error for a slug that no stored cybo has.
pub fn not_found_error(slug: &Name) -> Error {
    Error::not_found(format!("no stored cybo is named `{slug}`"))
        .hint("run `cyborgy cybo list` to see them, or `cyborgy cybo import` to add one")
}

/// Validates a cybo and inserts it, replacing any stored cybo that has the same slug.
pub(super) async fn save(
    db: &mut Db,
    author: &str,
    updated_at: UnixMicros,
    cybo: Cybo,
) -> Result<()> {
    let prompt = cybo.prompt();
    limits::PROMPT_BYTES.check(prompt.len())?;
    text::reject_nul(&prompt)?;
    sqlx::query(
        "INSERT INTO cybos (slug, name, role, description, avatar, provider, model, engine,
             soul, author, updated_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
         ON CONFLICT (slug) DO UPDATE
         SET name = $2, role = $3, description = $4, avatar = $5, provider = $6,
             model = $7, engine = $8, soul = $9, author = $10, updated_at = $11",
    )
    .bind(cybo.slug.as_str())
    .bind(cybo.name)
    .bind(cybo.role)
    .bind(cybo.description)
    .bind(cybo.avatar)
    .bind(cybo.model.provider)
    .bind(cybo.model.model)
    .bind(cybo.engine)
    .bind(cybo.soul)
    .bind(author)
    .bind(updated_at)
    .execute(db)
    .await?;
    Ok(())
}

/// Returns the stored cybo with this slug, or `None` if there is none.
pub(super) async fn find(db: &mut Db, slug: &Name) -> Result<Option<Cybo>> {
    let row: Option<CyboRow> = sqlx::query_as("SELECT * FROM cybos WHERE slug = $1")
        .bind(slug.as_str())
        .fetch_optional(db)
        .await?;
    row.map(CyboRow::into_cybo).transpose()
}

/// A row of the `cybos` table. See [`Cybo`] for the meaning of its fields.
#[derive(FromRow)]
pub(super) struct CyboRow {
    slug: String,
    name: String,
    role: Option<String>,
    description: Option<String>,
    avatar: Option<String>,
    provider: Option<String>,
    model: Option<String>,
    engine: Option<String>,
    soul: Option<String>,
    author: String,
}

impl CyboRow {
    /// Converts the row to a [`Cybo`]. Fails if the stored slug is not a valid name.
    pub fn into_cybo(self) -> Result<Cybo> {
        Ok(Cybo {
            slug: decode_text(&self.slug, "a cybo's slug")?,
            name: self.name,
            role: self.role,
            description: self.description,
            avatar: self.avatar,
            model: ModelChoice { provider: self.provider, model: self.model },
            engine: self.engine,
            soul: self.soul,
            author: Some(self.author),
        })
    }
}
