//! Finds the skills that are enabled for a caller.
//!
//! A skill can be enabled in three scopes. From the most specific to the least, they are the
//! caller's role, the workspace, and globally for the user.

use std::collections::{BTreeMap, BTreeSet};

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe, Row};

use crate::error::Result;
use crate::model::name::Name;
use crate::model::skill::{ActiveSkill, EnabledBy};
use crate::ops::OpContext;
use crate::ops::effective_role::effective_role_name;
use crate::prompt::brief::{MAX_CATALOG_SKILLS, SkillCatalog};
use crate::store::{Db, bulk_query, decode_json, decode_text};

/// A subquery for the first `$4` skills of each scope, by name. A skill appears once for each scope
/// that enables it. [`bind_query`] binds the parameters.
const ENABLED_SKILLS_SQL: &str = "(
    SELECT skill, 'role' AS scope FROM (
        SELECT skill FROM role_skills WHERE role = $3 ORDER BY skill LIMIT $4
    ) AS by_role
    UNION ALL SELECT skill, 'workspace' FROM (
        SELECT skill FROM enabled_skills WHERE owner = $1 AND workspace = $2 ORDER BY skill LIMIT $4
    ) AS in_workspace
    UNION ALL SELECT skill, 'global' FROM (
        SELECT skill FROM enabled_skills WHERE owner = $1 AND workspace = '' ORDER BY skill LIMIT $4
    ) AS everywhere
) AS enabled";

/// An aggregate that joins all selected skills into one string, with a line for each.
///
/// Every launch runs this query, and the database driver passes rows between threads one at a time,
/// so a single row is faster. The fields are separated by tabs, which none of them can contain.
///
/// The source is given only if it is a folder from which the user `$1` has fetched the current
/// version. The skill then follows that folder.
const SKILL_LINES_SQL: &str = "COALESCE(string_agg(
    scope || '\t' || on_request || '\t' || name || '\t' || version || '\t' || description || '\t'
    || CASE WHEN source LIKE '{\"folder\"%' AND source_version = version AND $1 = (
        SELECT author FROM skill_versions AS fetched
        WHERE fetched.skill = name AND fetched.version = source_version
    ) THEN source ELSE '' END, '\n'), '')";

/// The value for an SQL `LIMIT` that selects every row.
const NO_LIMIT: i64 = i64::MAX;

/// Returns all the skills that are enabled for the caller, each with its most specific scope. They
/// are sorted by that scope, and then by name.
pub async fn list(
    db: &mut Db,
    cx: &OpContext<'_>,
    role: Option<&Name>,
) -> Result<Vec<ActiveSkill>> {
    let skills = read_enabled(db, cx, role, NO_LIMIT).await?;
    Ok(sort_and_deduplicate(skills))
}

/// Returns the first `limit` skills of [`list`], and reads little more than those.
pub async fn list_first(
    db: &mut Db,
    cx: &OpContext<'_>,
    role: Option<&Name>,
    limit: u32,
) -> Result<Vec<ActiveSkill>> {
    let mut skills = sort_and_deduplicate(read_enabled(db, cx, role, limit.into()).await?);
    skills.truncate(limit as usize);
    Ok(skills)
}

/// Returns the catalog of skills that a launch shows its agent. However many skills are enabled,
/// this reads little more than a catalog can hold.
pub async fn catalog(db: &mut Db, cx: &OpContext<'_>, role: Option<&Name>) -> Result<SkillCatalog> {
    let mut skills = read_enabled(db, cx, role, MAX_CATALOG_SKILLS as i64).await?;
    if skills.len() < MAX_CATALOG_SKILLS {
        return Ok(SkillCatalog::within_budget(&sort_and_deduplicate(skills)));
    }

    // The limit may have cut some skills off. Those that run only at the user's request belong in
    // the catalog wherever they sort, so they are all read now, along with the total count.
    let sql = format!(
        "SELECT {SKILL_LINES_SQL}, (SELECT COUNT(*) FROM (
             SELECT skill FROM role_skills WHERE role = $3
             UNION SELECT skill FROM enabled_skills WHERE owner = $1 AND workspace IN ($2, '')
         ) AS counted)
         FROM skills JOIN {ENABLED_SKILLS_SQL} ON skill = name
         WHERE on_request = 1 AND EXISTS (SELECT 1 FROM skills WHERE on_request = 1)"
    );
    let row = bind_query(sql, cx, role, NO_LIMIT).fetch_one(db).await?;
    let on_request_skills = parse_skill_lines(row.try_get(0)?)?;
    let enabled_count: i64 = row.try_get(1)?;

    skills.extend(on_request_skills);
    let listed = SkillCatalog::within_budget(&sort_and_deduplicate(skills)).listed;
    let unlisted = enabled_count as usize - listed.len();
    Ok(SkillCatalog { listed, unlisted })
}

