//! Exports and imports the store as a dump, which is a stream of records. A dump serves as a backup
//! and as the way to move data from one store to another.
//!
//! A process that has opened the store itself exports and imports all of it. Through a server, a
//! dump covers only the library (skills, roles, and saved personas, called cybos) and the caller's
//! own rows, so that not even an owner of the server can read another user's private notes.

mod export;
mod import;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

pub use self::export::{ExportDump, ExportPage, FindDamagedRows};
pub use self::import::{ImportDump, ImportReport};
use super::accounts::{tokens, users};
use super::files::SentFile;
use super::mcp_servers::ServerRow;
use super::skills::CurrentSkillVersion;
use super::{Op, OpContext, apis};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::cybo::Cybo;
use crate::model::file_content::FileContent;
use crate::model::ids::SessionId;
use crate::model::instructions::Instructions;
use crate::model::memory::Memory;
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::session::{Session, StoredEvent};
use crate::model::skill::SkillFiles;
use crate::model::time::UnixMicros;
use crate::model::turns::TurnQueue;
use crate::openapi::{ApiOperation, StoredDefinitions};

/// One record of a dump.
///
/// The variants are listed in the order in which they appear in a dump, so that no record comes
/// before one that it refers to.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DumpRecord {
    /// A user's account.
    User(users::UserRow),
    /// A token that was issued by a login or created by its user.
    Token(tokens::TokenRow),
    /// One version of a skill. A skill's current version comes before its other versions.
    Skill {
        name: Name,
        author: String,
        created_at: UnixMicros,
        /// The id of the skill's current version, which may be this one.
        latest: String,
        /// The details of the current version. They are present only in the record of that version.
        current: Option<CurrentSkillVersion>,
        files: SkillFiles,
    },
    /// An extension API. Its credential stays encrypted.
    Api {
        api: apis::table::ApiRow,
        operations: Vec<ApiOperation>,
        #[serde(default)]
        definitions: StoredDefinitions,
    },
    /// A role.
    Role { role: Role, updated_at: UnixMicros },
    /// A stored cybo.
    Cybo { cybo: Cybo, updated_at: UnixMicros },
    /// A skill that a user has enabled.
    EnabledSkill(WorkspaceSetting),
    /// A role that a user has assigned to a workspace.
    AssignedRole(WorkspaceSetting),
    /// A third-party MCP server.
    McpServer(ServerRow),
    /// A file of standing instructions.
    Instructions { owner: String, instructions: Instructions },
    /// A workspace whose notes `owner` shares with the other users.
    Share { owner: String, workspace: String },
    /// A note. It belongs to its author.
    Memory {
        /// The id of the note's workspace. It is empty for a note in the `user` scope.
        workspace: String,
        /// Whether the author shared that workspace in the store that was exported.
        is_shared: bool,
        memory: Memory,
    },
    /// A session, with its unfinished turns cancelled.
    Session {
        owner: String,
        session: Box<Session>,
        turns: TurnQueue,
        /// The session's copy of the prompt of its cybo, if it has one.
        persona: Option<String>,
    },
    /// One event of the session with the id `session`.
    Event { owner: String, session: SessionId, entry: StoredEvent },
    /// A file that a session's agent has sent to its user.
    File { owner: String, file: SentFile, content: FileContent },
}

/// A skill or a role that a user has chosen for a workspace.
#[derive(FromRow, Serialize, Deserialize)]
pub struct WorkspaceSetting {
    pub owner: String,
    /// The id of the workspace. It is empty if the setting applies to all of the user's workspaces.
    pub workspace: String,
    /// The name of the skill or the role.
    pub name: String,
}

impl DumpRecord {
    /// Returns the noun by which reports and errors refer to this kind of record.
    fn noun(&self) -> &'static str {
        match self {
            Self::User(_) => "user",
            Self::Token(_) => "token",
            Self::Skill { .. } => "skill version",
            Self::Api { .. } => "API",
            Self::Role { .. } => "role",
            Self::Cybo { .. } => "cybo",
            Self::EnabledSkill(_) | Self::AssignedRole(_) | Self::Share { .. } => {
                "workspace setting"
            }
            Self::McpServer(_) => "MCP server",
            Self::Instructions { .. } => "instructions file",
            Self::Memory { .. } => "note",
            Self::Session { .. } => "session",
            Self::Event { .. } => "event",
            Self::File { .. } => "file",
        }
    }
}

/// An operation that counts the user's notes and the store's skills, roles and cybos.
///
/// The counts are keyed by noun, such as `note`. A count of zero is left out.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountRecords;

impl Op for CountRecords {
    const NAME: &'static str = "dump/count";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = BTreeMap<String, usize>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let counts: Vec<(String, i64)> = sqlx::query_as(
            "SELECT 'note', COUNT(*) FROM memories WHERE owner = $1 AND forgotten_at IS NULL
             UNION ALL SELECT 'skill', COUNT(*) FROM skills
             UNION ALL SELECT 'role', COUNT(*) FROM roles
             UNION ALL SELECT 'cybo', COUNT(*) FROM cybos",
        )
        .bind(cx.user)
        .fetch_all(cx.store.read_pool())
        .await?;
        Ok(counts
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(noun, count)| (noun, count as usize))
            .collect())
    }
}
