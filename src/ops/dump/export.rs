//! Exports the store as a dump, one page of records at a time.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{FromRow, Row};

use super::DumpRecord;
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::instructions::Instructions;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::ops::skills::CurrentSkillVersion;
use crate::ops::{
    LARGE_RESPONSE_TIMEOUT, Op, OpContext, apis, cybos, files, memory, roles, sessions,
};
use crate::store::{Db, decode_json, decode_text};

/// The time allowed for [`FindDamagedRows`], which reads most of the store.
const DAMAGE_SCAN_TIMEOUT: Duration = Duration::from_secs(120);

/// The owner filter that selects the rows of all users.
const ALL_OWNERS: &str = "";

/// A part of a dump that holds one kind of record. The names of the variants appear in errors.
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
    McpServers,
    Instructions,
    Shares,
    Memories,
    Sessions,
    Events,
    Files,
}

/// The sections of a dump in order, each with the query that selects its rows.
///
/// Each query selects a `key` column to page by, and `$1` is the last key of the previous page.
/// `$2` is the user whose rows are wanted, or [`ALL_OWNERS`]. A query uses `$2` in one of three
/// ways:
///
/// - `$2 IN ('', owner)` selects that user's rows, or the rows of all users.
/// - `$2 = ''` selects rows only for a dump of the whole store.
/// - `$2 = $2` is always true. It is for the library (skills, roles and saved personas, called
///   cybos), which is part of every dump.
const SECTIONS: [(Section, &str); 15] = [
    (Section::Users, "SELECT name AS key, * FROM users WHERE $2 = ''"),
    (
        Section::Tokens,
        "SELECT digest AS key, * FROM tokens WHERE $2 = '' AND kind IN ('login', 'created')",
    ),
    // The key sorts a skill's current version before its other versions. A page has a single row,
    // so the query only looks at the skill that the cursor is in and at the next skill.
    (
        Section::Skills,
        "SELECT
             skill || CASE versions.version
                 WHEN skills.version THEN ' ' ELSE ' ~' || versions.version END AS key,
             versions.*, skills.version AS current, source, source_version, updated_at
         FROM skill_versions AS versions JOIN skills ON name = skill
         WHERE $2 = $2 AND skill IN (
             (SELECT MAX(name) FROM skills WHERE name < $1),
             (SELECT MIN(name) FROM skills WHERE name > $1)
         )",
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
    // A role's servers have no owner, and are part of the library.
    (
        Section::McpServers,
        "SELECT name || ' ' || owner || ' ' || role || ' ' || workspace AS key, *
         FROM mcp_servers WHERE $2 IN ('', owner) OR owner = ''",
    ),
    (
        Section::Instructions,
        "SELECT owner || ' ' || name AS key, * FROM instructions WHERE $2 IN ('', owner)",
    ),
    (
        Section::Shares,
        "SELECT owner || ' ' || workspace AS key, * FROM shared_workspaces WHERE $2 = ''",
    ),
    (
        Section::Memories,
        "SELECT id AS key, *, (
             SELECT COUNT(*) FROM shared_workspaces AS shared
             WHERE shared.owner = memories.owner AND shared.workspace = memories.workspace
         ) AS share_count
         FROM memories WHERE $2 IN ('', owner)",
    ),
    (
        Section::Sessions,
        "SELECT id AS key, id, owner, prompt
         FROM sessions LEFT JOIN personas ON personas.session = id
         WHERE $2 IN ('', owner)",
    ),
    (
        Section::Events,
        "SELECT events.session || ' ' || number AS key, owner, events.*
         FROM events JOIN sessions ON id = events.session
         WHERE $2 IN ('', owner)",
    ),
    (
        Section::Files,
        "SELECT files.id AS key, owner, files.*
         FROM files JOIN sessions ON sessions.id = files.session
         WHERE $2 IN ('', owner)",
    ),
];

