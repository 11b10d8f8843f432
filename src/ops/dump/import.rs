//! Adds a dump's records to the store. It replaces nothing, so it can be repeated.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use super::{DumpRecord, WorkspaceSetting};
use crate::error::{Error, Result};
use crate::model::access::{self, AccessLevel};
use crate::model::cybo::Cybo;
use crate::model::memory::Memory;
use crate::model::name::Name;
use crate::model::openapi::ApiOperation;
use crate::model::role::Role;
use crate::model::session::{self, Session, StoredEvent};
use crate::model::turns::TurnQueue;
use crate::ops::accounts::{tokens, users};
use crate::ops::files::{self, FileContent, SentFile};
use crate::ops::sessions::table as sessions;
use crate::ops::{
    ALL_WORKSPACES, Op, OpContext, apis, cybos, memory, roles, skills, timestamp_from_micros,
    tombstones, workspace,
};
use crate::store::Db;

#[derive(Serialize, Deserialize)]
pub struct ImportDump {
    /// Whose dump it is. Their rows become the caller's, unless the store is open and has that user.
    pub user: String,
    /// Add private notes even where that lets the team read them.
    pub publish: bool,
    pub records: Vec<DumpRecord>,
}

/// The counts are by noun.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ImportReport {
    pub added: BTreeMap<String, usize>,
    pub present: BTreeMap<String, usize>,
    /// Accounts and other users' rows, which only a process that has opened the store may add.
    pub refused: BTreeMap<String, usize>,
    /// What the store has otherwise under the same name, and has kept so.
    pub conflicts: BTreeSet<String>,
    /// How many private notes were left out of each workspace that their author shares here.
    pub withheld: BTreeMap<String, usize>,
    /// Tokens and sharing that were ended in this store, and stay so.
    pub withdrawn: BTreeMap<String, usize>,
    /// Events and files whose session is neither in the dump nor in the store.
    pub orphaned: BTreeMap<String, usize>,
}

enum Outcome {
    Added,
    Present,
    Refused,
    Withdrawn,
    Orphaned,
    Withheld { workspace: String },
    Conflict(String),
}

impl ImportReport {
    pub fn merge(&mut self, more: Self) {
        for (counts, more) in [
            (&mut self.added, more.added),
            (&mut self.present, more.present),
            (&mut self.refused, more.refused),
            (&mut self.withheld, more.withheld),
            (&mut self.withdrawn, more.withdrawn),
            (&mut self.orphaned, more.orphaned),
        ] {
            more.into_iter().for_each(|(noun, count)| *counts.entry(noun).or_default() += count);
        }
        self.conflicts.extend(more.conflicts);
    }
}

impl Op for ImportDump {
    const NAME: &'static str = "dump/import";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = ImportReport;

    async fn run(self, cx: &OpContext<'_>) -> Result<ImportReport> {
        let (mut db, mut imported) = (cx.store.write().await?, ImportReport::default());
        let is_known =
            cx.has_direct_store_access() && users::find(&mut db, &self.user).await?.is_some();
        let heir = if is_known { &self.user } else { cx.user };
        let importer = Importer { cx, dumps_user: &self.user, heir, publish: self.publish };
        for record in self.records {
            let noun = record.noun();
            let counts = match importer
                .add(&mut db, record)
                .await
                .map_err(|error| error.with_context(format!("a {noun}")))?
            {
                Outcome::Added => &mut imported.added,
                Outcome::Present => &mut imported.present,
                Outcome::Refused => &mut imported.refused,
                Outcome::Withdrawn => &mut imported.withdrawn,
                Outcome::Orphaned => &mut imported.orphaned,
                Outcome::Withheld { workspace } => {
                    *imported.withheld.entry(workspace).or_default() += 1;
                    continue;
                }
                Outcome::Conflict(thing) => {
                    imported.conflicts.insert(thing);
                    continue;
                }
            };
            *counts.entry(noun.to_owned()).or_default() += 1;
        }
        db.commit().await?;
        Ok(imported)
    }
}

struct Importer<'a> {
    cx: &'a OpContext<'a>,
    dumps_user: &'a str,
    /// Who gets that user's rows.
    heir: &'a str,
    publish: bool,
}

