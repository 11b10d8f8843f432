//! Finds the passages that have a term, and keeps that inverted index in step with the blocks.
//!
//! A commit's new postings become one [`Segment`]. It is merged with the last segments as long as those are small,
//! so a search reads few segments, and no merge needs more memory than one full segment does.

use std::collections::BTreeSet;

use rusqlite::Connection;

use super::block;
use super::segment::{Posting, Segment, TermHash};
use crate::error::Result;

/// The number of postings at which a segment is full. Each takes 16 bytes in memory.
const FULL_SEGMENT_POSTINGS: usize = 1 << 20;
/// A segment is merged with a new one unless it is more than this many times as large.
const MERGE_RATIO: usize = 4;

/// The passages of one segment that have each of a query's terms, in ascending order.
pub(super) type PassagesByTerm = Vec<Vec<i64>>;

/// Returns the passages that have each of `terms`, segment by segment, the oldest first.
pub(super) fn find(db: &Connection, terms: &[String]) -> Result<Vec<PassagesByTerm>> {
    let mut matches = Vec::new();
    for segment in Segment::load_all(db)? {
        let passages = terms.iter().map(|term| segment.find(db, TermHash::of(term)));
        matches.push(passages.collect::<Result<_>>()?);
    }
    Ok(matches)
}

/// The changes that one transaction makes to the postings. They have to be saved before it commits.
#[derive(Default)]
pub(super) struct PendingPostings {
    added: Vec<Posting>,
    removed_blocks: BTreeSet<i64>,
}

impl PendingPostings {
    /// Reserves the memory for a full segment at once, as growing to that would take twice as much.
    pub fn with_full_capacity() -> Self {
        Self { added: Vec::with_capacity(FULL_SEGMENT_POSTINGS), ..Self::default() }
    }

    /// Adds a passage with its distinct terms. Its number is above that of every earlier passage.
    pub fn add_passage(&mut self, passage: i64, terms: &[TermHash]) {
        self.added.extend(terms.iter().map(|&term| Posting { term, passage }));
    }

    pub fn remove_block(&mut self, block_number: i64) {
        self.removed_blocks.insert(block_number);
    }

    /// Returns whether `count` more postings fit in the segment that these will become.
    pub fn has_room_for(&self, count: usize) -> bool {
        self.added.len() + count <= FULL_SEGMENT_POSTINGS
    }

    /// Writes the changes to the index.
    pub fn save(&mut self, db: &Connection) -> Result<()> {
        self.save_additions(db)?;
        self.save_removals(db)
    }

    fn save_additions(&mut self, db: &Connection) -> Result<()> {
        if self.added.is_empty() {
            return Ok(());
        }
        let mut segments = Segment::load_all(db)?;
        while let Some(last) = segments.pop_if(|last| should_merge(last, self.added.len())) {
            last.take_postings(db, &mut self.added)?;
        }
        let number = segments.last().map_or(0, |last| last.number + 1);
        Segment::write(db, number, &mut self.added)?;
        self.added.clear();
        Ok(())
    }

    /// Writes each segment that has a removed block again, without the postings of that block.
    fn save_removals(&mut self, db: &Connection) -> Result<()> {
        let removed_blocks = std::mem::take(&mut self.removed_blocks);
        // The additions have been saved, so their buffer is free.
        let postings = &mut self.added;
        for segment in Segment::load_all(db)? {
            let first_removed = removed_blocks.range(segment.first_block..).next();
            if first_removed.is_some_and(|number| *number <= segment.last_block) {
                segment.take_postings(db, postings)?;
                postings
                    .retain(|posting| !removed_blocks.contains(&block::block_of(posting.passage)));
                Segment::write(db, segment.number, postings)?;
                postings.clear();
            }
        }
        Ok(())
    }
}

