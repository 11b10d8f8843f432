//! The store as a stream of records: a backup, and the way from one store to another.
//!
//! Whoever has opened the store gets and puts all of it. Through a server it is the library and
//! the caller's own rows, so that not even an owner reads another's private notes.

mod export;
mod import;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx::FromRow;

pub use self::export::{ExportDump, ExportPage, FindDamagedRows};
pub use self::import::{ImportDump, ImportReport};
use super::accounts::{tokens, users};
use super::files::{FileContent, SentFile};
use super::{Op, OpContext, apis};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::cybo::Cybo;
use crate::model::memory::Memory;
use crate::model::name::Name;
use crate::model::openapi::ApiOperation;
use crate::model::role::Role;
use crate::model::session::{Session, StoredEvent};
use crate::model::skill::SkillFiles;
use crate::model::source::SkillSource;
use crate::model::turns::TurnQueue;

/// In the order of a dump, in which nothing comes before what it refers to. Times are microseconds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DumpRecord {
    User(users::UserRow),
    Token(tokens::TokenRow),
    /// One version. The current one comes first.
    Skill {
        name: Name,
        author: String,
        created_at: i64,
        /// The skill's current version, which this one may be.
        latest: String,
        current: Option<CurrentSkillVersion>,
        files: SkillFiles,
    },
    /// Its credential stays sealed.
    Api {
        api: apis::ApiRow,
        operations: Vec<ApiOperation>,
    },
    Role {
        role: Role,
        updated_at: i64,
    },
    Cybo {
        cybo: Cybo,
        updated_at: i64,
    },
    EnabledSkill(WorkspaceSetting),
    AssignedRole(WorkspaceSetting),
    Share {
        owner: String,
        workspace: String,
    },
    /// Its author is its owner. The workspace is empty for the scope `user`.
    Memory {
        workspace: String,
        is_shared: bool,
        memory: Memory,
    },
    Session {
        owner: String,
        session: Box<Session>,
        turns: TurnQueue,
        persona: Option<String>,
    },
    Event {
        owner: String,
        session: String,
        entry: StoredEvent,
    },
    File {
        owner: String,
        file: SentFile,
        content: FileContent,
    },
}

#[derive(Serialize, Deserialize)]
pub struct CurrentSkillVersion {
    pub updated_at: i64,
    /// The source, and the version last fetched from it.
    pub fetched: Option<(SkillSource, String)>,
}

/// A skill or a role that a user has chosen for a workspace.
#[derive(FromRow, Serialize, Deserialize)]
pub struct WorkspaceSetting {
    pub owner: String,
    pub workspace: String,
    pub name: String,
}

impl DumpRecord {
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
            Self::Memory { .. } => "note",
            Self::Session { .. } => "session",
            Self::Event { .. } => "event",
            Self::File { .. } => "file",
        }
    }
}

/// How many notes the user has, and how many skills, roles and cybos there are, by their noun.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountRecords;

impl Op for CountRecords {
    const NAME: &'static str = "dump/count";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = BTreeMap<String, usize>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let counts = sqlx::query_as(
            "SELECT 'note', COUNT(*) FROM memories WHERE owner = $1 AND forgotten_at IS NULL
             UNION ALL SELECT 'skill', COUNT(*) FROM skills UNION ALL SELECT 'role', COUNT(*)
             FROM roles
             UNION ALL SELECT 'cybo', COUNT(*) FROM cybos",
        );
        let counts: Vec<(String, i64)> =
            counts.bind(cx.user).fetch_all(cx.store.read_pool()).await?;
        Ok(counts
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(noun, count)| (noun, count as usize))
            .collect())
    }
}
