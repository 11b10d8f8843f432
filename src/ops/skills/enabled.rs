//! Which skills a caller has: by the role, in the workspace, or everywhere.

use std::collections::{BTreeMap, BTreeSet};

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe, Row};

use crate::error::Result;
use crate::model::brief::{MAX_CATALOG_SKILLS, SkillCatalog};
use crate::model::name::Name;
use crate::model::skill::{ActiveSkill, EnabledBy};
use crate::ops::{OpContext, roles};
use crate::store::{Db, bulk_query};

/// The first `$4` of each way, by name.
const ENABLED: &str = "(
    SELECT skill, 'role' AS via FROM
        (SELECT skill FROM role_skills WHERE role = $3 ORDER BY skill LIMIT $4) AS a
    UNION ALL SELECT skill, 'workspace' FROM
        (SELECT skill FROM enabled_skills WHERE owner = $1 AND workspace = $2 ORDER BY skill LIMIT \
                       $4) AS b
    UNION ALL SELECT skill, 'global' FROM
        (SELECT skill FROM enabled_skills WHERE owner = $1 AND workspace = '' ORDER BY skill LIMIT \
                       $4) AS c
) AS enabled";

/// One line for each, all in one row: every launch asks, and rows cross between threads one by one.
/// No field but the description has a space, and that has no newline.
const LINES: &str = "COALESCE(string_agg(
    via || ' ' || on_request || ' ' || name || ' ' || version || ' ' || description, '\n'), '')";

/// Each by its most specific way, in the order of those, and then by name.
pub async fn list(
    db: &mut Db,
    cx: &OpContext<'_>,
    role: Option<&Name>,
) -> Result<Vec<ActiveSkill>> {
    first(db, cx, role, i64::MAX).await.map(in_order)
}

/// It reads little more than a catalog can hold, however many skills there are.
pub async fn catalog(db: &mut Db, cx: &OpContext<'_>, role: Option<&Name>) -> Result<SkillCatalog> {
    let mut skills = first(db, cx, role, MAX_CATALOG_SKILLS as i64).await?;
    if skills.len() < MAX_CATALOG_SKILLS {
        return Ok(SkillCatalog::within_budget(&in_order(skills)));
    }
    // Those that wait for the user's request are listed wherever they stand.
    let sql = format!(
        "SELECT {LINES}, (SELECT COUNT(*) FROM (
             SELECT skill FROM role_skills WHERE role = $3
             UNION SELECT skill FROM enabled_skills WHERE owner = $1 AND workspace IN ($2, '')
         ) AS counted)
         FROM skills JOIN {ENABLED} ON skill = name
         WHERE on_request = 1 AND EXISTS (SELECT 1 FROM skills WHERE on_request = 1)"
    );
    let rest = query(sql, cx, role, i64::MAX).fetch_one(db).await?;
    skills.extend(parse(rest.try_get(0)?)?);
    let listed = SkillCatalog::within_budget(&in_order(skills)).listed;
    Ok(SkillCatalog { unlisted: rest.try_get::<i64, _>(1)? as usize - listed.len(), listed })
}

/// The ways in which the caller has each of these, the most specific first.
pub async fn scopes_by_skill(
    db: &mut Db,
    cx: &OpContext<'_>,
    names: &[&str],
) -> Result<BTreeMap<String, Vec<EnabledBy>>> {
    let role = roles::effective_role_name(db, cx).await?;
    let sql = "WITH w (skill, role, owner, workspace) AS (VALUES (?, ?, ?, ?)) SELECT skill,
        (SELECT COUNT(*) FROM role_skills r WHERE r.role = w.role AND r.skill = w.skill),
        (SELECT COUNT(*) FROM enabled_skills e
         WHERE e.owner = w.owner AND e.workspace = w.workspace AND e.skill = w.skill),
        (SELECT COUNT(*) FROM enabled_skills e
         WHERE e.owner = w.owner AND e.workspace = '' AND e.skill = w.skill)
        FROM w";
    let rows = bulk_query(db, sql, names, |query, name| {
        query.bind(*name).bind(role.as_ref().map(Name::as_str)).bind(cx.user).bind(cx.workspace())
    });
    let mut ways = BTreeMap::<String, Vec<EnabledBy>>::new();
    for row in rows.await? {
        for (column, via) in (1..).zip([EnabledBy::Role, EnabledBy::Workspace, EnabledBy::Global]) {
            if row.try_get::<i64, _>(column)? > 0 {
                ways.entry(row.try_get(0)?).or_default().push(via);
            }
        }
    }
    Ok(ways)
}

async fn first(
    db: &mut Db,
    cx: &OpContext<'_>,
    role: Option<&Name>,
    limit: i64,
) -> Result<Vec<ActiveSkill>> {
    let sql = format!("SELECT {LINES} FROM {ENABLED} JOIN skills ON skill = name");
    parse(query(sql, cx, role, limit).fetch_one(db).await?.try_get(0)?)
}

fn query(
    sql: String,
    cx: &OpContext<'_>,
    role: Option<&Name>,
    limit: i64,
) -> Query<'static, Any, AnyArguments> {
    let query = sqlx::query(AssertSqlSafe(sql)).bind(cx.user).bind(cx.workspace());
    query.bind(role.map(Name::as_str)).bind(limit)
}

fn parse(lines: &str) -> Result<Vec<ActiveSkill>> {
    let skill = |line: &str| {
        let mut fields = line.splitn(5, ' ');
        let mut field = || fields.next().unwrap_or_default();
        Ok(ActiveSkill {
            enabled_by: serde_json::from_value(field().into())?,
            disable_model_invocation: field() != "0",
            name: field().parse()?,
            version: field().to_owned(),
            description: field().to_owned(),
        })
    };
    lines.lines().map(skill).collect()
}

fn in_order(mut skills: Vec<ActiveSkill>) -> Vec<ActiveSkill> {
    skills.sort_by(|a, b| (a.enabled_by, &a.name).cmp(&(b.enabled_by, &b.name)));
    let mut seen = BTreeSet::new();
    skills.retain(|skill| seen.insert(skill.name.clone()));
    skills
}
