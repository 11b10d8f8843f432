//! Looks up the terms of a query, and weighs each by its rarity (inverse document frequency).

use std::collections::HashSet;

use super::Filter;
use super::block::PassageNumber;
use super::postings::Postings;
use super::summary::Summary;
use crate::error::Result;
use crate::model::{prefix_match, tokenizer};

/// A set of the query's terms, with one bit for each.
pub(super) type TermSet = u64;
/// The number of a query's terms that are used, which is the number of bits in a [`TermSet`].
pub(super) const MAX_TERMS: usize = TermSet::BITS as usize;

/// The passages that have a query's terms. A term's use as a prefix counts as one more term.
pub(super) struct TermMatches(Vec<TermMatch>);

struct TermMatch {
    /// A number above zero.
    weight: f64,
    /// The passages that have the term, in ascending order.
    passages: Vec<PassageNumber>,
}

impl TermMatches {
    pub fn find(
        postings: &Postings<'_>,
        terms: &[String],
        summary: &Summary,
        filter: &Filter,
    ) -> Result<Self> {
        let total: f64 = summary.members.iter().map(|member| f64::from(member.passage_count)).sum();
        let rarity = |passage_count: usize| {
            let count = passage_count as f64;
            f64::ln_1p((total - count).max(0.0) / (count + 0.5) + 0.1)
        };

        let mut matches = Vec::new();
        let mut prefix_matches = Vec::new();
        for term in terms {
            let passages = postings.find(term)?;
            if prefix_match::applies_to(term, selected_threads(&passages, summary, filter)) {
                let longer = find_longer_terms(postings, term, &passages)?;
                let weight = prefix_match::WEIGHT * rarity(passages.len() + longer.len());
                prefix_matches.push(TermMatch { weight, passages: longer });
            }
            matches.push(TermMatch { weight: rarity(passages.len()), passages });
        }
        matches.extend(prefix_matches);
        matches.retain(|found| !found.passages.is_empty());
        matches.truncate(MAX_TERMS);
        Ok(Self(matches))
    }

    /// Removes the last passage if its number is at least `lowest`, and returns it with its terms.
    pub fn pop_passage(&mut self, lowest: PassageNumber) -> Option<(PassageNumber, TermSet)> {
        let mut last = None;
        for found in &self.0 {
            last = last.max(found.passages.last().copied());
        }
        let last = last.filter(|last| *last >= lowest)?;
        let mut terms = 0;
        for (bit, found) in self.0.iter_mut().enumerate() {
            if found.passages.last() == Some(&last) {
                found.passages.pop();
                terms |= 1 << bit;
            }
        }
        Some((last, terms))
    }

    /// Returns the sum of the weights of `terms`.
    pub fn score(&self, terms: TermSet) -> f64 {
        let mut sum = 0.0;
        for (bit, found) in self.0.iter().enumerate() {
            if terms & (1 << bit) != 0 {
                sum += found.weight;
            }
        }
        sum
    }
}

/// Returns, once each, the threads that have any of `passages` and that `filter` selects.
fn selected_threads(
    passages: &[PassageNumber],
    summary: &Summary,
    filter: &Filter,
) -> impl Iterator<Item = usize> {
    let mut seen_threads = HashSet::new();
    let owners = passages.iter().filter_map(|passage| summary.owner_of(*passage));
    let selected = owners.filter(|member| summary.selects(member, filter));
    selected.map(|member| member.thread).filter(move |thread| seen_threads.insert(*thread))
}

/// Returns the passages that have a word which starts with `prefix`, in ascending order. Those in
/// `exact_passages` are left out.
fn find_longer_terms(
    postings: &Postings<'_>,
    prefix: &str,
    exact_passages: &[PassageNumber],
) -> Result<Vec<PassageNumber>> {
    let mut passages = postings.find_by_prefix(prefix)?;
    for stem in tokenizer::stems_shorter_than(prefix) {
        passages.extend(postings.find(&stem)?);
    }
    passages.sort_unstable();
    passages.dedup();
    passages.retain(|passage| exact_passages.binary_search(passage).is_err());
    Ok(passages)
}
