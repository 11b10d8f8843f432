//! Searches the conversations, and picks the best passages of each.
//!
//! A passage scores the sum of the rarities (inverse document frequencies) of the query's terms in
//! it. A thread scores by its best passage, so a long one gains little from having every word
//! somewhere. Of two that match alike the newer comes first, as it may reverse the older.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::block::{self, PassageNumber};
use super::postings::Postings;
use super::summary::{Member, Summary};
use super::term_matches::{MAX_TERMS, TermMatches, TermSet};
use super::{Conversation, Filter, History, Message, encoding};
use crate::error::Result;
use crate::model::tokenizer;
use crate::model::{limits, text};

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

/// The size of SQLite's cache. A search reads most pages once, and reusing a few buffers for them is
/// faster than having the kernel provide new memory.
const CACHE_PAGES: i32 = 24;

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

/// What a search has found in one thread.
#[derive(Clone, Default)]
struct Candidate<'a> {
    /// The conversation that stands for the thread, which is the latest that is not a subagent's.
    main_member: Option<&'a Member>,
    passage_count: u32,
    /// The terms that occur anywhere in the thread.
    terms: TermSet,
    /// The scores and the numbers of the best passages, the best first. An unused place scores zero.
    best_passages: [(f64, PassageNumber); PASSAGES_PER_HIT],
}

impl History {
    /// Returns up to `limit` threads that have words of `query`, the best first.
    pub fn search(&self, query: &str, filter: &Filter, limit: usize) -> Result<Vec<Hit>> {
        limits::QUERY_BYTES.check(query.len())?;
        self.db.pragma_update(None, "cache_size", CACHE_PAGES)?;
        // Every step has to see the same index, even if another process erases from it meanwhile.
        let _snapshot = self.db.unchecked_transaction()?;
        let terms: Vec<_> = tokenizer::tokenize_query(query).into_iter().take(MAX_TERMS).collect();
        let summary = self.load_summary()?;
        let mut matches = TermMatches::find(&Postings::open(&self.db)?, &terms, &summary, filter)?;
        let candidates = group_into_threads(&summary, filter, &mut matches);

        let mut hits: Vec<Hit> = Vec::new();
        for (main_member, candidate) in rank(&candidates, &matches) {
            if hits.len() >= limit {
                break;
            }
            let passages = self.load_passages(candidate, &terms)?;
            let conversation = self.load_conversation(main_member.number)?;
            if !hits.iter().any(|hit| hit.repeats(&conversation, &passages)) {
                hits.push(Hit { conversation: conversation.with_resume_command(), passages });
            }
        }
        Ok(hits)
    }

    fn load_passages(&self, candidate: &Candidate<'_>, terms: &[String]) -> Result<Vec<Passage>> {
        let sql = "SELECT first_passage, events FROM blocks WHERE first_passage <= ?
                   ORDER BY first_passage DESC LIMIT 1";
        let mut query = self.db.prepare_cached(sql)?;
        let used_places = candidate.best_passages.iter().filter(|(score, _)| *score > 0.0);
        let mut wanted: BTreeSet<_> = used_places.map(|(_, number)| *number).collect();
        let mut passages = Vec::new();
        while let Some(next) = wanted.pop_first() {
            let (first_passage, data): (PassageNumber, Vec<u8>) =
                query.query_one([next], |row| row.try_into())?;
            let events = encoding::decode(&data)?;
            let numbers = first_passage..PassageNumber::MAX;
            for (number, (event, text)) in numbers.zip(block::passages(&events)) {
                if number == next || wanted.remove(&number) {
                    passages.push(Passage { text: snippet(text, terms), ..Message::new(event) });
                }
            }
        }
        passages.sort_by_key(|passage| passage.at);
        Ok(passages)
    }
}