/// Returns the scopes in which each named skill is enabled for the caller, the most specific first.
/// A skill that is not enabled has no entry.
pub async fn scopes_by_skill(
    db: &mut Db,
    cx: &OpContext<'_>,
    names: &[&str],
) -> Result<BTreeMap<String, Vec<EnabledBy>>> {
    let role = effective_role_name(db, cx).await?;
    let sql = "WITH wanted (skill, role, owner, workspace) AS (VALUES (?, ?, ?, ?))
               SELECT skill,
                   (SELECT COUNT(*) FROM role_skills
                    WHERE role_skills.role = wanted.role AND role_skills.skill = wanted.skill),
                   (SELECT COUNT(*) FROM enabled_skills AS enabled
                    WHERE enabled.owner = wanted.owner AND enabled.workspace = wanted.workspace
                        AND enabled.skill = wanted.skill),
                   (SELECT COUNT(*) FROM enabled_skills AS enabled
                    WHERE enabled.owner = wanted.owner AND enabled.workspace = ''
                        AND enabled.skill = wanted.skill)
               FROM wanted";
    let role_name = role.as_ref().map(Name::as_str);
    let rows = bulk_query(db, sql, names, |query, name| {
        query.bind(*name).bind(role_name).bind(cx.user).bind(cx.workspace())
    })
    .await?;

    // These are the positions of the three counts in each row. Column 0 is the skill's name.
    let count_columns = [(1, EnabledBy::Role), (2, EnabledBy::Workspace), (3, EnabledBy::Global)];
    let mut scopes: BTreeMap<String, Vec<EnabledBy>> = BTreeMap::new();
    for row in rows {
        for (column, scope) in count_columns {
            let count: i64 = row.try_get(column)?;
            if count > 0 {
                let name = row.try_get(0)?;
                scopes.entry(name).or_default().push(scope);
            }
        }
    }
    Ok(scopes)
}

/// Reads the first skills of each scope. The result is unsorted, and has a skill once for each
/// scope that enables it.
async fn read_enabled(
    db: &mut Db,
    cx: &OpContext<'_>,
    role: Option<&Name>,
    limit_per_scope: i64,
) -> Result<Vec<ActiveSkill>> {
    let sql =
        format!("SELECT {SKILL_LINES_SQL} FROM {ENABLED_SKILLS_SQL} JOIN skills ON skill = name");
    let row = bind_query(sql, cx, role, limit_per_scope).fetch_one(db).await?;
    parse_skill_lines(row.try_get(0)?)
}

/// Returns `sql` as a query with the four parameters of [`ENABLED_SKILLS_SQL`] bound.
fn bind_query(
    sql: String,
    cx: &OpContext<'_>,
    role: Option<&Name>,
    limit_per_scope: i64,
) -> Query<'static, Any, AnyArguments> {
    sqlx::query(AssertSqlSafe(sql))
        .bind(cx.user)
        .bind(cx.workspace())
        .bind(role.map(Name::as_str))
        .bind(limit_per_scope)
}

/// Parses the string that [`SKILL_LINES_SQL`] produces.
fn parse_skill_lines(lines: &str) -> Result<Vec<ActiveSkill>> {
    lines.lines().map(parse_skill_line).collect()
}

fn parse_skill_line(line: &str) -> Result<ActiveSkill> {
    let mut fields = line.split('\t');
    let scope = fields.next().unwrap_or_default();
    let on_request = fields.next().unwrap_or_default();
    let name = fields.next().unwrap_or_default();
    let version = fields.next().unwrap_or_default();
    let description = fields.next().unwrap_or_default();
    let source = fields.next().filter(|json| !json.is_empty());
    Ok(ActiveSkill {
        source: source.map(|json| decode_json(json, "an enabled skill's source")).transpose()?,
        enabled_by: decode_text(scope, "an enabled skill's level")?,
        disable_model_invocation: on_request != "0",
        name: decode_text(name, "an enabled skill's name")?,
        version: version.to_owned(),
        description: description.to_owned(),
    })
}

/// Sorts the skills by scope and then by name, and keeps only the most specific entry for each.
fn sort_and_deduplicate(mut skills: Vec<ActiveSkill>) -> Vec<ActiveSkill> {
    // `EnabledBy` declares its variants from the most specific to the least.
    skills.sort_by(|a, b| (a.enabled_by, &a.name).cmp(&(b.enabled_by, &b.name)));
    let mut seen_names = BTreeSet::new();
    skills.retain(|skill| seen_names.insert(skill.name.clone()));
    skills
}