impl Section {
    /// Returns the SQL clauses that select the rows after the key `$1`, in order.
    fn paging_clauses(self) -> &'static str {
        match self {
            // There are too many events to sort them by `key`, which has no index. So the key is
            // split back into the session's id (16 characters) and the event's number. The leading
            // zero makes the empty key of the first page a valid number.
            Self::Events => {
                "WHERE (session, number) >
                     (substr($1, 1, 16), CAST('0' || substr($1, 18) AS BIGINT))
                 ORDER BY session, number"
            }
            _ => "WHERE key > $1 ORDER BY key",
        }
    }

    /// Returns the error that names the damaged row with this key, and says how to remove it.
    fn damaged_row_error(self, key: &str) -> Error {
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

    /// Returns the number of rows on a full page. Sections whose rows can be large have fewer rows
    /// on a page, which limits the memory that a page takes.
    fn page_size(self) -> i64 {
        match self {
            Self::Skills | Self::Apis | Self::Files => 1,
            Self::Roles | Self::Cybos | Self::Sessions | Self::Instructions => 10,
            Self::Events | Self::McpServers => 50,
            Self::Users
            | Self::Tokens
            | Self::EnabledSkills
            | Self::AssignedRoles
            | Self::Shares
            | Self::Memories => 200,
        }
    }
}

/// A position in a dump. The default is the start of the dump.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ExportCursor {
    /// The index of the section in [`SECTIONS`].
    section: usize,
    /// The key of the last row that was read. It is empty at the start of a section.
    after: String,
}

impl ExportCursor {
    /// Returns the cursor for the start of the following section.
    fn next_section(&self) -> Self {
        Self { section: self.section + 1, after: String::new() }
    }
}

/// An operation that returns one page of a dump.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ExportDump {
    pub cursor: ExportCursor,
    /// Whether to export only the library and the caller's own rows, even if the caller has direct
    /// access to the store.
    pub is_personal: bool,
}

/// One page of a dump.
#[derive(Default, Serialize, Deserialize)]
pub struct ExportPage {
    /// The user who is exporting the dump.
    pub user: String,
    /// The records on this page. The record of a skill has no files yet, because those are fetched
    /// separately, in chunks. See [`ExportPage::skill_mut`].
    pub records: Vec<DumpRecord>,
    /// The version of the skill on this page, if the page holds a skill.
    skill_version: Option<String>,
    /// One error for each row that was left out because it cannot be read. The error names the row.
    pub damaged: Vec<Error>,
    /// The cursor for the next page, or `None` if this page is the last.
    pub next: Option<ExportCursor>,
}

impl ExportPage {
    /// Returns the name and the version of the skill on this page, together with its files for the
    /// caller to fill in. Returns `None` if the page holds no skill.
    pub fn skill_mut(&mut self) -> Option<(&Name, &str, &mut SkillFiles)> {
        let DumpRecord::Skill { name, files, .. } = self.records.first_mut()? else { return None };
        let version = self.skill_version.as_deref()?;
        Some((name, version, files))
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
        let Some(&(section, sql)) = SECTIONS.get(self.cursor.section) else {
            // The integrity check comes after the last section. That way everything readable in a
            // damaged store is still exported, but the dump is never taken for a complete one.
            if cx.has_direct_store_access() {
                cx.store.check_integrity().await?;
            }
            return Ok(page);
        };
        // Only a full token may read sessions. Their sections come last, so the dump ends here.
        let is_session_data =
            matches!(section, Section::Sessions | Section::Events | Section::Files);
        if is_session_data && !cx.principal.grant.is_full {
            return Ok(page);
        }

        let is_whole_store = cx.has_direct_store_access() && !self.is_personal;
        let owner_filter = if is_whole_store { ALL_OWNERS } else { cx.user };
        let query = PageQuery { section, sql, after_key: &self.cursor.after, owner_filter };
        let mut db = cx.store.read().await?;
        let fetched = query.fetch(&mut db).await?;

        for row in &fetched.rows {
            let key: String = row.try_get("key")?;
            if fetched.has_only_keys {
                page.damaged.push(section.damaged_row_error(&key));
                continue;
            }
            match read_record(&mut db, section, row).await {
                Ok(Some(record)) => page.records.push(record),
                Ok(None) => {}
                Err(error) if matches!(error.kind, ErrorKind::Damaged | ErrorKind::Invalid) => {
                    page.damaged.push(section.damaged_row_error(&key));
                }
                Err(error) => return Err(error),
            }
            if let Section::Skills = section {
                page.skill_version = row.try_get("version")?;
            }
        }

        // A page that is not full is the last one of its section.
        let is_page_full = fetched.rows.len() as i64 == fetched.limit;
        let next = match fetched.rows.last() {
            Some(last_row) if is_page_full => {
                ExportCursor { section: self.cursor.section, after: last_row.try_get("key")? }
            }
            _ => self.cursor.next_section(),
        };
        page.next = Some(next);
        Ok(page)
    }
}

