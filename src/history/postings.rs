//! Finds the passages that have a term, and keeps that inverted index in step with the blocks.
//!
//! A commit's new postings become one [`Segment`]. It is merged with the last segments as long as
//! those are small, so a search reads few segments, and no merge needs more memory than a full one.

use std::ops::{ControlFlow, Range};

use rusqlite::Connection;

use super::block::PassageNumber;
use super::segment::{PassagesByTerm, Segment};
use crate::error::Result;

/// The memory that a segment's postings take when it is full.
const FULL_SEGMENT_BYTES: usize = 24 << 20;
/// The usual memory that a term and a posting take, with the spare room in their table and lists.
const BYTES_PER_TERM: usize = 120;
const BYTES_PER_POSTING: usize = 12;
/// A segment is merged with a new one unless it is more than this many times as large.
const MERGE_RATIO: usize = 4;

/// The postings of one snapshot of the index.
pub(super) struct Postings<'a> {
    db: &'a Connection,
    segments: Vec<Segment>,
}

impl<'a> Postings<'a> {
    pub fn open(db: &'a Connection) -> Result<Self> {
        Ok(Self { db, segments: Segment::load_all(db)? })
    }

    /// Returns the passages that have `term`, in ascending order.
    pub fn find(&self, term: &str) -> Result<Vec<PassageNumber>> {
        let mut found = Vec::new();
        for segment in &self.segments {
            segment.visit_terms(self.db, term.as_bytes(), |first_term, passages| {
                if first_term == term.as_bytes() {
                    found.extend_from_slice(passages);
                }
                ControlFlow::Break(())
            })?;
        }
        Ok(found)
    }

    /// Returns the passages of every term that starts with `prefix`, in no order and with repeats.
    pub fn find_by_prefix(&self, prefix: &str) -> Result<Vec<PassageNumber>> {
        let mut found = Vec::new();
        for segment in &self.segments {
            segment.visit_terms(self.db, prefix.as_bytes(), |term, passages| {
                if !term.starts_with(prefix.as_bytes()) {
                    return ControlFlow::Break(());
                }
                found.extend_from_slice(passages);
                ControlFlow::Continue(())
            })?;
        }
        Ok(found)
    }
}

/// The changes that one transaction makes to the postings. They have to be saved before it commits.
#[derive(Default)]
pub(super) struct PendingPostings {
    added: PassagesByTerm,
    added_count: usize,
    removed: Vec<Range<PassageNumber>>,
}

impl PendingPostings {
    /// Adds a passage with its terms. Its number is above that of every earlier passage.
    pub fn add_passage<'a>(
        &mut self,
        passage: PassageNumber,
        terms: impl Iterator<Item = &'a str>,
    ) {
        for term in terms.map(str::as_bytes) {
            match self.added.get_mut(term) {
                Some(passages) if passages.last() == Some(&passage) => continue,
                Some(passages) => passages.push(passage),
                None => drop(self.added.insert(term.into(), vec![passage])),
            }
            self.added_count += 1;
        }
    }

    /// Removes the passages of one block.
    pub fn remove_passages(&mut self, passages: Range<PassageNumber>) {
        self.removed.push(passages);
    }

    /// Returns whether the changes should be saved now, to bound the memory that they take.
    pub fn is_full(&self) -> bool {
        memory_for(self.added.len(), self.added_count) >= FULL_SEGMENT_BYTES
    }

    /// Writes the changes to the index.
    pub fn save(&mut self, db: &Connection) -> Result<()> {
        self.save_additions(db)?;
        self.save_removals(db)
    }

    fn save_additions(&mut self, db: &Connection) -> Result<()> {
        let mut segments = Segment::load_all(db)?;
        while let Some(last) = segments.pop_if(|last| self.should_merge_with(last)) {
            last.move_into(db, &mut self.added)?;
            self.added_count += last.posting_count;
        }
        Segment::write(db, &mut self.added)?;
        self.added.clear();
        self.added_count = 0;
        Ok(())
    }

    fn should_merge_with(&self, segment: &Segment) -> bool {
        let own_bytes = memory_for(self.added.len(), self.added_count);
        let segment_bytes = memory_for(segment.term_count, segment.posting_count);
        segment_bytes <= MERGE_RATIO * own_bytes && segment_bytes + own_bytes <= FULL_SEGMENT_BYTES
    }

    /// Writes each segment that has a removed passage again, without the postings of those.
    fn save_removals(&mut self, db: &Connection) -> Result<()> {
        let mut removed = std::mem::take(&mut self.removed);
        removed.sort_unstable_by_key(|passages| passages.start);
        let is_any_removed = |first, last| {
            let next = removed.partition_point(|passages| passages.end <= first);
            removed.get(next).is_some_and(|passages| passages.start <= last)
        };
        // The additions have been saved, so their memory can be used again.
        let postings = &mut self.added;
        for segment in Segment::load_all(db)? {
            if !is_any_removed(segment.first_passage, segment.last_passage) {
                continue;
            }
            segment.move_into(db, postings)?;
            for passages in postings.values_mut() {
                passages.retain(|&passage| !is_any_removed(passage, passage));
            }
            Segment::write(db, postings)?;
            postings.clear();
        }
        Ok(())
    }
}

