//! Imports the records of a dump into the store.
//!
//! An import never replaces anything that is already stored, so it is safe to repeat.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use super::{DumpRecord, WorkspaceSetting};
use crate::error::{Error, Result};
use crate::model::access::{self, AccessLevel};
use crate::model::cybo::Cybo;
use crate::model::file_content::FileContent;
use crate::model::ids::SessionId;
use crate::model::instructions::Instructions;
use crate::model::memory::Memory;
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::session::{Session, StoredEvent};
use crate::model::time::UnixMicros;
use crate::model::turns::TurnQueue;
use crate::openapi::{ApiOperation, StoredDefinitions};
use crate::ops::accounts::users;
use crate::ops::files::{self, SentFile};
use crate::ops::mcp_servers::ServerRow;
use crate::ops::sessions::table as sessions;
use crate::ops::{
    ALL_WORKSPACES, Op, OpContext, apis, cybos, instructions, memory, roles, sharing, skills,
    tombstones,
};
use crate::store::Db;

/// An operation that imports a batch of records from a dump, in one transaction.
#[derive(Serialize, Deserialize)]
pub struct ImportDump {
    /// The user who exported the dump. That user's rows become the caller's, unless the caller has
    /// direct access to the store and the store has a user of that name.
    pub user: String,
    /// Whether to import private notes even into a workspace that their author shares in this
    /// store, where other users can read them.
    pub publish: bool,
    pub records: Vec<DumpRecord>,
}

/// A summary of what an import did with its records.
///
/// The counts are keyed by the noun for the kind of record, such as `note`, except in `withheld`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ImportReport {
    /// The number of records that were added.
    pub added: BTreeMap<String, usize>,
    /// The number of records that the store already had.
    pub present: BTreeMap<String, usize>,
    /// The number of records that the caller may not add. Accounts, APIs, shares and the rows of
    /// other users require direct access to the store, and sessions, MCP servers and
    /// instructions require a full token.
    pub refused: BTreeMap<String, usize>,
    /// A description of each item that the store already has in a different form under the same
    /// name. The stored form was kept.
    pub conflicts: BTreeSet<String>,
    /// The number of private notes that were left out because their author shares the workspace in
    /// this store, keyed by workspace.
    pub withheld: BTreeMap<String, usize>,
    /// The number of tokens and shares that were revoked in this store, and that stay revoked.
    pub withdrawn: BTreeMap<String, usize>,
    /// The number of events and files whose session is neither in the dump nor in the store.
    pub orphaned: BTreeMap<String, usize>,
}

/// The result of importing one record. Each variant is counted in a field of [`ImportReport`].
enum RecordOutcome {
    Added,
    AlreadyPresent,
    /// The caller may not add the record.
    Refused,
    /// The record is a token or a share that was revoked in this store.
    Revoked,
    /// The record belongs to a session that does not exist.
    Orphaned,
    /// The record is a private note that other users could have read in this workspace.
    Withheld {
        workspace: String,
    },
    /// The store has a different item under the same name. The text describes that item.
    Conflict(String),
}

impl RecordOutcome {
    fn added_if(is_new: bool) -> Self {
        if is_new { Self::Added } else { Self::AlreadyPresent }
    }
}

impl ImportReport {
    /// Adds the counts and the conflicts of another report to this one.
    pub fn merge(&mut self, other: Self) {
        add_counts(&mut self.added, other.added);
        add_counts(&mut self.present, other.present);
        add_counts(&mut self.refused, other.refused);
        add_counts(&mut self.withheld, other.withheld);
        add_counts(&mut self.withdrawn, other.withdrawn);
        add_counts(&mut self.orphaned, other.orphaned);
        self.conflicts.extend(other.conflicts);
    }

