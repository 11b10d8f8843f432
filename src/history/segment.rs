//! Stores a segment, which is the inverted index of a range of blocks.
//!
//! A segment's terms are sorted, and split into short rows of the table `postings`. A row's key is
//! the segment's number followed by the row's last term, so one lookup finds the row of a term.
//! Numbers are stored as the gaps between them, which postcard writes in few bytes.

use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::{block, damaged_error};
use crate::error::{Error, Result};

/// The number of bits of a term's hash. In an index of ten million terms, one in 28 million of the
/// terms that are searched for has the hash of another.
const TERM_BITS: u32 = 48;
const MAX_TERM: TermHash = TermHash((1 << TERM_BITS) - 1);

/// The size at which a row ends. A search decodes one row of each segment for each term.
const ROW_BYTES: usize = 400;
/// The usual sizes of a term and of a passage in a row.
const BYTES_PER_TERM: usize = 6;
const BYTES_PER_PASSAGE: usize = 2;

/// A term as the index has it. A change to the hash needs a new format of the index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TermHash(u64);

impl TermHash {
    pub fn of(term: &str) -> Self {
        Self(XxHash64::oneshot(0, term.as_bytes()) & MAX_TERM.0)
    }
}

/// Records that a term occurs in a passage.
#[derive(Clone, Copy)]
pub(super) struct Posting {
    pub term: TermHash,
    pub passage: i64,
}

pub(super) struct Segment {
    pub number: i64,
    pub first_block: i64,
    pub last_block: i64,
    pub posting_count: usize,
}

/// One term of a row, with its passages.
#[derive(Serialize, Deserialize)]
struct Entry {
    /// The distance from the term before it in the row, or from zero.
    term_gap: u64,
    /// The distance of each passage from the one before it, or from the start of the segment.
    passage_gaps: Vec<u64>,
}

impl Segment {
    /// Returns all segments, in the order of their blocks.
    pub fn load_all(db: &Connection) -> Result<Vec<Self>> {
        let sql =
            "SELECT number, first_block, last_block, posting_count FROM segments ORDER BY number";
        let from_row = |row: &Row<'_>| {
            Ok(Self {
                number: row.get(0)?,
                first_block: row.get(1)?,
                last_block: row.get(2)?,
                posting_count: row.get::<_, u32>(3)? as usize,
            })
        };
        Ok(db.prepare_cached(sql)?.query_map([], from_row)?.collect::<Result<_, _>>()?)
    }

    /// Sorts `postings`, and stores them as the segment `number`. An empty segment is not stored.
    pub fn write(db: &Connection, number: i64, postings: &mut [Posting]) -> Result<()> {
        let blocks = postings.iter().map(|posting| block::block_of(posting.passage));
        let (Some(first_block), Some(last_block)) = (blocks.clone().min(), blocks.max()) else {
            return Ok(());
        };
        let segment = Self { number, first_block, last_block, posting_count: postings.len() };
        let values = params![number, first_block, last_block, postings.len() as i64];
        db.execute("INSERT INTO segments VALUES (?, ?, ?, ?)", values)?;

        // One wide integer is compared faster than a pair is.
        postings.sort_unstable_by_key(|posting| {
            u128::from(posting.term.0) << u64::BITS | u128::from(posting.passage.cast_unsigned())
        });
        let mut insert = db.prepare_cached("INSERT INTO postings VALUES (?, ?)")?;
        let mut terms = postings.chunk_by(|a, b| a.term == b.term).peekable();
        while terms.peek().is_some() {
            let (last_term, entries) = segment.encode_row(&mut terms)?;
            insert.execute(params![segment.row_key(last_term), entries])?;
        }
        Ok(())
    }

    /// Returns the passages that have `term`, in ascending order.
    pub fn find(&self, db: &Connection, term: TermHash) -> Result<Vec<i64>> {
        let sql = "SELECT entries FROM postings WHERE key BETWEEN ? AND ? ORDER BY key LIMIT 1";
        let keys = [self.row_key(term), self.row_key(MAX_TERM)];
        let mut query = db.prepare_cached(sql)?;
        let mut rows = query.query(keys)?;
        let Some(row) = rows.next()? else { return Ok(Vec::new()) };
        let found = self.decode_row(row)?.find(|(other, _)| *other == term);
        Ok(found.map(|(_, passages)| passages).unwrap_or_default())
    }

    /// Deletes the segment, and adds its postings to `postings`.
    pub fn take_postings(&self, db: &Connection, postings: &mut Vec<Posting>) -> Result<()> {
        let keys = [self.row_key(TermHash(0)), self.row_key(MAX_TERM)];
        let mut query =
            db.prepare_cached("SELECT entries FROM postings WHERE key BETWEEN ? AND ?")?;
        let mut rows = query.query(keys)?;
        while let Some(row) = rows.next()? {
            for (term, passages) in self.decode_row(row)? {
                postings.extend(passages.into_iter().map(|passage| Posting { term, passage }));
            }
        }
        db.execute("DELETE FROM postings WHERE key BETWEEN ? AND ?", keys)?;
        db.execute("DELETE FROM segments WHERE number = ?", [self.number])?;
        Ok(())
    }

    fn row_key(&self, term: TermHash) -> i64 {
        self.number << TERM_BITS | term.0.cast_signed()
    }

    /// Takes the postings of one term after the other until a row is full. Returns the last of those
    /// terms, and the row's entries.
    fn encode_row<'a>(
        &self,
        terms: &mut impl Iterator<Item = &'a [Posting]>,
    ) -> Result<(TermHash, Vec<u8>)> {
        let mut entries = Vec::new();
        let mut last_term = TermHash(0);
        let mut row_bytes = 0;
        while row_bytes < ROW_BYTES
            && let Some(postings) = terms.next()
        {
            let mut passage_gaps = Vec::with_capacity(postings.len());
            let mut last_passage = block::first_passage(self.first_block);
            for posting in postings {
                passage_gaps.push(posting.passage.abs_diff(last_passage));
                last_passage = posting.passage;
            }
            let term = postings[0].term;
            entries.push(Entry { term_gap: term.0 - last_term.0, passage_gaps });
            last_term = term;
            row_bytes += BYTES_PER_TERM + BYTES_PER_PASSAGE * postings.len();
        }
        let bytes = postcard::to_allocvec(&entries)
            .map_err(|error| Error::failed(format!("cannot index a conversation: {error}")))?;
        Ok((last_term, bytes))
    }

    /// Returns each term of a row with its passages. Damage gives an error or wrong numbers, and
    /// never an overflow.
    fn decode_row(
        &self,
        row: &Row<'_>,
    ) -> Result<impl Iterator<Item = (TermHash, Vec<i64>)> + use<>> {
        let bytes = row.get_ref(0)?.as_blob().map_err(|_| damaged_error())?;
        let entries: Vec<Entry> = postcard::from_bytes(bytes).map_err(|_| damaged_error())?;
        let first_passage = block::first_passage(self.first_block);
        let mut term = 0_u64;
        Ok(entries.into_iter().map(move |Entry { term_gap, passage_gaps }| {
            term = term.wrapping_add(term_gap) & MAX_TERM.0;
            let mut passage = first_passage;
            let next_passage = |gap| {
                passage = passage.wrapping_add_unsigned(gap);
                passage
            };
            (TermHash(term), passage_gaps.into_iter().map(next_passage).collect())
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_term_has_the_hash_that_stored_indexes_have() {
        // The specification of XXH64 gives 0xef46db3751d8e999 for the empty input.
        assert_eq!(TermHash::of(""), TermHash(0xdb37_51d8_e999));
    }
}
