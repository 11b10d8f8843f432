//! Reads a dump, a page at a time.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{FromRow, Row};

use super::{CurrentSkillVersion, DumpRecord};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::ops::{
    LARGE_RESPONSE_TIMEOUT, Op, OpContext, apis, cybos, files, memory, roles, sessions,
};
use crate::store::Db;

#[derive(Debug, Clone, Copy)]
enum Section {
    Users,
    Tokens,
    Skills,
    Apis,
    Roles,
    Cybos,
    EnabledSkills,
    AssignedRoles,
    Shares,
    Memories,
    Sessions,
    Events,
    Files,
}

/// Each query has a `key` to page by, after `$1`. `$2` is the user whose rows are wanted, or empty for everyone's.
const SECTIONS: [(Section, &str); 13] = [
    (Section::Users, "SELECT name AS key, * FROM users WHERE $2 = ''"),
    (
        Section::Tokens,
        "SELECT digest AS key, * FROM tokens WHERE $2 = '' AND kind IN ('login', 'created')",
    ),
    (
        Section::Skills,
        "SELECT skill || CASE v.version WHEN s.version THEN ' ' ELSE ' ~' || v.version END AS key,
         v.*, s.version AS current, source, source_version, updated_at
         FROM skill_versions v JOIN skills s ON name = skill WHERE $2 = $2 AND skill IN
         ((SELECT MAX(name) FROM skills WHERE name < $1),
          (SELECT MIN(name) FROM skills WHERE name > $1))",
    ),
    (Section::Apis, "SELECT name AS key, * FROM apis WHERE $2 = ''"),
    (Section::Roles, "SELECT name AS key, updated_at FROM roles WHERE $2 = $2"),
    (Section::Cybos, "SELECT slug AS key, * FROM cybos WHERE $2 = $2"),
    (
        Section::EnabledSkills,
        "SELECT owner || ' ' || skill || ' ' || workspace AS key, owner, workspace, skill AS name
         FROM enabled_skills WHERE $2 IN ('', owner)",
    ),
    (
        Section::AssignedRoles,
        "SELECT owner || ' ' || workspace AS key, owner, workspace, role AS name
         FROM assigned_roles WHERE $2 IN ('', owner)",
    ),
    (
        Section::Shares,
        "SELECT owner || ' ' || workspace AS key, * FROM shared_workspaces WHERE $2 = ''",
    ),
    (
        Section::Memories,
        "SELECT id AS key, *, (SELECT COUNT(*) FROM shared_workspaces s
                         WHERE s.owner = m.owner AND s.workspace = m.workspace) AS shares
         FROM memories m WHERE $2 IN ('', owner)",
    ),
    (
        Section::Sessions,
        "SELECT id AS key, id, owner, s.session, turns, prompt
         FROM session_rows s LEFT JOIN personas p ON p.session = id WHERE $2 IN ('', owner)",
    ),
    (
        Section::Events,
        "SELECT e.session || ' ' || number AS key, owner, e.*
         FROM events e JOIN sessions ON id = e.session WHERE $2 IN ('', owner)",
    ),
    (
        Section::Files,
        "SELECT f.id AS key, owner, f.* FROM files f
                      JOIN sessions s ON s.id = f.session WHERE $2 IN ('', owner)",
    ),
];

