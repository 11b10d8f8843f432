//! Operations on the library of skills: listing, searching, enabling, disabling and removing them.
//!
//! A scope is where a skill is enabled: for a role, for a workspace, or globally for the user.

pub(super) mod enabled;
mod read;
mod save;
mod write;

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;
use sqlx_macros::FromRow;

pub use self::read::{GetSkillChunks, GetSkillFile, SkillFile, read_files};
pub use self::save::{SaveOutcome, SaveSkill, SavedSkill, SkillOrigin};
pub use self::write::CurrentSkillVersion;
pub(super) use self::write::restore;
use super::effective_role::effective_role_name;
use super::{ALL_WORKSPACES, ERASE_TIMEOUT, Op, OpContext};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::skill::{EnabledBy, Skill};
use crate::model::source::SkillSource;
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::store::search::{self, Partition};
use crate::store::{Db, EraseMode, decode_json, decode_text};

/// Lists the stored skills by name, each with the scopes in which it is enabled for the caller.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListSkills {
    /// The maximum number of skills to return. With `None`, all are returned.
    pub limit: Option<u32>,
    /// The number of skills to pass over.
    #[serde(default)]
    pub skip: u32,
    /// A text that the name or the description has to contain, in any letter case.
    #[serde(default)]
    pub containing: String,
}

impl Op for ListSkills {
    const NAME: &'static str = "skills/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Skill>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Skill>> {
        let mut db = cx.store.read().await?;
        text::reject_nul(&self.containing)?;
        let searched = "lower(name || ' ' || description)";
        let sql = format!(
            "{SELECT_SKILL_ROWS_SQL} WHERE $3 = '' OR replace({searched}, lower($3), '') <> {searched}
             ORDER BY name LIMIT $1 OFFSET $2"
        );
        let limit = self.limit.map_or(i64::MAX, i64::from);
        let query = sqlx::query_as(AssertSqlSafe(sql)).bind(limit).bind(i64::from(self.skip));
        let rows = query.bind(self.containing).fetch_all(&mut *db).await?;
        rows_into_skills(&mut db, cx, rows).await
    }
}

/// Searches the names and descriptions of the stored skills, and returns the best match first.
#[derive(Debug, Serialize, Deserialize)]
pub struct SearchSkills {
    pub query: String,
    /// The maximum number of skills to return.
    pub limit: u32,
    /// Whether to return only the skills that an agent in this workspace may invoke by itself.
    pub for_agent: bool,
}

impl Op for SearchSkills {
    const NAME: &'static str = "skills/search";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Skill>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Skill>> {
        limits::SEARCH_RESULTS.check(self.limit as usize)?;
        let partitions = [Partition::skills()];
        let query = super::meaning::prepare_query(cx.store, &partitions, &self.query).await?;
        let mut db = cx.store.read().await?;
        // An agent may use only some of the skills, and the best of those can be anywhere in the
        // ranking. So for an agent, every match is ranked before the list is filtered.
        let rank_limit = if self.for_agent { u32::MAX } else { self.limit };
        let ranked = search::rank(&mut db, &partitions, &query, rank_limit).await?;
        let mut ranked_names: Vec<_> = ranked.into_iter().map(|found| found.id).collect();
        if self.for_agent {
            let role = effective_role_name(&mut db, cx).await?;
            let enabled_skills = enabled::list(&mut db, cx, role.as_ref()).await?;
            let invocable_names: BTreeSet<&str> = enabled_skills
                .iter()
                .filter(|skill| !skill.disable_model_invocation)
                .map(|skill| skill.name.as_str())
                .collect();
            ranked_names.retain(|name| invocable_names.contains(name.as_str()));
        }

        let mut rows = Vec::new();
        for name in ranked_names.iter().take(self.limit as usize) {
            let name = decode_text(name, "an indexed skill's name")?;
            rows.push(get(&mut db, &name).await?);
        }
        rows_into_skills(&mut db, cx, rows).await
    }
}

/// Returns a skill and the list of its versions.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetSkill {
    pub name: Name,
}

/// A skill with all its stored versions.
#[derive(Debug, Serialize, Deserialize)]
pub struct SkillHistory {
    #[serde(flatten)]
    pub skill: Skill,
    /// The versions, with the newest first.
    pub versions: Vec<SkillVersion>,
}

/// One entry in a skill's history.
#[derive(Debug, Serialize, Deserialize)]
pub struct SkillVersion {
    pub version: String,
    /// The user who first stored this version.
    pub author: String,
    pub created_at: Timestamp,
}

impl Op for GetSkill {
    const NAME: &'static str = "skills/get";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = SkillHistory;

