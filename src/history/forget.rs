//! Erases conversations from the index: those that the user names, those in excluded folders, and
//! those that belong to either or to a removed session.

use rusqlite::{Connection, params};
use serde_json::json;
use strum::IntoStaticStr;

use super::listing::Listing;
use super::postings::PendingPostings;
use super::{Conversation, Filter, History, history_dir};
use crate::error::{Error, Result};
use crate::model::text;
use crate::sys::{caller, fs};

/// The conversations of removed sessions, and the subagents and further files of forgotten ones.
const ORPHANS_OF_FORGOTTEN: &str = "kept WHERE session IN removed_sessions
    OR (agent, coalesce(parent_id, native_id))
        IN (SELECT agent, native_id FROM conversations WHERE state = 'forgotten')";
/// The subagents of excluded conversations, which may have run in other folders.
const ORPHANS_OF_EXCLUDED: &str = "conversations WHERE (agent, parent_id)
    IN (SELECT agent, native_id FROM conversations WHERE state = 'excluded')";

/// Why a conversation is not in the index.
#[derive(Clone, Copy, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum State {
    /// It is read again if its folder is no longer excluded.
    Excluded,
    /// It is never read again.
    Forgotten,
}

impl History {
    /// Erases `conversation` for good, with its subagents and the rest of its session. Returns the
    /// number of conversations, without those of subagents.
    pub fn forget(&self, conversation: &Conversation) -> Result<usize> {
        let mut family = self.load_conversations(&Filter::default())?;
        family.retain(|other| other.thread_key() == conversation.thread_key());
        self.forget_conversations(&family)
    }

    /// Erases for good the conversations that `filter` selects. Returns their number.
    pub fn forget_matching(&self, filter: &Filter) -> Result<usize> {
        self.forget_conversations(&self.load_conversations(filter)?)
    }

    /// Erases for good the conversations of `workspace`, also those from before their folder had that
    /// id. Returns their number.
    pub fn forget_workspace(&self, workspace: &str) -> Result<usize> {
        let is_there_now = |folder: &String| {
            caller::workspace_id_of(folder.as_ref(), &self.dirs).is_ok_and(|id| id == workspace)
        };
        let mut conversations = self.load_conversations(&Filter::default())?;
        conversations.retain(|found| {
            found.workspace.as_deref() == Some(workspace)
                || found.folder.as_ref().is_some_and(is_there_now)
        });
        self.forget_conversations(&conversations)
    }

    /// Erases every conversation for good, also those that have not been read yet. Returns the
    /// number of those that had been.
    pub fn forget_everything(&self) -> Result<usize> {
        let _lock = fs::lock_dir(&history_dir(&self.dirs))?;
        let count = count_listed(&self.load_conversations(&Filter::default())?);
        let transaction = self.db.unchecked_transaction()?;
        self.mark_as_changed()?;
        for (id, found) in Listing::new(&self.env).latest_by_id() {
            // Most agents name a transcript after their id for its conversation.
            let sql = "INSERT OR IGNORE INTO conversations (id, agent, native_id) VALUES (?, ?, ?)";
            self.db.execute(sql, [&id, found.agent, &found.transcript.name])?;
        }
        // Emptying the tables is much faster than deleting one conversation after the other.
        self.db.execute_batch(
            "DELETE FROM postings; DELETE FROM segments; DELETE FROM blocks;
             DELETE FROM handovers; DELETE FROM session_links;",
        )?;
        self.delete(&self.select_numbers("conversations")?, State::Forgotten)?;
        transaction.commit()?;
        self.scrub()?;
        Ok(count)
    }

    fn forget_conversations(&self, conversations: &[Conversation]) -> Result<usize> {
        let _lock = fs::lock_dir(&history_dir(&self.dirs))?;
        let numbers: Vec<_> =
            conversations.iter().map(|conversation| conversation.number).collect();
        self.erase(&numbers, State::Forgotten)?;
        self.erase_orphans()?;
        Ok(count_listed(conversations))
    }

    /// Returns whether the excluded folders or the sessions have changed since the last sync.
    pub(super) fn has_pending_changes(&self) -> Result<bool> {
        Ok(self.have_exclusions_changed()? || self.has_unread_session_log()?)
    }

    /// Takes those changes into account. The caller holds the lock.
    pub(super) fn apply_pending_changes(&self) -> Result<()> {
        self.read_session_log()?;
        if !self.have_exclusions_changed()? {
            return Ok(());
        }
        self.db.execute("DELETE FROM conversations WHERE state = 'excluded'", [])?;
        let mut conversations = self.load_conversations(&Filter::default())?;
        conversations
            .retain(|kept| kept.folder.as_ref().is_some_and(|dir| self.settings.excludes(dir)));
        let numbers: Vec<_> =
            conversations.iter().map(|conversation| conversation.number).collect();
        self.erase(&numbers, State::Excluded)?;
        self.db.execute("UPDATE progress SET excluded_folders = ?", [self.exclusions_digest()])?;
        Ok(())
    }

