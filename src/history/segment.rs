//! Stores a segment, which is the inverted index of a range of passages.
//!
//! A segment's terms are sorted, and split into short rows of the table `postings`. A row is found by
//! its last term. Each term and each passage is stored as its difference from the one before it,
//! which takes few bytes.

use std::ops::ControlFlow;

use foldhash::HashMap;
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};

use super::block::PassageNumber;
use super::damaged_error;
use crate::error::{Error, Result};

/// The size at which a row ends. A search decodes one row of each segment for each term.
const ROW_BYTES: usize = 400;

/// The passages that have each term.
pub(super) type PassagesByTerm = HashMap<Box<[u8]>, Vec<PassageNumber>>;

pub(super) struct Segment {
    pub first_passage: PassageNumber,
    pub last_passage: PassageNumber,
    pub term_count: usize,
    /// The number of pairs of a term and a passage that has it.
    pub posting_count: usize,
}

/// One term of a row, with its passages.
#[derive(Serialize, Deserialize)]
struct Entry<'a> {
    /// The number of bytes with which both this term and the one before it in the row start.
    shared_length: usize,
    /// The rest of the term.
    suffix: &'a [u8],
    /// The distance of each passage from the one before it, or from the segment's first passage.
    passage_gaps: Vec<PassageNumber>,
}

impl Segment {
    /// Returns all segments, in the order of their passages.
    pub fn load_all(db: &Connection) -> Result<Vec<Self>> {
        let sql = "SELECT first_passage, last_passage, term_count, posting_count FROM segments
                   ORDER BY first_passage";
        let from_row = |row: &Row<'_>| {
            Ok(Self {
                first_passage: row.get(0)?,
                last_passage: row.get(1)?,
                term_count: row.get::<_, u32>(2)? as usize,
                posting_count: row.get::<_, u32>(3)? as usize,
            })
        };
        Ok(db.prepare_cached(sql)?.query_map([], from_row)?.collect::<Result<_, _>>()?)
    }

    /// Stores `postings` as a new segment, unless they are empty.
    pub fn write(db: &Connection, postings: &mut PassagesByTerm) -> Result<()> {
        let mut terms = Vec::with_capacity(postings.len());
        for (term, passages) in postings.iter_mut().filter(|(_, passages)| !passages.is_empty()) {
            passages.sort_unstable();
            terms.push((&term[..], &passages[..]));
        }
        terms.sort_unstable_by_key(|(term, _)| *term);
        let first_passage = terms.iter().filter_map(|(_, passages)| passages.first()).min();
        let last_passage = terms.iter().filter_map(|(_, passages)| passages.last()).max();
        let Some(&first_passage) = first_passage else { return Ok(()) };
        let posting_count: usize = terms.iter().map(|(_, passages)| passages.len()).sum();
        let values = params![first_passage, last_passage, terms.len() as i64, posting_count as i64];
        db.execute("INSERT INTO segments VALUES (?, ?, ?, ?)", values)?;

        let mut insert = db.prepare_cached("INSERT INTO postings VALUES (?, ?, ?)")?;
        let mut terms = terms.into_iter().peekable();
        while terms.peek().is_some() {
            let (last_term, entries) = encode_row(&mut terms, first_passage)?;
            insert.execute(params![first_passage, last_term, entries])?;
        }
        Ok(())
    }

    /// Calls `visit` with each term from `start` on, in order, until it breaks. It also gets the term's
    /// passages, in ascending order. Damage gives an error or wrong results, and never a panic.
    pub fn visit_terms(
        &self,
        db: &Connection,
        start: &[u8],
        mut visit: impl FnMut(&[u8], &[PassageNumber]) -> ControlFlow<()>,
    ) -> Result<()> {
        let sql =
            "SELECT entries FROM postings WHERE segment = ? AND last_term >= ? ORDER BY last_term";
        let mut query = db.prepare_cached(sql)?;
        let mut rows = query.query(params![self.first_passage, start])?;
        let mut term = Vec::new();
        while let Some(row) = rows.next()? {
            let mut rest = row.get_ref(0)?.as_blob().map_err(|_| damaged_error())?;
            while !rest.is_empty() {
                let entry: Entry<'_>;
                (entry, rest) = postcard::take_from_bytes(rest).map_err(|_| damaged_error())?;
                term.truncate(entry.shared_length);
                term.extend_from_slice(entry.suffix);
                if term.as_slice() >= start
                    && visit(&term, &self.passages_from_gaps(entry.passage_gaps)).is_break()
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Deletes the segment, and adds what it had to `postings`.
    pub fn move_into(&self, db: &Connection, postings: &mut PassagesByTerm) -> Result<()> {
        self.visit_terms(db, b"", |term, passages| {
            postings.entry(term.into()).or_default().extend_from_slice(passages);
            ControlFlow::Continue(())
        })?;
        db.execute("DELETE FROM postings WHERE segment = ?", [self.first_passage])?;
        db.execute("DELETE FROM segments WHERE first_passage = ?", [self.first_passage])?;
        Ok(())
    }

    fn passages_from_gaps(&self, mut numbers: Vec<PassageNumber>) -> Vec<PassageNumber> {
        let mut passage = self.first_passage;
        for number in &mut numbers {
            passage = passage.wrapping_add(*number);
            *number = passage;
        }
        numbers
    }
}

/// Takes terms until a row is full. Returns the last of those terms, and the row's entries.
fn encode_row<'a>(
    terms: &mut impl Iterator<Item = (&'a [u8], &'a [PassageNumber])>,
    first_passage: PassageNumber,
) -> Result<(&'a [u8], Vec<u8>)> {
    let mut entries = Vec::new();
    let mut last_term: &[u8] = b"";
    while entries.len() < ROW_BYTES
        && let Some((term, passages)) = terms.next()
    {
        let mut passage_gaps = Vec::with_capacity(passages.len());
        let mut last_passage = first_passage;
        for &passage in passages {
            passage_gaps.push(passage - last_passage);
            last_passage = passage;
        }
        let shared_length = term.iter().zip(last_term).take_while(|(a, b)| a == b).count();
        let entry = Entry { shared_length, suffix: &term[shared_length..], passage_gaps };
        entries = postcard::to_extend(&entry, entries)
            .map_err(|error| Error::failed(format!("cannot index a conversation: {error}")))?;
        last_term = term;
    }
    Ok((last_term, entries))
}
