//! The library of skills, and which of them a workspace has.

pub(super) mod enabled;
mod read;
mod save;
mod write;

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, FromRow};

pub use self::read::{GetSkillChunks, GetSkillFile, SkillFile, read_files};
pub use self::save::{SaveOutcome, SaveSkill, SavedSkill, SkillOrigin};
pub(super) use self::write::restore;
use super::{ALL_WORKSPACES, ERASE_TIMEOUT, Op, OpContext, roles, timestamp_from_micros};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::limits;
use crate::model::name::Name;
use crate::model::skill::{EnabledBy, Skill};
use crate::model::source::SkillSource;
use crate::store::search::{self, Partition};
use crate::store::{Db, EraseMode};

/// Lists the library by name, and says what the caller's workspace has of it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListSkills {
    pub limit: Option<u32>,
}

impl Op for ListSkills {
    const NAME: &'static str = "skills/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Skill>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Skill>> {
        let mut db = cx.store.read().await?;
        let query = sqlx::query_as(AssertSqlSafe(format!("{ROWS} ORDER BY name LIMIT $1")));
        let rows = query.bind(self.limit.map_or(i64::MAX, i64::from)).fetch_all(&mut *db).await?;
        into_skills(&mut db, cx, rows).await
    }
}

/// Finds skills by name and description, best first.
#[derive(Debug, Serialize, Deserialize)]
pub struct SearchSkills {
    pub query: String,
    pub limit: u32,
    /// Only skills that an agent in this workspace may pick by itself.
    pub for_agent: bool,
}

impl Op for SearchSkills {
    const NAME: &'static str = "skills/search";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Skill>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Skill>> {
        limits::SEARCH_RESULTS.check(self.limit as usize)?;
        let mut db = cx.store.read().await?;
        // An agent is offered only some, so for one the best may lie anywhere in the ranking.
        let depth = if self.for_agent { u32::MAX } else { self.limit };
        let mut names = search::rank(&mut db, &[search_partition()], &self.query, depth).await?;
        if self.for_agent {
            let role = roles::effective_role_name(&mut db, cx).await?;
            let skills = enabled::list(&mut db, cx, role.as_ref()).await?;
            let offered = skills.iter().filter(|skill| !skill.disable_model_invocation);
            let offered = BTreeSet::from_iter(offered.map(|skill| skill.name.as_str()));
            names.retain(|name| offered.contains(&**name));
        }
        let mut rows = Vec::new();
        for name in names.iter().take(self.limit as usize) {
            rows.push(get(&mut db, &name.parse()?).await?);
        }
        into_skills(&mut db, cx, rows).await
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetSkill {
    pub name: Name,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SkillHistory {
    #[serde(flatten)]
    pub skill: Skill,
    /// The newest first.
    pub versions: Vec<SkillVersion>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SkillVersion {
    pub version: String,
    pub author: String,
    pub created_at: Timestamp,
}

impl Op for GetSkill {
    const NAME: &'static str = "skills/get";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = SkillHistory;

    async fn run(self, cx: &OpContext<'_>) -> Result<SkillHistory> {
        let mut db = cx.store.read().await?;
        let skill = get(&mut db, &self.name)
            .await?
            .into_skill(cx, ways_of(&mut db, cx, &self.name).await?)?;
        let rows: Vec<(String, String, i64)> = sqlx::query_as(
            "SELECT version, author, created_at FROM skill_versions WHERE skill = $1
             ORDER BY created_at DESC",
        )
        .bind(self.name.as_str())
        .fetch_all(&mut *db)
        .await?;
        let versions = rows.into_iter().map(|(version, author, time)| {
            Ok(SkillVersion { version, author, created_at: timestamp_from_micros(time)? })
        });
        Ok(SkillHistory { skill, versions: versions.collect::<Result<_>>()? })
    }
}

/// Enables stored skills for the workspace, or for the user everywhere.
#[derive(Debug, Serialize, Deserialize)]
pub struct EnableSkills {
    pub names: BTreeSet<Name>,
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
        let mut db = cx.store.write().await?;
        for name in &self.names {
            ensure_exists(&mut db, name).await?;
            sqlx::query(
                "INSERT INTO enabled_skills (owner, workspace, skill) VALUES ($1, $2, $3)
                         ON CONFLICT DO NOTHING",
            )
            .bind(cx.user)
            .bind(if self.global { ALL_WORKSPACES } else { cx.workspace() })
            .bind(name.as_str())
            .execute(&mut *db)
            .await?;
        }
        Ok(db.commit().await?)
    }
}

/// Undoes [`EnableSkills`], and answers what still enables the skill here.
#[derive(Debug, Serialize, Deserialize)]
pub struct DisableSkill {
    pub name: Name,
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
        let mut db = cx.store.write().await?;
        ensure_exists(&mut db, &name).await?;
        let deleted = sqlx::query(
            "DELETE FROM enabled_skills WHERE owner = $1 AND workspace = $2 AND skill = $3",
        )
        .bind(cx.user)
        .bind(if global { ALL_WORKSPACES } else { cx.workspace() })
        .bind(name.as_str())
        .execute(&mut *db)
        .await?;
        let remaining = ways_of(&mut db, cx, &name).await?;
        if deleted.rows_affected() == 0 {
            let place = if global { "globally" } else { "for this workspace" };
            return Err(Error::not_found(format!("skill `{name}` is not enabled {place}")).hint(
                match remaining.last() {
                    Some(EnabledBy::Global) => "it is enabled globally: add `--global`".to_owned(),
                    Some(EnabledBy::Workspace) => {
                        "it is enabled for this workspace: leave out `--global`".to_owned()
                    }
                    Some(EnabledBy::Role) => format!(
                        "the role has it: run `cyborgy roles edit ROLE --remove-skill {name}`"
                    ),
                    None => "add `--purge` to delete it from the store".to_owned(),
                },
            ));
        }
        db.commit().await?;
        Ok(remaining)
    }
}

/// Deletes a skill and all its versions, unless a role needs it.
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
        let role: Option<String> =
            sqlx::query_scalar("SELECT role FROM role_skills WHERE skill = $1 ORDER BY role")
                .bind(name)
                .fetch_optional(&mut *db)
                .await?;
        if let Some(role) = role {
            return Err(Error::conflict(format!("role `{role}` uses skill `{name}`"))
                .hint(format!("run `cyborgy roles edit {role} --remove-skill {name}` first")));
        }
        sqlx::query("DELETE FROM skills WHERE name = $1").bind(name).execute(&mut *db).await?;
        sqlx::query("DELETE FROM blobs WHERE digest NOT IN (SELECT digest FROM skill_files)")
            .execute(&mut *db)
            .await?;
        search::remove(&mut db, search_partition(), name).await?;
        db.commit().await?;
        cx.store.erase_deleted(EraseMode::Quick).await
    }
}

