//! Writes what has been read of transcripts into the index.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rusqlite::{Connection, Transaction, named_params, params};
use sha2::{Digest, Sha256};

use super::block::PassageNumber;
use super::forget::{self, State};
use super::job::Job;
use super::postings::PendingPostings;
use crate::agent::transcript::{Excerpt, UsageRecord};
use crate::error::{Error, ErrorKind, Result};
use crate::model::event::Event;
use crate::model::session;
use crate::sys::caller;
use crate::sys::dirs::Dirs;

/// How much work a kill can lose. The next sync repeats that work.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);

/// The result of reading a part of a transcript.
pub(super) enum Batch {
    Read {
        excerpt: Box<Excerpt>,
        blocks: Vec<IndexedBlock>,
        read_bytes: u64,
    },
    /// The conversation is in a folder that the user has excluded.
    Excluded {
        native_id: Option<String>,
    },
    Failed(Error),
}

pub(super) struct IndexedBlock {
    /// The compressed events.
    pub data: Vec<u8>,
    /// The terms of each passage, with spaces between them.
    pub passage_terms: Vec<String>,
}

/// Whether a sync has left anything for the next one.
#[derive(PartialEq)]
pub(super) enum Outcome {
    Complete,
    /// A transcript could not be read, for a reason that may pass even if the file stays as it is.
    NeedsRetry,
}

pub(super) struct Writer<'a> {
    db: &'a Connection,
    dirs: &'a Dirs,
    transaction: Transaction<'a>,
    postings: PendingPostings,
    next_passage: PassageNumber,
    committed_at: Instant,
    outcome: Outcome,
    /// The id of each folder's workspace, if that could be told.
    workspaces: HashMap<String, Option<String>>,
}

impl<'a> Writer<'a> {
    pub fn begin(db: &'a Connection, dirs: &'a Dirs) -> Result<Self> {
        let transaction = db.unchecked_transaction()?;
        Ok(Self {
            db,
            dirs,
            transaction,
            postings: PendingPostings::default(),
            next_passage: db
                .query_one("SELECT next_passage FROM progress", [], |row| row.get(0))?,
            committed_at: Instant::now(),
            outcome: Outcome::Complete,
            workspaces: HashMap::new(),
        })
    }

