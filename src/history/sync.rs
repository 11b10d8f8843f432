//! Brings the index up to date with the agents' transcripts.
//!
//! A few threads read, mask, tokenize and compress. One writes, and saves each transcript's cursor
//! in the same transaction as what was read before it, so a kill loses and doubles nothing.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use serde::Serialize;

use super::job::Job;
use super::listing::{Listing, Problem, Scan};
use super::writer::{Batch, IndexedBlock, Outcome, Writer};
use super::{History, Settings, block, encoding, history_dir};
use crate::agent::transcript::{Cursor, Excerpt, TimedEvent};
use crate::error::Result;
use crate::model::event::Event;
use crate::model::mask::Secrets;
use crate::model::text;
use crate::model::tokenizer::CachingTokenizer;
use crate::sys::fs;

/// The number of threads that read. The one that writes could not keep up with more.
const MAX_READERS: usize = 3;
/// The number of batches that may wait to be written, which bounds the memory.
const MAX_WAITING_BATCHES: usize = 6;
/// The size of SQLite's cache during a sync, in KiB. It is negative because that selects the unit.
const CACHE_SIZE: i32 = -8 * 1024;

/// What a sync has done.
#[derive(Debug, Default, Serialize)]
pub struct SyncReport {
    /// The number of transcripts that were new or had changed.
    pub read_count: usize,
    /// The transcripts that could not be read, in whole or in part, in this or an earlier sync.
    pub problems: Vec<Problem>,
}

impl History {
    /// Brings the index up to date, and returns what `query` then returns.
    ///
    /// Often no transcript has changed, so `query` runs while `lister` is still listing them. It runs
    /// again if the index was not up to date.
    pub(super) fn sync_and_query<T>(
        &self,
        lister: JoinHandle<Scan>,
        on_progress: &dyn Fn(u64, u64),
        query: impl Fn(&Self) -> Result<T>,
    ) -> Result<(T, SyncReport)> {
        let mut up_to_date = None;
        if let Some(indexed_fingerprint) = self.indexed_fingerprint()? {
            let result = query(self);
            if let Ok(scan) = lister.join()
                && scan.fingerprint == indexed_fingerprint
            {
                up_to_date = Some((result?, SyncReport { read_count: 0, problems: scan.problems }));
            }
        }
        let (found, mut report) = match up_to_date {
            Some(outcome) => outcome,
            None => {
                let report = self.sync(on_progress)?;
                (query(self)?, report)
            }
        };
        report.problems.extend(self.stored_problems()?);
        Ok((found, report))
    }

    /// Returns the fingerprint of the transcripts that the index has, unless there is work left.
    fn indexed_fingerprint(&self) -> Result<Option<i64>> {
        if self.has_pending_changes()? {
            return Ok(None);
        }
        Ok(self.db.query_one("SELECT listing FROM progress", [], |row| row.get(0))?)
    }

    fn sync(&self, on_progress: &dyn Fn(u64, u64)) -> Result<SyncReport> {
        let _lock = fs::lock_dir(&history_dir(&self.dirs))?;
        self.db.pragma_update(None, "cache_size", CACHE_SIZE)?;
        self.mark_as_changed()?;
        self.apply_pending_changes()?;
        let listing = Listing::new(&self.env);
        let jobs = self.changed_jobs(&listing)?;
        let read_count = jobs.len();
        let outcome = self.read_all(jobs, on_progress)?;
        self.erase_orphans()?;
        self.store_summary()?;
        if outcome == Outcome::Complete {
            self.db.execute("UPDATE progress SET listing = ?", [listing.scan.fingerprint])?;
        }
        Ok(SyncReport { read_count, problems: listing.scan.problems })
    }