/// An operation that returns one error for each damaged row.
///
/// It reads the same rows as an export, except for those that hold files: skills and sent files.
#[derive(Debug, Serialize, Deserialize)]
pub struct FindDamagedRows;

impl Op for FindDamagedRows {
    const NAME: &'static str = "dump/find-damage";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Vec<Error>;

    fn max_wait(&self) -> Duration {
        DAMAGE_SCAN_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Error>> {
        let mut damaged = Vec::new();
        let mut next_cursor = Some(ExportCursor::default());
        while let Some(cursor) = next_cursor {
            let Some((section, _)) = SECTIONS.get(cursor.section) else { break };
            if matches!(section, Section::Skills | Section::Files) {
                next_cursor = Some(cursor.next_section());
                continue;
            }
            let mut page = ExportDump { cursor, is_personal: false }.run(cx).await?;
            damaged.append(&mut page.damaged);
            next_cursor = page.next;
        }
        Ok(damaged)
    }
}

/// The query for one page of a section.
struct PageQuery<'a> {
    section: Section,
    /// The section's query from [`SECTIONS`].
    sql: &'static str,
    /// The last key of the previous page.
    after_key: &'a str,
    /// The user whose rows are wanted, or [`ALL_OWNERS`].
    owner_filter: &'a str,
}

/// The rows that were fetched for one page.
struct FetchedRows {
    rows: Vec<AnyRow>,
    /// The number of rows that were asked for.
    limit: i64,
    /// Whether only the `key` column was fetched, because the rest of the row is damaged.
    has_only_keys: bool,
}

impl PageQuery<'_> {
    /// Fetches the rows of the page.
    ///
    /// One row with text that is not UTF-8 makes the whole query fail. If that happens, this asks
    /// for a single row. If that row is the damaged one, this asks for only its key, so that the
    /// export can report the row and continue after it.
    async fn fetch(&self, db: &mut Db) -> Result<FetchedRows> {
        for limit in [self.section.page_size(), 1] {
            match self.select(db, "*", limit).await {
                Ok(rows) => return Ok(FetchedRows { rows, limit, has_only_keys: false }),
                Err(error) if error.kind == ErrorKind::Damaged => {}
                Err(error) => return Err(error),
            }
        }
        let rows = self.select(db, "key", 1).await?;
        Ok(FetchedRows { rows, limit: 1, has_only_keys: true })
    }

    /// Selects `columns` from the first `limit` rows after the cursor.
    async fn select(&self, db: &mut Db, columns: &str, limit: i64) -> Result<Vec<AnyRow>> {
        let paging = self.section.paging_clauses();
        let sql = format!("SELECT {columns} FROM ({}) AS section {paging} LIMIT $3", self.sql);
        let rows = sqlx::query(sqlx::AssertSqlSafe(sql))
            .bind(self.after_key)
            .bind(self.owner_filter)
            .bind(limit)
            .fetch_all(db)
            .await?;
        Ok(rows)
    }
}