    async fn run(self, cx: &OpContext<'_>) -> Result<SkillHistory> {
        let mut db = cx.store.read().await?;
        let row = get(&mut db, &self.name).await?;
        let scopes = enabled_scopes(&mut db, cx, &self.name).await?;
        let skill = row.into_skill(cx, scopes)?;

        let version_rows: Vec<(String, String, UnixMicros)> = sqlx::query_as(
            "SELECT version, author, created_at FROM skill_versions WHERE skill = $1
             ORDER BY created_at DESC",
        )
        .bind(self.name.as_str())
        .fetch_all(&mut *db)
        .await?;
        let mut versions = Vec::new();
        for (version, author, created_at) in version_rows {
            let created_at = created_at.to_timestamp()?;
            versions.push(SkillVersion { version, author, created_at });
        }
        Ok(SkillHistory { skill, versions })
    }
}

/// Enables stored skills for the user, either in the caller's workspace or globally.
#[derive(Debug, Serialize, Deserialize)]
pub struct EnableSkills {
    pub names: BTreeSet<Name>,
    /// Whether to enable the skills in all of the user's workspaces.
    pub global: bool,
}

impl Op for EnableSkills {
    const NAME: &'static str = "skills/enable";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ();

    fn access(&self) -> AccessLevel {
        if self.global { AccessLevel::Unscoped } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let workspace = if self.global { ALL_WORKSPACES } else { cx.workspace() };
        let mut db = cx.store.write().await?;
        for name in &self.names {
            ensure_exists(&mut db, name).await?;
            sqlx::query(
                "INSERT INTO enabled_skills (owner, workspace, skill) VALUES ($1, $2, $3)
                 ON CONFLICT DO NOTHING",
            )
            .bind(cx.user)
            .bind(workspace)
            .bind(name.as_str())
            .execute(&mut *db)
            .await?;
        }
        db.commit().await?;
        Ok(())
    }
}

/// Undoes [`EnableSkills`] for one skill. Returns the other scopes that still enable the skill for
/// the caller.
#[derive(Debug, Serialize, Deserialize)]
pub struct DisableSkill {
    pub name: Name,
    /// Whether to undo the global setting, rather than the setting for the caller's workspace.
    pub global: bool,
}

impl Op for DisableSkill {
    const NAME: &'static str = "skills/disable";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<EnabledBy>;

    fn access(&self) -> AccessLevel {
        if self.global { AccessLevel::Unscoped } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<EnabledBy>> {
        let Self { name, global } = self;
        let workspace = if global { ALL_WORKSPACES } else { cx.workspace() };
        let mut db = cx.store.write().await?;
        ensure_exists(&mut db, &name).await?;
        let deleted = sqlx::query(
            "DELETE FROM enabled_skills WHERE owner = $1 AND workspace = $2 AND skill = $3",
        )
        .bind(cx.user)
        .bind(workspace)
        .bind(name.as_str())
        .execute(&mut *db)
        .await?;
        let remaining_scopes = enabled_scopes(&mut db, cx, &name).await?;
        if deleted.rows_affected() == 0 {
            return Err(not_enabled_error(&name, global, &remaining_scopes));
        }
        db.commit().await?;
        Ok(remaining_scopes)
    }
}

/// Returns the error for disabling a skill in a scope where it is not enabled. The hint is about
/// the broadest of the `actual_scopes` in which it is enabled.
fn not_enabled_error(name: &Name, global: bool, actual_scopes: &[EnabledBy]) -> Error {
    let requested_scope = if global { "globally" } else { "for this workspace" };
    let hint = match actual_scopes.last() {
        Some(EnabledBy::Global) => "it is enabled globally: add `--global`".to_owned(),
        Some(EnabledBy::Workspace) => {
            "it is enabled for this workspace: leave out `--global`".to_owned()
        }
        Some(EnabledBy::Role) => {
            format!("the role enables it: run `cyborgy roles edit ROLE --remove-skill {name}`")
        }
        Some(EnabledBy::Project) | None => "add `--purge` to delete it from the store".to_owned(),
    };
    Error::not_found(format!("skill `{name}` is not enabled {requested_scope}")).hint(hint)
}

/// Deletes a skill and all its versions. Fails if a role uses the skill.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveSkill {
    pub name: Name,
}

impl Op for RemoveSkill {
    const NAME: &'static str = "skills/remove";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = ();