/// Returns a candidate for each thread, with the passages of its members that `filter` selects.
fn group_into_threads<'a>(
    summary: &'a Summary,
    filter: &Filter,
    matches: &mut TermMatches,
) -> Vec<Candidate<'a>> {
    let mut candidates = vec![Candidate::default(); summary.thread_count];
    let mut thread_of_member = vec![None; summary.members.len()];
    for (position, member) in summary.members.iter().enumerate() {
        if summary.selects(member, filter)
            && let Some(candidate) = candidates.get_mut(member.thread)
        {
            candidate.add_member(member);
            thread_of_member[position] = Some(member.thread);
        }
    }
    // The later passages come first, and so stay if others score the same.
    for run in summary.runs.iter().rev() {
        let thread = thread_of_member.get(run.member as usize).copied().flatten();
        while let Some((passage, terms)) = matches.pop_passage(run.first_passage) {
            if let Some(thread) = thread {
                candidates[thread].add_passage(passage, terms, matches.score(terms));
            }
        }
    }
    candidates
}

/// Returns the candidates that have a term, the best first, each with the member that stands for it.
fn rank<'a>(
    candidates: &'a [Candidate<'a>],
    matches: &TermMatches,
) -> impl Iterator<Item = (&'a Member, &'a Candidate<'a>)> {
    let now = Timestamp::now();
    let mut scored = Vec::new();
    for candidate in candidates.iter().filter(|candidate| candidate.terms != 0) {
        let Some(main_member) = candidate.main_member else { continue };
        let age = now.duration_since(main_member.updated_at());
        scored.push((candidate.score(matches.score(candidate.terms), age), main_member, candidate));
    }
    scored.sort_unstable_by(|(score_a, member_a, _), (score_b, member_b, _)| {
        score_b.total_cmp(score_a).then_with(|| precedence(member_b).cmp(&precedence(member_a)))
    });
    scored.into_iter().map(|(_, main_member, candidate)| (main_member, candidate))
}

/// Returns a key that is greatest for the member which stands for its thread.
fn precedence(member: &Member) -> impl Ord {
    (member.is_main_agent, member.updated_at(), member.number)
}

impl<'a> Candidate<'a> {
    fn add_member(&mut self, member: &'a Member) {
        self.passage_count += member.passage_count;
        if self.main_member.is_none_or(|main| precedence(member) > precedence(main)) {
            self.main_member = Some(member);
        }
    }

    fn add_passage(&mut self, passage: PassageNumber, terms: TermSet, score: f64) {
        self.terms |= terms;
        if let Some(place) = self.best_passages.iter().position(|(other, _)| *other < score) {
            self.best_passages[place..].rotate_right(1);
            self.best_passages[place] = (score, passage);
        }
    }

    /// Returns the thread's score. `all_terms_score` is that of a passage with all of its terms.
    fn score(&self, all_terms_score: f64, age: SignedDuration) -> f64 {
        let [(best_score, _), ..] = self.best_passages;
        let match_score = best_score + ELSEWHERE_WEIGHT * (all_terms_score - best_score);
        let length_factor =
            1.0 + LENGTH_PENALTY * f64::from(self.passage_count).max(SHORT_PASSAGES).log2();
        let age_days = age.as_secs_f64().max(0.0) / SECONDS_PER_DAY;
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
    let first_match = terms.iter().filter_map(|term| locate(term, &lowercase)).min().unwrap_or(0);
    if first_match <= SNIPPET_LEAD_BYTES || passage.chars().count() <= SNIPPET_CHARS {
        return text::truncate(&passage, SNIPPET_CHARS).into_owned();
    }
    let lead_start = passage.ceil_char_boundary(first_match - SNIPPET_LEAD_BYTES);
    let word_start = passage[lead_start..first_match]
        .find(' ')
        .map_or(lead_start, |space| lead_start + space + 1);
    format!("…{}", text::truncate(&passage[word_start..], SNIPPET_CHARS))
}

/// Returns the place in a lowercase text of the first word that `term` matches.
fn locate(term: &str, text: &str) -> Option<usize> {
    // A stem may end in another letter than its word, as `retri` does for `retry`.
    let place = text.find(term).or_else(|| text.find(term.strip_suffix('i')?));
    place.or_else(|| tokenizer::stems_shorter_than(term).iter().find_map(|stem| text.find(stem)))
}