    /// Erases what belongs to a removed session or to an erased conversation, such as a subagent that
    /// has started since. The caller holds the lock.
    pub(super) fn erase_orphans(&self) -> Result<()> {
        // Most users have erased nothing, and this takes far less time than looking for orphans.
        let sql = "SELECT EXISTS (SELECT 1 FROM removed_sessions)
                       OR EXISTS (SELECT 1 FROM conversations WHERE state != 'kept')";
        if !self.db.query_one(sql, [], |row| row.get::<_, bool>(0))? {
            return Ok(());
        }
        // An erased subagent may have subagents of its own.
        loop {
            let forgotten = self.select_numbers(ORPHANS_OF_FORGOTTEN)?;
            self.erase(&forgotten, State::Forgotten)?;
            let excluded = self.select_numbers(ORPHANS_OF_EXCLUDED)?;
            self.erase(&excluded, State::Excluded)?;
            if forgotten.is_empty() && excluded.is_empty() {
                return Ok(());
            }
        }
    }

    fn have_exclusions_changed(&self) -> Result<bool> {
        let applied: String =
            self.db.query_one("SELECT excluded_folders FROM progress", [], |row| row.get(0))?;
        Ok(applied != self.exclusions_digest())
    }

    fn exclusions_digest(&self) -> String {
        text::digest(
            self.settings.excluded_folders.iter().map(|dir| dir.as_os_str().as_encoded_bytes()),
        )
    }

    fn select_numbers(&self, source: &'static str) -> Result<Vec<i64>> {
        let mut query = self.db.prepare(&format!("SELECT number FROM {source}"))?;
        Ok(query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn erase(&self, numbers: &[i64], state: State) -> Result<()> {
        if numbers.is_empty() {
            return Ok(());
        }
        let transaction = self.db.unchecked_transaction()?;
        self.mark_as_changed()?;
        self.delete(numbers, state)?;
        transaction.commit()?;
        self.scrub()
    }

    /// Deletes conversations with their postings. The caller has begun a transaction.
    fn delete(&self, numbers: &[i64], state: State) -> Result<()> {
        let mut postings = PendingPostings::default();
        delete_conversations(&self.db, &mut postings, numbers, state)?;
        postings.save(&self.db)
    }

    /// Removes what deleted rows have left in the index's files, in its free pages and its log.
    fn scrub(&self) -> Result<()> {
        self.db.execute_batch("VACUUM")?;
        let is_busy: bool =
            self.db.query_one("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
        if is_busy {
            return Err(Error::conflict(
                "the history is in use, so its files may still hold erased text",
            )
            .hint("that is gone once the other `cyborgy history` command has ended"));
        }
        Ok(())
    }
}

fn count_listed(conversations: &[Conversation]) -> usize {
    conversations.iter().filter(|conversation| conversation.is_listed()).count()
}

/// Deletes all that the index has of these conversations, apart from their ids.
pub(super) fn delete_conversations(
    db: &Connection,
    postings: &mut PendingPostings,
    numbers: &[i64],
    state: State,
) -> Result<()> {
    for number in numbers {
        delete_events(db, postings, *number)?;
        let sql = "REPLACE INTO conversations (number, id, agent, native_id, state)
                   SELECT number, id, agent, native_id, ? FROM conversations WHERE number = ?";
        db.prepare_cached(sql)?.execute(params![<&str>::from(state), number])?;
    }
    let sql = "DELETE FROM usage WHERE conversation IN (SELECT value FROM json_each(?))";
    db.execute(sql, [json!(numbers).to_string()])?;
    Ok(())
}

/// Deletes the events of a conversation, and the postings by which they are found.
pub(super) fn delete_events(
    db: &Connection,
    postings: &mut PendingPostings,
    conversation: i64,
) -> Result<()> {
    let sql = "SELECT first_passage, end_passage FROM blocks WHERE conversation = ?";
    let mut query = db.prepare_cached(sql)?;
    let blocks = query.query_map([conversation], |row| Ok(row.get(0)?..row.get(1)?))?;
    let blocks: Vec<_> = blocks.collect::<Result<_, _>>()?;
    if blocks.is_empty() {
        return Ok(());
    }
    for passages in blocks {
        postings.remove_passages(passages);
    }
    db.execute("DELETE FROM blocks WHERE conversation = ?", [conversation])?;
    let sql = "UPDATE conversations SET title = NULL, started_at = NULL, has_content = 0, \
               passage_count = 0 WHERE number = ?";
    db.execute(sql, [conversation])?;
    Ok(())
}