    fn max_wait(&self) -> Duration {
        ERASE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let name = self.name.as_str();
        let mut db = cx.store.write().await?;
        ensure_exists(&mut db, &self.name).await?;
        let role_using_skill: Option<String> =
            sqlx::query_scalar("SELECT role FROM role_skills WHERE skill = $1 ORDER BY role")
                .bind(name)
                .fetch_optional(&mut *db)
                .await?;
        if let Some(role) = role_using_skill {
            return Err(Error::conflict(format!("role `{role}` uses skill `{name}`"))
                .hint(format!("run `cyborgy roles edit {role} --remove-skill {name}` first")));
        }

        sqlx::query("DELETE FROM skills WHERE name = $1").bind(name).execute(&mut *db).await?;
        // Files with the same content share a blob, so only the blobs that no file uses can go.
        sqlx::query("DELETE FROM blobs WHERE digest NOT IN (SELECT digest FROM skill_files)")
            .execute(&mut *db)
            .await?;
        search::remove(&mut db, Partition::skills(), name).await?;
        db.commit().await?;
        cx.store.erase_deleted(EraseMode::Quick).await
    }
}

/// Fails if no skill with this name is stored.
pub(super) async fn ensure_exists(db: &mut Db, name: &Name) -> Result<()> {
    get(db, name).await?;
    Ok(())
}

/// The start of a query whose rows can be read as a [`SkillRow`].
const SELECT_SKILL_ROWS_SQL: &str = "
    SELECT *, (
        SELECT author FROM skill_versions
        WHERE skill = name AND skill_versions.version = source_version
    ) AS fetched_by
    FROM skills";

/// A row of the `skills` table.
#[derive(FromRow)]
struct SkillRow {
    name: String,
    /// The current version.
    version: String,
    description: String,
    /// The [`SkillSource`] as JSON, if the skill was fetched from one.
    source: Option<String>,
    /// The version last fetched from the source. It differs from `version` after an edit is pushed.
    source_version: Option<String>,
    /// The author of `source_version`.
    fetched_by: Option<String>,
    updated_at: UnixMicros,
}

impl SkillRow {
    /// Converts the row into the skill as the caller may see it. `enabled` lists the scopes in
    /// which the skill is enabled for the caller.
    fn into_skill(self, cx: &OpContext<'_>, enabled: Vec<EnabledBy>) -> Result<Skill> {
        // A source on disk is shown only to the user who fetched from it. The path means nothing on
        // another user's machine, and an update must not make them upload whatever is there.
        let was_fetched_by_caller = self.fetched_by.as_deref() == Some(cx.user);
        let source =
            self.parse_source()?.filter(|source| !source.is_on_disk() || was_fetched_by_caller);
        Ok(Skill {
            enabled,
            name: decode_text(&self.name, "a skill's name")?,
            description: self.description,
            version: self.version,
            source,
            updated_at: self.updated_at.to_timestamp()?,
        })
    }

    fn parse_source(&self) -> Result<Option<SkillSource>> {
        let Some(json) = &self.source else { return Ok(None) };
        decode_json(json, format_args!("the source of the skill `{}`", self.name)).map(Some)
    }
}

/// Converts rows into skills, looking up the scopes in which each is enabled for the caller.
async fn rows_into_skills(
    db: &mut Db,
    cx: &OpContext<'_>,
    rows: Vec<SkillRow>,
) -> Result<Vec<Skill>> {
    let names: Vec<&str> = rows.iter().map(|row| row.name.as_str()).collect();
    let mut scopes_by_skill = enabled::scopes_by_skill(db, cx, &names).await?;
    let mut skills = Vec::with_capacity(rows.len());
    for row in rows {
        let scopes = scopes_by_skill.remove(&row.name).unwrap_or_default();
        skills.push(row.into_skill(cx, scopes)?);
    }
    Ok(skills)
}

/// Returns the scopes in which a skill is enabled for the caller, the most specific first.
async fn enabled_scopes(db: &mut Db, cx: &OpContext<'_>, name: &Name) -> Result<Vec<EnabledBy>> {
    let mut scopes_by_skill = enabled::scopes_by_skill(db, cx, &[name.as_str()]).await?;
    Ok(scopes_by_skill.remove(name.as_str()).unwrap_or_default())
}

/// Returns the row of a skill. Fails if no skill has this name.
async fn get(db: &mut Db, name: &Name) -> Result<SkillRow> {
    find(db, name).await?.ok_or_else(|| {
        Error::not_found(format!("no skill is named `{name}`"))
            .hint("run `cyborgy skills list` to see the stored ones")
    })
}

/// Returns the current version of a skill, or `None` if no skill has this name.
pub(super) async fn current_version(db: &mut Db, name: &Name) -> Result<Option<String>> {
    let row = find(db, name).await?;
    Ok(row.map(|row| row.version))
}

/// Returns the row of a skill, or `None` if no skill has this name.
async fn find(db: &mut Db, name: &Name) -> Result<Option<SkillRow>> {
    let sql = format!("{SELECT_SKILL_ROWS_SQL} WHERE name = $1");
    let row = sqlx::query_as(AssertSqlSafe(sql)).bind(name.as_str()).fetch_optional(db).await?;
    Ok(row)
}
