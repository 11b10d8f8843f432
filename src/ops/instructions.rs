//! Defines the operations on a user's standing instructions.

use serde::{Deserialize, Serialize};

use super::{Op, OpContext};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::instructions::Instructions;
use crate::model::mask::Secrets;
use crate::model::{limits, text};
use crate::store::Db;

/// Adds a file of instructions, or replaces the one with the same name.
#[derive(Debug, Serialize, Deserialize)]
pub struct SaveInstructions(pub Instructions);

impl Op for SaveInstructions {
    const NAME: &'static str = "instructions/save";
    // The name makes each of the user's machines read that file into its agents' prompts.
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        save(&mut db, cx.user, &self.0).await?;
        db.commit().await?;
        Ok(())
    }
}

/// Removes the instructions with this name.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveInstructions {
    pub name: String,
}

impl Op for RemoveInstructions {
    const NAME: &'static str = "instructions/remove";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        text::reject_nul(&self.name)?;
        let mut db = cx.store.write().await?;
        let sql = "DELETE FROM instructions WHERE owner = $1 AND name = $2";
        let deleted = sqlx::query(sql).bind(cx.user).bind(&self.name).execute(&mut *db).await?;
        if deleted.rows_affected() == 0 {
            return Err(Error::not_found(format!("{} is not among your instructions", self.name))
                .hint("run `cyborgy instructions list` to see them"));
        }
        db.commit().await?;
        Ok(())
    }
}

/// Lists the user's instructions by name.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListInstructions;

impl Op for ListInstructions {
    const NAME: &'static str = "instructions/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Instructions>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Instructions>> {
        let mut db = cx.store.read().await?;
        list(&mut db, cx).await
    }
}

/// Returns the user's instructions. A token for one workspace or role sees none of them.
pub(super) async fn list(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Instructions>> {
    if !cx.principal.grant.can_access_user_memory() {
        return Ok(Vec::new());
    }
    list_for_owner(db, cx.user).await
}

pub(super) async fn list_for_owner(db: &mut Db, owner: &str) -> Result<Vec<Instructions>> {
    let sql = "SELECT name, text FROM instructions WHERE owner = $1 ORDER BY name";
    let rows: Vec<(String, String)> = sqlx::query_as(sql).bind(owner).fetch_all(db).await?;
    Ok(rows.into_iter().map(|(name, text)| Instructions { name, text }).collect())
}

/// Validates the instructions, and inserts or replaces them with their secrets masked.
pub(super) async fn save(db: &mut Db, owner: &str, instructions: &Instructions) -> Result<()> {
    let Instructions { name, text } = instructions;
    limits::LABEL_BYTES.check(name.len())?;
    limits::INSTRUCTIONS_BYTES.check(text.len())?;
    text::reject_nul(name)?;
    text::reject_nul(text)?;
    let sql = "INSERT INTO instructions VALUES ($1, $2, $3)
               ON CONFLICT (owner, name) DO UPDATE SET text = $3";
    let masked_text = Secrets::default().masked(text);
    sqlx::query(sql).bind(owner).bind(name).bind(masked_text).execute(&mut *db).await?;
    let all = list_for_owner(db, owner).await?;
    limits::INSTRUCTIONS_BYTES.check(all.iter().map(|one| one.name.len() + one.text.len()).sum())
}