impl Importer<'_> {
    async fn add(&self, db: &mut Db, record: DumpRecord) -> Result<Outcome> {
        let (is_direct, is_full) =
            (self.cx.has_direct_store_access(), self.cx.principal.grant.is_full);
        match record {
            DumpRecord::User(_)
            | DumpRecord::Token(_)
            | DumpRecord::Share { .. }
            | DumpRecord::Api { .. }
                if !is_direct =>
            {
                Ok(Outcome::Refused)
            }
            DumpRecord::Session { .. } | DumpRecord::Event { .. } | DumpRecord::File { .. }
                if !is_full =>
            {
                Ok(Outcome::Refused)
            }
            DumpRecord::Token(tokens::TokenRow { ref owner, digest: ref thing, .. })
            | DumpRecord::Share { ref owner, workspace: ref thing }
                if tombstones::exists(db, owner, thing).await? =>
            {
                Ok(Outcome::Withdrawn)
            }
            DumpRecord::User(user) => users::restore(db, user).await.map(Outcome::of),
            DumpRecord::Token(token) => token.insert(db).await.map(Outcome::of),
            DumpRecord::Share { owner, workspace } => {
                access::validate_workspace_id(&workspace)?;
                workspace::share(db, &owner, &workspace).await.map(Outcome::of)
            }
            DumpRecord::Skill { name, author, created_at, latest, current, files } => {
                if skills::current_version(db, &name).await?.is_some_and(|stored| stored != latest)
                {
                    return Ok(Outcome::Conflict(format!("skill `{name}`")));
                }
                let (author, time) =
                    (self.author(Some(author)), timestamp_from_micros(created_at)?);
                skills::restore(db, &name, &files, &author, time.as_microsecond(), current)
                    .await
                    .map(Outcome::of)
            }
            DumpRecord::Api { api, operations } => self.add_api(db, api, &operations).await,
            DumpRecord::Role { role, updated_at } => self.add_role(db, role, updated_at).await,
            DumpRecord::Cybo { cybo, updated_at } => self.add_cybo(db, cybo, updated_at).await,
            DumpRecord::EnabledSkill(choice) => {
                self.choose(db, choice, "enabled_skills", "skill").await
            }
            DumpRecord::AssignedRole(choice) => {
                self.choose(db, choice, "assigned_roles", "role").await
            }
            DumpRecord::Session { owner, session, turns, persona } => {
                self.add_session(db, &owner, &session, turns, persona).await
            }
            DumpRecord::Event { owner, session, entry } => {
                self.add_event(db, &owner, &session, entry).await
            }
            DumpRecord::File { owner, file, content } => {
                self.add_file(db, &owner, &file, content).await
            }
            DumpRecord::Memory { workspace, is_shared, memory } => {
                self.add_note(db, workspace, is_shared, memory).await
            }
        }
    }

    async fn add_note(
        &self,
        db: &mut Db,
        workspace: String,
        was_shared: bool,
        memory: Memory,
    ) -> Result<Outcome> {
        let Some(author) = self.owner(&memory.author, &workspace)? else {
            return Ok(Outcome::Refused);
        };
        let may_add =
            was_shared || self.publish || !workspace::is_shared(db, &author, &workspace).await?;
        let is_new =
            memory::restore(db, self.cx, &workspace, Memory { author, ..memory }, may_add).await?;
        Ok(if is_new && !may_add { Outcome::Withheld { workspace } } else { Outcome::of(is_new) })
    }

    async fn add_session(
        &self,
        db: &mut Db,
        owner: &str,
        session: &Session,
        mut turns: TurnQueue,
        persona: Option<String>,
    ) -> Result<Outcome> {
        let Some(owner) = self.owner(owner, ALL_WORKSPACES)? else { return Ok(Outcome::Refused) };
        session.settings.worker_id().map_or(Ok(()), session::validate_id)?;
        turns.cancel_all_and_revoke();
        if !sessions::insert(db, &owner, session, &turns).await? {
            let stored = sessions::find(db, &owner, &session.id).await?;
            let is_whole =
                stored.is_some_and(|(stored, _)| stored.event_count >= session.event_count);
            return Ok(if is_whole {
                Outcome::Present
            } else {
                Outcome::Conflict(format!("session {}", session.id))
            });
        }
        if let Some(prompt) = persona {
            sessions::set_persona(db, &session.id, prompt).await?;
        }
        Ok(Outcome::Added)
    }

    async fn add_event(
        &self,
        db: &mut Db,
        owner: &str,
        id: &str,
        entry: StoredEvent,
    ) -> Result<Outcome> {
        let Some(owner) = self.owner(owner, ALL_WORKSPACES)? else { return Ok(Outcome::Refused) };
        let Some((session, _)) = sessions::find(db, &owner, id).await? else {
            return Ok(Outcome::Orphaned);
        };
        // A session that ran during the export has events past its counter, whose numbers it would give again.
        if entry.number > session.event_count {
            return Ok(Outcome::Conflict(format!("session {id}")));
        }
        let event = serde_json::to_string(&entry.event)?;
        let stored = sqlx::query_as::<_, (String, i64)>(
            "SELECT event, time FROM events WHERE session = $1 AND number = $2",
        );
        match stored.bind(id).bind(entry.number as i64).fetch_optional(&mut *db).await? {
            Some(stored) if stored == (event.clone(), entry.time.as_microsecond()) => {
                return Ok(Outcome::Present);
            }
            Some(_) => return Ok(Outcome::Conflict(format!("session {id}"))),
            None => {}
        }
        sqlx::query(
            "INSERT INTO events (session, number, turn, time, event) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(id)
        .bind(entry.number as i64)
        .bind(i64::from(entry.turn))
        .bind(entry.time.as_microsecond())
        .bind(event)
        .execute(db)
        .await?;
        Ok(Outcome::Added)
    }

    async fn add_file(
        &self,
        db: &mut Db,
        owner: &str,
        file: &SentFile,
        content: FileContent,
    ) -> Result<Outcome> {
        let Some(owner) = self.owner(owner, ALL_WORKSPACES)? else { return Ok(Outcome::Refused) };
        match sessions::find(db, &owner, &file.session).await? {
            Some(_) => files::insert(db, file, content).await.map(Outcome::of),
            None => Ok(Outcome::Orphaned),
        }
    }

    async fn add_api(
        &self,
        db: &mut Db,
        api: apis::ApiRow,
        operations: &[ApiOperation],
    ) -> Result<Outcome> {
        Ok(match apis::find(db, &api.name.parse()?).await? {
            Some(stored) if stored.updated_at == api.updated_at => Outcome::Present,
            Some(_) => Outcome::Conflict(format!("API `{}`", api.name)),
            None => apis::save(db, api, operations).await.map(|()| Outcome::Added)?,
        })
    }

    async fn add_role(&self, db: &mut Db, mut role: Role, updated_at: i64) -> Result<Outcome> {
        // A grant is an owner's to make, and only a whole store's dump has the API that it was for.
        for api in std::mem::take(&mut role.apis) {
            if self.cx.has_direct_store_access() && apis::find(db, &api).await?.is_some() {
                role.apis.insert(api);
            }
        }
        Ok(match roles::find(db, &role.name).await? {
            Some(stored)
                if (&stored.instructions, &stored.skills) == (&role.instructions, &role.skills) =>
            {
                Outcome::Present
            }
            Some(_) => Outcome::Conflict(format!("role `{}`", role.name)),
            None => roles::save(db, &self.author(role.author.clone()), updated_at, role)
                .await
                .map(|_| Outcome::Added)?,
        })
    }

    async fn add_cybo(&self, db: &mut Db, cybo: Cybo, updated_at: i64) -> Result<Outcome> {
        Ok(match cybos::find(db, &cybo.slug).await? {
            Some(stored) if stored.eq_ignoring_author(&cybo) => Outcome::Present,
            Some(_) => Outcome::Conflict(format!("cybo `{}`", cybo.slug)),
            None => cybos::save(db, &self.author(cybo.author.clone()), updated_at, cybo)
                .await
                .map(|()| Outcome::Added)?,
        })
    }

    /// `table` holds the choices of a `noun`.
    async fn choose(
        &self,
        db: &mut Db,
        choice: WorkspaceSetting,
        table: &str,
        noun: &str,
    ) -> Result<Outcome> {
        let WorkspaceSetting { owner, workspace, name } = choice;
        let Some(owner) = self.owner(&owner, &workspace)? else { return Ok(Outcome::Refused) };
        let query = |sql| sqlx::query(AssertSqlSafe(sql)).bind(&owner).bind(&workspace).bind(&name);
        let insert = format!(
            "INSERT INTO {table} SELECT $1, $2, name FROM {noun}s WHERE name = $3
             ON CONFLICT DO NOTHING"
        );
        let select = format!(
            "SELECT owner FROM {table} WHERE owner = $1 AND workspace = $2 AND {noun} = $3"
        );
        Ok(if query(insert).execute(&mut *db).await?.rows_affected() > 0 {
            Outcome::Added
        } else if query(select).fetch_optional(db).await?.is_some() {
            Outcome::Present
        } else {
            Outcome::Conflict(format!("the choice of {noun} `{name}` in {workspace}"))
        })
    }

    /// Who gets a private row, if it may be added at all.
    fn owner(&self, in_dump: &str, workspace: &str) -> Result<Option<String>> {
        if workspace != ALL_WORKSPACES {
            access::validate_workspace_id(workspace)?;
        }
        let owner =
            in_dump.parse::<Name>().map_err(|error: Error| error.with_context("its owner"))?;
        Ok(if in_dump == self.dumps_user {
            Some(self.heir.to_owned())
        } else {
            self.cx.has_direct_store_access().then(|| owner.to_string())
        })
    }

    /// Nobody can put another's name to something through a server.
    fn author(&self, in_dump: Option<String>) -> String {
        in_dump
            .filter(|author| self.cx.has_direct_store_access() && author != self.dumps_user)
            .unwrap_or_else(|| self.heir.to_owned())
    }
}

impl Outcome {
    fn of(is_new: bool) -> Self {
        if is_new { Self::Added } else { Self::Present }
    }
}
