//! Searches the conversations, and picks the best passages of each.
//!
//! A passage scores the sum of the rarities (inverse document frequencies) of the query's terms in
//! it. A thread scores by its best passage, so a long one gains little from having every word
//! somewhere. Of two that match alike the newer comes first, as it may reverse the older.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::Serialize;

use super::block::{self, PASSAGE_BITS};
use super::{Conversation, Filter, History, Message, terms};
use crate::error::Result;
use crate::model::tokenizer;
use crate::model::{limits, text};

/// The number of a query's terms that are used, which is the number of bits in a [`TermSet`].
const MAX_TERMS: usize = TermSet::BITS as usize;
const PASSAGES_PER_HIT: usize = 3;
/// The weight of the terms that a thread has only outside its best passage.
const ELSEWHERE_WEIGHT: f64 = 0.25;
/// The share of its score that a thread loses each time that its length doubles.
const LENGTH_PENALTY: f64 = 0.02;
/// The number of passages up to which a thread's length makes no difference.
const SHORT_PASSAGES: f64 = 200.0;
/// The share that a thread gains by being new, and the age at which that gain has halved.
const RECENCY_BONUS: f64 = 0.15;
const RECENCY_HALF_LIFE_DAYS: f64 = 30.0;
const SECONDS_PER_DAY: f64 = 86_400.0;

/// The length of a passage as it is shown, and of the part of that before its first match.
const SNIPPET_CHARS: usize = 300;
const SNIPPET_LEAD_BYTES: usize = 80;

/// A set of the query's terms, with one bit for each.
type TermSet = u64;

/// The rowid of a passage, and a term that it has.
type Match = (i64, TermSet);

/// A conversation that a search has found.
#[derive(Debug, Serialize)]
pub struct Hit {
    #[serde(flatten)]
    pub conversation: Conversation,
    /// Its best passages, in the order of the conversation.
    pub passages: Vec<Passage>,
}

/// A part of a message.
pub type Passage = Message;

/// What ranking needs of a conversation. The greatest member of a thread stands for it, which is the
/// latest that is not a subagent's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    is_main_agent: bool,
    updated_at: Timestamp,
    number: i64,
}

/// What a search has found in one thread.
struct Candidate {
    /// The conversation that stands for the thread.
    main_member: Member,
    passage_count: u32,
    /// The terms that occur anywhere in the thread.
    terms: TermSet,
    /// The scores and the rowids of the best passages, the best first.
    best_passages: Vec<(f64, i64)>,
}

impl History {
    /// Returns up to `limit` threads that have words of `query`, the best first.
    pub fn search(&self, query: &str, filter: &Filter, limit: usize) -> Result<Vec<Hit>> {
        limits::QUERY_BYTES.check(query.len())?;
        // Every step has to see the same index, even if another process erases from it meanwhile.
        let _snapshot = self.db.unchecked_transaction()?;
        let terms: Vec<_> = tokenizer::tokenize_query(query).into_iter().take(MAX_TERMS).collect();
        let (mut candidates, candidate_of_block) = self.group_into_threads(filter)?;
        let (matches, weights) = self.find_passages(&terms, &candidate_of_block)?;
        let score_of = |set: TermSet| {
            let present = weights.iter().enumerate().filter(|(bit, _)| set & (1 << bit) != 0);
            present.map(|(_, weight)| weight).sum::<f64>()
        };
        // The later passages come first, and so stay if others score the same.
        for same_passage in matches.chunk_by(|a, b| a.0 == b.0).rev() {
            let rowid = same_passage[0].0;
            let set = same_passage.iter().fold(0, |set, (_, term)| set | term);
            if let Some(index) = candidate_of_block.get(rowid) {
                candidates[index].add(rowid, set, score_of(set));
            }
        }

        let now = Timestamp::now();
        let found = candidates.iter().filter(|candidate| candidate.terms != 0);
        let mut ranked: Vec<_> =
            found.map(|one| (one.score(score_of(one.terms), now), one)).collect();
        ranked.sort_unstable_by(|a, b| {
            b.0.total_cmp(&a.0).then(b.1.main_member.cmp(&a.1.main_member))
        });

        let mut hits: Vec<Hit> = Vec::new();
        for (_, candidate) in ranked {
            if hits.len() >= limit {
                break;
            }
            let passages = self.load_passages(candidate, &terms)?;
            let conversation = self.load_conversation(candidate.main_member.number)?;
            if !hits.iter().any(|hit| hit.repeats(&conversation, &passages)) {
                hits.push(Hit { conversation: conversation.with_resume_command(), passages });
            }
        }
        Ok(hits)
    }