fn memory_for(term_count: usize, posting_count: usize) -> usize {
    BYTES_PER_TERM * term_count + BYTES_PER_POSTING * posting_count
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::error::ErrorKind;

    /// The pattern of a term. The two Cyrillic letters share their first byte.
    const TERM: &str = "[abдж]{1,4}";

    #[derive(Debug, Clone)]
    enum Step {
        /// Adds a block with the terms of each of its passages.
        AddBlock(Vec<Vec<String>>),
        RemoveBlock(Index),
        Save,
    }

    fn any_step() -> impl Strategy<Value = Step> {
        prop_oneof![
            3 => vec(vec(TERM, 0..30), 1..6).prop_map(Step::AddBlock),
            1 => any::<Index>().prop_map(Step::RemoveBlock),
            2 => Just(Step::Save),
        ]
    }

    fn new_index() -> Connection {
        let db = Connection::open_in_memory().unwrap();
        db.execute_batch(include_str!("schema.sql")).unwrap();
        db
    }

    /// Takes the steps and saves the result. Returns the terms of each passage that is left.
    fn take_steps(db: &Connection, steps: Vec<Step>) -> BTreeMap<PassageNumber, Vec<String>> {
        let mut pending = PendingPostings::default();
        let mut terms_by_passage = BTreeMap::new();
        let mut blocks = Vec::new();
        let mut next_passage = 0;
        for step in steps {
            match step {
                Step::AddBlock(passages) => {
                    let start = next_passage;
                    for terms in passages {
                        pending.add_passage(next_passage, terms.iter().map(String::as_str));
                        terms_by_passage.insert(next_passage, terms);
                        next_passage += 1;
                    }
                    blocks.push(start..next_passage);
                }
                Step::RemoveBlock(_) if blocks.is_empty() => {}
                Step::RemoveBlock(index) => {
                    let block = blocks.remove(index.index(blocks.len()));
                    terms_by_passage.retain(|passage, _| !block.contains(passage));
                    pending.remove_passages(block);
                }
                Step::Save => pending.save(db).unwrap(),
            }
        }
        pending.save(db).unwrap();
        terms_by_passage
    }

    #[test]
    fn many_small_commits_leave_few_segments() {
        let db = new_index();
        let mut pending = PendingPostings::default();
        for passage in 0..1000 {
            pending.add_passage(passage, ["word"].into_iter());
            pending.save(&db).unwrap();
            assert!(Segment::load_all(&db).unwrap().len() <= 5);
        }
        assert_eq!(Postings::open(&db).unwrap().find("word").unwrap(), Vec::from_iter(0..1000));
    }

    #[test]
    fn no_merge_makes_a_segment_larger_than_a_full_one() {
        let half = FULL_SEGMENT_BYTES / BYTES_PER_POSTING / 2;
        let segment =
            Segment { first_passage: 0, last_passage: 9, term_count: 0, posting_count: half };
        let pending = |added_count| PendingPostings { added_count, ..PendingPostings::default() };
        assert!(pending(half).should_merge_with(&segment));
        assert!(!pending(half + 1).should_merge_with(&segment));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_term_or_a_prefix_finds_exactly_the_passages_that_have_it_and_are_not_removed(
            steps in vec(any_step(), 0..20),
            queries in vec(TERM, 20),
        ) {
            let db = new_index();
            let terms_by_passage = take_steps(&db, steps);
            let passages_with = |is_match: &dyn Fn(&String) -> bool| -> Vec<_> {
                let matches = terms_by_passage.iter().filter(|(_, terms)| terms.iter().any(is_match));
                matches.map(|(passage, _)| *passage).collect()
            };

            let postings = Postings::open(&db).unwrap();
            for query in &queries {
                prop_assert_eq!(postings.find(query).unwrap(), passages_with(&|term| term == query));
                let found = BTreeSet::from_iter(postings.find_by_prefix(query).unwrap());
                prop_assert_eq!(Vec::from_iter(found), passages_with(&|term| term.starts_with(query)));
            }
            // The empty prefix finds every posting, so this shows that none is left over.
            let distinct_count = |terms| BTreeSet::from_iter(terms).len();
            let posting_count: usize = terms_by_passage.values().map(distinct_count).sum();
            prop_assert_eq!(postings.find_by_prefix("").unwrap().len(), posting_count);
        }

        #[test]
        fn a_damaged_row_causes_no_panic(data in vec(prop_oneof![0..4_u8, any::<u8>()], 0..40)) {
            let db = new_index();
            let mut pending = PendingPostings::default();
            pending.add_passage(1, ["word"].into_iter());
            pending.add_passage(2, ["word"].into_iter());
            pending.save(&db).unwrap();
            db.execute("UPDATE postings SET entries = ?", [data]).unwrap();

            pending.remove_passages(1..2);
            let errors = [Postings::open(&db).unwrap().find("word").err(), pending.save(&db).err()];
            for error in errors.into_iter().flatten() {
                prop_assert_eq!(error.kind, ErrorKind::Damaged);
            }
        }
    }
}