pub(super) async fn ensure_exists(db: &mut Db, name: &Name) -> Result<()> {
    get(db, name).await.map(drop)
}

const ROWS: &str = "SELECT *, (SELECT author FROM skill_versions v
                    WHERE skill = name AND v.version = source_version) AS fetched_by FROM skills";

#[derive(FromRow)]
struct SkillRow {
    name: String,
    version: String,
    description: String,
    source: Option<String>,
    source_version: Option<String>,
    fetched_by: Option<String>,
    updated_at: i64,
}

impl SkillRow {
    fn into_skill(self, cx: &OpContext<'_>, enabled: Vec<EnabledBy>) -> Result<Skill> {
        // A path means nothing on another user's machine, and must not make them upload what is there.
        let is_theirs = |source: &SkillSource| {
            !source.is_on_disk() || self.fetched_by.as_deref() == Some(cx.user)
        };
        let source =
            self.source.as_deref().map(serde_json::from_str).transpose()?.filter(is_theirs);
        Ok(Skill {
            enabled,
            name: self.name.parse()?,
            description: self.description,
            version: self.version,
            source,
            updated_at: timestamp_from_micros(self.updated_at)?,
        })
    }
}

async fn into_skills(db: &mut Db, cx: &OpContext<'_>, rows: Vec<SkillRow>) -> Result<Vec<Skill>> {
    let mut ways =
        enabled::scopes_by_skill(db, cx, &Vec::from_iter(rows.iter().map(|row| &*row.name)))
            .await?;
    let skill = |row: SkillRow| {
        let enabled = ways.remove(&row.name).unwrap_or_default();
        row.into_skill(cx, enabled)
    };
    rows.into_iter().map(skill).collect()
}

async fn ways_of(db: &mut Db, cx: &OpContext<'_>, name: &Name) -> Result<Vec<EnabledBy>> {
    Ok(enabled::scopes_by_skill(db, cx, &[name.as_str()]).await?.into_values().flatten().collect())
}

async fn get(db: &mut Db, name: &Name) -> Result<SkillRow> {
    find(db, name).await?.ok_or_else(|| {
        Error::not_found(format!("no skill is named `{name}`"))
            .hint("run `cyborgy skills list` to see the stored ones")
    })
}

pub(super) async fn current_version(db: &mut Db, name: &Name) -> Result<Option<String>> {
    Ok(find(db, name).await?.map(|row| row.version))
}

async fn find(db: &mut Db, name: &Name) -> Result<Option<SkillRow>> {
    Ok(sqlx::query_as(AssertSqlSafe(format!("{ROWS} WHERE name = $1")))
        .bind(name.as_str())
        .fetch_optional(db)
        .await?)
}

fn search_partition() -> Partition {
    Partition::from_key_parts(&["skills"])
}