    /// Returns an empty candidate for each thread, and the candidate to which each block belongs.
    fn group_into_threads(&self, filter: &Filter) -> Result<(Vec<Candidate>, BlockOwners)> {
        let columns = "thread, passage_count, NOT is_subagent, coalesce(updated_at, 0), number";
        let members: Vec<(String, u32, Member)> = self.query_filtered(columns, filter, |row| {
            let updated_at = Timestamp::from_microsecond(row.get(3)?).unwrap_or_default();
            let member = Member { is_main_agent: row.get(2)?, updated_at, number: row.get(4)? };
            Ok((row.get(0)?, row.get(1)?, member))
        })?;

        let mut candidates = Vec::with_capacity(members.len());
        let mut index_of_thread = HashMap::with_capacity(members.len());
        let mut index_of_conversation = HashMap::with_capacity(members.len());
        for (thread, passage_count, member) in members.iter().filter(|member| member.1 > 0) {
            let index = *index_of_thread.entry(thread).or_insert(candidates.len());
            if index == candidates.len() {
                candidates.push(Candidate {
                    main_member: *member,
                    passage_count: 0,
                    terms: 0,
                    best_passages: Vec::new(),
                });
            }
            let candidate = &mut candidates[index];
            candidate.passage_count += passage_count;
            candidate.main_member = candidate.main_member.max(*member);
            index_of_conversation.insert(member.number, index);
        }

        let mut owners = BlockOwners::default();
        let mut query = self.db.prepare("SELECT number, conversation FROM blocks")?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            if let Some(index) = index_of_conversation.get(&row.get(1)?) {
                owners.insert(row.get(0)?, *index);
            }
        }
        Ok((candidates, owners))
    }

    /// Returns the rowid of each passage in `blocks` that has a term, with that term and in order.
    /// Also returns the weight of each term.
    fn find_passages(
        &self,
        terms: &[String],
        blocks: &BlockOwners,
    ) -> Result<(Vec<Match>, Vec<f64>)> {
        let total: f64 =
            self.db.query_one("SELECT total(passage_count) FROM conversations", [], |row| {
                row.get(0)
            })?;
        let mut query = self.db.prepare("SELECT rowid FROM passages WHERE passages MATCH ?")?;
        let mut matches = Vec::new();
        let mut weights = Vec::new();
        for (bit, term) in terms.iter().enumerate() {
            let quoted_term = format!("\"{}\"", String::from_iter(terms::escape(term)));
            let mut count = 0.0;
            for rowid in query.query_map([quoted_term], |row| row.get(0))? {
                let rowid = rowid?;
                count += 1.0;
                if blocks.get(rowid).is_some() {
                    matches.push((rowid, 1 << bit));
                }
            }
            weights.push(f64::ln_1p((total - count).max(0.0) / (count + 0.5) + 0.1));
        }
        // This sort merges the runs that are in order already.
        matches.sort_by_key(|(rowid, _)| *rowid);
        Ok((matches, weights))
    }

    fn load_passages(&self, candidate: &Candidate, terms: &[String]) -> Result<Vec<Passage>> {
        let mut query = self.db.prepare_cached("SELECT events FROM blocks WHERE number = ?")?;
        let mut rowids: Vec<_> = candidate.best_passages.iter().map(|(_, rowid)| *rowid).collect();
        rowids.sort_unstable();
        let mut passages = Vec::new();
        for same_block in rowids.chunk_by(|a, b| a >> PASSAGE_BITS == b >> PASSAGE_BITS) {
            let block_number = same_block[0] >> PASSAGE_BITS;
            let events =
                block::decode(&query.query_one([block_number], |row| row.get::<_, Vec<u8>>(0))?)?;
            for (rowid, (event, text)) in
                (block_number << PASSAGE_BITS..).zip(block::passages(&events))
            {
                if same_block.contains(&rowid) {
                    passages.push(Passage { text: snippet(text, terms), ..Message::new(event) });
                }
            }
        }
        passages.sort_by_key(|passage| passage.at);
        Ok(passages)
    }
}