    /// Adds the outcome of one record to the report. `noun` names the kind of record.
    fn add_outcome(&mut self, noun: &str, outcome: RecordOutcome) {
        match outcome {
            RecordOutcome::Added => increment(&mut self.added, noun.to_owned()),
            RecordOutcome::AlreadyPresent => increment(&mut self.present, noun.to_owned()),
            RecordOutcome::Refused => increment(&mut self.refused, noun.to_owned()),
            RecordOutcome::Revoked => increment(&mut self.withdrawn, noun.to_owned()),
            RecordOutcome::Orphaned => increment(&mut self.orphaned, noun.to_owned()),
            RecordOutcome::Withheld { workspace } => increment(&mut self.withheld, workspace),
            RecordOutcome::Conflict(description) => {
                self.conflicts.insert(description);
            }
        }
    }
}

fn increment(counts: &mut BTreeMap<String, usize>, key: String) {
    *counts.entry(key).or_default() += 1;
}

fn add_counts(totals: &mut BTreeMap<String, usize>, counts: BTreeMap<String, usize>) {
    for (key, count) in counts {
        *totals.entry(key).or_default() += count;
    }
}

impl Op for ImportDump {
    const NAME: &'static str = "dump/import";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = ImportReport;

    async fn run(self, cx: &OpContext<'_>) -> Result<ImportReport> {
        let mut db = cx.store.write().await?;
        let keeps_dump_user =
            cx.has_direct_store_access() && users::find(&mut db, &self.user).await?.is_some();
        let target_user = if keeps_dump_user { &self.user } else { cx.user };
        let importer = Importer { cx, dump_user: &self.user, target_user, publish: self.publish };

        let mut report = ImportReport::default();
        for record in self.records {
            let noun = record.noun();
            let outcome = importer
                .add_record(&mut db, record)
                .await
                .map_err(|error| error.with_context(format!("a {noun}")))?;
            report.add_outcome(noun, outcome);
        }
        db.commit().await?;
        Ok(report)
    }
}

/// The settings with which the records of one request are imported.
struct Importer<'a> {
    cx: &'a OpContext<'a>,
    /// The user who exported the dump.
    dump_user: &'a str,
    /// The user of this store who receives the rows of `dump_user`.
    target_user: &'a str,
    /// The value of [`ImportDump::publish`].
    publish: bool,
}