/// A page holds fewer of what can be large, which bounds the memory that it takes.
impl Section {
    /// The rows after the key `$1`. Events are too many to sort by a key that no index has.
    fn paging(self) -> &'static str {
        match self {
            Self::Events => {
                "WHERE (session, number) > (substr($1, 1, 16), CAST('0' || substr($1, 18) AS \
                 BIGINT))
                 ORDER BY session, number"
            }
            _ => "WHERE key > $1 ORDER BY key",
        }
    }

    /// Returns the error that names the row with this key, and says how to be rid of it.
    fn damaged(self, key: &str) -> Error {
        let key = key.trim();
        match (self, key.split_once(' ')) {
            (Self::Sessions, _) => sessions::table::damaged_session_error(key),
            (Self::Events, Some((session, number))) => {
                sessions::table::damaged_event_error(session, number)
            }
            (Self::Memories, _) => memory::damaged_error(key),
            _ => {
                let message = format!("the row `{key}` among the {self:?} is damaged");
                Error::new(ErrorKind::Damaged, message).hint("remove it, and add it again")
            }
        }
    }

    fn page_size(self) -> i64 {
        match self {
            Self::Skills | Self::Apis | Self::Files => 1,
            Self::Roles | Self::Cybos | Self::Sessions => 10,
            Self::Events => 50,
            Self::Users
            | Self::Tokens
            | Self::EnabledSkills
            | Self::AssignedRoles
            | Self::Shares
            | Self::Memories => 200,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ExportCursor {
    section: usize,
    after: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ExportDump {
    pub cursor: ExportCursor,
    /// Only the library and the caller's own rows, even with the store open.
    pub is_personal: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ExportPage {
    /// Whose dump it is.
    pub user: String,
    /// A skill's record has no files yet, as they are fetched in pieces: see [`Page::skill`].
    pub records: Vec<DumpRecord>,
    /// The version of that skill.
    skill_version: Option<String>,
    /// Says of each row that cannot be read, and so is left out, which it is.
    pub damaged: Vec<Error>,
    pub next: Option<ExportCursor>,
}

/// Reads the rows that an export would, but for those with files, and names the damaged ones.
#[derive(Debug, Serialize, Deserialize)]
pub struct FindDamagedRows;

impl Op for FindDamagedRows {
    const NAME: &'static str = "dump/find-damage";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Vec<Error>;

    fn max_wait(&self) -> Duration {
        Duration::from_secs(120)
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Error>> {
        let mut damaged = Vec::new();
        let mut next = Some(ExportCursor::default());
        while let Some(cursor) = next {
            match SECTIONS.get(cursor.section) {
                None => break,
                Some((Section::Skills | Section::Files, _)) => next = Some(cursor.next_section()),
                Some(_) => {
                    let mut page = ExportDump { cursor, is_personal: false }.run(cx).await?;
                    damaged.append(&mut page.damaged);
                    next = page.next;
                }
            }
        }
        Ok(damaged)
    }
}

impl ExportCursor {
    fn next_section(&self) -> Self {
        Self { section: self.section + 1, after: String::new() }
    }
}

impl Op for ExportDump {
    const NAME: &'static str = "dump/export";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    const HAS_LARGE_RESPONSE: bool = true;
    type Output = ExportPage;

    fn max_wait(&self) -> Duration {
        LARGE_RESPONSE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<ExportPage> {
        let mut page = ExportPage { user: cx.user.to_owned(), ..ExportPage::default() };
        let Some((section, sql)) = SECTIONS.get(self.cursor.section) else {
            // At the end, so that what can be read is still written, but never as a whole dump.
            if cx.has_direct_store_access() {
                cx.store.check_integrity().await?;
            }
            return Ok(page);
        };
        if matches!(section, Section::Sessions | Section::Events | Section::Files)
            && !cx.principal.grant.is_full
        {
            return Ok(page);
        }
        let whose = if cx.has_direct_store_access() && !self.is_personal { "" } else { cx.user };
        let mut db = cx.store.read().await?;
        let mut select = async |columns: &str, limit: i64| -> Result<Vec<AnyRow>> {
            let sql =
                format!("SELECT {columns} FROM ({sql}) AS section {} LIMIT $3", section.paging());
            let query = sqlx::query(sqlx::AssertSqlSafe(sql)).bind(&self.cursor.after).bind(whose);
            Ok(query.bind(limit).fetch_all(&mut *db).await?)
        };
        // Text that is not UTF-8 fails its whole query. So ask for one row, and then only for its key.
        let mut limit = section.page_size();
        let mut rows = select("*", limit).await;
        let mut is_readable = true;
        for columns in ["*", "key"] {
            if rows.as_ref().is_err_and(|error| error.kind == ErrorKind::Damaged) {
                limit = 1;
                is_readable = columns == "*";
                rows = select(columns, limit).await;
            }
        }
        let rows = rows?;
        for row in &rows {
            let key: String = row.try_get("key")?;
            if !is_readable {
                page.damaged.push(section.damaged(&key));
                continue;
            }
            match record(&mut db, *section, row).await {
                Ok(record) => page.records.extend(record),
                Err(error) if matches!(error.kind, ErrorKind::Damaged | ErrorKind::Invalid) => {
                    page.damaged.push(section.damaged(&key));
                }
                Err(error) => return Err(error),
            }
            if let Section::Skills = section {
                page.skill_version = row.try_get("version")?;
            }
        }
        page.next = Some(match rows.last().filter(|_| rows.len() as i64 == limit) {
            Some(last) => {
                ExportCursor { section: self.cursor.section, after: last.try_get("key")? }
            }
            None => self.cursor.next_section(),
        });
        Ok(page)
    }
}

impl ExportPage {
    /// Returns the skill on this page, with its version and the place for its files.
    pub fn skill_mut(&mut self) -> Option<(&Name, &str, &mut SkillFiles)> {
        match (self.records.first_mut()?, &self.skill_version) {
            (DumpRecord::Skill { name, files, .. }, Some(version)) => Some((name, version, files)),
            _ => None,
        }
    }
}

async fn record(db: &mut Db, section: Section, row: &AnyRow) -> Result<Option<DumpRecord>> {
    let text = |column: &str| row.try_get::<String, _>(column);
    Ok(Some(match section {
        Section::Users => DumpRecord::User(FromRow::from_row(row)?),
        Section::Tokens => DumpRecord::Token(FromRow::from_row(row)?),
        Section::Skills => {
            let (name, version): (Name, _) = (text("skill")?.parse()?, text("version")?);
            let source = row
                .try_get::<Option<String>, _>("source")?
                .as_deref()
                .map(serde_json::from_str)
                .transpose()?;
            let current = CurrentSkillVersion {
                updated_at: row.try_get("updated_at")?,
                fetched: source.zip(row.try_get("source_version")?),
            };
            DumpRecord::Skill {
                author: text("author")?,
                created_at: row.try_get("created_at")?,
                current: (version == text("current")?).then_some(current),
                latest: text("current")?,
                files: SkillFiles::default(),
                name,
            }
        }
        Section::Apis => DumpRecord::Api {
            api: FromRow::from_row(row)?,
            operations: apis::list_operations(db, &text("name")?).await?,
        },
        Section::Roles => DumpRecord::Role {
            role: roles::get(db, &text("key")?.parse()?).await?,
            updated_at: row.try_get("updated_at")?,
        },
        Section::Cybos => DumpRecord::Cybo {
            cybo: cybos::CyboRow::from_row(row)?.into_cybo()?,
            updated_at: row.try_get("updated_at")?,
        },
        Section::EnabledSkills => DumpRecord::EnabledSkill(FromRow::from_row(row)?),
        Section::AssignedRoles => DumpRecord::AssignedRole(FromRow::from_row(row)?),
        Section::Shares => {
            DumpRecord::Share { owner: text("owner")?, workspace: text("workspace")? }
        }
        Section::Sessions => {
            let (session, mut turns) = sessions::table::parse(row)?;
            turns.cancel_all_and_revoke();
            DumpRecord::Session {
                owner: text("owner")?,
                session: session.into(),
                turns,
                persona: row.try_get("prompt")?,
            }
        }
        Section::Files => {
            let (file, content) = files::parse_row(row)?;
            DumpRecord::File { owner: text("owner")?, file, content }
        }
        Section::Events => DumpRecord::Event {
            owner: text("owner")?,
            session: text("session")?,
            entry: sessions::EventRow::from_row(row)?.into_entry()?,
        },
        Section::Memories => {
            let memory = memory::MemoryRow::from_row(row)?.into_memory()?;
            if memory::has_expired(&memory) {
                return Ok(None);
            }
            let is_shared = row.try_get::<i64, _>("shares")? > 0;
            DumpRecord::Memory { workspace: text("workspace")?, is_shared, memory }
        }
    }))
}
