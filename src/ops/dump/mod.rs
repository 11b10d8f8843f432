//! The store as a stream of records: a backup, and the way from one store to another.
//!
//! Whoever has opened the store gets and puts all of it. Through a server it is the library and
//! the caller's own rows, so that not even an owner reads another's private notes.

mod export;
mod import;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx::FromRow;

pub use self::export::{Export, FindDamage, Page};
pub use self::import::{Import, Imported};
use super::accounts::{tokens, users};
use super::files::{Content, SentFile};
use super::{Context, Op, apis};
use crate::error::Result;
use crate::model::access::Access;
use crate::model::cybo::Cybo;
use crate::model::memory::Memory;
use crate::model::name::Name;
use crate::model::openapi::Operation;
use crate::model::role::Role;
use crate::model::session::{Entry, Session};
use crate::model::skill::Files;
use crate::model::source::Source;
use crate::model::turns::Turns;

/// In the order of a dump, in which nothing comes before what it refers to. Times are microseconds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    User(users::Row),
    Token(tokens::Row),
    /// One version. The current one comes first.
    Skill {
        name: Name,
        author: String,
        created_at: i64,
        /// The skill's current version, which this one may be.
        latest: String,
        current: Option<Current>,
        files: Files,
    },
    /// Its credential stays sealed.
    Api {
        api: apis::Row,
        operations: Vec<Operation>,
    },
    Role {
        role: Role,
        updated_at: i64,
    },
    Cybo {
        cybo: Cybo,
        updated_at: i64,
    },
    EnabledSkill(Choice),
    AssignedRole(Choice),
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
        turns: Turns,
        persona: Option<String>,
    },
    Event {
        owner: String,
        session: String,
        entry: Entry,
    },
    File {
        owner: String,
        file: SentFile,
        content: Content,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Current {
    pub updated_at: i64,
    /// The source, and the version last fetched from it.
    pub fetched: Option<(Source, String)>,
}

/// A skill or a role that a user has chosen for a workspace.
#[derive(FromRow, Serialize, Deserialize)]
pub struct Choice {
    pub owner: String,
    pub workspace: String,
    pub name: String,
}

impl Record {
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
pub struct Count;

impl Op for Count {
    const NAME: &'static str = "dump/count";
    const ACCESS: Access = Access::Unconfined;
    type Output = BTreeMap<String, usize>;

    async fn run(self, cx: &Context<'_>) -> Result<Self::Output> {
        let counts = sqlx::query_as(
            "SELECT 'note', COUNT(*) FROM memories WHERE owner = $1 AND forgotten_at IS NULL
             UNION ALL SELECT 'skill', COUNT(*) FROM skills UNION ALL SELECT 'role', COUNT(*)
             FROM roles
             UNION ALL SELECT 'cybo', COUNT(*) FROM cybos",
        );
        let counts: Vec<(String, i64)> = counts.bind(cx.user).fetch_all(cx.store.pool()).await?;
        Ok(counts
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(noun, count)| (noun, count as usize))
            .collect())
    }
}