    /// Returns a job, with its cursor, for each transcript that is new, has changed or has moved.
    fn changed_jobs(&self, listing: &Listing) -> Result<Vec<Job>> {
        let mut unknown = listing.latest_by_id();
        let mut jobs = Vec::new();
        let sql = "SELECT id, state = 'kept', version, coalesce(path, ''), cursor, folder
                   FROM conversations";
        let mut query = self.db.prepare(sql)?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            let Some((id, found)) = unknown.remove_entry(&row.get::<_, String>(0)?) else {
                continue;
            };
            let is_kept: bool = row.get(1)?;
            let read_version: Option<String> = row.get(2)?;
            let read_path: String = row.get(3)?;
            let transcript = &found.transcript;
            // A path that is not UTF-8 is not stored exactly, so it cannot be compared.
            let has_moved = transcript.path.to_str().is_some_and(|path| path != read_path);
            if !is_kept || (read_version == Some(transcript.version()) && !has_moved) {
                continue;
            }
            let cursor = row.get::<_, Option<String>>(4)?.unwrap_or_default();
            let cursor: Cursor = serde_json::from_str(&cursor).unwrap_or_default();
            // An earlier copy would take the end of the conversation out of the index.
            if !transcript.is_shorter_copy_of(read_path.as_ref(), cursor.offset) {
                jobs.push(Job { cursor, folder: row.get(5)?, ..Job::new(id, found) });
            }
        }
        jobs.extend(unknown.into_iter().map(|(id, found)| Job::new(id, found)));
        Ok(jobs)
    }

    fn read_all(&self, mut jobs: Vec<Job>, on_progress: &dyn Fn(u64, u64)) -> Result<Outcome> {
        // A model call that a fork repeats belongs to the conversation that is read first.
        jobs.sort_unstable_by_key(|job| job.transcript.modified_at);
        let total_bytes = jobs.iter().map(Job::unread_bytes).sum();
        let reader = Reader {
            jobs: &jobs,
            next_job: AtomicUsize::new(0),
            secrets: self.env.secrets(),
            settings: &self.settings,
            own_cache_dir: &fs::canonicalize_lenient(&self.dirs.cache),
        };
        let core_count = thread::available_parallelism().map_or(1, usize::from);

        thread::scope(|scope| {
            let (sender, batches) = mpsc::sync_channel(MAX_WAITING_BATCHES);
            for sender in std::iter::repeat_n(sender, core_count.min(MAX_READERS).min(jobs.len())) {
                scope.spawn(|| reader.run(sender));
            }
            let mut writer = Writer::begin(&self.db, &self.dirs)?;
            let mut read_bytes = 0;
            for (job, batch) in batches {
                if let Batch::Read { read_bytes: batch_bytes, .. } = &batch {
                    read_bytes += batch_bytes;
                    on_progress(read_bytes, total_bytes);
                }
                writer.write(job, batch)?;
            }
            writer.finish()
        })
    }

    fn stored_problems(&self) -> Result<Vec<Problem>> {
        let sql = "SELECT agent, path, problem, skipped_count FROM conversations
                   WHERE problem IS NOT NULL OR skipped_count > 0 ORDER BY path";
        let mut query = self.db.prepare(sql)?;
        let problems = query.query_map([], |row| {
            let path: String = row.get(1)?;
            let error: Option<String> = row.get(2)?;
            let records = text::plural(row.get::<_, u32>(3)? as usize, "record");
            let is_unreadable = error.is_some();
            let message = error.unwrap_or_else(|| {
                format!("{path}: passed over {records}, as damaged or too large")
            });
            Ok(Problem { agent: row.get(0)?, message, is_unreadable })
        })?;
        Ok(problems.collect::<Result<_, _>>()?)
    }
}

/// What the threads that read have in common.
struct Reader<'a> {
    jobs: &'a [Job],
    next_job: AtomicUsize,
    secrets: Secrets,
    settings: &'a Settings,
    /// The folder in which verifiers and probes run. What is said there is not the user's.
    own_cache_dir: &'a Path,
}

impl<'a> Reader<'a> {
    /// Takes jobs until none is left, or until the writer has stopped.
    fn run(&self, sender: SyncSender<(&'a Job, Batch)>) {
        let mut tokenizer = CachingTokenizer::default();
        while let Some(job) = self.jobs.get(self.next_job.fetch_add(1, Ordering::Relaxed)) {
            let mut cursor = Some(job.cursor.clone());
            let mut folder = job.folder.clone();
            while let Some(start) = cursor.take() {
                let batch = self
                    .read_batch(job, &start, &mut folder, &mut tokenizer)
                    .unwrap_or_else(Batch::Failed);
                if let Batch::Read { excerpt, .. } = &batch {
                    cursor = excerpt.has_more.then(|| excerpt.cursor.clone());
                }
                if sender.send((job, batch)).is_err() {
                    return;
                }
            }
        }
    }

    /// Reads on from `start`. `folder` is where the conversation began, once that is known.
    fn read_batch(
        &self,
        job: &Job,
        start: &Cursor,
        folder: &mut Option<String>,
        tokenizer: &mut CachingTokenizer,
    ) -> Result<Batch> {
        let mut excerpt = (job.format.read)(&job.transcript, start)?;
        if folder.is_none() {
            folder.clone_from(&excerpt.details.folder);
        }
        if let Some(folder) = folder {
            if self.settings.excludes(folder) {
                return Ok(Batch::Excluded { native_id: excerpt.details.native_id });
            }
            if Path::new(folder).starts_with(self.own_cache_dir) {
                excerpt.events.clear();
            }
        }
        self.keep_events(&mut excerpt);

        let mut blocks = Vec::new();
        for events in block::split_into_blocks(&excerpt.events) {
            let passages = block::passages(events).map(|(_, text)| tokenizer.terms_of(text));
            blocks.push(IndexedBlock {
                passage_terms: passages.collect(),
                data: encoding::encode(events)?,
            });
        }
        let read_bytes = excerpt.cursor.offset.saturating_sub(start.offset);
        Ok(Batch::Read { excerpt: Box::new(excerpt), blocks, read_bytes })
    }

    fn keep_events(&self, excerpt: &mut Excerpt) {
        let events = std::mem::take(&mut excerpt.events).into_iter();
        let is_subagent = excerpt.details.is_subagent;
        excerpt.events.extend(events.filter_map(|TimedEvent { at, event }| {
            let event = match event {
                // A subagent's task was written by another agent, and not by the user.
                Event::Prompt { text } if is_subagent => Event::Text { text },
                event => event,
            };
            Some(TimedEvent { at, event: block::keep(event, &self.secrets)? })
        }));
    }
}