/// Converts a row of `section` to a record. Returns `None` for a forgotten note that can no longer
/// be restored, which is left out of the dump.
async fn read_record(db: &mut Db, section: Section, row: &AnyRow) -> Result<Option<DumpRecord>> {
    let record = match section {
        Section::Users => DumpRecord::User(FromRow::from_row(row)?),
        Section::Tokens => DumpRecord::Token(FromRow::from_row(row)?),
        Section::Skills => read_skill_record(row)?,
        Section::Apis => DumpRecord::Api {
            api: FromRow::from_row(row)?,
            operations: apis::table::list_operations(db, &text_column(row, "name")?).await?,
            definitions: apis::table::list_definitions(db, &text_column(row, "name")?).await?,
        },
        Section::Roles => {
            let name: Name = decode_text(row.try_get("key")?, "a role's name")?;
            let role = roles::get(db, &name).await?;
            DumpRecord::Role { role, updated_at: row.try_get("updated_at")? }
        }
        Section::Cybos => DumpRecord::Cybo {
            cybo: cybos::CyboRow::from_row(row)?.into_cybo()?,
            updated_at: row.try_get("updated_at")?,
        },
        Section::EnabledSkills => DumpRecord::EnabledSkill(FromRow::from_row(row)?),
        Section::AssignedRoles => DumpRecord::AssignedRole(FromRow::from_row(row)?),
        Section::McpServers => DumpRecord::McpServer(FromRow::from_row(row)?),
        Section::Instructions => DumpRecord::Instructions {
            owner: text_column(row, "owner")?,
            instructions: Instructions {
                name: text_column(row, "name")?,
                text: text_column(row, "text")?,
            },
        },
        Section::Shares => DumpRecord::Share {
            owner: text_column(row, "owner")?,
            workspace: text_column(row, "workspace")?,
        },
        Section::Memories => {
            let memory = memory::MemoryRow::from_row(row)?.into_memory()?;
            if memory::has_expired(&memory) {
                return Ok(None);
            }
            let share_count: i64 = row.try_get("share_count")?;
            let workspace = text_column(row, "workspace")?;
            DumpRecord::Memory { workspace, is_shared: share_count > 0, memory }
        }
        Section::Sessions => {
            let owner = text_column(row, "owner")?;
            let (session, mut turns) =
                sessions::table::get(db, &owner, &row.try_get("id")?).await?;
            // The copy must not run a turn that the original session may also run.
            turns.cancel_all_and_revoke();
            DumpRecord::Session {
                owner,
                session: Box::new(session),
                turns,
                persona: row.try_get("prompt")?,
            }
        }
        Section::Events => DumpRecord::Event {
            owner: text_column(row, "owner")?,
            session: row.try_get("session")?,
            entry: sessions::EventRow::from_row(row)?.into_stored_event()?,
        },
        Section::Files => {
            let (file, content) = files::parse_row(row)?;
            DumpRecord::File { owner: text_column(row, "owner")?, file, content }
        }
    };
    Ok(Some(record))
}

/// Converts a row of [`Section::Skills`] to a record that has no files yet.
fn read_skill_record(row: &AnyRow) -> Result<DumpRecord> {
    let name: Name = decode_text(row.try_get("skill")?, "a skill's name")?;
    let version = text_column(row, "version")?;
    let source_json: Option<String> = row.try_get("source")?;
    let source = source_json.map(|json| decode_json(&json, "a skill's source")).transpose()?;
    let updated_at = row.try_get("updated_at")?;
    let source_version: Option<String> = row.try_get("source_version")?;
    let author = text_column(row, "author")?;
    let created_at = row.try_get("created_at")?;
    let latest = text_column(row, "current")?;

    let current = if version == latest {
        Some(CurrentSkillVersion { updated_at, fetched: source.zip(source_version) })
    } else {
        None
    };
    let files = SkillFiles::default();
    Ok(DumpRecord::Skill { name, author, created_at, latest, current, files })
}

fn text_column(row: &AnyRow, column: &str) -> Result<String> {
    Ok(row.try_get(column)?)
}