fn should_merge(segment: &Segment, new_count: usize) -> bool {
    segment.posting_count <= MERGE_RATIO * new_count
        && segment.posting_count + new_count <= FULL_SEGMENT_POSTINGS
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::error::ErrorKind;

    const WORD_COUNT: usize = 150;

    #[derive(Debug, Clone)]
    enum Step {
        /// Adds a block. Each of its passages is a set of words, which are given by their numbers.
        AddBlock(Vec<BTreeSet<usize>>),
        RemoveBlock(Index),
        Save,
    }

    fn any_step() -> impl Strategy<Value = Step> {
        prop_oneof![
            3 => vec(btree_set(0..WORD_COUNT, 0..40), 0..8).prop_map(Step::AddBlock),
            1 => any::<Index>().prop_map(Step::RemoveBlock),
            2 => Just(Step::Save),
        ]
    }

    fn new_index() -> Connection {
        let db = Connection::open_in_memory().unwrap();
        db.execute_batch(include_str!("schema.sql")).unwrap();
        db
    }

    fn hash_word(word: &usize) -> TermHash {
        TermHash::of(&word.to_string())
    }

    fn passages_with(db: &Connection, word: usize) -> Result<Vec<i64>> {
        Ok(find(db, &[word.to_string()])?.concat().concat())
    }

    #[test]
    fn many_small_commits_leave_few_segments() {
        let db = new_index();
        let mut pending = PendingPostings::default();
        let passages: Vec<_> = (1..=1000).map(block::first_passage).collect();
        for passage in &passages {
            pending.add_passage(*passage, &[hash_word(&7)]);
            pending.save(&db).unwrap();
            assert!(Segment::load_all(&db).unwrap().len() <= 5);
        }
        assert_eq!(passages_with(&db, 7).unwrap(), passages);
    }

    #[test]
    fn no_merge_makes_a_segment_larger_than_a_full_one() {
        let half = FULL_SEGMENT_POSTINGS / 2;
        let segment = Segment { number: 0, first_block: 1, last_block: 9, posting_count: half };
        assert!(should_merge(&segment, half));
        assert!(!should_merge(&segment, half + 1));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_word_finds_exactly_the_passages_that_have_it_and_are_not_removed(
            steps in vec(any_step(), 0..25),
        ) {
            let db = new_index();
            let mut pending = PendingPostings::default();
            let mut words_by_passage = BTreeMap::new();
            let mut block_count = 0;
            for step in steps {
                match step {
                    Step::AddBlock(passages) => {
                        block_count += 1;
                        for (passage, words) in (block::first_passage(block_count)..).zip(passages) {
                            pending.add_passage(passage, &Vec::from_iter(words.iter().map(hash_word)));
                            words_by_passage.insert(passage, words);
                        }
                    }
                    Step::RemoveBlock(_) if block_count == 0 => {}
                    Step::RemoveBlock(index) => {
                        let number = 1 + index.index(block_count as usize) as i64;
                        pending.remove_block(number);
                        words_by_passage.retain(|passage, _| block::block_of(*passage) != number);
                    }
                    Step::Save => pending.save(&db).unwrap(),
                }
            }
            pending.save(&db).unwrap();

            for word in 0..=WORD_COUNT {
                let expected = words_by_passage.iter().filter(|(_, words)| words.contains(&word));
                let expected: Vec<_> = expected.map(|(passage, _)| *passage).collect();
                prop_assert_eq!(passages_with(&db, word).unwrap(), expected);
            }
        }

        #[test]
        fn a_damaged_row_causes_no_panic(data in vec(prop_oneof![0..4_u8, any::<u8>()], 0..40)) {
            let db = new_index();
            let mut pending = PendingPostings::default();
            pending.add_passage(block::first_passage(1), &[hash_word(&7)]);
            pending.add_passage(block::first_passage(2), &[hash_word(&7)]);
            pending.save(&db).unwrap();
            db.execute("UPDATE postings SET entries = ?", [data]).unwrap();

            pending.remove_block(1);
            let errors = [passages_with(&db, 7).err(), pending.save(&db).err()];
            for error in errors.into_iter().flatten() {
                prop_assert_eq!(error.kind, ErrorKind::Damaged);
            }
        }
    }
}
