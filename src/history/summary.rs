//! Summarizes the conversations for a search, which has to know the thread of every passage.
//!
//! Reading that from the tables takes longer than the rest of a search, so each sync stores it as one
//! value. Whatever changes the tables drops that value first.

use std::hash::Hash;

use foldhash::{HashMap, HashMapExt};
use jiff::Timestamp;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

use super::block::PassageNumber;
use super::{Filter, History};
use crate::error::{Error, Result};

/// What a search needs of all the conversations that have passages.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub members: Vec<Member>,
    pub thread_count: usize,
    /// The distinct pairs of an agent and a workspace.
    origins: Vec<(String, Option<String>)>,
    /// The runs that all passages are in, in ascending order.
    pub runs: Vec<PassageRun>,
}

/// The passages from one number up to the next run, all of which are in one conversation.
#[derive(Serialize, Deserialize)]
pub(super) struct PassageRun {
    pub first_passage: PassageNumber,
    /// The position of that conversation in [`Summary::members`].
    pub member: u32,
}

/// One conversation of a thread.
#[derive(Serialize, Deserialize)]
pub(super) struct Member {
    pub number: i64,
    /// The number of its thread, below [`Summary::thread_count`].
    pub thread: usize,
    pub is_main_agent: bool,
    pub passage_count: u32,
    updated_at_micros: i64,
    /// Its position in [`Summary::origins`].
    origin: usize,
}

impl Member {
    pub fn updated_at(&self) -> Timestamp {
        Timestamp::from_microsecond(self.updated_at_micros).unwrap_or_default()
    }
}

impl Summary {
    /// Returns whether `filter` selects `member`.
    pub fn selects(&self, member: &Member, filter: &Filter) -> bool {
        self.origins.get(member.origin).is_some_and(|(agent, workspace)| {
            filter.selects(agent, workspace.as_deref(), member.updated_at())
        })
    }

    /// Returns the conversation that has `passage`.
    pub fn owner_of(&self, passage: PassageNumber) -> Option<&Member> {
        let next_run = self.runs.partition_point(|run| run.first_passage <= passage);
        self.members.get(self.runs[..next_run].last()?.member as usize)
    }
}

impl History {
    /// Returns the stored summary. Builds one if that is damaged, or missing as it is during a sync.
    pub(super) fn load_summary(&self) -> Result<Summary> {
        let decode = |row: &rusqlite::Row<'_>| {
            Ok(postcard::from_bytes::<Summary>(row.get_ref(0)?.as_blob()?))
        };
        match self.db.query_one("SELECT data FROM summary", [], decode).optional()? {
            Some(Ok(summary)) if summary.thread_count <= summary.members.len() => Ok(summary),
            Some(_) | None => self.build_summary(),
        }
    }

    /// Stores a summary of the index as it is now. The caller holds the lock.
    pub(super) fn store_summary(&self) -> Result<()> {
        let data = postcard::to_allocvec(&self.build_summary()?)
            .map_err(|error| Error::failed(format!("cannot summarize the history: {error}")))?;
        self.db.execute("REPLACE INTO summary (rowid, data) VALUES (1, ?)", [data])?;
        Ok(())
    }

    /// Drops the summary and the fingerprint, so that the next use syncs. The caller holds the lock.
    pub(super) fn mark_as_changed(&self) -> Result<()> {
        Ok(self.db.execute_batch("UPDATE progress SET listing = NULL; DELETE FROM summary")?)
    }

    fn build_summary(&self) -> Result<Summary> {
        let mut summary = Summary::default();
        let mut threads = HashMap::<String, usize>::new();
        let mut origins = HashMap::new();
        let mut position_of_conversation = HashMap::new();
        let mut query = self.db.prepare(
            "SELECT number, thread, NOT is_subagent, passage_count, coalesce(updated_at, 0), agent,
                 home_workspace
             FROM kept WHERE passage_count > 0",
        )?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            let member = Member {
                number: row.get(0)?,
                thread: number_in_order(&mut threads, row.get(1)?),
                is_main_agent: row.get(2)?,
                passage_count: row.get(3)?,
                updated_at_micros: row.get(4)?,
                origin: number_in_order(&mut origins, (row.get(5)?, row.get(6)?)),
            };
            position_of_conversation.insert(member.number, summary.members.len() as u32);
            summary.members.push(member);
        }
        summary.thread_count = threads.len();
        summary.origins = vec![Default::default(); origins.len()];
        for (origin, position) in origins {
            summary.origins[position] = origin;
        }

        // Without `ORDER BY`, SQLite reads its small index and not the blocks themselves.
        let mut query = self.db.prepare("SELECT first_passage, conversation FROM blocks")?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            if let Some(&member) = position_of_conversation.get(&row.get(1)?) {
                summary.runs.push(PassageRun { first_passage: row.get(0)?, member });
            }
        }
        summary.runs.sort_unstable_by_key(|run| run.first_passage);
        summary.runs.dedup_by_key(|run| run.member);
        Ok(summary)
    }
}

/// Returns the number of `key`. A new key gets the next one.
fn number_in_order<K: Hash + Eq>(numbers: &mut HashMap<K, usize>, key: K) -> usize {
    let next_number = numbers.len();
    *numbers.entry(key).or_insert(next_number)
}