    pub fn write(&mut self, job: &Job, batch: Batch) -> Result<()> {
        let number = self.find_or_add_conversation(job)?;
        match batch {
            Batch::Read { excerpt, blocks, .. } => {
                // A file that has been emptied does not take its conversation with it.
                let is_empty = excerpt.cursor.offset == 0 && blocks.is_empty();
                if excerpt.is_start && !is_empty {
                    forget::delete_events(self.db, &mut self.postings, number)?;
                }
                self.add_blocks(number, &blocks)?;
                self.add_usage(job, number, &excerpt.usage)?;
                self.update_conversation(job, number, &excerpt, &blocks)?;
            }
            Batch::Excluded { native_id } => {
                let sql =
                    "UPDATE conversations SET native_id = coalesce(native_id, ?) WHERE number = ?";
                self.db.execute(sql, params![native_id, number])?;
                forget::delete_conversations(
                    self.db,
                    &mut self.postings,
                    &[number],
                    State::Excluded,
                )?;
            }
            Batch::Failed(error) => {
                // A file that is damaged is tried again only when it has changed.
                let is_damaged = matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge);
                if !is_damaged {
                    self.outcome = Outcome::NeedsRetry;
                }
                let version = is_damaged.then(|| job.transcript.version());
                let path = job.transcript.path.to_string_lossy();
                let sql =
                    "UPDATE conversations SET problem = ?, version = ?, path = ? WHERE number = ?";
                self.db.execute(sql, params![error.message, version, path, number])?;
            }
        }
        if self.postings.is_full() || self.committed_at.elapsed() >= COMMIT_INTERVAL {
            self.save_pending()?;
            self.db.execute_batch("COMMIT; BEGIN")?;
            self.committed_at = Instant::now();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Outcome> {
        self.save_pending()?;
        self.transaction.commit()?;
        Ok(self.outcome)
    }

    /// Writes what is only in memory so far. This has to come before each commit.
    fn save_pending(&mut self) -> Result<()> {
        self.postings.save(self.db)?;
        self.db.execute("UPDATE progress SET next_passage = ?", [self.next_passage])?;
        Ok(())
    }

    /// Returns the number of the job's conversation, and notes where its transcript now is.
    fn find_or_add_conversation(&self, job: &Job) -> Result<i64> {
        let sql = "INSERT OR IGNORE INTO conversations (id, agent, path) VALUES (?, ?, ?)";
        let path = job.transcript.path.to_string_lossy();
        self.db.prepare_cached(sql)?.execute(params![job.id, job.agent, path])?;
        let mut query = self.db.prepare_cached("SELECT number FROM conversations WHERE id = ?")?;
        Ok(query.query_one([&job.id], |row| row.get(0))?)
    }

    fn add_blocks(&mut self, conversation: i64, blocks: &[IndexedBlock]) -> Result<()> {
        let mut add_block = self.db.prepare_cached("INSERT INTO blocks VALUES (?, ?, ?, ?)")?;
        for IndexedBlock { data, passage_terms } in blocks {
            let first_passage = self.next_passage;
            // A block with no passage takes a number too, because that is its key.
            let count = passage_terms.len().max(1) as PassageNumber;
            self.next_passage = first_passage.checked_add(count).ok_or_else(|| {
                Error::failed("the history's index has run out of numbers for its passages").hint(
                    "to start a new index, move `history/index.db` out of Cyborgy's data folder",
                )
            })?;
            add_block.execute(params![first_passage, self.next_passage, conversation, data])?;
            for (passage, terms) in (first_passage..self.next_passage).zip(passage_terms) {
                self.postings.add_passage(passage, terms.split_ascii_whitespace());
            }
        }
        Ok(())
    }

    /// Adds each model call once. A line that repeats one may have later, and so larger, counts.
    fn add_usage(&self, job: &Job, conversation: i64, records: &[UsageRecord]) -> Result<()> {
        let mut upsert = self.db.prepare_cached(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
             ON CONFLICT (key) DO UPDATE SET
                 input = max(input, excluded.input),
                 output = max(output, excluded.output),
                 cache_read = max(cache_read, excluded.cache_read),
                 cache_write = max(cache_write, excluded.cache_write),
                 cost = coalesce(excluded.cost, cost)",
        )?;
        for UsageRecord { key, at, model, tokens, cost_usd, cost_series } in records {
            let digest = Sha256::new().chain_update(job.agent).chain_update(key).finalize();
            let key = digest.first_chunk().map_or(0, |bytes| i64::from_be_bytes(*bytes));
            let [input, output, cache_read, cache_write] =
                [tokens.input, tokens.output, tokens.cache_read, tokens.cache_write]
                    .map(u64::cast_signed);
            let at = at.as_microsecond();
            upsert.execute(params![
                key,
                conversation,
                at,
                model,
                input,
                output,
                cache_read,
                cache_write,
                cost_usd,
                cost_series
            ])?;
        }
        Ok(())
    }

    fn update_conversation(
        &mut self,
        job: &Job,
        number: i64,
        excerpt: &Excerpt,
        blocks: &[IndexedBlock],
    ) -> Result<()> {
        let Excerpt { details, events, .. } = excerpt;
        // A conversation that was carried on with `--from` may have no prompt of its own.
        let title = events.iter().find_map(|timed| match &timed.event {
            Event::Prompt { text } if is_bare_command(text) => None,
            Event::Prompt { text } | Event::Text { text } => Some(session::title_from_prompt(text)),
            _ => None,
        });
        let has_content = events
            .iter()
            .any(|timed| !matches!(&timed.event, Event::Prompt { text } if text.starts_with('/')));
        let workspace = details.folder.as_ref().and_then(|folder| self.workspace_of(folder));
        let passage_count: usize = blocks.iter().map(|block| block.passage_terms.len()).sum();
        let mut update = self.db.prepare_cached(
            "UPDATE conversations SET
                 path = :path, version = :version, cursor = :cursor, problem = NULL,
                 skipped_count = iif(:is_start, 0, skipped_count) + :skipped_count,
                 native_id = coalesce(native_id, :native_id),
                 parent_id = coalesce(parent_id, :parent_id),
                 forked_from_id = coalesce(forked_from_id, :forked_from_id),
                 is_subagent = is_subagent OR :is_subagent,
                 folder = coalesce(folder, :folder),
                 workspace = coalesce(workspace, :workspace),
                 title = coalesce(title, :title),
                 started_at = coalesce(started_at, :started_at),
                 updated_at = coalesce(:updated_at, updated_at),
                 has_content = has_content OR :has_content,
                 passage_count = passage_count + :passage_count
             WHERE number = :number",
        )?;
        update.execute(named_params! {
            ":path": job.transcript.path.to_string_lossy(),
            ":version": (!excerpt.has_more).then(|| job.transcript.version()),
            ":cursor": serde_json::to_string(&excerpt.cursor)?,
            ":is_start": excerpt.is_start,
            ":skipped_count": excerpt.skipped_count.cast_signed(),
            ":native_id": details.native_id,
            ":parent_id": details.parent_id,
            ":forked_from_id": details.forked_from_id,
            ":is_subagent": details.is_subagent,
            ":folder": details.folder,
            ":workspace": workspace,
            ":title": title,
            ":started_at": events.first().map(|timed| timed.at.as_microsecond()),
            ":updated_at": events.last().map(|timed| timed.at.as_microsecond()),
            ":passage_count": passage_count as i64,
            ":has_content": has_content,
            ":number": number,
        })?;
        Ok(())
    }

    fn workspace_of(&mut self, folder: &str) -> Option<String> {
        let identify = || caller::workspace_id_of(folder.as_ref(), self.dirs).ok();
        let is_absolute = folder.starts_with('/');
        let entry = self.workspaces.entry(folder.to_owned());
        entry.or_insert_with(|| is_absolute.then(identify).flatten()).clone()
    }
}

/// Returns whether `prompt` is only a command such as `/clear`, which says nothing of the task.
fn is_bare_command(prompt: &str) -> bool {
    prompt.starts_with('/') && !prompt.contains(char::is_whitespace)
}