impl Importer<'_> {
    async fn add_record(&self, db: &mut Db, record: DumpRecord) -> Result<RecordOutcome> {
        if !self.may_add_kind_of(&record) {
            return Ok(RecordOutcome::Refused);
        }
        if was_revoked(db, &record).await? {
            return Ok(RecordOutcome::Revoked);
        }
        match record {
            DumpRecord::User(user) => {
                let has_changed = users::restore(db, user).await?;
                Ok(RecordOutcome::added_if(has_changed))
            }
            DumpRecord::Token(token) => {
                let is_new = token.insert(db).await?;
                Ok(RecordOutcome::added_if(is_new))
            }
            DumpRecord::Share { owner, workspace } => {
                access::validate_workspace_id(&workspace)?;
                let is_new = sharing::share(db, &owner, &workspace).await?;
                Ok(RecordOutcome::added_if(is_new))
            }
            DumpRecord::Skill { name, author, created_at, latest, current, files } => {
                let stored_version = skills::current_version(db, &name).await?;
                if stored_version.is_some_and(|stored_version| stored_version != latest) {
                    return Ok(RecordOutcome::Conflict(format!("skill `{name}`")));
                }
                let author = self.resolve_author(Some(author));
                // The conversion rejects a time that is out of range, which could not be read back.
                created_at.to_timestamp()?;
                let is_new =
                    skills::restore(db, &name, &files, &author, created_at, current).await?;
                Ok(RecordOutcome::added_if(is_new))
            }
            DumpRecord::Api { api, operations, definitions } => {
                self.add_api(db, api, &operations, &definitions).await
            }
            DumpRecord::Role { role, updated_at } => self.add_role(db, role, updated_at).await,
            DumpRecord::Cybo { cybo, updated_at } => self.add_cybo(db, cybo, updated_at).await,
            DumpRecord::EnabledSkill(setting) => {
                self.add_workspace_setting(db, setting, "enabled_skills", "skill").await
            }
            DumpRecord::AssignedRole(setting) => {
                self.add_workspace_setting(db, setting, "assigned_roles", "role").await
            }
            DumpRecord::McpServer(server) => self.add_mcp_server(db, server).await,
            DumpRecord::Instructions { owner, instructions } => {
                self.add_instructions(db, &owner, &instructions).await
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

    /// Returns whether the caller has the rights to add this kind of record. Whether they may add
    /// it for its particular owner is decided by [`Self::resolve_owner`].
    fn may_add_kind_of(&self, record: &DumpRecord) -> bool {
        match record {
            DumpRecord::User(_)
            | DumpRecord::Token(_)
            | DumpRecord::Share { .. }
            | DumpRecord::Api { .. } => self.cx.has_direct_store_access(),
            DumpRecord::Session { .. }
            | DumpRecord::Event { .. }
            | DumpRecord::File { .. }
            | DumpRecord::McpServer(_)
            | DumpRecord::Instructions { .. } => self.cx.principal.grant.is_full,
            DumpRecord::Skill { .. }
            | DumpRecord::Role { .. }
            | DumpRecord::Cybo { .. }
            | DumpRecord::EnabledSkill(_)
            | DumpRecord::AssignedRole(_)
            | DumpRecord::Memory { .. } => true,
        }
    }

    /// Imports a note. `was_shared` says whether its workspace was shared in the exported store.
    async fn add_note(
        &self,
        db: &mut Db,
        workspace: String,
        was_shared: bool,
        memory: Memory,
    ) -> Result<RecordOutcome> {
        let Some(author) = self.resolve_owner(&memory.author, &workspace)? else {
            return Ok(RecordOutcome::Refused);
        };
        // A note that was private must not become readable by other users unless the caller asks.
        let may_add =
            was_shared || self.publish || !sharing::is_shared(db, &author, &workspace).await?;
        let memory = Memory { author, ..memory };
        let is_new = memory::restore_from_dump(db, self.cx, &workspace, memory, may_add).await?;
        if is_new && !may_add {
            return Ok(RecordOutcome::Withheld { workspace });
        }
        Ok(RecordOutcome::added_if(is_new))
    }

    async fn add_mcp_server(&self, db: &mut Db, mut server: ServerRow) -> Result<RecordOutcome> {
        // Another user's command must not become the caller's own, which would run without trust.
        let Some(author) = self.resolve_owner(&server.author, &server.workspace)? else {
            return Ok(RecordOutcome::Refused);
        };
        server.owner = if server.role.is_empty() { author.clone() } else { String::new() };
        server.author = author;
        match server.compare_with_stored(db).await? {
            Some(true) => Ok(RecordOutcome::AlreadyPresent),
            Some(false) => Ok(RecordOutcome::Conflict(format!("MCP server `{}`", server.name))),
            None => server.save(db).await.map(|()| RecordOutcome::Added),
        }
    }

    async fn add_instructions(
        &self,
        db: &mut Db,
        owner: &str,
        new: &Instructions,
    ) -> Result<RecordOutcome> {
        let Some(owner) = self.resolve_owner(owner, ALL_WORKSPACES)? else {
            return Ok(RecordOutcome::Refused);
        };
        let stored = instructions::list_for_owner(db, &owner).await?;
        match stored.iter().find(|old| old.name == new.name) {
            Some(old) if old == new => Ok(RecordOutcome::AlreadyPresent),
            Some(_) => Ok(RecordOutcome::Conflict(format!("copy of {}", new.name))),
            None => instructions::save(db, &owner, new).await.map(|()| RecordOutcome::Added),
        }
    }

    async fn add_session(
        &self,
        db: &mut Db,
        owner: &str,
        session: &Session,
        mut turns: TurnQueue,
        persona: Option<String>,
    ) -> Result<RecordOutcome> {
        let Some(owner) = self.resolve_owner(owner, ALL_WORKSPACES)? else {
            return Ok(RecordOutcome::Refused);
        };
        // The copy must not run a turn that the original session may also run.
        turns.cancel_all_and_revoke();

        let is_new = sessions::insert(db, &owner, session, &turns).await?;
        if !is_new {
            let stored = sessions::find(db, &owner, &session.id).await?;
            let has_all_events =
                stored.is_some_and(|(stored, _)| stored.event_count >= session.event_count);
            if has_all_events {
                return Ok(RecordOutcome::AlreadyPresent);
            }
            return Ok(session_conflict(&session.id));
        }
        if let Some(prompt) = persona {
            sessions::set_persona(db, &session.id, prompt).await?;
        }
        Ok(RecordOutcome::Added)
    }

    async fn add_event(
        &self,
        db: &mut Db,
        owner: &str,
        session_id: &SessionId,
        entry: StoredEvent,
    ) -> Result<RecordOutcome> {
        let Some(owner) = self.resolve_owner(owner, ALL_WORKSPACES)? else {
            return Ok(RecordOutcome::Refused);
        };
        let Some((session, _)) = sessions::find(db, &owner, session_id).await? else {
            return Ok(RecordOutcome::Orphaned);
        };
        // If a session was running during the export, the dump can have events beyond the session's
        // event count. They are left out, because the session would assign their numbers again.
        if entry.number > session.event_count {
            return Ok(session_conflict(session_id));
        }

        let event_json = serde_json::to_string(&entry.event)?;
        let time = UnixMicros::from(entry.time);
        let stored: Option<(String, UnixMicros)> =
            sqlx::query_as("SELECT event, time FROM events WHERE session = $1 AND number = $2")
                .bind(session_id)
                .bind(entry.number as i64)
                .fetch_optional(&mut *db)
                .await?;
        if let Some((stored_json, stored_time)) = stored {
            if stored_json == event_json && stored_time == time {
                return Ok(RecordOutcome::AlreadyPresent);
            }
            return Ok(session_conflict(session_id));
        }

        sqlx::query(
            "INSERT INTO events (session, number, turn, time, event) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(session_id)
        .bind(entry.number as i64)
        .bind(i64::from(entry.turn))
        .bind(time)
        .bind(event_json)
        .execute(db)
        .await?;
        Ok(RecordOutcome::Added)
    }

    async fn add_file(
        &self,
        db: &mut Db,
        owner: &str,
        file: &SentFile,
        content: FileContent,
    ) -> Result<RecordOutcome> {
        let Some(owner) = self.resolve_owner(owner, ALL_WORKSPACES)? else {
            return Ok(RecordOutcome::Refused);
        };
        if sessions::find(db, &owner, &file.session).await?.is_none() {
            return Ok(RecordOutcome::Orphaned);
        }
        let is_new = files::insert(db, file, content).await?;
        Ok(RecordOutcome::added_if(is_new))
    }

    async fn add_api(
        &self,
        db: &mut Db,
        api: apis::table::ApiRow,
        operations: &[ApiOperation],
        definitions: &StoredDefinitions,
    ) -> Result<RecordOutcome> {
        let name: Name = api.name.parse()?;
        if let Some(stored) = apis::table::find(db, &name).await? {
            if stored.updated_at == api.updated_at {
                return Ok(RecordOutcome::AlreadyPresent);
            }
            return Ok(RecordOutcome::Conflict(format!("API `{}`", api.name)));
        }
        apis::table::save(db, api, operations, definitions).await?;
        Ok(RecordOutcome::Added)
    }

    async fn add_role(
        &self,
        db: &mut Db,
        mut role: Role,
        updated_at: UnixMicros,
    ) -> Result<RecordOutcome> {
        // A role keeps an API grant only with direct access to the store, and only if the API
        // exists. Granting an API is reserved for owners, and only a dump of a whole store includes
        // the API that the grant was made for.
        let granted_apis = std::mem::take(&mut role.apis);
        for api in granted_apis {
            if self.cx.has_direct_store_access() && apis::table::find(db, &api).await?.is_some() {
                role.apis.insert(api);
            }
        }

        if let Some(stored) = roles::find(db, &role.name).await? {
            if stored.instructions == role.instructions && stored.skills == role.skills {
                return Ok(RecordOutcome::AlreadyPresent);
            }
            return Ok(RecordOutcome::Conflict(format!("role `{}`", role.name)));
        }
        let author = self.resolve_author(role.author.clone());
        roles::save(db, &author, updated_at, role).await?;
        Ok(RecordOutcome::Added)
    }

    async fn add_cybo(
        &self,
        db: &mut Db,
        cybo: Cybo,
        updated_at: UnixMicros,
    ) -> Result<RecordOutcome> {
        if let Some(stored) = cybos::find(db, &cybo.slug).await? {
            if stored.eq_ignoring_author(&cybo) {
                return Ok(RecordOutcome::AlreadyPresent);
            }
            return Ok(RecordOutcome::Conflict(format!("cybo `{}`", cybo.slug)));
        }
        let author = self.resolve_author(cybo.author.clone());
        cybos::save(db, &author, updated_at, cybo).await?;
        Ok(RecordOutcome::Added)
    }

    /// Imports an enabled skill or an assigned role into `table`.
    ///
    /// `noun` is `skill` or `role`. It is also the name of the column in `table` that refers to the
    /// skill or the role, and its plural is the name of the table in which those are stored.
    async fn add_workspace_setting(
        &self,
        db: &mut Db,
        setting: WorkspaceSetting,
        table: &str,
        noun: &str,
    ) -> Result<RecordOutcome> {
        let WorkspaceSetting { owner, workspace, name } = setting;
        let Some(owner) = self.resolve_owner(&owner, &workspace)? else {
            return Ok(RecordOutcome::Refused);
        };
        let bound_query =
            |sql| sqlx::query(AssertSqlSafe(sql)).bind(&owner).bind(&workspace).bind(&name);

        let insert_sql = format!(
            "INSERT INTO {table} SELECT $1, $2, name FROM {noun}s WHERE name = $3
             ON CONFLICT DO NOTHING"
        );
        let inserted = bound_query(insert_sql).execute(&mut *db).await?;
        if inserted.rows_affected() > 0 {
            return Ok(RecordOutcome::Added);
        }

        let select_sql = format!(
            "SELECT owner FROM {table} WHERE owner = $1 AND workspace = $2 AND {noun} = $3"
        );
        let stored = bound_query(select_sql).fetch_optional(db).await?;
        if stored.is_some() {
            return Ok(RecordOutcome::AlreadyPresent);
        }
        // Nothing was inserted because the named skill or role does not exist, or because the
        // workspace has a different role.
        Ok(RecordOutcome::Conflict(format!("the choice of {noun} `{name}` in {workspace}")))
    }

    /// Returns the user who is to own a private row in this store, or `None` if the caller may not
    /// add the row. Fails if the row's owner or workspace is not valid.
    fn resolve_owner(&self, owner_in_dump: &str, workspace: &str) -> Result<Option<String>> {
        if workspace != ALL_WORKSPACES {
            access::validate_workspace_id(workspace)?;
        }
        let owner: Name =
            owner_in_dump.parse().map_err(|error: Error| error.with_context("its owner"))?;
        if owner_in_dump == self.dump_user {
            return Ok(Some(self.target_user.to_owned()));
        }
        if self.cx.has_direct_store_access() {
            return Ok(Some(owner.to_string()));
        }
        Ok(None)
    }

    /// Returns the author to store for a skill, a role or a cybo (a saved persona).
    ///
    /// Another user's name is kept only with direct access to the store, so that nobody can
    /// attribute something to someone else through a server.
    fn resolve_author(&self, author_in_dump: Option<String>) -> String {
        match author_in_dump {
            Some(author) if self.cx.has_direct_store_access() && author != self.dump_user => author,
            _ => self.target_user.to_owned(),
        }
    }
}

/// Returns whether the record is a token or a share that was revoked in this store.
async fn was_revoked(db: &mut Db, record: &DumpRecord) -> Result<bool> {
    match record {
        DumpRecord::Token(token) => tombstones::exists(db, &token.owner, &token.digest).await,
        DumpRecord::Share { owner, workspace } => tombstones::exists(db, owner, workspace).await,
        _ => Ok(false),
    }
}

fn session_conflict(session_id: &SessionId) -> RecordOutcome {
    RecordOutcome::Conflict(format!("session {session_id}"))
}