/// The index of each block's candidate, at the number of the block.
#[derive(Default)]
struct BlockOwners(Vec<Option<usize>>);

impl BlockOwners {
    fn insert(&mut self, block_number: u32, candidate_index: usize) {
        let position = block_number as usize;
        self.0.resize(self.0.len().max(position + 1), None);
        self.0[position] = Some(candidate_index);
    }

    /// Returns the index of the candidate that has the passage `rowid`.
    fn get(&self, rowid: i64) -> Option<usize> {
        *self.0.get(usize::try_from(rowid >> PASSAGE_BITS).ok()?)?
    }
}

impl Candidate {
    fn add(&mut self, rowid: i64, terms: TermSet, score: f64) {
        self.terms |= terms;
        let place = self.best_passages.partition_point(|(better_score, _)| *better_score >= score);
        if place < PASSAGES_PER_HIT {
            self.best_passages.insert(place, (score, rowid));
            self.best_passages.truncate(PASSAGES_PER_HIT);
        }
    }

    /// Returns the thread's score. `all_terms_score` is that of a passage with all of its terms.
    fn score(&self, all_terms_score: f64, now: Timestamp) -> f64 {
        let best_score = self.best_passages.first().map_or(0.0, |(score, _)| *score);
        let match_score = best_score + ELSEWHERE_WEIGHT * (all_terms_score - best_score);
        let length_factor =
            1.0 + LENGTH_PENALTY * f64::from(self.passage_count).max(SHORT_PASSAGES).log2();
        let age_days = now.duration_since(self.main_member.updated_at).as_secs_f64().max(0.0)
            / SECONDS_PER_DAY;
        let recency_factor = 1.0 + RECENCY_BONUS / (1.0 + age_days / RECENCY_HALF_LIFE_DAYS);
        match_score * recency_factor / length_factor
    }
}

impl Hit {
    /// Returns whether `passages` of `conversation` are only a copy of this hit's, as in a fork.
    fn repeats(&self, conversation: &Conversation, passages: &[Passage]) -> bool {
        let is_shown = |passage: &Passage| {
            self.passages.iter().any(|own| own.at == passage.at && own.text == passage.text)
        };
        self.conversation.agent == conversation.agent
            && self.conversation.title == conversation.title
            && passages.iter().all(is_shown)
    }
}

/// Returns the part of a passage around its first match, on one line.
fn snippet(passage: &str, terms: &[String]) -> String {
    let passage = text::one_line(passage);
    let lowercase = passage.to_ascii_lowercase();
    // A stem may end in another letter than its word, as `retri` does for `retry`.
    let find =
        |term: &String| lowercase.find(term).or_else(|| lowercase.find(term.strip_suffix('i')?));
    let first_match = terms.iter().filter_map(find).min().unwrap_or(0);
    if first_match <= SNIPPET_LEAD_BYTES || passage.chars().count() <= SNIPPET_CHARS {
        return text::truncate(&passage, SNIPPET_CHARS).into_owned();
    }
    let lead_start = passage.ceil_char_boundary(first_match - SNIPPET_LEAD_BYTES);
    let word_start = passage[lead_start..first_match]
        .find(' ')
        .map_or(lead_start, |space| lead_start + space + 1);
    format!("…{}", text::truncate(&passage[word_start..], SNIPPET_CHARS))
}
