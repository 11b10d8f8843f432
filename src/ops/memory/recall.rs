//! Searches the memories: for a query, for a prompt, and for one that a new note may repeat.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::table;
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::memory::Memory;
use crate::model::{exact_words, limits, text, tokenizer};
use crate::ops::{Op, OpContext, meaning};
use crate::store::search::{self, Match, Query};

/// The size to which a prompt or a note is cut when it serves as a query.
const MAX_TEXT_QUERY_BYTES: usize = 1500;

/// The number of the best matches for a prompt, of which the strong ones are returned.
const PROMPT_CANDIDATES: u32 = 3;
/// The cosine from which a note matches a prompt strongly, and that below which it never does.
const STRONG_COSINE: f64 = 0.45;
const WEAK_COSINE: f64 = 0.3;
/// The share of a prompt's weight that a note has to have, if it is matched by its words.
const STRONG_WORD_SHARE: f64 = 0.3;
/// The number of a prompt's terms that such a note has to have. A long note has some by chance, and
/// needs one more for each so many terms of its own.
const MIN_SHARED_TERMS: usize = 2;
const TERMS_PER_CHANCE_MATCH: usize = 60;
/// The number of terms of a long prompt that the share is taken of. A short note could never have a
/// large share of all of them.
const MAX_WEIGHED_TERMS: usize = 16;

/// The number of the best matches for a new note that are compared with it.
const SIMILAR_CANDIDATES: u32 = 4;
/// The cosine, and the share of their terms, from which two notes say nearly the same.
const SIMILAR_COSINE: f64 = 0.8;
const SIMILAR_TERM_SHARE: f64 = 0.6;

/// An operation that searches the memories of the caller's workspace and of the `user` scope. The
/// best match comes first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Recall {
    pub query: String,
    pub limit: u32,
}

impl Op for Recall {
    const NAME: &'static str = "memory/recall";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Memory>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Memory>> {
        limits::SEARCH_RESULTS.check(self.limit as usize)?;
        let matches_prefixes = true;
        let found = find(cx, &self.query, self.limit, matches_prefixes).await?;
        Ok(found.into_iter().map(|(memory, _)| memory).collect())
    }
}

/// An operation that returns the few memories that match a prompt strongly, the best first.
#[derive(Debug, Serialize, Deserialize)]
pub struct RecallForPrompt {
    prompt: String,
}

impl RecallForPrompt {
    pub fn new(prompt: &str) -> Self {
        Self { prompt: text::truncate_middle(prompt, MAX_TEXT_QUERY_BYTES) }
    }
}

impl Op for RecallForPrompt {
    const NAME: &'static str = "memory/recall-for-prompt";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Memory>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Memory>> {
        let matches_prefixes = false;
        let mut found = find(cx, &self.prompt, PROMPT_CANDIDATES, matches_prefixes).await?;
        found.retain(|(_, found)| is_strong_match(found, &self.prompt));
        Ok(found.into_iter().map(|(memory, _)| memory).collect())
    }
}

/// Returns whether a note is worth the attention of an agent that has not asked for it.
fn is_strong_match(found: &Match, prompt: &str) -> bool {
    let is_shared = |term: &String| found.shared_terms.iter().any(|(shared, _)| shared == term);
    // A bare number, such as a year or a count, is in too many texts by chance.
    let mut identifiers =
        exact_words::identifiers(prompt).filter(|word| word.contains(char::is_alphabetic));
    let has_identifier =
        identifiers.any(|word| tokenizer::tokenize_query(word).iter().all(is_shared));

    let term_count = tokenizer::tokenize_query(prompt).len();
    let weighed_share = MAX_WEIGHED_TERMS.min(term_count) as f64 / term_count.max(1) as f64;
    let shared_weight: f64 = found.shared_terms.iter().map(|(_, weight)| weight).sum();
    let shared_word_count =
        found.shared_terms.iter().filter(|(term, _)| !tokenizer::is_stop_word(term)).count();
    let needed_count = MIN_SHARED_TERMS + found.term_count() / TERMS_PER_CHANCE_MATCH;
    let has_enough_words = shared_word_count >= needed_count
        && shared_weight >= STRONG_WORD_SHARE * weighed_share * found.query_weight;
    match found.cosine {
        Some(cosine) => {
            cosine >= STRONG_COSINE
                || (cosine >= WEAK_COSINE && (has_enough_words || has_identifier))
        }
        None => has_enough_words || has_identifier,
    }
}

/// Returns another of the user's memories that says nearly the same as `memory`, and that the caller
/// could replace.
pub async fn find_similar(cx: &OpContext<'_>, memory: &Memory) -> Result<Option<Memory>> {
    let query = text::truncate_middle(&memory.text, MAX_TEXT_QUERY_BYTES);
    let terms = tokenizer::tokenize_query(&memory.text);
    let shared_share = |other_terms: &BTreeSet<String>| {
        2.0 * terms.intersection(other_terms).count() as f64
            / (terms.len() + other_terms.len()) as f64
    };
    let matches_prefixes = false;
    for (other, found) in find(cx, &query, SIMILAR_CANDIDATES, matches_prefixes).await? {
        let is_replaceable =
            other.id != memory.id && other.author == cx.user && !(other.pinned && cx.is_agent());
        let is_similar = found.cosine >= Some(SIMILAR_COSINE)
            || shared_share(&tokenizer::tokenize_query(&other.text)) >= SIMILAR_TERM_SHARE;
        if is_replaceable && is_similar {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

async fn find(
    cx: &OpContext<'_>,
    text: &str,
    limit: u32,
    matches_prefixes: bool,
) -> Result<Vec<(Memory, Match)>> {
    let partitions =
        table::searchable_partitions(&mut *cx.store.read_pool().acquire().await?, cx).await?;
    let query =
        Query { matches_prefixes, ..meaning::prepare_query(cx.store, &partitions, text).await? };
    let mut db = cx.store.read().await?;
    let mut memories = Vec::new();
    for found in search::rank(&mut db, &partitions, &query, limit).await? {
        if let Some(memory) = table::find(&mut db, cx, &found.id).await? {
            memories.push((memory, found));
        }
    }
    Ok(memories)
}
