//! Searches the memories: for a query, for a prompt, and for one that a new note may repeat.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::table;
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::memory::Memory;
use crate::model::{exact_words, limits, tokenizer};
use crate::ops::{Op, OpContext, meaning};
use crate::store::search::{self, Match, Query};

/// The size to which a prompt or a note is cut when it serves as a query.
const MAX_TEXT_QUERY_BYTES: usize = 1500;

/// The number of the best matches for a prompt, of which the strong ones are returned. It leaves room
/// for those that a conversation has had.
const PROMPT_CANDIDATES: u32 = 8;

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
    pub prompt: String,
}

impl RecallForPrompt {
    pub fn new(prompt: &str) -> Self {
        Self { prompt: shorten_for_query(prompt) }
    }
}

impl Op for RecallForPrompt {
    const NAME: &'static str = "memory/recall-for-prompt";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Memory>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Memory>> {
        let matches_prefixes = false;
        let mut found = find(cx, &self.prompt, PROMPT_CANDIDATES, matches_prefixes).await?;
        found.retain(|(_, found)| found.is_strong);
        Ok(found.into_iter().map(|(memory, _)| memory).collect())
    }
}

/// Returns another of the user's memories that says nearly the same as `memory`.
pub async fn find_similar(cx: &OpContext<'_>, memory: &Memory) -> Result<Option<Memory>> {
    let query = shorten_for_query(&memory.text);
    let terms = tokenizer::tokenize_query(&memory.text);
    let shared_share = |other_terms: &BTreeSet<String>| {
        2.0 * terms.intersection(other_terms).count() as f64
            / (terms.len() + other_terms.len()) as f64
    };
    let matches_prefixes = false;
    for (other, found) in find(cx, &query, SIMILAR_CANDIDATES, matches_prefixes).await? {
        let other_terms = tokenizer::tokenize_query(&other.text);
        let is_close = found.cosine >= Some(SIMILAR_COSINE)
            || shared_share(&other_terms) >= SIMILAR_TERM_SHARE;
        let is_about_another_code = exact_words::has_another_code(
            terms.iter().map(String::as_str),
            &other_terms.iter().map(String::as_str).collect(),
        );
        if other.id != memory.id && other.author == cx.user && is_close && !is_about_another_code {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

/// Returns the start and the end of a long text, which mostly say what it is about.
fn shorten_for_query(text: &str) -> String {
    if text.len() <= MAX_TEXT_QUERY_BYTES {
        return text.to_owned();
    }
    let start = &text[..text.floor_char_boundary(MAX_TEXT_QUERY_BYTES / 2)];
    let end = &text[text.ceil_char_boundary(text.len() - MAX_TEXT_QUERY_BYTES / 2)..];
    // A word that is cut in two would count as a rare one, which no note has.
    let start = start.trim_end_matches(|c: char| c.is_ascii_alphanumeric());
    let end = end.trim_start_matches(|c: char| c.is_ascii_alphanumeric());
    format!("{start} {end}")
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
    let matches = search::rank(&mut db, &partitions, &query, limit).await?;
    let ids: Vec<_> = matches.iter().map(|found| found.id.as_str()).collect();
    let mut memories = table::load_found(&mut db, &ids).await?;
    let with_memory = |found: Match| Some((memories.remove(&found.id)?, found));
    Ok(matches.into_iter().filter_map(with_memory).collect())
}
